"""GRPO's credit."""

from collections.abc import Sequence

import numpy as np

from forkwise.credit.base import Credit, centred
from forkwise.settings import Settings
from forkwise.trajectories import Group, Sample


class GroupCredit(Credit, Settings):
    """Gives each token its rollout's reward, less the group's mean. A fork trains on its new suffix only."""

    normalize: bool = True
    """Divides by the standard deviation of the group's rewards."""

    def assign(self, groups: Sequence[Group]) -> list[list[Sample]]:
        return [self._assign(group) for group in groups]

    def _assign(self, group: Group) -> list[Sample]:
        rewards = [member.verdict.reward for member in group.members]
        advantages = centred(rewards)
        if self.normalize and advantages.any():
            advantages /= np.nanstd(np.array(rewards, dtype=float), ddof=1) + 1e-6
        return [Sample.of(member, advantages[index], member.own) for index, member in enumerate(group.members)]
