"""The `[hints]` table: how hints are tried, and the policy that writes them."""

from typing import Annotated, Self

from forkwise.core.settings import OneOf, Switch
from forkwise.learner.losses import LOSSES, Clipped, Loss
from forkwise.learner.settings import OptimSettings
from forkwise.methods.hints.strategy import Hinting
from forkwise.models.settings import LoraSettings, ModelSettings, PromptSettings
from forkwise.rollouts.credit import CREDIT_RULES, Credit, GroupCredit
from forkwise.runs.config import Config


class HintSettings(Hinting):
    model: str | None = None
    """The hinter's initial model, in any form that `model.name` takes. By default, the reasoner's."""
    lora: Annotated[LoraSettings | None, Switch] = None
    """Makes the hinter a new LoRA adapter. A hinter that starts from the reasoner inherits `model.lora` by default."""
    frozen: bool = False
    """Uses the hinter as it is, and trains only the reasoner."""
    prompt: PromptSettings | None = None
    """The hinter's prompt format. By default: no system prompt, and the reasoner's template if it shares its model."""
    optim: OptimSettings | None = None
    """The hinter's optimiser. By default, it has the settings of `[optim]`, but its own model's default rate."""
    credit: Annotated[Credit, OneOf(Credit, CREDIT_RULES)] = GroupCredit()
    """The hinter's credit rule."""
    loss: Annotated[Loss, OneOf(Loss, LOSSES)] = Clipped(clip_high=0.28, dual_clip=3)
    """The hinter's loss."""

    def hinter_model(self, reasoner: ModelSettings) -> ModelSettings:
        if self.model:
            unset = dict.fromkeys(("quantize", "loaded", "tokenizer", "train_vision", "processor_args"))
            return reasoner.model_copy(update={"name": self.model, "lora": self.lora, "load_args": {}, **unset})
        return reasoner.model_copy(update={"lora": self.lora or reasoner.lora, "train_vision": None})

    def hinter_prompt(self, reasoner: PromptSettings) -> PromptSettings:
        inherited = {} if self.model else reasoner.model_dump(include={"raw", "template", "template_args"})
        # Spelt out, because a run doesn't store these, and a new default must not change its hinter.
        plain = PromptSettings(
            system=None,
            raw=False,
            template=None,
            template_args={},
            response_template=None,
            end_of_turn=reasoner.end_of_turn,
            max_tokens=None,
            overlong="error",
        )
        return self.prompt or plain.model_copy(update=inherited)


class HintsConfig(Config):
    hints: Annotated[HintSettings | None, Switch] = None

    def with_default_rates(self) -> Self:
        config, hints = super().with_default_rates(), self.hints
        if not (self.model and hints) or hints.frozen:
            return config
        optim = (hints.optim or self.optim).for_model(hints.hinter_model(self.model))
        if optim.lr == (hints.optim or config.optim).lr:
            return config
        return config.model_copy(update={"hints": hints.model_copy(update={"optim": optim})})
