"""The `[optim]` table."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from forkwise.core.settings import Settings
from forkwise.models.location import trains_adapter
from forkwise.models.settings import ModelSettings

Beta = Annotated[float, Field(ge=0, lt=1)]
ADAPTER_LR = 1e-5
"""At the same rate, an adapter changes the model a tenth as much as training all its weights does, or less."""


class OptimSettings(Settings):
    lr: PositiveFloat = 1e-6
    """AdamW's peak learning rate. For a LoRA adapter, the default is 1e-5."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly over this many steps."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The warm-up as a fraction of the run's steps, rounded up, in place of `warmup_steps`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays towards 0 after the warm-up."""
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    """Makes the schedule decay towards this fraction of `lr`, in place of 0."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to matrices, and not to biases or norms."""
    adam_8bit: bool = False
    """Keeps AdamW's two moments in 8 bits, with bitsandbytes. It saves 6 bytes for each trained parameter."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    mini_batches: PositiveInt = 1
    """The number of optimiser updates in a pass. The step's groups are divided among them."""
    passes: PositiveInt = 1
    """How many times a step trains on its rollouts: TRL's `num_iterations`, and verl's `ppo_epochs`."""

    def for_model(self, model: ModelSettings) -> Self:
        """Returns the settings with this model's default rate, unless a rate was given or stored."""
        if "lr" in self.model_fields_set or not trains_adapter(model):
            return self
        return self.model_copy(update={"lr": ADAPTER_LR})

    def lr_at(self, step: int, steps: int) -> float:
        """Returns the learning rate of a step, counted from 1. It is never 0, even at the first or last step."""
        warmup = self.warmup_steps or math.ceil(self.warmup_ratio * steps)
        if step <= warmup:
            return self.lr * step / warmup
        done = (step - 1 - warmup) / (steps - warmup)
        factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * factors[self.schedule])

    @model_validator(mode="after")
    def _check_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("set either warmup_steps or warmup_ratio, and leave the other at 0")
        return self
