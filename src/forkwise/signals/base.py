"""What a fork signal must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from forkwise.samplers.policy import Policy
from forkwise.tasks.base import Task
from forkwise.trajectories import Floats, Indices, Rollout


@dataclass(frozen=True)
class Scores:
    values: Floats
    """One for each position: the higher, the better a place to fork. NaN rules a position out."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """JSON values to save with the rollout, for the report."""


class Signal(ABC):
    """Scores the places where a rollout could fork. Choosing among them is the layout's job."""

    @abstractmethod
    async def score(self, root: Rollout, positions: Indices, policy: Policy) -> Scores:
        """Scores a graded rollout's positions, which rise. A fork at i keeps the tokens before i."""

    def suited_to(self, task: Task) -> "Signal":
        """This signal, with whatever it takes from the task."""
        return self
