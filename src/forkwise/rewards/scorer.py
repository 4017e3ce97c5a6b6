"""What a reward model and a judge have in common."""

from abc import ABC, abstractmethod
from typing import Any

from forkwise.models.settings import ModelSettings, PromptSettings
from forkwise.rewards.calling import CallPolicy
from forkwise.rewards.functions import Reward


class Scorer(CallPolicy, ABC):
    """An entry of `reward.functions` that brings its own function, and is then called like any other."""

    weight: float = 1.0
    """The score's weight in the total reward. At 0, the score is only logged."""
    name: str = ""
    """The reward's name in the logs. By default, `judge`, or the last part of a reward model's name."""

    @abstractmethod
    def check(self) -> None:
        """Raises a UserError for a mistake that shows without weights or a server."""

    @abstractmethod
    def start(self, policy: ModelSettings | None, prompt: PromptSettings) -> None:
        """Gets ready to score. It is called before the policy loads, whose KV cache takes the memory that is left."""

    @abstractmethod
    async def score(self, *args: Any, **kwargs: Any) -> Any:
        """The reward function, in any of the three forms."""

    def as_reward(self) -> Reward:
        return Reward(function=self.score, **{key: getattr(self, key) for key in Scorer.model_fields})
