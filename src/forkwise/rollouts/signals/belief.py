"""Belief-shift signals (arXiv 2609.11061). A belief is the answer that the model would give if it had to stop now.

`Probe` reads it from top log-probabilities. `Lens` reads a profile: the log-probability of the response's own final
answer at each layer.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveInt

from forkwise.core import metrics
from forkwise.core.scheduling import gather
from forkwise.core.settings import Settings
from forkwise.core.types import Floats, Indices, Place, Rollout, Tokens
from forkwise.models.chat import ChatFormat
from forkwise.models.tree import shared_length
from forkwise.rollouts.signals.base import Scores, Signal
from forkwise.rollouts.strategy import Needs
from forkwise.samplers.base import SamplingSettings
from forkwise.samplers.measures import LensLogProbs, TopTokens
from forkwise.samplers.policy import Policy
from forkwise.tasks.base import Task

_PAST_ANY_ID = 2**20
_SETTLED_WITHIN = 0.1
"""A layer has settled once it is this close to the last layer, as a fraction of the profile's range."""


class Interruption(NamedTuple):
    context: Tokens
    """The tokens before the model's answer. They end with as much of the suffix as merges with no answer."""
    rest: str
    """The suffix's other text, with which an answer's first token starts."""
    answers: list[Tokens]
    """For each answer that was given, its tokens after the context."""


class BeliefShift(Signal, Settings):
    """Interrupts a response at each position, and prompts the model for its final answer."""

    prefers_lines: ClassVar[bool] = True

    suffix: str | None = Field(None, min_length=1)
    """The text that is appended to prompt for the final answer. By default, the task's."""

    def suited_to(self, task: Task) -> Self:
        return self.model_copy(update={"suffix": self.suffix or task.probe_suffix})

    def interrupted(
        self, root: Rollout, positions: Indices, chat: ChatFormat, answers: Sequence[str], room: int
    ) -> list[Interruption]:
        """Interrupts the root at each position. It stops once `room` more tokens wouldn't fit."""
        text = self.suffix or Task.probe_suffix
        in_line, on_new_line = (_split(each, answers, chat) for each in (text, text.removeprefix("\n")))

        def interrupt(at: int) -> Interruption:
            suffix = on_new_line if "\n" in chat.decode([root.tokens[at - 1]]) else in_line
            return suffix._replace(context=root.context_at(at) + suffix.context)

        return list(
            itertools.takewhile(lambda each: len(each.context) + room <= chat.context, map(interrupt, positions))
        )


def _split(suffix: str, answers: Sequence[str], chat: ChatFormat) -> Interruption:
    """Tokenises the suffix and each answer together, since a token such as " -" may hold a part of both."""
    alone, together = chat.tokenize(suffix), [chat.tokenize(suffix + answer) for answer in answers]
    kept = min(shared_length(alone, each) for each in together)
    rest = chat.decode(alone).removeprefix(chat.decode(alone[:kept]))
    return Interruption(alone[:kept], rest, [each[kept:] for each in together])


def shifts(beliefs: Sequence[Floats], distance: Callable[[Floats, Floats], float], positions: Indices) -> Scores:
    """Scores each position by the belief's change up to the next, so that a fork resamples the step that caused it."""
    values = np.full(len(positions), np.nan)
    values[: len(beliefs[1:])] = list(itertools.starmap(distance, itertools.pairwise(beliefs)))
    return Scores(values)


class Probe(BeliefShift):
    """Scores a step by the Jensen-Shannon divergence between the model's answer distributions before and after it."""

    length: PositiveInt | None = None
    """How many tokens of the answer to compare. By default 1, or 16 for code."""

    def suited_to(self, task: Task) -> Self:
        return super().suited_to(task).model_copy(update={"length": self.length or task.probe_length})

    async def score(self, root: Rollout, positions: Indices, policy: Policy) -> Scores:
        length = self.length or Task.probe_length
        own = root.verdict.answer or ("1" if length == 1 else "")
        answers = ["1", "-1"] if re.match(r"-?\d", own) else [own]
        cuts = self.interrupted(root, positions, policy.chat, answers, length + 1)
        # Every cut gets the same random numbers, so that a belief that hasn't changed samples the same answer.
        beliefs = await gather(_read(cut, length, (*root.place, "probe"), policy) for cut in cuts)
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

    def needs(self) -> Needs:
        return Needs(local_model=True)

    async def score(self, root: Rollout, positions: Indices, policy: Policy) -> Scores:
        if not (answer := root.verdict.answer):
            return await Probe(suffix=self.suffix).score(root, positions, policy)
        room = min(len(policy.chat.tokenize(answer)) + 1, self.max_tokens)  # One more token may start in the suffix.
        cuts = self.interrupted(root, positions, policy.chat, [answer], room)
        logprobs = await gather(policy.read(cut.context, cut.answers[0][:room], LensLogProbs()) for cut in cuts)
        beliefs = [_READOUTS[self.readout](each.sum(axis=0)) for each in logprobs]
        return shifts(beliefs, lambda before, after: float(np.linalg.norm(after - before)), positions)
