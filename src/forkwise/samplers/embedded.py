"""The sampler that runs in this process, on the learner's own weights."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forkwise.errors import UserError
from forkwise.models.chat import ChatFormat
from forkwise.models.hardware import PackedLinears
from forkwise.models.language_model import LanguageModel
from forkwise.models.settings import MemorySettings
from forkwise.models.tree import PrefixTree, pack
from forkwise.samplers.base import Completion, Generation, Reading, Sampler
from forkwise.samplers.decoding import decode
from forkwise.samplers.measures import Measure
from forkwise.samplers.prefix_cache import PrefixCache
from forkwise.samplers.rows import CachedRows, PaddedRows
from forkwise.scheduling import Waves
from forkwise.trajectories import Floats, Tokens

_PREFIX_SHARE = 0.25
"""Of the cache's memory. The rest is for the rows that are being decoded."""


class EmbeddedSampler(Sampler):
    """Serves requests in waves, in an order of its own, so that a run is repeatable."""

    def __init__(self, model: LanguageModel, chat: ChatFormat, memory: MemorySettings) -> None:
        self._model, self._chat = model, chat
        self._pass_tokens = memory.tokens_on(model.device.type)
        self._most_rows = 128 if model.device.type == "cpu" else 1024
        self._cache_tokens = int(memory.cache_gb * 2**30 / _cache_bytes_per_token(model))
        self._waves: Waves[Generation | Reading] = Waves(self._serve)

    async def generate(self, request: Generation) -> Completion:
        self._check_fits(len(request.prefix) + request.sampling.max_tokens)
        return await self._waves.submit(request)

    async def read(self, request: Reading) -> Floats:
        self._check_fits(len(request.tokens))
        return await self._waves.submit(request)

    def refresh(self) -> None:
        self.release()

    def release(self) -> None:
        for derived in ("_cache", "_packed"):
            vars(self).pop(derived, None)

    @functools.cached_property
    def _cache(self) -> PrefixCache:
        return PrefixCache(self._model, int(self._cache_tokens * _PREFIX_SHARE), self._pass_tokens)

    @functools.cached_property
    def _packed(self) -> PackedLinears:
        return PackedLinears(self._model)

    def _check_fits(self, length: int) -> None:
        if (share := length / (self._cache_tokens * _PREFIX_SHARE)) > 1:
            raise UserError(
                f"A sequence of {length:,} tokens needs {share:.1f} times the sampler's cache. "
                "Raise memory.cache_gb, or lower sampling.max_tokens."
            )

    def _serve(self, requests: Sequence[Generation | Reading]) -> list[Completion | Floats]:
        readings: defaultdict[Measure, list[Reading]] = defaultdict(list)
        for request in requests:
            if isinstance(request, Reading):
                readings[request.measure].append(request)
        results: dict[int, Completion | Floats] = {}
        with torch.inference_mode(), self._packed.in_use():
            for measure in sorted(readings, key=repr):
                results |= self._read(measure, sorted(readings[measure], key=lambda r: (r.tokens, r.start)))
            if generations := [request for request in requests if isinstance(request, Generation)]:
                results |= zip(map(id, generations), self._generate(generations), strict=True)
        return [results[id(request)] for request in requests]

    def _generate(self, requests: list[Generation]) -> list[Completion]:
        longest = max(len(request.prefix) + request.sampling.max_tokens for request in requests)
        count = min(len(requests), self._most_rows, int(self._cache_tokens * (1 - _PREFIX_SHARE)) // longest)
        if self._model.shares_prefixes:
            return decode(requests, CachedRows(self._cache, count, longest), self._chat)
        return decode(requests, PaddedRows(self._model, count), self._chat)

    def _read(self, measure: Measure, requests: list[Reading]) -> dict[int, Floats]:
        model = self._model
        results: dict[int, Floats] = {}
        inputs = [request.tokens[:-1] for request in requests]
        budget = self._cache.capacity if model.shares_prefixes else self._pass_tokens
        for indices in pack(inputs, budget, shared=model.shares_prefixes):
            part = [requests[index] for index in indices]
            starts = [request.start - 1 for request in part]
            hidden = torch.cat(self._states([inputs[index] for index in indices], starts, measure.all_layers))
            targets = model.tensor([token for request in part for token in request.tokens[request.start :]])
            rows = max(1, model.logit_rows // hidden[0, ..., 0].numel())
            chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
            values = torch.cat([measure(model, *chunk) for chunk in chunks]).float().cpu().numpy()
            ends = np.cumsum([len(request.tokens) - request.start for request in part])
            results.update(zip(map(id, part), np.split(values, ends[:-1]), strict=True))
        return results

    def _states(self, sequences: list[Tokens], starts: list[int], all_layers: bool) -> list[Tensor]:
        if self._model.shares_prefixes:
            return self._cache.fill(sequences, starts, all_layers=all_layers)[1]
        tree = PrefixTree(sequences)
        hidden = self._model.hidden_states(tree, all_layers=all_layers)
        return [hidden[self._model.tensor(path[start:])] for path, start in zip(tree.paths, starts, strict=True)]


def _cache_bytes_per_token(model: LanguageModel) -> int:
    if model.shares_prefixes:
        values = sum(key.numel() + value.numel() for key, value in model.cache_shapes.values())
    else:  # An estimate from above: the model keeps its own cache.
        values = 2 * model.config.num_hidden_layers * model.config.hidden_size
    return values * model.dtype.itemsize
