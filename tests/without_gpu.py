"""Processes that stand in for a GPU: Triton interprets or compiles kernels, or torch has a simulated device.

Each is set up by an import that can't be undone, so it needs a process of its own. Submit module-level functions that
import their kernels, or the device, when called.
"""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tests.needs import missing


def interpreter():
    """Returns an executor whose kernels run on CPU tensors."""
    _require_triton()
    return _process(_start_interpreter)


def compiler():
    """Returns an executor in which to use `compiled`."""
    _require_triton()
    return _process(_start_compiler)


def simulator():
    """Returns an executor in which `sim` is a device."""
    return _process(importlib.import_module, "tests.simulated_device")


def target(capability):
    """Makes Triton compile for a GPU of this compute capability."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps a target and kernels for each device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)


def compiled(capability, function, *arguments):
    """Returns the kernels that the call would launch, specialised to its arguments by Triton's own launch path."""
    import triton

    target(capability)
    kernels, run = [], triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernels.append(run(self, *arguments, warmup=True, **options))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        function(*arguments)
    return kernels


def _require_triton():
    if not importlib.util.find_spec("triton"):
        missing("needs triton")


def _process(start, *arguments):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, arguments)


def _start_compiler():
    os.environ.pop("TRITON_INTERPRET", None)


def _start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    def widened(operand):
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    # The interpreter keeps bfloat16 as its bits, and would multiply those as integers.
    dot = interpreter.InterpreterBuilder.create_dot
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    # Triton 3.6 makes a loop's bounds from arrays in a way that NumPy 2.4 refuses.
    original, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
