"""The paged KV cache of every layer. A token's slot is its page index times P, plus its offset in the page.

Shapes: N pages, P tokens per page, T tokens, G key-value heads, D head size.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from forkwise.models.language_model import LanguageModel
from forkwise.trajectories import Indices

PAGE_SIZE = 64
PAGES_ZEROED_PER_CALL = 64


class Slots(NamedTuple):
    pages: Tensor
    offsets: Tensor


class LayerPages(NamedTuple):
    keys: Tensor
    """[N, G, D, P]. With keys transposed, both of attention's products are weighted sums of rows."""
    values: Tensor
    """[N, G, P, D]."""

    def read(self, at: Slots) -> tuple[Tensor, Tensor]:
        """Returns the keys and values [T, G, D] in these slots."""
        return self.keys[at.pages, :, :, at.offsets], self.values[at.pages, :, at.offsets]

    def write(self, at: Slots, keys: Tensor, values: Tensor) -> None:
        self.keys[at.pages, :, :, at.offsets], self.values[at.pages, :, at.offsets] = keys, values


class KVPool:
    def __init__(self, model: LanguageModel, tokens: int) -> None:
        self.page_size = size = PAGE_SIZE
        self.capacity = tokens // size
        """The number of usable pages. Page 0 is extra: padding rows write to it."""
        self._model, self._zeroed = model, 0

        def empty(*shape: int) -> Tensor:
            return torch.empty(1 + self.capacity, *shape, dtype=model.dtype, device=model.device)

        self.layers: dict[nn.Module, LayerPages] = {
            module: LayerPages(empty(*key, size), empty(value[0], size, value[1]))
            for module, (key, value) in model.cache_shapes.items()
        }

    def reset(self) -> None:
        """Has every page zeroed again before its next use."""
        self._zeroed = 0

    def prepare(self, highest_page: int) -> None:
        """Zeroes pages before their first use, since a NaN would corrupt attention even where it is masked.

        On a CPU, memory is committed only when it is touched, so zeroing the whole pool up front would waste it.
        """
        if highest_page >= self._zeroed:
            fresh = slice(self._zeroed, highest_page + PAGES_ZEROED_PER_CALL)
            for layer in self.layers.values():
                layer.keys[fresh], layer.values[fresh] = 0, 0
            self._zeroed = fresh.stop

    def locate(self, slots: Indices) -> Slots:
        """Returns the slots as page indices and offsets, on the device."""
        uploaded = self._model.tensor(slots)
        return Slots(uploaded // self.page_size, uploaded % self.page_size)

    def copy(self, sources: Slots, targets: Slots) -> None:
        for layer in self.layers.values():
            layer.write(targets, *layer.read(sources))
