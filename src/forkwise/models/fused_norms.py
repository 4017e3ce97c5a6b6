"""Runs RMSNorm as one fused kernel. transformers uses eight, which adds up to half of a decode step's launches."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.functional import rms_norm

from forkwise.models.overrides import Overrides


def fused_norms(modules: Iterable[nn.Module]) -> Overrides:
    """Returns overrides for Llama-style norms. Gemma's, which adds 1 to its weight, has other fields and is skipped."""
    norms: list[Any] = [each for each in modules if type(each).__name__.endswith("RMSNorm")]
    return {
        norm: functools.partial(
            rms_norm, normalized_shape=norm.weight.shape, weight=norm.weight, eps=norm.variance_epsilon
        )
        for norm in norms
        if hasattr(norm, "variance_epsilon") and isinstance(getattr(norm, "weight", None), nn.Parameter)
    }
