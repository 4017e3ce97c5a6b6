"""The device that an estimate is for. An accelerator need not be on this machine."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from forkwise.models.hardware import describe_device, pick_device, pick_dtype
from forkwise.models.memory import baseline_bytes, free_bytes, total_bytes
from forkwise.models.settings import ModelSettings
from forkwise.models.user_model import placement

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Device:
    type: str
    name: str
    native_dtype: torch.dtype
    """What `model.dtype = "auto"` means on it."""
    baseline: float
    """What a process holds on it besides tensors."""
    available: float | None
    """The most that one rank can use, including the baseline. None if the device is not on this machine."""
    total: float | None = None
    host: float = float("inf")
    """One rank's share of the host's memory."""

    def dtype_of(self, model: ModelSettings) -> torch.dtype:
        if model.loaded is not None:
            return placement(model)[1]
        return self.native_dtype if model.dtype == "auto" else getattr(torch, model.dtype)


def find_device(model: ModelSettings, local_ranks: int = 1) -> Device:
    """Returns the model's device, as it is before the job loads anything."""
    name, host = model.device, _host_memory() / local_ranks
    accelerator = re.fullmatch(r"(cuda|mps|xpu)(:\d+)?", name)
    if accelerator and not torch.get_device_module(kind := accelerator[1]).is_available():
        return Device(kind, f"{name} (not on this machine)", torch.bfloat16, baseline_bytes(kind), None)
    device = pick_device(name) if model.loaded is None else placement(model)[0]
    baseline = baseline_bytes(device.type)
    if device.type == "cpu":  # What is free changes from minute to minute, and must not decide whether a job starts.
        available = total = host
    else:
        # The user's own model is in use already, and the estimate counts it too.
        loaded = () if model.loaded is None else model.loaded.parameters()
        available = free_bytes(device) + sum(each.nbytes for each in loaded if each.device == device)
        total = total_bytes(device)
    return Device(device.type, describe_device(device), pick_dtype("auto", device), baseline, available, total, host)


def _host_memory() -> int:
    """psutil doesn't see a container's limit."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
        return min(total, int(_CGROUP_LIMIT.read_text()))
    return total
