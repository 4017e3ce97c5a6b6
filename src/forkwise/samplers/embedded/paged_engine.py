"""Continuous batching over the paged KV cache: admission, preemption and pinning."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from forkwise import metrics
from forkwise.models.chat import ChatFormat
from forkwise.models.language_model import LanguageModel
from forkwise.samplers.base import Pin
from forkwise.samplers.embedded import kv_pool
from forkwise.samplers.embedded.batch import RequestState, widened
from forkwise.samplers.embedded.decode_step import DecodeStep, Recorder
from forkwise.samplers.embedded.engine import Engine, Limits, Results
from forkwise.samplers.embedded.kv_pool import KVPool
from forkwise.samplers.embedded.paged_attention import PagedAttention
from forkwise.samplers.embedded.pages import Page, PageAllocator
from forkwise.samplers.embedded.prefill import Allocation, prefill
from forkwise.trajectories import Tokens

_MAX_PREFILL_CHUNKS = 8
"""Limits a prefill's tree, which bounds the cached keys that it gathers and the hidden states that it keeps."""
_MAX_PINNED_FRACTION = 0.5
"""When pages run out, pins may keep this much of the pool. Past that, a second prefill beats decoding so few rows."""


def longest_sequence(cache_tokens: int) -> int:
    """Returns the most tokens that one sequence can have. It may need one more page than it fills, to copy from."""
    return (cache_tokens // kv_pool.PAGE_SIZE - 1) * kv_pool.PAGE_SIZE


class PagedEngine(Engine):
    def __init__(
        self,
        model: LanguageModel,
        chat: ChatFormat,
        limits: Limits,
        attention: type[PagedAttention] = PagedAttention,
        record: Recorder | None = None,
    ) -> None:
        self._pool = KVPool(model, limits.cache_tokens)
        self._decode = DecodeStep(model, self._pool, attention, record)
        super().__init__(model, chat, limits, longest_sequence(limits.cache_tokens))

    def reset(self) -> None:
        """The pool's tensors and the captured graphs stay."""
        super().reset()
        self._pool.reset()
        self._allocator = PageAllocator(self._pool.capacity, self._pool.page_size)
        self._pages: dict[int, list[Page]] = {}
        """The pages of each running row."""
        self._table = np.zeros((self._limits.rows, 0), dtype=np.int32)
        """The page table: each row's page indices, padded with zeros."""
        self._pinned: list[tuple[Pin, list[Page]]] = []

    def step(self) -> Results:
        # Reads go first: they are quick, free their pages at once, and forks are waiting for their scores.
        if self._reads and (results := self._read()):
            return results
        self._extend_rows()
        while not self._reads and self._admit():
            pass
        return self._decode_once() if len(self._batch) else {}

    def _read(self) -> Results:
        requests = self._next_reads()
        if not (allocations := self._allocate_many(request.tokens[:-1] for request in requests)):
            return {}
        requests = requests[: len(allocations)]
        hidden = self._prefill(allocations, [request.start - 1 for request in requests], requests[0].measure.all_layers)
        for allocation in allocations:
            self._allocator.release(allocation.pages)
        return self._finish_reads(requests, hidden)

    def _admit(self) -> bool:
        """Admits waiting requests while there are rows and pages for their current tokens. Returns whether any were."""
        waiting = itertools.islice(self._generations, self._batch.capacity - len(self._batch))
        if not (allocations := self._allocate_many(state.tokens[:-1] for state in waiting)):
            return False
        self._prefill(allocations)
        self._decode.forget_plan()
        for allocation in allocations:
            state = self._generations.popleft()
            max_length = len(state.request.prefix) + state.request.sampling.max_tokens
            self._table = widened(self._table, max_length // self._pool.page_size + 1)
            row = self._batch.add(state)
            self._pages[row] = allocation.pages
            self._table[row, : len(allocation.pages)] = [page.index for page in allocation.pages]
        return True

    def _decode_once(self) -> Results:
        batch = self._batch
        metrics.count("decode_steps")
        metrics.count("tokens_decoded", len(batch))
        self._pool.prepare(self._allocator.highest)
        results: Results = {}
        for row in batch.append(self._decode(batch.inputs(), self._table[batch.rows])).tolist():
            state, pages = self._remove(row)
            if pin := state.request.pin:
                self._pinned.append((pin, pages))
            else:
                self._allocator.release(pages)
            results[state.request_id] = state.completion()
        return results

    def _extend_rows(self) -> None:
        """Allocates a page for each row whose last page is full. If none is available, preempts the newest row."""
        rows = self._batch.rows
        for row in rows[self._table[rows, self._batch.positions[rows] // self._pool.page_size] == 0].tolist():
            while row in self._pages and not self._make_room(1):
                self._preempt(int(self._batch.rows[-1]))
            if row in self._pages:
                page = self._allocator.allocate()
                self._table[row, len(self._pages[row])] = page.index
                self._pages[row].append(page)

    def _preempt(self, row: int) -> None:
        """Requeues a row. Its pages stay cached until evicted, so it later prefills only the tokens that it lost."""
        metrics.count("preemptions")
        state, pages = self._remove(row)
        self._allocator.release(pages)
        self._generations.appendleft(state)

    def _remove(self, row: int) -> tuple[RequestState, list[Page]]:
        state, pages = self._batch.remove(row), self._pages.pop(row)
        self._table[row] = 0
        self._decode.forget_plan()
        self._allocator.register(state.tokens[:-1], pages)
        return state, pages

    def _allocate_many(self, sequences: Iterable[Tokens]) -> list[Allocation]:
        """Allocates pages for as many of the leading sequences as fit in the pool and in one prefill."""
        allocations: list[Allocation] = []
        in_prefill: set[Page] = set()
        for tokens in sequences:
            if not (allocation := self._allocate(tokens, others=len(self._batch) + len(allocations))):
                break
            allocations.append(allocation)
            in_prefill.update(allocation.pages)
            if len(in_prefill) * self._pool.page_size >= _MAX_PREFILL_CHUNKS * self._limits.max_batched_tokens:
                break
        return allocations

    def _allocate(self, tokens: Tokens, others: int) -> Allocation | None:
        """Allocates pages for these tokens and the next one, or returns None if too few are available.

        It leaves one page available for each of `others` sequences, so that they can grow.
        """
        allocator, size = self._allocator, self._pool.page_size
        cached_pages, cached = allocator.match(tokens)
        allocator.hold(cached_pages)
        count = len(tokens) // size + 1 - cached // size
        if not self._make_room(count + others, at_any_cost=not others):
            allocator.release(cached_pages)
            return None
        pages = cached_pages[: cached // size] + [allocator.allocate() for _ in range(count)]
        allocator.register(tokens, pages)
        return Allocation(tokens, pages, cached_pages, cached)

    def _prefill(
        self, allocations: Sequence[Allocation], states_from: Sequence[int] = (), all_layers: bool = False
    ) -> Tensor:
        self._pool.prepare(self._allocator.highest)
        hidden = prefill(self._model, self._pool, allocations, self._limits.max_batched_tokens, states_from, all_layers)
        for allocation in allocations:  # Release the partial page that each one copied from.
            self._allocator.release(allocation.cached_pages[allocation.cached // self._pool.page_size :])
        return hidden

    def _make_room(self, count: int, at_any_cost: bool = False) -> bool:
        """Unpins pages until `count` are available, and returns whether they are. `at_any_cost` may drop every pin."""
        allocator = self._allocator
        if allocator.available >= count:
            return True
        for pin, pages in self._pinned:
            if pin.released:
                allocator.release(pages)
        self._pinned = [(pin, pages) for pin, pages in self._pinned if not pin.released]
        max_pinned = 0 if at_any_cost else _MAX_PINNED_FRACTION * allocator.capacity
        while allocator.available < count and sum(len(pages) for _, pages in self._pinned) > max_pinned:
            allocator.release(self._pinned.pop()[1])
        return allocator.available >= count
