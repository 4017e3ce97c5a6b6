"""`forkwise doctor`: reports the device and precision, and checks each fast path against its reference."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from forkwise.methods.registry import load_config
from forkwise.models.fusion import try_fusion
from forkwise.models.hardware import describe_device
from forkwise.models.loading import load_chat, load_model
from forkwise.models.random_model import SMALL, save_random_qwen3
from forkwise.models.trials import Trial
from forkwise.samplers.embedded.fast_paths import choose_fast_paths
from forkwise.trainer.job_inputs import model_settings


@dataclass(frozen=True)
class DoctorResult:
    model: str
    device: str
    dtype: str
    versions: dict[str, str]
    trials: list[Trial]


def doctor(settings: Mapping[str, Any]) -> DoctorResult:
    """Runs the checks on the model in `settings`, or else on a small random model that needs no download."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        config = load_config(None, settings, base={"model": {"name": folder}})
        chosen = model_settings(config)
        if is_random := chosen.name == folder:
            save_random_qwen3(SMALL, Path(folder))
        chat, model = load_chat(chosen, config.prompt), load_model(chosen)
        choose_fast_paths(model, chat)
        if model.device.type == "cuda" and chosen.fast_paths:  # On a CPU, only a large job compiles.
            try_fusion(model)
    return DoctorResult(
        "a small random Qwen3" if is_random else chosen.name,
        describe_device(model.device),
        str(model.dtype).removeprefix("torch."),
        {"torch": torch.__version__, "transformers": transformers.__version__},
        list(model.trials),
    )
