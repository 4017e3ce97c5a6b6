"""Attention over a prefix tree in one kernel: torch's FlexAttention, compiled for CUDA.

Sequence lengths change with every forward pass, and must never trigger a recompilation. So they are symbolic from the
first call, every input is padded to whole blocks in one memory layout, and the sliding window is passed as a tensor.
Only a new head shape, scale, soft cap or autograd mode compiles again.

Shapes: H query heads, G key-value heads, Q queries, K keys, D head size, Dv value size.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from forkwise.models.attention import Layer
from forkwise.models.compiling import compiling_for_all_lengths
from forkwise.models.flex_tiles import Card, tile_options
from forkwise.models.torch_private import mark_dynamic
from forkwise.models.transfer import upload
from forkwise.models.tree import TreeMask

_BLOCK_SIZE = 128
_MIN_BLOCKS = 2
"""torch would recompile for a dimension of size 1."""


class Plan(NamedTuple):
    """A `TreeMask` for one sliding window size, padded to whole blocks and moved to the device."""

    queries: Tensor
    floors: Tensor
    """[Q]: the sliding window's lower bound. A query sees only positions greater than this."""
    ends: Tensor
    positions: Tensor
    tables: dict[str, Any]
    """`BlockMask`'s counts and indices: the partial and the full blocks of each row, and of each column."""


class FlexTreeAttention:
    """Each query attends to its own branch. Blocks of other branches are skipped, and full ones are not masked."""

    def __init__(self, mask: TreeMask, device: torch.device) -> None:
        self._mask, self._device = mask, device
        self._plans: dict[int | None, Plan] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes query [1, H, Q, D], key [1, G, K, D] and value [1, G, K, Dv]. Returns [1, H, Q, Dv]."""
        if layer.window not in self._plans:
            self._plans[layer.window] = _plan(self._mask, layer.window, self._device)
        plan, count = self._plans[layer.window], query.shape[2]
        inputs = [_padded(each) for each in (query, key, value)]
        # Skips the kernels' bounds checks. torch can't infer that a symbolic length is a multiple of the block size.
        options: dict[str, Any] = {"IS_DIVISIBLE": True}
        if card := _card(self._device):
            options |= tile_options(card, query.dtype, key.shape[-1], value.shape[-1])
        with compiling_for_all_lengths():
            output, lse = _compiled()(*inputs, plan, layer.scale, layer.softcap, layer.sinks is not None, options)
        output = output[:, :, :count]
        if layer.sinks is None:
            return output
        # A sink adds to the softmax's denominator, which leaves the keys this fraction of the attention weight.
        share = (lse[:, :, :count] - layer.sinks[:, None]).sigmoid()
        return (output * share[..., None]).to(output.dtype)


def _card(device: torch.device) -> Card | None:
    """Describes an NVIDIA GPU. Any other device keeps torch's own tiles."""
    if device.type != "cuda" or torch.version.hip:
        return None
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack the limit.
    return Card(properties.major, properties.shared_memory_per_block_optin)


def _plan(mask: TreeMask, window: int | None, device: torch.device) -> Plan:
    """Classifies pairs of blocks as empty, partial or full from their minima and maxima, with no [Q, K] mask."""
    # Padding repeats the last query, and comes after the last key, where no query sees it.
    queries, ends, positions = (np.pad(each, (0, _padding(len(each))), mode="edge") for each in mask)
    floors = positions[queries] - window if window else np.full_like(queries, -1)

    query, floor = (each.reshape(-1, 1, _BLOCK_SIZE) for each in (queries, floors))
    key, end, position = (each.reshape(1, -1, _BLOCK_SIZE) for each in (np.arange(len(ends)), ends, positions))
    some = (key.min(-1) <= query.max(-1)) & (query.min(-1) < end.max(-1)) & (floor.min(-1) < position.max(-1))
    full = (key.max(-1) <= query.min(-1)) & (query.max(-1) < end.min(-1)) & (floor.max(-1) < position.min(-1))
    partial = some & ~full

    def tensor(values: np.ndarray) -> Tensor:
        return _with_dynamic_dims(upload(values.astype(np.int32, order="C"), device), *range(values.ndim)[-2:])

    tables = {}
    for name, blocks in {"kv": partial, "full_kv": full, "q": partial.T, "full_q": full.T}.items():
        blocks = blocks[None, None]  # One batch, and the same for every head.
        tables[f"{name}_num_blocks"] = tensor(blocks.sum(-1))
        tables[f"{name}_indices"] = tensor(np.argsort(~blocks, kind="stable"))
    return Plan(tensor(queries), tensor(floors), tensor(ends), tensor(positions), tables)


def _padding(length: int) -> int:
    return max(-length % _BLOCK_SIZE, _MIN_BLOCKS * _BLOCK_SIZE - length)


def _padded(heads: Tensor) -> Tensor:
    """Pads to whole blocks. It always makes a contiguous copy, since other strides would trigger a recompilation."""
    batch, count, length, size = heads.shape
    padded = heads.new_zeros(batch, count, length + _padding(length), size)
    padded[:, :, :length] = heads
    return _with_dynamic_dims(padded, 2)


def _with_dynamic_dims(tensor: Tensor, *dims: int) -> Tensor:
    mark_dynamic(tensor, dims)
    return tensor


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: Plan,
    scale: float,
    softcap: float | None,
    with_lse: bool,
    options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and, if `with_lse`, the log-sum-exp of each query's scores [1, H, Q]."""
    if not torch.compiler.is_compiling():
        raise RuntimeError(
            "torch.compile is turned off, and without it FlexAttention materialises the whole score matrix."
        )
    queries, floors, ends, positions, tables = plan

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= queries[q]) & (queries[q] < ends[k]) & (floors[q] < positions[k])

    def capped(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (score / softcap).tanh() * softcap if softcap else score

    lengths = query.shape[2], key.shape[2]
    blocks = BlockMask(lengths, **tables, BLOCK_SIZE=(_BLOCK_SIZE, _BLOCK_SIZE), mask_mod=sees)
    output, extras = flex_attention(
        query,
        key,
        value,
        score_mod=capped,
        block_mask=blocks,
        scale=scale,
        enable_gqa=True,
        kernel_options=options,
        return_aux=AuxRequest(lse=with_lse),
    )
    return output, extras.lse


@functools.cache
def _compiled() -> Callable[..., Any]:
    # With `fullgraph`, hitting the recompile limit raises instead of falling back to eager mode.
    return torch.compile(_attend, fullgraph=True, dynamic=False)
