"""Compares two arms seed by seed: the cost of reaching a target accuracy, and their final evaluations."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

Point = Mapping[str, float]
"""One evaluation: its figures, and each of `COSTS` up to its step. If too many responses were ungraded, it has only
`accuracy_low` and `accuracy_high` for figures. `exported` marks an earlier step that is the run's result."""
Curve = Sequence[Point]

COSTS = ("seconds", "tokens_generated", "tokens_trained", "environment_steps")
"""A point has the last only if the run has an environment."""
FIGURES = ("accuracy", "ece", "brier")


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with its 95% Student's t interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        mean, half = float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
        return cls(mean, mean - half, mean + half)

    def side_of(self, tie: float) -> int:
        """Returns 1 or -1 if the whole interval is above or below `tie`, and otherwise 0."""
        return (self.low > tie) - (self.high < tie)


@dataclass(frozen=True)
class Ratio(Estimate):
    """The geometric mean of an arm's cost over its baseline's."""

    bound: Literal["at least", "at most"] | None = None
    """Set if one of the two missed the target in some seeds. Its whole run then stands in for the higher true cost."""

    def side_of(self, tie: float = 1) -> int:
        side = super().side_of(tie)
        return 0 if (self.bound, side) in (("at least", -1), ("at most", 1)) else side


def _ranked_points(curve: Curve) -> Curve:
    return [point for point in curve if "accuracy" in point]


def final_point(curve: Curve) -> Point:
    return next((point for point in curve if "exported" in point), curve[-1])


def can_be_ranked(curve: Curve, target: float | None) -> bool:
    """Returns whether a run's outcome is known: its start, its end, and where it first reached the target."""
    if "accuracy" not in curve[0] or "accuracy" not in final_point(curve):
        return False
    may_reach = [point for point in curve if target and point.get("accuracy", point.get("accuracy_high", 0)) >= target]
    return not may_reach or "accuracy" in may_reach[0]


def costs_of(curves: Iterable[Curve]) -> list[str]:
    """Returns the names of the costs that all these runs have."""
    starts = [curve[0] for curve in curves]
    return [cost for cost in COSTS if all(cost in start for start in starts)]


def cost_to(target: float, curve: Curve) -> dict[str, float] | None:
    """Returns the costs where the curve first reaches the target, by linear interpolation. None if it never does."""
    for before, after in itertools.pairwise([curve[0], *_ranked_points(curve)]):
        if after["accuracy"] >= target:
            share = (
                (target - before["accuracy"]) / (after["accuracy"] - before["accuracy"]) if after is not before else 0
            )
            return {cost: before[cost] + share * (after[cost] - before[cost]) for cost in costs_of([curve])}
    return None


def ratios(target: float, arm: Sequence[Curve], baseline: Sequence[Curve]) -> dict[str, Ratio]:
    """Returns a ratio for each cost that both arms have. It is empty if both missed the target in some seed."""
    ours, theirs = ([cost_to(target, curve) for curve in curves] for curves in (arm, baseline))
    if None in ours and None in theirs:
        return {}
    bound: Literal["at least", "at most"] | None = "at least" if None in ours else "at most" if None in theirs else None
    found = {}
    for cost in costs_of([*arm, *baseline]):
        own, other = (
            np.array([(reached or curve[-1])[cost] for reached, curve in zip(*side, strict=True)])
            for side in ((ours, arm), (theirs, baseline))
        )
        if own.all() and other.all():
            logs = Estimate.of(np.log(own / other))
            found[cost] = Ratio(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high), bound)
    return found


def sign_tests(target: float, arm: Sequence[Curve], baseline: Sequence[Curve]) -> dict[str, int]:
    """Returns 1 or -1 where the arm is above or below the baseline in more seeds than chance explains, and otherwise 0.

    It tests `reached` and each cost. Unlike a ratio, it holds however many runs missed the target.
    """

    def beats(winner: Sequence[Curve], loser: Sequence[Curve], cost: str) -> bool:
        pairs = [
            (cost_to(target, own), cost_to(target, other) or other[-1])
            for own, other in zip(winner, loser, strict=True)
        ]
        return _is_most(sum(bool(own and own[cost] < other[cost]) for own, other in pairs), len(pairs))

    leads = [
        bool(cost_to(target, own)) - bool(cost_to(target, other)) for own, other in zip(arm, baseline, strict=True)
    ]
    more, fewer = leads.count(1), leads.count(-1)
    sides = {cost: beats(baseline, arm, cost) - beats(arm, baseline, cost) for cost in costs_of([*arm, *baseline])}
    return sides | {"reached": _is_most(more, more + fewer) - _is_most(fewer, more + fewer)}


def _is_most(count: int, trials: int) -> bool:
    return bool(stats.binom.sf(count - 1, trials, 0.5) < 0.025)


def differences(arm: Sequence[Curve], baseline: Sequence[Curve]) -> dict[str, Estimate]:
    """Returns the arm's final evaluation minus the baseline's, for each figure that every run has."""
    ours, theirs = list(map(final_point, arm)), list(map(final_point, baseline))
    return {
        figure: Estimate.of([own[figure] - other[figure] for own, other in zip(ours, theirs, strict=True)])
        for figure in FIGURES
        if all(figure in point for point in (*ours, *theirs))
    }


def common_target(curves: Sequence[Curve]) -> float | None:
    """Returns the highest whole percent that every run reaches, or None if some run starts there."""
    bests = [max(point["accuracy"] for point in _ranked_points(curve)) for curve in curves]
    target = math.floor(100 * min(bests) + 1e-9) / 100
    return target if target > max(curve[0]["accuracy"] for curve in curves) else None


def merit(target: float | None, curves: Sequence[Curve]) -> tuple[float, float]:
    """Ranks a tuning candidate: by how many runs reach the target and how cheaply, or else by their final accuracy.

    The cost is in tokens, so that a busy machine can't change the choice.
    """
    if not all(can_be_ranked(curve, target) for curve in curves):
        return -1, 0
    costs = filter(None, (cost_to(target, curve) for curve in curves if target))
    reached = [each["tokens_generated"] + each["tokens_trained"] for each in costs]
    if reached:
        return len(reached), -float(np.mean(reached))
    return 0, float(np.mean([final_point(curve)["accuracy"] for curve in curves]))
