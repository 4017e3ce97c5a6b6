"""Credit assignment: turns rewards into an advantage and a loss weight for each token.

`GroupCredit` has GRPO's advantages, `LeaveOneOutCredit` has RLOO's, and `TreeCredit` has TreeRL's.
"""

import inspect
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PrivateAttr

from forkwise.core import metrics
from forkwise.core.errors import UserError
from forkwise.core.scheduling import run
from forkwise.core.settings import Settings
from forkwise.core.types import Floats, Group, Indices, Rollout, Sample
from forkwise.core.user_code import blaming
from forkwise.models.chat import ChatFormat
from forkwise.rollouts.signals.base import line_starts


class Credit(ABC):
    """Turns one policy's groups from a step into the Samples that its learner trains on. It must keep no state."""

    @property
    def per_group(self) -> bool:
        """Whether each group's samples depend on no other group. If so, each rank calls `assign` on its own groups."""
        return False

    @abstractmethod
    def assign(self, groups: Sequence[Group]) -> list[list[Sample]] | Awaitable[list[list[Sample]]]:
        """Returns a list for each group, with a Sample for each member, in order. It may be `async` to call a model."""

    def has_signal(self, group: Group) -> bool:
        """Returns whether a group has a learning signal: by default, whether its rewards differ."""
        return differ(member.verdict.reward for member in group.members)

    def with_chat(self, chat: ChatFormat) -> "Credit":
        """Returns this rule, ready for a policy whose tokens `chat` decodes."""
        return self


def assign_credit(credit: Credit, groups: Sequence[Group]) -> list[list[Sample]]:
    """Calls a credit rule and checks its result, since it may be a user's."""
    with blaming(credit, "assign"):
        result: Any = credit.assign(groups)
        samples = run(result) if inspect.iscoroutine(result) else result
        matches = len(samples or ()) == len(groups) and all(
            isinstance(own, Sequence) and len(own) == len(group.members) and all(isinstance(s, Sample) for s in own)
            for own, group in zip(samples or (), groups, strict=True)
        )
    if not matches:
        raise UserError(
            f"{type(credit).__name__}.assign must return a list for each group, with a Sample for each member, "
            f"not {samples!r:.80}."
        )
    return samples or []


def differ(rewards: Iterable[float | None]) -> bool:
    return len(set(rewards) - {None}) > 1


def centred(rewards: Sequence[float | None]) -> Floats:
    """Subtracts the mean reward. None is left out of the mean and gets 0. Equal rewards all get exactly 0."""
    values = np.array(rewards, dtype=float)
    return np.nan_to_num(values - np.nanmean(values)) if differ(rewards) else np.zeros(len(values))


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


class LeaveOneOutCredit(Credit, Settings):
    """A token's advantage is its rollout's reward minus the mean reward of the group's other rollouts."""

    normalize: bool = False
    """Divides advantages by the standard deviation of all the step's advantages."""
    std_epsilon: PositiveFloat = 1e-6
    """Added to that standard deviation. TRL's is 1e-4."""

    @property
    def per_group(self) -> bool:
        return not self.normalize

    def assign(self, groups: Sequence[Group]) -> list[list[Sample]]:
        advantages, graded = [], []
        for group in groups:
            rewards = [member.verdict.reward for member in group.members]
            is_graded = np.array([reward is not None for reward in rewards], dtype=bool)
            count = is_graded.sum()
            advantages.append(centred(rewards) * count / max(count - 1, 1))
            if count > 1:
                graded += advantages[-1][is_graded].tolist()
        scale = np.std(graded, ddof=1) + self.std_epsilon if self.normalize and graded else 1.0
        return [
            [Sample.of(member, each / scale, member.own) for member, each in zip(group.members, own, strict=True)]
            for group, own in zip(groups, advantages, strict=True)
        ]


