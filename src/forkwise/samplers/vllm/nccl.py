"""Rank 0 of a NCCL group with vLLM's workers, through NCCL's C interface.

torch.distributed can't join their group, and `torch.cuda.nccl` can't abort a broadcast that nobody receives.
"""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from forkwise.errors import UserError

_UINT8, _FLOAT32, _SUM, _ROOT = 1, 7, 0, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def load_library() -> Any:
    """Returns the NCCL that torch has already loaded."""
    return ctypes.CDLL("libnccl.so.2")


def check_peer(peer: object, version: str | None) -> None:
    """Raises a UserError if a peer is known to have another version of NCCL.

    NCCL compares versions only after the ranks have exchanged a struct whose size depends on the version. So joining
    such a peer may hang rather than fail.
    """
    code = ctypes.c_int()
    load_library().ncclGetVersion(byref(code))
    ours = f"{code.value // 10_000}.{code.value // 100 % 100}.{code.value % 100}"
    if version and version != ours:
        raise UserError(
            f"{peer} has NCCL {version} and this job has {ours}, but NCCL connects only equal versions. "
            "To use it, install both in one environment: run `pip install '.[vllm]'` in forkwise."
        )


class Communicator:
    def __init__(self, device: torch.device) -> None:
        self._library, self._device = load_library(), device
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._id, self._handle = _UniqueId(), c_void_p()
        self._stream = torch.cuda.Stream(device)  # Its own, so that a stuck broadcast blocks no other work.
        self._call("ncclGetUniqueId", byref(self._id))

    @property
    def unique_id(self) -> bytes:
        return bytes(self._id)

    def join(self, world_size: int) -> None:
        """Waits for the workers, and answers the one-element all-reduce with which each warms up."""
        with torch.cuda.device(self._device):
            self._call("ncclCommInitRank", byref(self._handle), world_size, self._id, _ROOT)
            self._run("ncclAllReduce", [(torch.zeros(1, device=self._device), 1)], _FLOAT32, _SUM)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Sends contiguous tensors, and waits until they have gone. NCCL broadcasts any dtype as bytes."""
        with torch.cuda.device(self._device):
            self._run("ncclBroadcast", [(each, each.nbytes) for each in tensors], _UINT8, _ROOT)

    def abort(self) -> None:
        """Frees the communicator, and ends any collective that is stuck."""
        if self._handle:
            with torch.cuda.device(self._device):
                self._library.ncclCommAbort(self._handle)

    def _run(self, collective: str, buffers: Sequence[tuple[Tensor, int]], dtype: int, op_or_root: int) -> None:
        torch.cuda.synchronize(self._device)
        stream = c_void_p(self._stream.cuda_stream)
        for tensor, count in buffers:
            address = c_void_p(tensor.data_ptr())
            self._call(collective, address, address, c_size_t(count), dtype, op_or_root, self._handle, stream)
        self._stream.synchronize()

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            cause = self._library.ncclGetErrorString(code).decode()
            raise UserError(f"{function} failed: {cause}. Set NCCL_DEBUG=WARN to see more.")
