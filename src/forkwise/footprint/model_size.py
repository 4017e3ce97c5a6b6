"""The sizes of one model's weights."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from forkwise.errors import UserError
from forkwise.footprint.tracing import OverLimit, traceable
from forkwise.models.language_model import LanguageModel
from forkwise.models.loading import load_source
from forkwise.models.settings import ModelSettings
from forkwise.models.skeleton import build_skeleton
from forkwise.models.source import Source

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BLOCK = 64
"""bitsandbytes keeps a scale for each block of this many 4-bit weights: in fp32, or in 8 bits if double quantised."""


@dataclass
class ModelSize:
    source: Source
    skeleton: LanguageModel
    """The model, with fake weights."""
    quantized: set[nn.Module]
    """Its 4-bit layers."""
    is_traceable: bool = True

    @classmethod
    def of(cls, settings: ModelSettings, dtype: torch.dtype) -> "ModelSize":
        source = load_source(settings)
        skeleton, quantized = build_skeleton(settings, source, dtype)
        names = {name for name, module in skeleton.named_modules() if module in quantized}
        skeleton = traceable(skeleton)
        return cls(source, skeleton, set(map(skeleton.get_submodule, names)))

    def traced(self, trace: Callable[[], T]) -> T | None:
        """Returns the result of a trace, or warns and returns None if the model's code needs values."""
        try:
            return trace() if self.is_traceable else None
        except (OverLimit, UserError):
            raise
        except Exception as error:  # A model's own code can raise anything.
            name, cause = type(self.skeleton.base).__name__, str(error).strip().partition("\n")[0].rstrip(".")
            logger.warning("%s can't run without weights (%s), so the estimate has no activations.", name, cause)
            self.is_traceable = False
            return None

    @property
    def itemsize(self) -> int:
        return self.skeleton.dtype.itemsize

    @property
    def parameters(self) -> int:
        return sum(each.numel() for each in self.skeleton.parameters())

    @property
    def trained(self) -> int:
        """The number of parameters that require a gradient."""
        return _trained(self.skeleton.parameters())

    @property
    def by_layer(self) -> list[int]:
        return [sum(each.numel() for each in layer.parameters()) for layer in self.skeleton.layers]

    @property
    def trained_by_layer(self) -> list[int]:
        return [_trained(layer.parameters()) for layer in self.skeleton.layers]

    @property
    def frozen_bytes(self) -> float:
        scale = 1 if (self.source.quantization.options or {}).get("bnb_4bit_use_double_quant") else 4
        saved = sum(self._quantized_sizes) * (self.itemsize - 0.5 - scale / _BLOCK)
        return sum(each.nbytes for each in self.skeleton.parameters() if not each.requires_grad) - saved

    @property
    def has_adapter(self) -> bool:
        return self.skeleton.network is not self.skeleton.base

    @property
    def dequantized_bytes(self) -> int:
        """A 4-bit matrix is dequantised for each product."""
        return max(self._quantized_sizes, default=0) * self.itemsize

    @property
    def _quantized_sizes(self) -> list[int]:
        return [layer.get_parameter("weight").numel() for layer in self.quantized]


def _trained(parameters: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in parameters if each.requires_grad)