class TreeCredit(Credit, Settings):
    """Scores each segment between forks by the mean reward of the leaves below it. Forks train on their prefix too."""

    subdivide: bool = False
    """Divides each segment's advantage among its lines, by their lengths. Otherwise each token gets all of it."""

    _chat: ChatFormat | None = PrivateAttr(None)

    @property
    def per_group(self) -> bool:
        return True

    def with_chat(self, chat: ChatFormat) -> Self:
        rule = self.model_copy()
        rule._chat = chat
        return rule

    def assign(self, groups: Sequence[Group]) -> list[list[Sample]]:
        return [self._assign(group.members) for group in groups]

    def _assign(self, members: Sequence[Rollout]) -> list[Sample]:
        rewards = centred([member.verdict.reward for member in members])  # So the tree's mean is 0.
        graded = np.array([member.verdict.reward is not None for member in members])
        lineages = [_lineage(member) for member in members]
        samples = []
        for member, lineage, is_graded in zip(members, lineages, graded, strict=True):
            shared = np.array([_shared_length(lineage, other) for other in lineages])
            advantages, start, parent_value = np.zeros(len(member.tokens)), 0, 0.0
            ends = np.unique(shared[shared > 0])
            for end in ends if is_graded else ():
                leaves = rewards[graded & (shared >= end)]
                value = leaves.mean()
                advantages[start:end] = (value + (value - parent_value)) / math.sqrt(len(leaves))
                start, parent_value = end, value
            if self.subdivide:
                assert self._chat
                advantages *= _shares_of_lines(member, ends, self._chat)
            samples.append(Sample.of(member, advantages, member.written))
        return samples


def _shares_of_lines(rollout: Rollout, ends: Indices, chat: ChatFormat) -> Floats:
    """Returns, for each token, the fraction of its segment that its line takes up. Observations don't count."""
    shares, lines = np.zeros(len(rollout.tokens)), line_starts(rollout, chat)
    for start, end in itertools.pairwise([0, *ends]):
        length = max(1, rollout.written[start:end].sum())
        for first, last in itertools.pairwise([start, *lines[(start < lines) & (lines < end)], end]):
            shares[first:last] = rollout.written[first:last].sum() / length
    return shares


def _lineage(rollout: Rollout) -> dict[Rollout, int]:
    """Maps the rollout and each of its ancestors to the length of the prefix that the rollout has from it."""
    held, length = {rollout: len(rollout.tokens)}, len(rollout.tokens)
    while rollout.parent:
        length, rollout = min(length, rollout.fork), rollout.parent
        held[rollout] = length
    return held


def _shared_length(first: dict[Rollout, int], second: dict[Rollout, int]) -> int:
    """Returns how many tokens two lineages inherit from a common ancestor. Tokens that match by chance don't count."""
    return max((min(first[ancestor], second[ancestor]) for ancestor in first.keys() & second.keys()), default=0)


class NoCredit(Credit, Settings):
    """Rewards play no part, so a token's advantage is only the term of `[teacher]`. Ungraded rollouts train too."""

    @property
    def per_group(self) -> bool:
        return True

    def assign(self, groups: Sequence[Group]) -> list[list[Sample]]:
        return [
            [replace(Sample.of(member, 0.0, member.own), weights=member.own.astype(float)) for member in group.members]
            for group in groups
        ]


CREDIT_RULES: dict[str, type[Settings]] = {
    "group": GroupCredit,
    "leave-one-out": LeaveOneOutCredit,
    "tree": TreeCredit,
    "none": NoCredit,
}


class LengthSettings(Settings):
    buffer: float = Field(0.0, ge=0, le=1)
    """DAPO's overlong penalty grows from 0 to 1 over this final fraction of `sampling.max_tokens`. 0 turns it off."""
    mask_truncated: bool = False
    """Truncated responses get no gradient, but still count in their group's baseline."""


@dataclass(frozen=True)
class LengthShaped(Credit):
    """Wraps any credit rule in DAPO's overlong penalty and overlong filtering."""

    inner: Credit
    settings: LengthSettings
    limit: int

    @property
    def per_group(self) -> bool:
        return self.inner.per_group

    def assign(self, groups: Sequence[Group]) -> list[list[Sample]]:
        samples = assign_credit(self.inner, [self._penalised(group) for group in groups])
        return [list(map(self._masked, group.members, own)) for group, own in zip(groups, samples, strict=True)]

    def has_signal(self, group: Group) -> bool:
        with blaming(self.inner, "has_signal", group.problem):
            return self.inner.has_signal(group)

    def _penalised(self, group: Group) -> Group:
        if not (buffer := self.settings.buffer * self.limit):
            return group
        copies = {member: replace(member) for member in group.members}
        for copy in copies.values():
            copy.parent = copies.get(copy.parent) if copy.parent else None
            length = max(call.stop - call.start for call in copy.calls)
            penalty = float(np.clip((length - (self.limit - buffer)) / buffer, 0, 1))
            metrics.observe("length_penalty", penalty)
            if copy.verdict.reward is not None:
                copy.verdict = replace(copy.verdict, reward=copy.verdict.reward - penalty)
        return replace(group, members=list(copies.values()))

    def _masked(self, member: Rollout, sample: Sample) -> Sample:
        masked = self.settings.mask_truncated and member.response.truncated
        return replace(sample, weights=np.zeros(len(sample.tokens))) if masked else sample
