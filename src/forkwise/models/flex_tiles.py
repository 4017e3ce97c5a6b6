"""Chooses the tiles of FlexAttention's CUDA kernels, so that they fit the card's shared memory.

torch chooses by the card's generation alone, which gives an RTX 4090 the tiles of an A100 in 61% of the memory.

A kernel keeps one tile of tokens, and streams tiles of the others past it through a pipeline of buffers. The forward
pass keeps queries, and streams keys and values. The backward pass does that too, and then the reverse.
"""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    generation: int
    """The major compute capability."""
    shared_memory: int
    """The most bytes that one block of threads can have."""

    @property
    def has_async_products(self) -> bool:
        """Hopper's and data-centre Blackwell's tensor cores read their operands straight from shared memory."""
        return 9 <= self.generation <= 11


class Tiles(NamedTuple):
    kept: int
    streamed: int
    stages: int
    warps: int = 4


_SMALLER = (Tiles(64, 32, 3), Tiles(64, 32, 2), Tiles(32, 32, 2), Tiles(32, 16, 2), Tiles(16, 16, 2), Tiles(16, 16, 1))
"""What to try, in order, when the preferred tiles don't fit."""
_SCRATCH_BYTES = 2048
"""For moving results between warps."""
_BARRIER_BYTES = 256
"""For waiting on the tensor cores."""


@functools.cache
def tile_options(card: Card, dtype: torch.dtype, key_size: int, value_size: int) -> dict[str, int]:
    """Returns `flex_attention`'s kernel options. Raises a ValueError if even the smallest tiles don't fit."""
    widths = _padded(key_size), _padded(value_size)

    def first_that_fits(preferred: Tiles, backward: bool) -> Tiles:
        smaller = [each for each in _SMALLER if each.kept <= preferred.kept and each.streamed <= preferred.streamed]
        for tiles in (preferred, *smaller):
            if _shared_bytes(card, tiles, dtype, widths, backward) <= card.shared_memory:
                return tiles
        raise ValueError(
            f"heads of {key_size} in {dtype} don't fit this card's {card.shared_memory:,} bytes of shared memory"
        )

    forward = first_that_fits(_preferred_forward(card, dtype, max(widths)), backward=False)
    backward = first_that_fits(_preferred_backward(card, dtype, max(widths)), backward=True)
    return {
        "fwd_BLOCK_M": forward.kept,
        "fwd_BLOCK_N": forward.streamed,
        "fwd_num_stages": forward.stages,
        "fwd_num_warps": forward.warps,
        "bwd_BLOCK_M2": backward.kept,  # For the queries' gradient.
        "bwd_BLOCK_N2": backward.streamed,
        "bwd_BLOCK_N1": backward.kept,  # For the keys' and the values'.
        "bwd_BLOCK_M1": backward.streamed,
        "bwd_num_stages": backward.stages,
        "bwd_num_warps": backward.warps,
    }


def _padded(size: int) -> int:
    """The kernels pad a head to a power of two."""
    return 1 << (size - 1).bit_length()


def _preferred_forward(card: Card, dtype: torch.dtype, width: int) -> Tiles:
    """Wider heads get smaller tiles, since the output adds up in registers. In bf16 they are near torch's own."""
    if dtype == torch.float32:
        return Tiles(32, 32, 3) if width <= 128 else Tiles(16, 16, 2)
    if width <= 64:
        return Tiles(128, 128, 3) if card.has_async_products else Tiles(128, 64, 3)
    if width == 128:
        return Tiles(128, 64, 3, warps=8)
    return Tiles(64, 32, 3) if width == 256 else Tiles(32, 32, 2)


def _preferred_backward(card: Card, dtype: torch.dtype, width: int) -> Tiles:
    if dtype == torch.float32 or width > 256:
        return Tiles(16, 16, 1)
    if card.has_async_products:
        return Tiles(128, 64, 3, warps=8) if width <= 128 else Tiles(64, 64, 2)
    return Tiles(64, 64, 2) if width <= 128 else Tiles(32, 32, 2)  # Larger ones spill kilobytes of registers.


def _shared_bytes(card: Card, tiles: Tiles, dtype: torch.dtype, widths: tuple[int, int], backward: bool) -> int:
    """Estimates what Triton allocates, for a key and a value of these widths. It errs on the high side."""
    is_half = dtype != torch.float32
    # Forward keeps a query. Backward keeps it with the output's gradient, or a key with its value.
    kept = tiles.kept * (sum(widths) if backward else widths[0]) * dtype.itemsize

    # A streamed token also brings two numbers for the mask and, in the backward pass, two for the softmax.
    token = sum(widths) * dtype.itemsize + (16 if backward else 8)
    if is_half and card.has_async_products:
        buffers = tiles.stages + 1 if backward and card.generation > 9 else tiles.stages
        barriers = _BARRIER_BYTES
    else:
        buffers, barriers = max(1, tiles.stages - 1), 0

    # Scores stay in registers only if each warp has whole rows of them, which Triton arranges for a tall tile.
    # Otherwise they pass through shared memory, with a sum for each row.
    scores = 0 if is_half and tiles.kept >= max(widths) else tiles.kept * (tiles.streamed * dtype.itemsize + 4)
    if backward:
        scores *= 2  # And their gradient.
    return kept + buffers * tiles.streamed * token + max(scores, _SCRATCH_BYTES) + barriers
