"""What a user's environment must do."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from forkwise.trajectories import Message, Problem


@dataclass(frozen=True)
class Step:
    """An environment's answer to one action."""

    observation: str | list[Message] = ""
    """What the model sees next. Text becomes a user message."""
    reward: float | None = 0.0
    """An episode's reward is the sum of these. None says that the environment failed, and ends it with no reward."""
    done: bool = False
    correct: bool | None = None
    """Whether the episode is a success if it ends here. By default, whether its reward is at least 1."""
    feedback: str = ""
    """How the episode went if it ends here, for hindsight. The acting model never sees it."""


class Environment(ABC):
    """The world of one episode. Any of its methods may be `async`."""

    replayable: bool = True
    """Whether a fork may repeat its root's actions. Turn it off where actions have side effects."""

    @abstractmethod
    def reset(self, problem: Problem) -> str | Awaitable[str | None] | None:
        """Starts the episode. A first observation, if there is one, is added to the problem's prompt."""

    @abstractmethod
    def step(self, action: Any) -> Step | Awaitable[Step]:
        """Acts on the text of the model's turn, less its reasoning."""

    def close(self) -> Awaitable[None] | None:
        """Frees what the episode held, however it ended."""
        return None

    def snapshot(self) -> Any:
        """The state, as a value that `copy.deepcopy` can copy. With None, a fork gets there by replay."""
        return None

    def restore(self, snapshot: Any) -> Awaitable[None] | None:
        """Takes on the state of another episode of the same problem. It is called after `reset`."""
        raise NotImplementedError("an environment that has snapshot() needs restore() too")
