"""A reward model, which reads what TRL's GRPOTrainer would give it."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PositiveInt, PrivateAttr, model_validator

from forkwise.core import terminal
from forkwise.core.chat_text import templated_turn
from forkwise.core.scheduling import call_blocking
from forkwise.core.settings import Keywords, with_unset
from forkwise.core.types import Prompt, as_messages
from forkwise.models.chat import ChatFormat, cut_after
from forkwise.models.chat_template import without_extras
from forkwise.models.location import check_exists
from forkwise.models.settings import ModelSettings, NameOrObject, PromptSettings
from forkwise.rewards.functions import Scorer

if TYPE_CHECKING:
    from forkwise.models.classifier import Classifier

logger = logging.getLogger(__name__)


def names_a_model(given: Any) -> bool:
    """Returns whether a bare entry of `reward.functions` is a Hub name, a folder or a loaded model."""
    if not isinstance(given, str | os.PathLike):
        return hasattr(given, "save_pretrained")
    name = os.fspath(given)
    return Path(name).is_dir() or ("/" in name and ":" not in name and not name.endswith(".py"))


class RewardModel(Scorer):
    """A sequence classifier with one label. A bare name is shorthand for a table with only `reward_model`."""

    reward_model: NameOrObject = Field(repr=False)
    """A Hub name, a folder, or from Python the model."""
    tokenizer: NameOrObject = Field(None, repr=False)
    """A tokenizer to use in place of the reward model's own."""
    device: str | None = None
    """A torch device. By default, `model.device`."""
    dtype: Literal["auto", "bfloat16", "float32"] | None = None
    """The compute dtype. By default, `model.dtype`."""
    load_args: Keywords = {}  # noqa: RUF012
    """More arguments for `from_pretrained`, such as `revision` or `trust_remote_code`."""
    max_tokens: PositiveInt | None = None
    """Of a longer text, only this many tokens at its end are read. By default, the reward model's context length."""
    batch_tokens: PositiveInt = 8192
    """The token budget of one forward pass, including padding."""
    concurrency: PositiveInt | None = 1
    """The most calls at once in each process. Each scores a group, and they take turns on the device."""

    _chat: ChatFormat = PrivateAttr()
    _classifier: "Classifier" = PrivateAttr()
    _has_truncated: bool = False

    @model_validator(mode="before")
    @classmethod
    def _name_after_the_model(cls, given: Any) -> Any:
        table = dict(with_unset(cls, given)) if isinstance(given, Mapping) else {"reward_model": given}
        if isinstance(model := table.get("reward_model"), os.PathLike):
            model = table["reward_model"] = os.fspath(model)
        path = model if isinstance(model, str) else getattr(model, "name_or_path", "")
        return table | {"name": table.get("name") or Path(path).name or "reward_model"}

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if not isinstance(self.reward_model, str) and not hasattr(self.reward_model, "save_pretrained"):
            raise ValueError(f"reward_model takes a name or a transformers model, not {self.reward_model!r:.60}")
        self.model_settings(None)
        return self

    def model_settings(self, policy: ModelSettings | None) -> ModelSettings:
        model = self.reward_model
        table = {"name": model} if isinstance(model, str) else ModelSettings.table_for(model)
        table |= {key: getattr(self, key) or getattr(policy, key, "auto") for key in ("device", "dtype")}
        return ModelSettings.model_validate(table | {"tokenizer": self.tokenizer, "load_args": self.load_args})

    def check(self) -> None:
        settings = self.model_settings(None)
        check_exists(settings)

        from forkwise.models.classifier import classifier_source  # It brings in torch.

        classifier_source(settings)

    def start(self, policy: ModelSettings | None, prompt: PromptSettings) -> None:
        from forkwise.models.classifier import Classifier
        from forkwise.models.loading import load_chat

        settings = self.model_settings(policy)
        with terminal.progress(lambda: f"Loading {settings.name}"):
            self._chat = load_chat(settings, PromptSettings(raw=prompt.raw, template_args=prompt.template_args))
            self._classifier = Classifier(settings, self._chat)

    async def score(
        self, prompts: Sequence[Prompt], completions: Sequence[Prompt], log_extra: Callable[[str, list[bool]], None]
    ) -> list[float]:
        def read() -> list[float]:
            limit = self.max_tokens or self._classifier.context
            wholes = [self._text(*pair) for pair in zip(prompts, completions, strict=True)]
            texts = [self._chat.tokenize(cut_after(limit, each, self._chat, from_end=True)) for each in wholes]
            log_extra("truncated", truncated := [len(text) > limit for text in texts])
            if any(truncated) and not self._has_truncated:
                self._has_truncated = True
                logger.warning(
                    "The reward model '%s' reads only the last %d tokens of a prompt and its response, which had at "
                    "least %d. The share of such responses is logged as reward/%s/truncated.",
                    *(self.name, limit, max(map(len, texts)), self.name),
                )
            return self._classifier.score([text[-limit:] for text in texts], self.batch_tokens)

        return await call_blocking(read)

    def _text(self, prompt: Prompt, completion: Prompt) -> str:
        """Returns plain text if that is what the policy continued, and otherwise a conversation."""
        chat, completion = self._chat, self._chat.escape_special_tokens(completion)
        if isinstance(prompt, str) and isinstance(completion, str):
            if chat.settings.raw or templated_turn(prompt):
                return prompt + completion
            completion = [{"role": "assistant", "content": completion}]
        messages = [*as_messages(prompt), *as_messages(completion)]
        if not chat.tokenizer.chat_template:
            return "\n\n".join(str(message["content"]) for message in messages)
        return chat.template.apply(without_extras(messages), reply=False)
