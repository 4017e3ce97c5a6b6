"""The probe signal: what the model would answer if it had to stop here. It needs only top log-probabilities."""

import re
from typing import Self

import numpy as np
from pydantic import PositiveInt

from forkwise import metrics
from forkwise.samplers.base import SamplingSettings
from forkwise.samplers.measures import TopTokens
from forkwise.samplers.policy import Policy
from forkwise.scheduling import gather
from forkwise.signals.base import Scores
from forkwise.signals.belief import BeliefShift, Interruption, shifts
from forkwise.tasks.base import Task
from forkwise.trajectories import Floats, Indices, Place, Rollout, Tokens

_PAST_ANY_ID = 2**20


class Probe(BeliefShift):
    """Scores a step by the Jensen-Shannon divergence between the model's answer distributions before and after it."""

    length: PositiveInt | None = None
    """How many tokens of the answer to compare. By default 1, or 16 for code."""

    def suited_to(self, task: Task) -> Self:
        return super().suited_to(task).model_copy(update={"length": self.length or task.probe_length})

    async def score(self, root: Rollout, positions: Indices, policy: Policy) -> Scores:
        length = self.length or Task.probe_length
        own = root.verdict.answer or "1" * (length == 1)
        answers = ["1", "-1"] if re.match(r"-?\d", own) else [own]
        cuts = self.interrupted(root, positions, policy.chat, answers, length + 1)
        beliefs = await gather(
            _read(cut, length, (*root.place, "probe", index), policy) for index, cut in enumerate(cuts)
        )
        return shifts(beliefs, _mean_divergence, positions)


async def _read(cut: Interruption, length: int, place: Place, policy: Policy) -> Floats:
    """Returns the top tokens at each position of a sampled answer: [length, 2, 20], or fewer rows if it ends early."""
    if cut.rest and length == 1:
        return (await _first_after_the_rest(cut, policy))[None]
    answer: Tokens = ()
    if length > 1:
        answer = (await policy.generate(cut.context, place, SamplingSettings(max_tokens=length - 1))).tokens
    return await _top_tokens(cut.context, answer, policy)


async def _first_after_the_rest(cut: Interruption, policy: Policy) -> Floats:
    """Returns the likeliest starts of an answer [2, 20], given that the model first finishes the suffix.

    A lead, such as " " or " -", says almost nothing yet, so it is followed for one more token.
    """
    decode = policy.chat.decode
    leads = sorted({first for first, *more in cut.answers if more and not re.search(r"\w", decode([first]))})
    forced: list[Tokens] = [(lead,) for lead in leads]
    reads = await gather(_top_tokens(cut.context, each, policy) for each in forced or [()])
    ids, logprobs = reads[0][0]
    first = dict(zip(ids.astype(int).tolist(), logprobs.tolist(), strict=True))
    starts = {token: logprob for token, logprob in first.items() if decode([token]).startswith(cut.rest)}
    for rank, lead in enumerate(leads, start=1):
        second = reads[rank - 1][1]
        starts.pop(lead, None)
        starts |= zip(second[0] + rank * _PAST_ANY_ID, second[1] + first.get(lead, logprobs.min()), strict=True)
    return np.array(sorted((starts or first).items(), key=lambda start: -start[1])[: len(ids)]).T


async def _top_tokens(context: Tokens, answer: Tokens, policy: Policy) -> Floats:
    """Returns the top tokens at each position of the answer, and at the next unless it has ended."""
    if policy.chat.end_tokens.isdisjoint(answer):
        answer += context[-1:]  # A dummy target: only the distribution that predicts it is used.
        metrics.count("tokens_generated")
    return await policy.read(context, answer, TopTokens())


def _mean_divergence(before: Floats, after: Floats) -> float:
    return float(np.mean(list(map(jensen_shannon, before, after))))


def jensen_shannon(first: Floats, second: Floats) -> float:
    """Returns the Jensen-Shannon divergence, in nats, between two lists of top tokens [2, k].

    A token that is missing from one list gets half of that list's smallest probability.
    """
    support = np.union1d(first[0], second[0])
    sides = np.empty((2, len(support)))
    for side, (ids, logprobs) in zip(sides, (first, second), strict=True):
        side[:] = logprobs.min() - np.log(2)
        side[support.searchsorted(ids)] = logprobs
    sides -= np.logaddexp.reduce(sides, axis=1, keepdims=True)
    mixture = np.logaddexp(*sides) - np.log(2)
    return max(0.0, float((np.exp(sides) * (sides - mixture)).sum()) / 2)
