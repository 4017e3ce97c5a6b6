"""Choices that depend on the machine."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from forkwise.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_PACKED_BYTES = 2 << 30


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        return torch.empty(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"model.device: can't use '{name}': {str(error).splitlines()[0]}") from error


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = torch.cpu._is_avx512_bf16_supported()  # Without these instructions, bf16 is far slower.
    return torch.bfloat16 if native else torch.float32


def keep_heap() -> None:
    """Has glibc reuse freed memory. It would give each large tensor fresh pages, and fault them all in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def bound_kernel_caches() -> None:
    """oneDNN keeps a kernel for each shape. Passes seldom repeat one, and would fill half a GB with them."""
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


class PackedLinears:
    """Copies of a model's linear weights in oneDNN's own layout, which it would otherwise build at each call.

    They serve inference on an x86 CPU, and are stale after an update. A large model is not copied.
    """

    def __init__(self, model: nn.Module) -> None:
        linears = [module for module in model.modules() if type(module) is nn.Linear]
        native = {torch.float32: torch.cpu._is_avx2_supported(), torch.bfloat16: torch.cpu._is_avx512_bf16_supported()}
        suitable = (
            torch.backends.mkldnn.is_available()
            and all(each.weight.is_cpu and native.get(each.weight.dtype) for each in linears)
            and sum(each.weight.nbytes for each in linears) <= _MOST_PACKED_BYTES
        )
        pack = torch.ops.mkldnn._reorder_linear_weight if suitable else None
        self._packed = {each: pack(each.weight.detach(), 64) for each in linears} if pack else {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        for linear, weight in self._packed.items():
            vars(linear)["forward"] = functools.partial(_packed_linear, weight, linear.bias)
        try:
            yield
        finally:
            for linear in self._packed:
                del vars(linear)["forward"]


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
