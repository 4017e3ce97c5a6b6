"""Rollouts that fork where a signal points."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt

from forkwise import metrics
from forkwise.rollouts.base import Strategy
from forkwise.rollouts.explorer import Explorer
from forkwise.scheduling import gather
from forkwise.settings import OneOf, Settings
from forkwise.signals import SIGNALS
from forkwise.signals.base import Signal
from forkwise.signals.hindsight import Hindsight
from forkwise.trajectories import Floats, Group, Indices, Rollout

Counts = Annotated[
    tuple[PositiveInt, ...],
    Field(min_length=1),
    BeforeValidator(lambda counts: [counts] if isinstance(counts, int) else counts),
]


class Point(NamedTuple):
    position: int
    score: float
    continuations: int


class Branching(Strategy, Settings):
    """Samples a few roots, and resamples each from its highest-scoring positions."""

    roots: PositiveInt = 2
    """The whole responses to each problem."""
    continuations: Counts = (4, 3)
    """For each fork point of a root, how many continuations it gets. The best point gets the most."""
    signal: Annotated[Signal, OneOf(Signal, SIGNALS)] = Hindsight()
    """What scores the positions."""

    @property
    def group_size(self) -> int:
        return self.roots * (1 + sum(self.continuations))

    async def grow(self, explorer: Explorer, sampled: Sequence[Rollout] = ()) -> list[Group]:
        roots = await explorer.roots(self.roots, sampled)
        plans = await gather(self._plan(root, explorer) for root in roots)
        forks = [
            explorer.fork(root, point.position, index)
            for root, points in zip(roots, plans, strict=True)
            for point in points
            for index in range(point.continuations)
        ]
        fresh = [explorer.root("fresh", index) for index in range(self.group_size - len(roots) - len(forks))]
        members = await explorer.grade([*roots, *await gather([*forks, *fresh])])
        metrics.observe("forks/valid", sum(map(len, plans)))
        metrics.count("forks/tokens_saved", sum(member.fork for member in members))
        return [Group(explorer.problem, members)]

    async def _plan(self, root: Rollout, explorer: Explorer) -> list[Point]:
        positions = explorer.forkable(root)
        if not len(positions):
            return []
        with metrics.timed("seconds/signal"):
            scores = await self.signal.suited_to(explorer.grader.task).score(root, positions, explorer.policy)
        root.notes |= {**scores.notes, "signal": {"positions": positions, "scores": scores.values}}
        gap = max(4, 0.05 * len(root.tokens))
        points = choose_points(positions, np.asarray(scores.values, dtype=float), self.continuations, gap)
        metrics.observe("forks/position", *(point.position / len(root.tokens) for point in points))
        metrics.observe("forks/signal", *(point.score for point in points))
        return points


def choose_points(positions: Indices, scores: Floats, continuations: Sequence[int], gap: float) -> list[Point]:
    """The best positions that lie a gap apart; the earliest wins a tie. Too few share out what is left."""
    best: list[int] = []
    for index in np.argsort(-scores, kind="stable").tolist():
        if len(best) == len(continuations) or np.isnan(scores[index]):
            break
        if all(abs(positions[index] - positions[other]) >= gap for other in best):
            best.append(index)
    counts = sorted(continuations, reverse=True)
    return [
        Point(int(positions[index]), float(scores[index]), sum(counts[rank :: len(best)]))
        for rank, index in enumerate(best)
    ]
