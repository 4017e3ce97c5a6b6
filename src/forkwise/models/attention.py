"""Attention over a prefix tree, plugged into transformers' own model code.

Shapes: B batch, H query heads, G key-value heads, Q queries, K keys, D head size.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from forkwise.models.tree import PrefixTree
from forkwise.trajectories import Indices

IMPLEMENTATION = "forkwise"
_MOST_KEPT_KEYS = 2048
_KEY_MULTIPLE = 32
"""A CPU compiles a kernel for each shape, and is faster on whole vectors."""
_BLOCK_SIZE, _FUSED_BLOCK_SIZE = 128, 1024


class Unshareable(Exception):
    """The model does something that attention over a tree would get wrong."""


class Layer(NamedTuple):
    """The attention layer that is calling."""

    module: nn.Module
    scale: float
    window: int | None


class Block(NamedTuple):
    """Some queries, and all that any of them may see."""

    queries: slice
    keys: Tensor
    """Nodes [K]."""
    bias: Tensor | None
    """[Q, K], to hide other branches. None if there are none, and the queries are the last keys."""


class Attention(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[B, H, Q, D] and twice [B, G, Q, D], all for the new tokens, to [B, H, Q, D]."""


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if "forkwise_attention" not in kwargs or attention_mask is not None:
        raise Unshareable("its layers build their own attention masks")
    if kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None:
        raise Unshareable("its attention has a soft cap or sinks")
    layer = Layer(module, kwargs.get("scaling") or query.shape[-1] ** -0.5, kwargs.get("sliding_window"))
    return kwargs["forkwise_attention"](layer, query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


class TreeAttention:
    """Each query attends to its own branch. Queries go in blocks, and a block reads only its ancestors."""

    def __init__(self, tree: PrefixTree, nodes: Indices, device: torch.device) -> None:
        """`nodes`, in rising order, are those that run in this pass."""
        self._tree, self._nodes, self._device = tree, nodes, device
        self._fused = _is_fused(device)
        self._kept: dict[tuple[int, int | None], Block] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _BlockwiseAttention.apply(query[0], key[0].contiguous(), value[0].contiguous(), self, layer)[None]

    def blocks(self, window: int | None, dtype: torch.dtype) -> Iterator[Block]:
        size = _FUSED_BLOCK_SIZE if self._fused else _BLOCK_SIZE
        for start in range(0, len(self._nodes), size):
            block = self._kept.get((start, window)) or self._plan(slice(start, start + size), window, dtype)
            if block.bias is None or len(block.keys) <= _MOST_KEPT_KEYS:  # Wide biases would make memory quadratic.
                self._kept[start, window] = block
            yield block

    def _plan(self, rows: slice, window: int | None, dtype: torch.dtype) -> Block:
        queries, ends, positions = self._nodes[rows], self._tree.ends, self._tree.positions
        keys = np.arange(queries[-1] + 1)
        keys = keys[queries[np.searchsorted(queries, keys)] < ends[keys]]
        if window:
            keys = keys[positions[keys] > positions[queries].min() - window]

        def tensor(values: Indices) -> Tensor:
            return torch.as_tensor(values, device=self._device)

        one_branch = (queries[-1] < ends[keys]).all() and keys[-len(queries)] == queries[0]
        if self._fused and one_branch and len(keys) <= (window or len(keys)):
            return Block(rows, tensor(keys), None)
        count, keys = len(keys), np.pad(keys, (0, -len(keys) % _KEY_MULTIPLE), mode="edge")
        query, key = tensor(queries)[:, None], tensor(keys)
        hidden = (query < key) | (query >= tensor(ends[keys]))
        hidden[:, count:] = True
        if window:
            hidden |= tensor(positions[queries] - window)[:, None] >= tensor(positions[keys])
        return Block(rows, key, hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf))


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """[H, Q, D] over twice [G, K, D], with a block's bias, to [H, Q, D]."""
    heads, count, _ = query.shape
    if bias is not None and not _is_fused(query.device):
        return (_weights(_folded(query * scale, key), key, bias) @ value).view(heads, count, -1)
    key, value = (each.repeat_interleave(heads // len(each), dim=0)[None] for each in (key, value))
    mask = causal_lower_right(count, key.shape[2]) if bias is None else bias  # FlashAttention takes no bias.
    return scaled_dot_product_attention(query[None], key, value, mask, scale=scale)[0]


def _gradients(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, ...]:
    """Those of `attend`, to its query, key and value."""
    if bias is None or _is_fused(query.device):
        inputs = [each.requires_grad_() for each in (query, key, value)]
        with torch.enable_grad():
            return torch.autograd.grad(attend(query, key, value, bias, scale), inputs, upstream)
    scaled, upstream = _folded(query * scale, key), _folded(upstream, key)
    weights = _weights(scaled, key, bias)
    to_scores = torch._softmax_backward_data(upstream @ value.mT, weights, -1, weights.dtype)
    return (to_scores @ key).view(query.shape) * scale, to_scores.mT @ scaled, weights.mT @ upstream


def _folded(heads: Tensor, key: Tensor) -> Tensor:
    """The heads that share keys become one head's rows, so that the keys are read once."""
    return heads.reshape(len(key), -1, heads.shape[-1])


def _weights(folded: Tensor, key: Tensor, bias: Tensor) -> Tensor:
    scores = folded @ key.mT
    scores.view(-1, *bias.shape).add_(bias)
    return scores.softmax(-1)


def _is_fused(device: torch.device) -> bool:
    return device.type != "cpu"  # There, plain products are twice as fast as the fused kernel.


class _BlockwiseAttention(torch.autograd.Function):
    """Keeps no attention weights, and recomputes each block in the backward pass: memory is linear."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TreeAttention, layer: Layer) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.plan, ctx.layer = plan, layer
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        for rows, keys, bias in plan.blocks(layer.window, query.dtype):
            seen = key.index_select(1, keys), value.index_select(1, keys)
            output[:, rows] = attend(query[:, rows], *seen, bias, layer.scale)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value = (saved.detach() for saved in ctx.saved_tensors)
        to_query = torch.empty_like(query)
        to_key, to_value = (each.new_zeros(each.shape, dtype=torch.float32) for each in (key, value))
        for rows, keys, bias in ctx.plan.blocks(ctx.layer.window, query.dtype):
            seen = key.index_select(1, keys), value.index_select(1, keys)
            gradients = _gradients(upstream[:, rows], query[:, rows], *seen, bias, ctx.layer.scale)
            to_query[:, rows] = gradients[0]
            to_key.index_add_(1, keys, gradients[1].float())
            to_value.index_add_(1, keys, gradients[2].float())
        return to_query, to_key.to(key.dtype), to_value.to(value.dtype), None, None
