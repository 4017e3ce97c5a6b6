"""The logit lens signal: how strongly each layer already predicts the response's own final answer.

A profile is that answer's log-probability at each layer.
"""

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
"""A layer has settled once it is this close to the last layer, as a fraction of the profile's range."""


def _depth(profile: Floats) -> Floats:
    settled = abs(profile - profile[-1]) <= _SETTLED_WITHIN * np.ptp(profile)
    return np.flatnonzero(settled)[:1].astype(float)


_READOUTS: dict[str, Callable[[Floats], Floats]] = {
    "shape": lambda profile: profile,
    "height": lambda profile: profile[len(profile) // 2 :].mean(),
    "depth": _depth,
}


class Lens(BeliefShift):
    """Scores a step by how it changes the answer's log-probability at each layer. With no answer, it uses `probe`."""

    readout: Literal["shape", "height", "depth"] = "shape"
    """What is compared: "shape" is every layer's value, "height" their mean over the deeper half of the layers, and
    "depth" the layer where they settle.
    """
    max_tokens: PositiveInt = 64
    """Scores only this many tokens of a long answer, such as a program."""

    async def score(self, root: Rollout, positions: Indices, policy: Policy) -> Scores:
        if not (answer := root.verdict.answer):
            return await Probe(suffix=self.suffix).score(root, positions, policy)
        room = min(len(policy.chat.tokenize(answer)) + 1, self.max_tokens)  # One more token may start in the suffix.
        cuts = self.interrupted(root, positions, policy.chat, [answer], room)
        logprobs = await gather(policy.read(cut.context, cut.answers[0][:room], LensLogProbs()) for cut in cuts)
        beliefs = [_READOUTS[self.readout](each.sum(axis=0)) for each in logprobs]
        return shifts(beliefs, lambda before, after: float(np.linalg.norm(after - before)), positions)
