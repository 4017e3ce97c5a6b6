"""Turns on the fused update, where it pays and passes its trial."""

import numpy as np
import torch
from torch import Tensor

from forkwise.models.language_model import LanguageModel
from forkwise.models.trials import relative_error

_LEAST_OPERATIONS = {"cpu": 1e13, "cuda": 5e13}
"""A step with this many operations saves a minute or two of compiling within a short run."""


def fusion_pays(model: LanguageModel, tokens_per_step: int) -> bool:
    """It ignores the number of steps, so that a run rounds the same however often it is extended."""
    operations = 6 * sum(each.numel() for each in model.text_model.parameters()) * tokens_per_step
    return model.trials.fast_paths and operations >= _LEAST_OPERATIONS.get(model.device.type, np.inf)


def try_fusion(model: LanguageModel) -> None:
    """Compiles the layers and the log-probabilities, and keeps them if they match and serve other lengths too."""
    # A GPU's kernels are tuned for the first length that they see.
    lengths = (49, 67) if model.device.type == "cpu" else (1019, 773)

    def error() -> float:
        errors: list[float] = []
        for length, stance in zip(lengths, ("default", "fail_on_recompile"), strict=True):
            expected = _outputs(model, length, fuses=False)
            with torch.compiler.set_stance(stance):
                errors += map(relative_error, _outputs(model, length, fuses=True), expected)
        return max(errors)

    # Fused kernels round less often than transformers' own code, and in bf16 the gradient of a deep model shows that.
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.25
    model.checkpoints_gradients = True  # The trial must fit wherever an update does.
    model.fuses = model.trials.passes("the fused update", "the model's own layers", error, tolerance)
    model.checkpoints_gradients = False


def _outputs(model: LanguageModel, length: int, fuses: bool) -> list[Tensor]:
    """Returns log-probabilities with and without gradients, and the first layer's gradient, which passes them all."""
    model.fuses = fuses
    tokens = tuple(np.random.default_rng(length).integers(model.config.vocab_size, size=length).tolist())
    arguments = [tokens], [np.arange(1, length)]
    with torch.no_grad():
        scored = model(*arguments)[0]
    by_module = ([each for each in module.parameters() if each.requires_grad] for module in [*model.layers, model])
    with torch.enable_grad():
        trained = model(*arguments)[0]
        gradients = torch.autograd.grad(trained.sum(), next(filter(None, by_module)), materialize_grads=True)
    return [scored, trained, torch.cat([each.flatten() for each in gradients])]
