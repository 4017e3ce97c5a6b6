"""A response of several turns."""

from dataclasses import dataclass
from typing import Any

from forkwise.tasks.agents.environment import Step
from forkwise.trajectories import Message, Response, as_messages


@dataclass(frozen=True)
class Turn:
    """What the model wrote at one go, and what came of it."""

    start: int
    """Its first token, among the episode's."""
    message: Message
    step: Step | None
    """None if the episode's limit cut the turn off, so that it never reached the environment."""
    snapshot: Any = None
    """The environment before the turn."""

    @property
    def observed(self) -> list[Message]:
        if self.step is None or (self.step.done and not self.step.observation):
            return []
        return as_messages(self.step.observation)

    def __getstate__(self) -> dict[str, Any]:
        """Snapshots stay in their process: they may be large, or refer to what only it has."""
        return vars(self) | {"snapshot": None}


@dataclass(frozen=True)
class Episode(Response):
    """Its tokens and text hold the observations between the turns, and end with the last turn."""

    opening: str = ""
    """The first observation."""
    turns: tuple[Turn, ...] = ()
    replayable: bool = True

    @property
    def messages(self) -> list[Message]:
        return [message for turn in self.turns for message in (turn.message, *turn.observed)]

    def can_return_to(self, turn: int) -> bool:
        """Whether an environment may be brought to where it stood before a turn."""
        return turn == 0 or self.replayable or self.turns[turn].snapshot is not None
