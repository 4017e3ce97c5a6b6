"""The processes of one job under torchrun. A lone process is the same code with one peer.

All peers must make the same calls here, in the same order.
"""

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from forkwise import metrics
from forkwise.errors import UserError
from forkwise.scheduling import gather, run

T = TypeVar("T")
Item = TypeVar("Item")


def size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Connects the peers for the length of a job."""
    yield


def share(value: T) -> list[T]:
    """Every peer's value, by rank."""
    if size() == 1:
        return [value]
    import torch.distributed

    values: list[Any] = [None] * size()
    torch.distributed.all_gather_object(values, value)
    return values


def on_each(function: Callable[[], T]) -> list[T]:
    """Every peer's result, by rank. One peer's UserError is raised on all, so that none is left waiting."""
    outcome: T | UserError
    try:
        outcome = function()
    except UserError as error:
        outcome = error
    results = []
    for shared in share(outcome):
        if isinstance(shared, UserError):
            raise shared
        results.append(shared)
    return results


def on_leader(function: Callable[[], T]) -> T:
    """Runs on the first peer alone, such as to write a file. All wait, and get its result."""
    results: list[Any] = on_each(function if rank() == 0 else lambda: None)
    return results[0]


def spread(function: Callable[[Item], Awaitable[T]], items: Sequence[Item]) -> list[T]:
    """Runs a coroutine for each item, all at once, in equal shares. Every peer gets all results and metrics."""

    def run_share() -> tuple[list[T], metrics.Tally]:
        with metrics.collect() as tally:
            return run(gather(map(function, items[rank() :: size()]))), tally

    results: list[Any] = [None] * len(items)
    for peer, (own, tally) in enumerate(on_each(run_share)):
        results[peer :: size()] = own
        metrics.absorb(tally)
    return results
