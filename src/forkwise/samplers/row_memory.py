"""One layer's keys and values for the rows that are being decoded, and attention over them.

Shapes: R rows, G key-value heads, Q query heads to each, T tokens, D head size.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention

from forkwise.samplers.prefix_cache import grown


class RowMemory:
    """For an accelerator's fused kernel."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values
        """[R, G, T, D]."""

    @property
    def contiguous(self) -> tuple[Tensor, Tensor]:
        """Both, as they lie in memory."""
        return self.keys, self.values

    def grow(self, width: int) -> None:
        self.keys, self.values = grown(self.keys, 2, width), grown(self.values, 2, width)

    def attend(self, queries: Tensor, bias: Tensor, scale: float) -> Tensor:
        """The first rows' queries [R, G, Q, D], with a bias [R, 1, 1, T] that is as wide as the memory."""
        keys, values = self.keys[: len(queries)], self.values[: len(queries)]
        return scaled_dot_product_attention(queries, keys, values, bias, scale=scale)


class CpuRowMemory(RowMemory):
    """Keeps the keys transposed, so that both of attention's products are weighted sums of rows."""

    @property
    def contiguous(self) -> tuple[Tensor, Tensor]:
        return self.keys.mT, self.values

    def grow(self, width: int) -> None:
        self.keys, self.values = grown(self.keys.mT, 3, width).mT, grown(self.values, 2, width)

    def attend(self, queries: Tensor, bias: Tensor, scale: float) -> Tensor:
        scores = _thin_product(queries * scale, self.keys.mT).add_(bias)
        return _thin_product(scores.softmax(-1), self.values)


def _thin_product(weights: Tensor, tables: Tensor) -> Tensor:
    """weights @ tables[:R], twice as fast: a matrix product would repack each table, to use it for only Q rows."""
    rows, groups, heads, size = weights.shape
    indices, offsets = _bags(rows * groups, heads, size)
    sums = embedding_bag(indices, tables.flatten(0, 2), offsets, mode="sum", per_sample_weights=weights.flatten())
    return sums.view(rows, groups, heads, -1)


@functools.lru_cache(maxsize=2)
def _bags(tables: int, repeats: int, size: int) -> tuple[Tensor, Tensor]:
    """Each table's rows as a bag, several times over."""
    indices = torch.arange(tables * size).view(tables, 1, size).repeat(1, repeats, 1).flatten()
    return indices, torch.arange(0, len(indices), size)
