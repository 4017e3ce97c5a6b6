"""Registers forkwise's attention with transformers, so that unmodified model code calls it.

Shapes: B batch, H query heads, G key-value heads, Q queries, D head size, Dv a value's size.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "forkwise"


class Unshareable(Exception):
    """The model can't share prefixes, because attention over a tree would give it wrong results."""


class Layer(NamedTuple):
    """The calling attention layer and its settings."""

    module: nn.Module
    scale: float
    window: int | None
    softcap: float | None
    """A scaled score s becomes softcap * tanh(s / softcap)."""
    sinks: Tensor | None
    """Attention sinks [H]: one extra logit for each head, which adds only to the softmax's denominator."""


class Attention(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes the new tokens' query [B, H, Q, D], key [B, G, Q, D] and value [B, G, Q, Dv]. Returns [B, H, Q, Dv]."""


@torch.compiler.disable  # A fused layer is compiled around its attention, which has kernels of its own.
def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if "forkwise_attention" not in kwargs or attention_mask is not None:
        raise Unshareable("its layers build their own attention masks")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(module, scale, kwargs.get("sliding_window"), kwargs.get("softcap"), kwargs.get("s_aux"))
    return kwargs["forkwise_attention"](layer, query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
