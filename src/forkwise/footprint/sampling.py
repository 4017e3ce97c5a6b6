"""The memory of one rank's embedded sampler. It follows `samplers/embedded/`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from forkwise.errors import UserError
from forkwise.footprint.model_size import ModelSize
from forkwise.footprint.tracing import FAKE_TENSORS, LiveTensors
from forkwise.footprint.workload import GroupShape, Parts, Workload, largest
from forkwise.models.language_model import LanguageModel
from forkwise.models.merged_adapter import merged_bytes
from forkwise.models.packed_linears import packed_bytes
from forkwise.models.settings import MemorySettings
from forkwise.models.tree import PrefixTree
from forkwise.samplers.embedded import kv_pool
from forkwise.samplers.embedded.engine import Limits
from forkwise.samplers.embedded.paged_engine import longest_sequence
from forkwise.samplers.embedded.sizing import SamplerPlan, cache_bytes_per_token, is_elastic, sampler_limits

_TRACED_TOKENS = 256
_FP32_COPIES = 3
"""How many fp32 tensors of the logits' shape are alive at once, while tokens are sampled or scored."""


@dataclass(frozen=True)
class SamplerSize:
    model: ModelSize
    workload: Workload
    memory: MemorySettings
    device_type: str
    ranks: int

    def check_cache(self) -> None:
        """Raises a UserError if a cache of a fixed size can't hold the longest sequence."""
        if is_elastic(self.memory, self.device_type) or not self._occasions:
            return
        tokens, longest = self._limits().cache_tokens, self._longest
        if longest > (room := longest_sequence(tokens) if self._is_paged else tokens):
            raise UserError(
                f"The longest prompt and its response may have {longest:,} tokens, and the sampler's cache has room "
                f"for {max(0, room):,}. Raise memory.cache_gb, or lower sampling.max_tokens."
            )

    def least_cache(self) -> float:
        """Returns the smallest cache that holds the longest sequence."""
        if not self._occasions:
            return 0
        if not self._is_paged:
            return self._token_bytes * self._longest
        return self._page_bytes * (-(-self._longest // kv_pool.PAGE_SIZE) + 2)  # With the spare and the padding page.

    def step_cache(self) -> float:
        """Returns the smallest cache that holds a step's responses. An evaluation is too rare to plan for."""
        groups = self.workload.rollouts.get("step", [])[:: self.ranks]
        return max(self.least_cache(), self._filled(groups)) if groups else self.full_cache()

    def full_cache(self) -> float:
        """Returns the smallest cache that holds all the responses of an occasion, so that none is evicted."""
        return max((self._filled(groups) for groups in self._occasions), default=0)

    def cache(self, plan: SamplerPlan, free: float = 0, sharing: int = 1) -> float:
        """Returns the memory that the cache takes. If it is elastic, `sharing` samplers divide `free` bytes."""
        if not self._occasions:
            return 0
        tokens = self._limits(plan, free, sharing).cache_tokens
        if not self._is_paged:
            return max(self._filled(groups, tokens) for groups in self._occasions)
        pool = self._page_bytes * (1 + tokens // kv_pool.PAGE_SIZE)
        if self.device_type != "cpu":
            return pool
        # A CPU commits only the pages that are touched.
        return min(pool, self.full_cache() + self._page_bytes * kv_pool.PAGES_ZEROED_PER_CALL)

    def merged_copy(self) -> float:
        return merged_bytes(self._fast_modules) if not self.model.quantized else 0

    def copies(self, merges_adapter: bool) -> Parts:
        """Returns the copies of weights that the fast paths make. Where linears are packed, that includes merging."""
        plain = (each for each in self._fast_modules if each not in self.model.quantized)
        if self.device_type == "cpu" and (packed := packed_bytes(plain)):
            return {"packed linears": packed}
        return {"merged copy": self.merged_copy() if merges_adapter else 0}

    def working_memory(self) -> Parts:
        """Returns the most that one call of the engine needs beside the cache."""
        return largest(*(moment for groups in self._occasions for moment in self._calls(groups)))

    def _calls(self, groups: Sequence[GroupShape]) -> list[Parts]:
        """Returns the memory of a prefill, and of the logits of a decode step or a score."""
        model, budget = self.model.skeleton, self.memory.tokens_on(self.device_type)
        prefilled, responses = sum(each.prompt for each in groups), sum(each.response * each.size for each in groups)
        rows = min(sum(each.size for each in groups), self._limits().rows)
        if self.workload.scores:
            prefilled, rows = prefilled + responses, max(rows, min(responses, model.logit_rows))
        # Only the paged engine splits a prefill.
        tokens = min(prefilled, budget if self._is_paged else max(budget, sum(each.length for each in groups)))
        return [
            {"activations": tokens * (self.model.traced(lambda: _prefill_bytes_per_token(model)) or 0)},
            {"logits": rows * model.config.vocab_size * (self.model.itemsize + 4 * _FP32_COPIES)},
        ]

    @property
    def _fast_modules(self) -> list[nn.Module]:
        return list(self.model.skeleton.text_model.modules()) if self.workload.model.fast_paths else []

    @property
    def _occasions(self) -> list[list[GroupShape]]:
        """Rank 0's groups on each occasion. It gets the longest."""
        rollouts = () if self.workload.on_servers else self.workload.rollouts.values()
        return [groups[:: self.ranks] for groups in rollouts if groups]

    @property
    def _longest(self) -> int:
        return max(group.length for groups in self._occasions for group in groups)

    @property
    def _is_paged(self) -> bool:
        return self.model.skeleton.shares_prefixes

    @property
    def _token_bytes(self) -> int:
        return cache_bytes_per_token(self.model.skeleton)

    @property
    def _page_bytes(self) -> int:
        return kv_pool.PAGE_SIZE * self._token_bytes

    def _limits(self, plan: SamplerPlan | None = None, free: float = 0, sharing: int = 1) -> Limits:
        model, context = self.model.skeleton, self.workload.context
        return sampler_limits(model, context, self.memory, plan or SamplerPlan(), self.device_type, free, sharing)

    def _filled(self, groups: Sequence[GroupShape], limit: int | None = None) -> float:
        """Returns the cache that these groups fill. The plain engine runs as many rows as fit in `limit` tokens."""
        if self._is_paged:  # A prompt's full pages are shared, and each response copies the rest of it.
            page = kv_pool.PAGE_SIZE
            own = (each.size * -(-(each.prompt % page + each.response) // page) for each in groups)
            return self._page_bytes * (sum(own) + sum(each.prompt // page for each in groups))
        longest = max(each.length for each in groups)
        rows = min(sum(each.size for each in groups), self._limits().rows)
        return self._token_bytes * longest * (rows if limit is None else min(rows, limit // longest))


@functools.lru_cache(maxsize=8)
def _prefill_bytes_per_token(model: LanguageModel) -> float:
    with torch.no_grad(), FAKE_TENSORS, LiveTensors() as tensors:
        model.hidden_states(PrefixTree([(0,) * _TRACED_TOKENS]))
    return tensors.peak / _TRACED_TOKENS
