"""Linear layers with prepacked weights, for inference on x86. oneDNN would otherwise repack them at every call."""

from collections.abc import Iterable

import torch
from torch import nn

from forkwise.models.overrides import Overrides
from forkwise.models.torch_private import cpu_supports, packed_linear

_MAX_BYTES = 2 << 30


def can_pack(model: nn.Module) -> bool:
    return all(each.is_cpu for each in model.parameters()) and packed_bytes(model.modules()) > 0


def packed_bytes(modules: Iterable[nn.Module]) -> int:
    """Returns the size of the packed copy. It is 0 if this CPU can't pack, or the model is too large for a copy."""
    weights = [module.weight for module in modules if type(module) is nn.Linear]
    native = {torch.float32: cpu_supports("avx2"), torch.bfloat16: cpu_supports("avx512_bf16")}
    supported = torch.backends.mkldnn.is_available() and all(native.get(each.dtype) for each in weights)
    size = sum(each.nbytes for each in weights)
    return size if supported and size <= _MAX_BYTES else 0


def packed_linears(modules: Iterable[nn.Module]) -> Overrides:
    """Returns an override for each linear layer. They copy the weights, so rebuild them after an update."""
    return {each: packed_linear(each.weight, each.bias) for each in modules if type(each) is nn.Linear}
