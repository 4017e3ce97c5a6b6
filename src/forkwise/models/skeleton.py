"""Builds a model on the meta device, as `load_model` would load it. It has every shape, and no weights."""

import copy
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from forkwise.models.language_model import LanguageModel
from forkwise.models.loading import explaining_load_errors
from forkwise.models.multimodal import auto_class, freeze_other_modalities, text_decoder
from forkwise.models.settings import ModelSettings
from forkwise.models.source import Source

_BUILDING_ARGUMENTS = ("trust_remote_code", "code_revision", "attn_implementation")


def build_skeleton(settings: ModelSettings, source: Source, dtype: torch.dtype) -> tuple[LanguageModel, set[nn.Module]]:
    """Returns the model with its adapter, and those of its layers that would be loaded in 4 bits."""
    arguments = {key: value for key, value in source.arguments.items() if key in _BUILDING_ARGUMENTS}
    with explaining_load_errors(settings.name):
        with torch.device("meta"):
            network = auto_class(source.config).from_config(copy.deepcopy(source.config), dtype=dtype, **arguments)
        quantized = _quantized_layers(network, source.quantization.options)
        loaded_adapter = getattr(settings.loaded, "active_peft_config", None)
        if source.adapter or loaded_adapter or settings.lora:
            from forkwise.models.adapters import empty_adapter  # PEFT takes seconds to import.

            with torch.device("meta"):
                network = empty_adapter(network, source.adapter or copy.deepcopy(loaded_adapter), settings.lora)
            for weight in (each for each in network.parameters() if each.requires_grad):
                weight.data = weight.data.to(dtype)  # PEFT skips this on the meta device.
    if settings.loaded is not None:
        frozen = {name for name, weight in settings.loaded.named_parameters() if not weight.requires_grad}
        for name, weight in network.named_parameters():
            weight.requires_grad &= name not in frozen
    model = LanguageModel(network)
    freeze_other_modalities(model.base)
    return model, quantized


def _quantized_layers(network: Any, options: dict[str, Any] | None) -> set[nn.Module]:
    if not options:
        return set()
    skipped, in_decoder = options.get("llm_int8_skip_modules"), set(text_decoder(network).modules())
    linears = {name: each for name, each in network.named_modules() if isinstance(each, nn.Linear | Conv1D)}
    return {each for name, each in linears.items() if each in in_decoder and should_convert_module(name, skipped)}
