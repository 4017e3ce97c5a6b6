"""Captures decode steps as CUDA graphs, so that a step's thousand or more kernels cost one launch."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from forkwise.samplers.embedded.decode_step import Step

logger = logging.getLogger(__name__)


class CudaGraphs:
    """A `Recorder` that captures CUDA graphs. They share a memory pool, so read one's output before running another."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        """Destroying a graph frees the cuBLAS workspace of the stream that captured it. So no other live graph may have
        used `stream`, and a sampler keeps one stream for all its engines: torch hands out only 32, in turn.
        """
        self._stream = stream
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        try:
            return self.capture(step)
        except RuntimeError as error:  # The trial at load time covers only small batches.
            logger.warning("Decode steps of one size run without a CUDA graph: %s", str(error).partition("\n")[0])
            return step

    def capture(self, step: Step) -> Step:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            step()  # Kernels are compiled and workspaces allocated at first use, which a capture forbids.
            self._stream.synchronize()
            # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, for every bucket.
            # The mode is "thread_local" because rewards may be using the GPU from other threads.
            graph.capture_begin(pool=self._memory, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        main.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def without_syncs(step: Step) -> Step:
    """A `Recorder` that only checks that a step never syncs. A real capture that fails can't be undone cleanly."""
    step()
    with _syncs_raise():
        step()
    return step


@contextlib.contextmanager
def _syncs_raise() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
