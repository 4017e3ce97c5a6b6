"""Runs many coroutines so that their model calls fall into large, repeatable batches.

The event loop lives on a helper thread. Blocking work (the model, users' plain functions) is handed back to
the thread that called `run`. So Ctrl-C, signal-based timeouts in rewards and a notebook's own loop all work.
"""

import asyncio
import contextlib
import functools
import queue
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
Request = TypeVar("Request")


class _IdleSelector(selectors.DefaultSelector):
    """An event loop polls with a timeout of 0 for as long as any coroutine can advance."""

    def __init__(self, on_idle: Callable[[], bool]) -> None:
        super().__init__()
        self._on_idle = on_idle

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(0 if timeout != 0 and self._on_idle() else timeout)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__(_IdleSelector(self._start_wave))
        self.calls_running = 0
        self.waiting: dict[Waves[Any], list[tuple[Any, asyncio.Future[Any]]]] = {}
        self.blocking_work: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self.blocking_work = queue.SimpleQueue()
        self._wave: asyncio.Task[None] | None = None

    def _start_wave(self) -> bool:
        if self.calls_running or not self.waiting:
            return False
        self._wave = self.create_task(self._serve(self.waiting))
        self.waiting = {}
        return True

    async def _serve(self, waiting: "dict[Waves[Any], list[tuple[Any, asyncio.Future[Any]]]]") -> None:
        with working():
            for waves, entries in waiting.items():
                requests, futures = zip(*entries, strict=True)
                outcome = asyncio.ensure_future(call_blocking(waves.serve, requests))
                await asyncio.wait([outcome])
                for index, future in enumerate(futures):
                    if future.done():
                        continue
                    if error := outcome.exception():
                        future.set_exception(error)
                    else:
                        future.set_result(outcome.result()[index])


_idle_loops: list[_Loop] = []
"""A loop is used again, since the connections that an async reward keeps between steps belong to it."""


class Waves(Generic[Request]):
    """Holds requests until no coroutine can advance and no outside call is running, then serves them all."""

    def __init__(self, serve: Callable[[Sequence[Request]], Sequence[Any]]) -> None:
        self.serve = serve

    async def submit(self, request: Request) -> Any:
        loop = _running_loop()
        future = loop.create_future()
        loop.waiting.setdefault(self, []).append((request, future))
        return await future


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Wraps a wait on something outside, such as a verifier, so that the next wave waits for it too."""
    loop = _running_loop()
    loop.calls_running += 1
    try:
        yield
    finally:
        loop.calls_running -= 1


async def call_blocking(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls a plain function on the thread that called `run`."""
    future: Future[T] = Future()
    with working():
        _running_loop().blocking_work.put((functools.partial(function, *args, **kwargs), future))
        return await asyncio.wrap_future(future)


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """The results of concurrent awaitables, in order."""
    return list(await asyncio.gather(*awaitables))


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end. An error or Ctrl-C cancels whatever it had started."""
    loop = _idle_loops.pop() if _idle_loops else _Loop()
    task = loop.create_task(coroutine)

    def spin() -> None:
        while not task.done():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # These stop a loop on their way up to `task`.
                loop.run_until_complete(asyncio.wait([task]))
        if task.cancelled() or task.exception():
            with asyncio.Runner(loop_factory=lambda: loop):
                pass  # Leaving a runner cancels the other tasks, and closes the loop.
        loop.blocking_work.put(None)

    thread = threading.Thread(target=spin, name="forkwise-rollouts", daemon=True)
    thread.start()
    try:
        for function, future in iter(loop.blocking_work.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except StopIteration as error:  # A future can't hold one.
                    future.set_exception(RuntimeError(repr(error)))
                except Exception as error:
                    future.set_exception(error)
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The loop has closed by itself.
            loop.call_soon_threadsafe(task.cancel)
        raise
    finally:
        thread.join()
    result = task.result()
    _idle_loops.append(loop)
    return result


def _running_loop() -> _Loop:
    return cast(_Loop, asyncio.get_running_loop())
