"""Measures and limits a device's memory, and explains out-of-memory errors."""

import contextlib
import re
from collections.abc import Iterator

import torch

from forkwise.errors import UserError

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|Invalid buffer size")
"""Only CUDA's allocator raises `OutOfMemoryError`. The other cases must be recognised by their message."""
_BASELINES = {"cuda": 1e9, "cpu": 0.5e9}
"""Allowances for what a process holds besides tensors: CUDA's context and workspaces, or Python and its libraries."""


def baseline_bytes(device_type: str) -> float:
    return _BASELINES.get(device_type, 0)


def total_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.get_device_module(device).mem_get_info(device)[1]


def free_bytes(device: torch.device, limit: float | None = None) -> float:
    """Returns an accelerator's free memory, after emptying torch's cache. This process may use `limit` in all."""
    empty_cache(device)
    free: float
    if device.type == "mps":
        held = torch.mps.driver_allocated_memory()
        free = total_bytes(device) - held
    else:
        module = torch.get_device_module(device)
        held, free = module.memory_reserved(device), module.mem_get_info(device)[0]
    if limit:
        free = min(free, limit - baseline_bytes(device.type) - held)
    if device.type == "cuda":  # A model that a part loads doesn't know the job's limit, but the allocator does.
        free = min(free, torch.cuda.get_per_process_memory_fraction(device) * total_bytes(device) - held)
    return max(0, free)


@contextlib.contextmanager
def limited(device: torch.device, limit: float | None) -> Iterator[None]:
    """Has CUDA's allocator stay within `limit`. Otherwise it would keep caching until the whole device is full."""
    if device.type != "cuda" or not limit:
        yield
        return
    previous = torch.cuda.get_per_process_memory_fraction(device)
    fraction = max(0, limit - baseline_bytes("cuda")) / total_bytes(device)
    torch.cuda.set_per_process_memory_fraction(min(fraction, previous), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(previous, device)


def empty_cache(device: torch.device) -> None:
    """Releases the unused memory that torch's allocator has cached on an accelerator."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


@contextlib.contextmanager
def explaining_out_of_memory(doing: str, advice: str) -> Iterator[None]:
    """Turns an out-of-memory error into a UserError that says what was running and what to change."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError(f"Ran out of memory while {doing}. {advice}") from error
        raise
