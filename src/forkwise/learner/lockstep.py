"""Makes all ranks run out of memory together, so that they can repeat a mini-batch together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from forkwise.errors import UserError
from forkwise.models.memory import is_out_of_memory
from forkwise.models.torch_private import before_fsdp_collectives

T = TypeVar("T")


class _AnotherRankFailed(torch.OutOfMemoryError):
    pass


class Lockstep:
    """A rank that fails in the middle of a pass would leave the others waiting in FSDP's next collective.

    So the ranks vote before each collective. The vote is between the hosts, and waits for no device.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model: Any = model
        self._group = torch.distributed.new_group(backend="gloo")
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                before_fsdp_collectives(unit, self.check)

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Returns the work's result on every rank, or raises an out-of-memory error on every rank."""
        try:
            result = work(*arguments)
            self.check()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not isinstance(error, _AnotherRankFailed):
                self._any_failed(True)
            if not hasattr(self._model, "reset_iter_state"):
                raise UserError(
                    f"Ran out of memory while training, and FSDP in torch {torch.__version__} can't repeat a pass. "
                    "Upgrade torch, or set memory.device_gb to less than the device has."
                ) from error
            self._model.zero_grad()  # The gathered weights keep their gradients through a reset.
            self._model.reset_iter_state()
            raise
        return result

    def check(self) -> None:
        """Raises if another rank has run out of memory. Inside `run`, call it before every other collective."""
        if self._any_failed(False):
            raise _AnotherRankFailed("Another rank ran out of memory.")

    def _any_failed(self, has_failed: bool) -> bool:
        votes = torch.tensor([int(has_failed)])
        torch.distributed.all_reduce(votes, group=self._group)
        return bool(votes)
