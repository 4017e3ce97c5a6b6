"""Decides how much memory a sampler takes: the KV cache's pool, and a merged copy of an adapter."""

from dataclasses import dataclass

from forkwise.models.language_model import LanguageModel
from forkwise.models.settings import MemorySettings
from forkwise.samplers.embedded.engine import Limits

_GIB = 2**30
_CPU_CACHE_BYTES = 4 * _GIB
_MOST_MERGED_ON_CPU = 2 * _GIB


@dataclass(frozen=True)
class SamplerPlan:
    """What a run's estimate of its memory tells a sampler. The defaults suit a job that has no estimate."""

    most_pool_bytes: float | None = None
    """`memory.cache_gb` overrules it."""
    working_bytes: float = 6 * _GIB
    """What to leave beside the pool on an accelerator, for a prefill's activations and the logits."""
    keeps_pool: bool = False
    """Whether the pool, the captured graphs and a merged copy stay allocated through an update."""
    merges_adapter: bool | None = None
    """None leaves it to `has_room_to_merge`."""


def has_room_to_merge(size: float, device_type: str, free: float) -> bool:
    """Returns whether merged copies of this size are worth their memory, which the pool would otherwise get."""
    return size <= (_MOST_MERGED_ON_CPU if device_type == "cpu" else free / 3)


def is_elastic(memory: MemorySettings, device_type: str) -> bool:
    """Returns whether the cache is sized from the device's free memory."""
    return device_type != "cpu" and not memory.cache_gb


def sampler_limits(
    model: LanguageModel,
    context: int,
    memory: MemorySettings,
    plan: SamplerPlan,
    device_type: str,
    free: float,
    sharing: int,
) -> Limits:
    """Returns an engine's limits. If its cache is elastic, `sharing` samplers divide `free` bytes among them."""
    rows, token_bytes = 256 if device_type == "cpu" else 512, cache_bytes_per_token(model)
    if memory.cache_gb:
        size = memory.cache_gb * _GIB
    else:
        size = _CPU_CACHE_BYTES if device_type == "cpu" else max(0.9 * free - plan.working_bytes, 0.4 * free) / sharing
        most_ever_filled = 2 * rows * context * token_bytes
        size = min(size, plan.most_pool_bytes or size, most_ever_filled)
    return Limits(int(size / token_bytes), memory.tokens_on(device_type), rows)


def cache_bytes_per_token(model: LanguageModel) -> int:
    if model.shares_prefixes:
        values = sum(key.numel() + value.numel() for key, value in model.cache_shapes.values())
    else:  # An upper bound, since the model manages its own cache.
        values = 2 * model.config.num_hidden_layers * model.config.hidden_size
    return values * model.dtype.itemsize
