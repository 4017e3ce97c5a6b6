"""GRPO's rollouts."""

from collections.abc import Sequence

from pydantic import PositiveInt

from forkwise.rollouts.base import Strategy
from forkwise.rollouts.explorer import Explorer
from forkwise.settings import Settings
from forkwise.trajectories import Group, Rollout


class Independent(Strategy, Settings):
    """Samples whole responses."""

    group_size: PositiveInt = 8
    """The responses to each problem."""

    async def grow(self, explorer: Explorer, sampled: Sequence[Rollout] = ()) -> list[Group]:
        return [Group(explorer.problem, await explorer.roots(self.group_size, sampled))]
