"""Sizes the KV cache's pool."""

from dataclasses import dataclass

from forkwise.models.language_model import LanguageModel
from forkwise.models.settings import MemorySettings
from forkwise.samplers.embedded.engine import Limits

_GIB = 2**30
_CPU_CACHE_BYTES = 4 * _GIB


@dataclass(frozen=True)
class PoolPlan:
    """What a run's estimate of its memory tells a sampler. The defaults suit a job that has no estimate."""

    most: float | None = None
    """The most bytes that the pool may take, unless `memory.cache_gb` says otherwise."""
    working: float = 6 * _GIB
    """The bytes to leave beside the pool on an accelerator, for a prefill's activations and the logits."""
    stays: bool = False
    """Whether the pool and the captured graphs stay allocated through an update."""


def is_elastic(memory: MemorySettings, device_type: str) -> bool:
    """Returns whether the cache is sized from the device's free memory."""
    return device_type != "cpu" and not memory.cache_gb


def sampler_limits(
    model: LanguageModel,
    context: int,
    memory: MemorySettings,
    plan: PoolPlan,
    device_type: str,
    free: float,
    sharing: int,
) -> Limits:
    """Returns an engine's limits. If its cache is elastic, `sharing` samplers divide `free` bytes among them."""
    rows, token_bytes = 256 if device_type == "cpu" else 512, cache_bytes_per_token(model)
    if memory.cache_gb:
        size = memory.cache_gb * _GIB
    else:
        size = _CPU_CACHE_BYTES if device_type == "cpu" else max(0.9 * free - plan.working, 0.4 * free) / sharing
        size = min(size, plan.most or size, 2 * rows * context * token_bytes)  # A small model could never fill more.
    return Limits(int(size / token_bytes), memory.tokens_on(device_type), rows)


def cache_bytes_per_token(model: LanguageModel) -> int:
    if model.shares_prefixes:
        values = sum(key.numel() + value.numel() for key, value in model.cache_shapes.values())
    else:  # An upper bound, since the model manages its own cache.
        values = 2 * model.config.num_hidden_layers * model.config.hidden_size
    return values * model.dtype.itemsize
