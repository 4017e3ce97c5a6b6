"""Measures the memory of real code by running it on fake tensors, which have shapes and no values."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from forkwise.models.attention import Attention, Layer
from forkwise.models.copying import copy_modules
from forkwise.models.language_model import LanguageModel
from forkwise.models.sharing import start_sharing
from forkwise.models.torch_private import FakeTensor, FakeTensorMode, TorchDispatchMode, tree_leaves
from forkwise.models.tree import TreeMask

FAKE_TENSORS = FakeTensorMode(allow_non_fake_inputs=True)
"""Inside this context, new tensors are fake."""
_FUSED_SDPA = "forkwise_fused_sdpa"


class OverLimit(Exception):
    """The code needs more than the limit, so there is no need to trace the rest of it."""


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of the tensors that are allocated inside the block, for as long as they live."""

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._limit = limit

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_fake = any(isinstance(each, FakeTensor) for each in inputs)
        function = _WITHOUT_VALUES.get(operator.overloadpacket, operator) if is_fake else operator
        result = function(*args, **kwargs or {})
        known = {id(each.untyped_storage()) for each in inputs}  # A view, or an operation in place, allocates nothing.
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if id(storage) not in known:
                known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        if self.peak > self._limit:
            raise OverLimit
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor, *_: Any, **__: Any) -> Tensor:
    """The experts' product, whose shape doesn't depend on the routing. On fake tensors, torch takes only bf16."""
    experts = [len(offs)] if right.ndim == 2 else []
    return left.new_empty(*experts, len(left), right.shape[-1])


_WITHOUT_VALUES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._grouped_mm: _grouped_product,
    torch.ops.aten._local_scalar_dense: lambda _: 0,  # Such as whether RoPE must be rescaled.
}


def traceable(skeleton: LanguageModel) -> LanguageModel:
    """Returns a copy of a model on the meta device with fake weights, and with attention that only allocates.

    Some layers refuse to run on the meta device itself. The copy shares prefixes if the model's structure allows.
    """

    def fake(weight: Tensor) -> Tensor:
        with FAKE_TENSORS:
            return torch.empty(weight.shape, dtype=weight.dtype)

    skeleton = LanguageModel(copy_modules(skeleton.network, fake))
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):  # They are small, and fake ones couldn't be copied.
            setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    try:
        with FAKE_TENSORS, LiveTensors():
            start_sharing(skeleton)
    except Exception:  # As in the trial at load, any failure means no sharing.
        skeleton.stop_sharing()
        if skeleton.config._attn_implementation == "sdpa" and skeleton.decoder.is_backend_compatible():
            skeleton.decoder.set_attn_implementation(_FUSED_SDPA)
    skeleton.tree_attention = _tree_attention
    return skeleton


class _FusedAttention(torch.autograd.Function):
    """Keeps what a fused kernel keeps, which is no attention weights."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(each) for each in ctx.saved_tensors[:3])


def _tree_attention(mask: TreeMask, device: torch.device) -> Attention:
    def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _FusedAttention.apply(query, key.contiguous(), value.contiguous())

    return attend


def _sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    return _FusedAttention.apply(query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(_FUSED_SDPA, _sdpa)
