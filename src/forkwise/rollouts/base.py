"""What a rollout strategy must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from forkwise.rollouts.explorer import Explorer
from forkwise.trajectories import Group, Rollout


class Strategy(ABC):
    """Samples one problem. It reads like its paper's algorithm, since the sampler does the batching."""

    @abstractmethod
    async def grow(self, explorer: Explorer, sampled: Sequence[Rollout] = ()) -> list[Group]:
        """Graded groups, the main policy's first. Roots are taken from `sampled` before any is drawn."""
