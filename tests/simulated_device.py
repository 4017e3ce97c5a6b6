"""A simulated accelerator, `sim`: CPU arithmetic under CUDA's placement rules, with launches and syncs counted.

Importing this can't be undone, and must come before any backward pass. Use it in `without_gpu.simulator()`.

Its tensors are plain tensors on PrivateUse1 whose storage points at host memory. So views, parameters, deepcopy,
autograd's device thread and inference mode are torch's own. Each kernel aliases its arguments as CPU tensors, runs
the CPU kernel and relabels what comes out.
"""

import contextlib
import functools
import gc
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

import forkwise

aten = torch.ops.aten
_PACKAGE = f"{Path(forkwise.__file__).parent}/"
_HOST = torch.device("cpu")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_METADATA = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_UNIQUE = {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
_SYNCS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", *_UNIQUE}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "where", *_INDEXING}
_CONVOLUTIONS = {"convolution", "convolution_backward"}
_LAUNCH_NOTHING = {"empty", "empty_strided", "_local_scalar_dense"}


@dataclass
class Counts:
    """Counters keyed by the operator and the forkwise file that called it."""

    kernels: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)
    """Blocking uploads only. On CUDA, these also wait for the stream."""


@dataclass
class Memory:
    """In bytes."""

    capacity: int = 64 * 2**20
    live: int = 0
    peak: int = 0

    def take(self, size):
        if self.live + size > self.capacity:
            raise torch.OutOfMemoryError(f"Tried to allocate {size} bytes, with {self.capacity - self.live} free.")
        self.live += size
        self.peak = max(self.peak, self.live)

    def give_back(self, size):
        self.live -= size


memory = Memory()
_counting = []


@contextlib.contextmanager
def counting():
    _counting.append(Counts())
    try:
        yield _counting[-1]
    finally:
        _counting.pop()


@contextlib.contextmanager
def free_memory(size):
    """Sets the capacity so that this many bytes are free."""
    gc.collect()
    gc.freeze()  # Later collections then skip all that was imported.
    previous, memory.capacity = memory.capacity, memory.live + size
    try:
        yield
    finally:
        memory.capacity = previous


class _Module(backend_registration._DummyBackendModule):
    """`torch.sim`. Distributed checkpoints want streams."""

    def mem_get_info(self, device=None):
        return memory.capacity - memory.live, memory.capacity

    def memory_reserved(self, device=None):
        return memory.live

    def empty_cache(self):
        """Nothing is cached."""

    def synchronize(self, device=None):
        _note("syncs", "synchronize")

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def device(self, device):
        return contextlib.nullcontext()

    def stream(self, stream):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return self


def _note(kind, name):
    for counts in _counting:
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        getattr(counts, kind)[name, frame.f_code.co_filename.removeprefix(_PACKAGE) if frame else "autograd"] += 1


def _on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _point(tensor, at):
    """Makes `tensor` an alias of the memory of `at`, whatever their devices."""
    owner = at.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    storage.owner = owner
    if _on_device(tensor):
        memory.take(owner.nbytes())
        weakref.finalize(storage, memory.give_back, owner.nbytes())
    layout = at.storage_offset(), at.shape, at.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, tensor, storage, *layout)
    return tensor


def _host(value):
    if isinstance(value, torch.device):
        return _HOST
    if not _on_device(value):
        return value
    if not value.numel():  # An `out=` argument must be resizable.
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    return _point(torch.empty(0, dtype=value.dtype), value)


def _device(value):
    return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def _check_placement(op, name, args, kwargs):
    """CUDA's rules: CPU tensors may only be 0-dim operands of pointwise ops, or indices into a device tensor."""
    if name in _INDEXING:
        if not _on_device(args[0]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        for index in (each for each in args[1] if each is not None):
            if not _on_device(index):
                _note("uploads", name)
            elif index.dtype == torch.bool:
                _note("syncs", f"{name}[mask]")
        args = args[2:]
    takes_scalars = torch.Tag.pointwise in op.tags or name in _TAKE_HOST_SCALARS or name.startswith("_foreach")
    for position, value in enumerate(tree_leaves((args, kwargs))):
        if isinstance(value, torch.Generator) and value.device.type != "sim":
            raise RuntimeError(f"Expected a 'sim' device type for generator but found '{value.device.type}'")
        written = position == 0 and name.endswith("_") and name not in _INDEXING
        if isinstance(value, torch.Tensor) and not _on_device(value) and (value.ndim or written or not takes_scalars):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu! ({op})")


def _kernel(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    if name in _METADATA:
        return op.redispatch(_CPU_KEY, *args, **kwargs)
    _check_placement(op, name, args, kwargs)
    if name in _SYNCS or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _note("syncs", name)
    if name not in _LAUNCH_NOTHING:
        _note("kernels", name)
    originals = {}

    def unwrap(value):
        alias = _host(value)
        if _on_device(value):
            originals[id(alias)] = value, alias
        return alias

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)][0] if id(value) in originals else _device(value)

    declared = zip(args, op._schema.arguments, strict=False)
    if any(isinstance(value, int | float) and str(argument.type) == "Tensor" for value, argument in declared):
        op = op.overloadpacket  # C++ wrapped a number as a tensor, and it reached Python as a number again.
    result = op(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    for value, alias in originals.values():
        if value.shape != alias.shape:
            _point(value, alias)
    return tree_map(wrap, result)


def _copy(source, target, non_blocking=False):
    if _on_device(source) and _on_device(target):
        _note("kernels", "copy")
    elif _on_device(source):
        _note("syncs", "download")
    elif not non_blocking:
        _note("uploads", "upload")
    _host(target).copy_(_host(source))
    return target


def _to_copy(tensor, **options):
    if options.get("device") == _HOST:
        options["non_blocking"] = False  # It would need a pinned allocator, which only C++ can supply.
    return aten._to_copy.default.redispatch(_CPU_KEY, tensor, **options)


def _resize(tensor, size, memory_format=None):
    if tuple(tensor.shape) != tuple(size):
        _point(tensor, _host(tensor).clone().resize_(size))
    return tensor


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused kernel, as on CUDA. Left alone, torch would decompose it into a dozen."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """There is no C++ allocator, so a deep copy of a buffer would segfault."""
    if storage.device.type != "sim":
        return clone(storage)
    return _device(torch.empty(0, dtype=torch.uint8).set_(clone(storage.owner))).untyped_storage()


def _register():
    """Registers the kernels and returns their library. They stay registered only while it is alive."""
    backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
    torch.UntypedStorage.clone = _clone_storage
    above_autograd = {
        "scaled_dot_product_attention": _attention,
        "_has_compatible_shallow_copy_type": lambda tensor, other: True,  # Else `Module.to` unties tied weights.
    }
    kernels = {"_copy_from": _copy, "_to_copy": _to_copy, "resize_": _resize, **above_autograd}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or name in kernels or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        # Not a fallback: composite kernels would win over it, and split one launch into `empty` and an `out=` call.
        if has_kernel(full_name, "CPU") or base.startswith("_foreach") or base in _CONVOLUTIONS:
            kernels[name] = functools.partial(_kernel, getattr(getattr(aten, base), overload or "default"))

    library = torch.library.Library("aten", "IMPL")
    for key, functions in {"PrivateUse1": kernels, "AutogradPrivateUse1": above_autograd}.items():
        for name, function in functions.items():
            library.impl(name, function, key)
    return library


_library = _register()
