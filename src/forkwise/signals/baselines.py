"""Signals that need neither an outcome nor a belief."""

from forkwise.samplers.policy import Policy
from forkwise.settings import Settings
from forkwise.signals.base import Scores, Signal
from forkwise.trajectories import Indices, Rollout


class Entropy(Signal, Settings):
    """Scores a position by the entropy of the whole next-token distribution."""

    async def score(self, root: Rollout, positions: Indices, policy: Policy) -> Scores:
        entropies = await policy.entropies(root.prompt_tokens, root.tokens, policy.temperature)
        return Scores(entropies[positions])
