"""Trains a model that the user has already loaded. Its weights are updated, and nothing else about it changes."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from forkwise.errors import UserError
from forkwise.models.copying import copy_modules
from forkwise.models.hardware import pick_device, pick_dtype
from forkwise.models.quantization import is_4bit
from forkwise.models.settings import ModelSettings


def placement(settings: ModelSettings) -> tuple[torch.device, torch.dtype]:
    """Returns where the user's model trains, and in which dtype. Raises a UserError if it can't."""
    original = settings.loaded
    if hasattr(original, "peft_config") and not hasattr(original, "get_base_model"):
        raise UserError("The model's adapter was added by transformers. Load it with peft.PeftModel.from_pretrained.")
    if len({weight.device for weight in original.parameters()}) > 1:
        raise UserError("The model is spread over several devices. Load it on one, and use torchrun for more.")
    is_quantized = any(map(is_4bit, original.parameters()))
    keeps_device = settings.device == "auto" and (is_quantized or original.device.type != "cpu")
    device = original.device if keeps_device else pick_device(settings.device)
    if is_quantized and device != original.device:
        raise UserError(f"A loaded 4-bit model can't move from {original.device} to {device}. Load it there.")
    keeps_dtype = settings.dtype == "auto" and original.dtype in (torch.float32, torch.bfloat16)
    return device, original.dtype if keeps_dtype else pick_dtype(settings.dtype, device)


def copy_user_model(settings: ModelSettings, *, own_weights: bool) -> tuple[Any, torch.device]:
    """Returns a copy of the user's model that is safe to patch with hooks and attention, and the device for it.

    The copy shares weight memory with the original wherever device and dtype allow. With `own_weights`, trainable
    weights are always copied.
    """
    original, (device, dtype) = settings.loaded, placement(settings)

    def convert(weight: Tensor) -> Tensor:
        own_dtype = dtype if dtype != original.dtype and weight.is_floating_point() else weight.dtype
        return weight.detach().to(device, own_dtype, copy=own_weights and weight.requires_grad)

    return copy_modules(original, convert), device


@torch.no_grad()
def write_back(network: nn.Module, original: nn.Module) -> None:
    """Copies the trained weights into the user's model, except for an adapter that forkwise added."""
    originals = dict(original.named_parameters())
    for name, weight in network.named_parameters():
        if weight.requires_grad and name in originals:
            originals[name].copy_(weight)


def fingerprint(weights: Iterable[Tensor], precision: torch.dtype = torch.float32) -> str:
    """Returns a digest of up to 4,096 evenly spaced values of each weight, which is enough to notice any training."""
    digest = hashlib.sha256()
    for weight in weights:
        values = weight.detach().flatten()
        digest.update(values[:: -(-len(values) // 4096)].to(precision).float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
