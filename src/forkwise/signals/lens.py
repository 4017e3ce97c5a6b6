"""The white-box read of a belief: how far is each layer committed to the chain's own answer?"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from forkwise.samplers.measures import LensLogProbs
from forkwise.samplers.policy import Policy
from forkwise.scheduling import gather
from forkwise.signals.base import Scores
from forkwise.signals.belief import BeliefShift, shifts
from forkwise.signals.probe import Probe
from forkwise.trajectories import Floats, Indices, Rollout

_SETTLED_WITHIN = 0.1
"""Of a profile's range."""


def _depth(profile: Floats) -> Floats:
    settled = abs(profile - profile[-1]) <= _SETTLED_WITHIN * np.ptp(profile)
    return np.flatnonzero(settled)[:1].astype(float)


_READOUTS: dict[str, Callable[[Floats], Floats]] = {
    "shape": lambda profile: profile,
    "height": lambda profile: profile[len(profile) // 2 :].mean(),
    "depth": _depth,
}


class Lens(BeliefShift):
    """Scores a step by how it changes the answer's log-probability at each layer. With no answer, it probes."""

    readout: Literal["shape", "height", "depth"] = "shape"
    """What is compared: the whole profile, its mean over the deeper half, or the layer where it settles."""
    max_tokens: PositiveInt = 64
    """Reads only this many tokens of a long answer, such as a program."""

    async def score(self, root: Rollout, positions: Indices, policy: Policy) -> Scores:
        answer = policy.chat.tokenize(root.verdict.answer or "")[: self.max_tokens]
        if not answer:
            return await Probe(suffix=self.suffix).score(root, positions, policy)
        contexts = self.interrupted(root, positions, policy.chat, len(answer))
        readings = await gather(policy.read(context, answer, LensLogProbs()) for context in contexts)
        beliefs = [_READOUTS[self.readout](reading.sum(axis=0)) for reading in readings]
        return shifts(beliefs, lambda before, after: float(np.linalg.norm(after - before)), positions)
