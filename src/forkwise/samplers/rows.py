"""The batch that is being decoded. Shapes: R rows, V vocabulary."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from forkwise.models.attention import Layer
from forkwise.models.language_model import LanguageModel
from forkwise.models.tree import pack
from forkwise.samplers.prefix_cache import PrefixCache
from forkwise.samplers.row_memory import CpuRowMemory, RowMemory
from forkwise.trajectories import Tokens


class Rows(Protocol):
    def room(self, running: int) -> int:
        """How many more responses may start, while this many run."""

    def add(self, prefixes: Sequence[Tokens]) -> None:
        """Appends rows. Each one's last token is left for the next step."""

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Appends a token to each row, and gives the next logits [R, V]."""

    def remember(self, row: int, tokens: Tokens) -> None:
        """Keeps what a row has computed, for its forks."""

    def rearrange(self, sources: Sequence[int]) -> None:
        """Row i becomes what row sources[i] was."""


class CachedRows:
    """Rows that start from the prefix cache. Each has its own copy, so that a step reads memory in order."""

    def __init__(self, cache: PrefixCache, capacity: int, longest: int) -> None:
        self._cache, self._model, self._capacity, self._longest = cache, cache.model, capacity, longest
        memory = CpuRowMemory if cache.model.device.type == "cpu" else RowMemory
        self._memories = {
            module: memory(*(each.new_zeros(capacity, len(each), 0, each.shape[-1]) for each in store))
            for module, store in cache.stores.items()
        }
        self._lengths, self._width = np.empty(0, dtype=np.int64), 0

    def room(self, running: int) -> int:
        free = self._capacity - running
        return free if 4 * free >= self._capacity else 0  # A prefill for each finished row would be slow.

    def add(self, prefixes: Sequence[Tokens]) -> None:
        known = [prefix[:-1] for prefix in prefixes]
        first = len(self._lengths)
        self._lengths = np.append(self._lengths, [len(each) for each in known])
        self._make_room()
        for indices in pack(known, self._cache.capacity):
            lengths = [len(known[index]) for index in indices]
            slots, _ = self._cache.fill([known[index] for index in indices], starts=lengths)
            rows = self._model.tensor(first + np.repeat(indices, lengths))
            positions = self._model.tensor(np.concatenate([np.arange(length) for length in lengths]))
            sources = self._model.tensor(np.concatenate(slots))
            for buffer, store in self._pairs():
                buffer[rows, :, positions] = store.index_select(1, sources).transpose(0, 1)

    def step(self, tokens: Sequence[int]) -> Tensor:
        self._make_room()
        model, width = self._model, self._width
        positions, rows = model.tensor(self._lengths), model.tensor(np.arange(len(tokens)))
        distances = (positions[:, None] - model.tensor(np.arange(width)))[:, None, None]

        @functools.cache
        def bias(window: int | None) -> Tensor:
            hidden = (distances < 0) | (distances >= (window or width))
            return torch.zeros_like(hidden, dtype=model.dtype).masked_fill_(hidden, -torch.inf)

        def attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            memory = self._memories[layer.module]
            memory.keys[rows, :, positions], memory.values[rows, :, positions] = key[:, :, 0], value[:, :, 0]
            # The heads that share keys go in as one head's queries, so that the keys are read once.
            folded = query.reshape(*key.shape[:2], -1, key.shape[-1])
            return memory.attend(folded, bias(layer.window), layer.scale).reshape(*query.shape[:3], -1)

        hidden = model.decode(model.tensor(tokens)[:, None], positions[:, None], attention)
        self._lengths = self._lengths + 1
        return model.logits(hidden[:, 0])

    def remember(self, row: int, tokens: Tokens) -> None:
        slots = self._model.tensor(self._cache.claim(tokens))
        for buffer, store in self._pairs():
            store.index_copy_(1, slots, buffer[row, :, len(tokens) - len(slots) : len(tokens)])

    def rearrange(self, sources: Sequence[int]) -> None:
        self._lengths = self._lengths[list(sources)]
        if moves := [(row, source) for row, source in enumerate(sources) if row != source]:
            rows, origins = self._model.tensor(moves).unbind(1)
            for memory in self._memories.values():
                for buffer in memory.contiguous:
                    buffer.index_copy_(0, rows, buffer.index_select(0, origins))

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and its values: the rows', and the prefix cache's."""
        return [
            pair
            for module, memory in self._memories.items()
            for pair in zip((memory.keys, memory.values), self._cache.stores[module], strict=True)
        ]

    def _make_room(self) -> None:
        if (needed := int(self._lengths.max()) + 1) > self._width:
            self._width = min(self._longest, needed * 9 // 8 + 24)
            for memory in self._memories.values():
                memory.grow(self._width)


class PaddedRows:
    """For a model that can't share prefixes: its own cache, over rows that are padded on the left."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model, self._capacity = model, capacity
        self._cache: Any = None
        accepted = inspect.signature(model.base.base_model.forward).parameters
        # transformers is renaming it, and would ignore a name that it no longer knows.
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        self._pending = self._mask = torch.empty(0)

    def room(self, running: int) -> int:
        return 0 if running else self._capacity

    def add(self, prefixes: Sequence[Tokens]) -> None:
        width = max(map(len, prefixes))
        padded = self._model.tensor([(-1,) * (width - len(prefix)) + prefix for prefix in prefixes])[:, :-1]
        self._cache, self._pending, self._mask = None, padded.clamp(min=0), (padded >= 0).long()

    def step(self, tokens: Sequence[int]) -> Tensor:
        new = self._model.tensor(tokens)[:, None]
        inputs = new if self._cache is not None else torch.cat([self._pending, new], dim=1)
        self._mask = torch.cat([self._mask, torch.ones_like(new)], dim=1)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        arguments = {"attention_mask": self._mask, "position_ids": positions, self._cache_name: self._cache}
        output = self._model.base.base_model(inputs, use_cache=True, **arguments)
        self._cache = output[self._cache_name]
        return self._model.logits(output.last_hidden_state[:, -1])

    def remember(self, row: int, tokens: Tokens) -> None:
        pass

    def rearrange(self, sources: Sequence[int]) -> None:
        if sources and list(sources) != list(range(len(self._mask))):
            self._cache.reorder_cache(self._model.tensor(sources))
            self._mask = self._mask[self._model.tensor(sources)]
