"""What a credit rule must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from forkwise.trajectories import Floats, Group, Sample


class Credit(ABC):
    """A pure function from one policy's groups of a step to what its learner sees."""

    @abstractmethod
    def assign(self, groups: Sequence[Group]) -> list[list[Sample]]:
        """For each group, a Sample for each member, in order."""

    def has_signal(self, group: Group) -> bool:
        """Whether a group's rewards differ, so that it can teach anything."""
        return differ(member.verdict.reward for member in group.members)


def differ(rewards: Iterable[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1


def centred(rewards: Sequence[float | None]) -> Floats:
    """Rewards less their mean. One that is None stays out of the mean and gets 0; equal ones get just 0."""
    values = np.array(rewards, dtype=float)
    return np.nan_to_num(values - np.nanmean(values)) if differ(rewards) else np.zeros(len(values))
