"""Runs a function through torch.compile, which fuses its elementwise operations, and compiles once for all lengths."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from forkwise.models.torch_private import compiler_settings, inductor_options, without_duck_sizing

MIN_FUSED_TOKENS = 16
"""Shorter inputs run unfused. They gain nothing, and torch would compile again for a length of 0 or 1."""
_MAX_COMPILATIONS = 64
"""torch's default is 8 for a function, and a layer compiles for each autograd mode, kind of layer and model."""


def compiling_for_all_lengths() -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which to call a compiled function."""
    return compiler_settings(recompile_limit=_MAX_COMPILATIONS, specialize_float=True)


def fused(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the compiled version of a plain function. For a method, pass the class's function and then the object."""
    with compiling_for_all_lengths(), without_duck_sizing():
        return _compiled(function)(*args, **kwargs)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # That optimisation has kernels of its own for long inputs, so a run would compile again, into code with no trial.
    return torch.compile(function, dynamic=True, options=inductor_options({"triton.mix_order_reduction": False}))
