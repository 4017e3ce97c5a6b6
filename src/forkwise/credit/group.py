"""GRPO's group-relative advantages."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from forkwise.credit.base import Credit, centred, differ
from forkwise.settings import Settings
from forkwise.trajectories import Group, Sample


class GroupCredit(Credit, Settings):
    """A token's advantage is its rollout's reward minus the group's mean. A fork trains only on its new tokens."""

    normalize: bool | Literal["batch"] = True
    """Divides advantages by the standard deviation of the group's rewards, or with "batch", of all the step's."""
    std_epsilon: PositiveFloat = 1e-6
    """Added to that standard deviation. TRL's is 1e-4."""

    @property
    def per_group(self) -> bool:
        return self.normalize != "batch"

    def assign(self, groups: Sequence[Group]) -> list[list[Sample]]:
        rewards = [[member.verdict.reward for member in group.members] for group in groups]
        if self.normalize == "batch":
            scales = [self._scale([reward for own in rewards for reward in own])] * len(groups)
        else:
            scales = [self._scale(own) for own in rewards]
        return [
            [
                Sample.of(member, advantage, member.own)
                for member, advantage in zip(group.members, centred(own) / scale, strict=True)
            ]
            for group, own, scale in zip(groups, rewards, scales, strict=True)
        ]

    def _scale(self, rewards: Sequence[float | None]) -> float:
        if not self.normalize or not differ(rewards):
            return 1.0
        return float(np.nanstd(np.array(rewards, dtype=float), ddof=1)) + self.std_epsilon
