"""The outcome of a comparison: each arm's figures, its differences from the baselines, and tables that show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from forkwise.analysis import paired
from forkwise.analysis.paired import FIGURES, Curve, Estimate, Ratio

Table = list[dict[str, str]]


@dataclass(frozen=True)
class ArmSummary:
    arm: str
    tuned: dict[str, Any]
    """The settings that tuning chose."""
    reached: int | None
    """The number of seeds that reached the target."""
    to_target: dict[str, float]
    """The mean of each cost over those seeds."""
    final: dict[str, Estimate]
    """Empty if runs stop at the target."""
    bounds: tuple[float, float] | None = None
    """Set if too many responses were ungraded to rank the arm: the means of the bounds on its final accuracies."""


@dataclass(frozen=True)
class Difference:
    arm: str
    baseline: str
    ratios: dict[str, Ratio]
    final: dict[str, Estimate]
    verdict: str


@dataclass(frozen=True)
class Comparison:
    seeds: int
    start: float | None
    """The mean accuracy before training. None if no run has one."""
    target: float | None
    """None if none was given, and no accuracy above the start was reached by every run."""
    arms: list[ArmSummary]
    differences: list[Difference]


def summarize(
    curves: Mapping[str, Sequence[Curve]],
    tuned: Mapping[str, dict[str, Any]],
    baselines: Sequence[str],
    target: float | None,
    has_finals: bool,
) -> Comparison:
    """`curves` has each arm's runs, in the same order of seeds. A baseline is compared only with earlier ones."""
    every = [curve for own in curves.values() for curve in own]
    if not target and (known := [curve for curve in every if paired.can_be_ranked(curve, None)]):
        target = paired.common_target(known)
    unranked = [arm for arm, own in curves.items() if not all(paired.can_be_ranked(curve, target) for curve in own)]
    arms = [
        _bounded(arm, own, tuned[arm]) if arm in unranked else _summary(arm, own, tuned[arm], target, has_finals)
        for arm, own in curves.items()
    ]
    differences = []
    for rank, baseline in enumerate(baselines):
        for arm in (arm for arm in curves if arm not in baselines[: rank + 1]):
            if names := " and ".join(name for name in (arm, baseline) if name in unranked):
                verdict = f"{arm} is not compared with {baseline}: too many responses of {names} were ungraded."
                differences.append(Difference(arm, baseline, {}, {}, verdict))
            else:
                differences.append(_difference(arm, baseline, curves, target, has_finals))
    starts = [curve[0]["accuracy"] for curve in every if "accuracy" in curve[0]]
    return Comparison(len(every) // len(curves), fmean(starts) if starts else None, target, arms, differences)


def _bounded(arm: str, curves: Sequence[Curve], tuned: dict[str, Any]) -> ArmSummary:
    def mean(bound: str) -> float:
        return fmean(point[bound if bound in point else "accuracy"] for point in map(paired.final_point, curves))

    return ArmSummary(arm, tuned, None, {}, {}, (mean("accuracy_low"), mean("accuracy_high")))


def _summary(
    arm: str, curves: Sequence[Curve], tuned: dict[str, Any], target: float | None, has_finals: bool
) -> ArmSummary:
    reached = [costs for curve in curves if target and (costs := paired.cost_to(target, curve))]
    means = {cost: fmean(each[cost] for each in reached) for cost in paired.costs_of(curves) if reached}
    ends = list(map(paired.final_point, curves))
    figures = [figure for figure in FIGURES if has_finals and all(figure in point for point in ends)]
    final = {figure: Estimate.of([point[figure] for point in ends]) for figure in figures}
    return ArmSummary(arm, tuned, len(reached) if target else None, means, final)


def _difference(
    arm: str, baseline: str, curves: Mapping[str, Sequence[Curve]], target: float | None, has_finals: bool
) -> Difference:
    ours, theirs = curves[arm], curves[baseline]
    ratios = paired.ratios(target, ours, theirs) if target else {}
    final = paired.differences(ours, theirs) if has_finals else {}
    sides = {name: each.side_of(1) for name, each in ratios.items()}
    sides |= {name: each.side_of(0) for name, each in final.items()}
    if target and not all(paired.cost_to(target, curve) for curve in (*ours, *theirs)):
        sides |= {name: side for name, side in paired.sign_tests(target, ours, theirs).items() if side}
    verdict = _verdict(arm, baseline, sides)
    if target and not any(paired.cost_to(target, curve) for curve in (*ours, *theirs)):
        verdict += " Neither reached the target."
    elif sides.get("seconds") and (ours[0][0]["tokens_generated"] or theirs[0][0]["tokens_generated"]):
        verdict += " The seconds leave out sampling a pool and selecting from it."
    return Difference(arm, baseline, ratios, final, verdict)


def _verdict(arm: str, baseline: str, sides: Mapping[str, int]) -> str:
    """Returns a sentence that claims only what an interval or a test shows."""
    claims = {
        "reached": ("misses the target in more seeds", "misses the target in fewer seeds"),
        "seconds": ("reaches the target sooner", "reaches the target later"),
        "tokens_generated": ("generates fewer tokens on the way", "generates more tokens on the way"),
        "accuracy": ("ends less accurate", "ends more accurate"),
    }
    shown = [pair[sides[name] > 0] for name, pair in claims.items() if sides.get(name)]
    if not shown:
        return f"These seeds can't tell {arm} from {baseline}."
    unclear = [name.replace("_", " ") for name in claims if sides.get(name) == 0]
    rest = f" These seeds can't tell them apart in {' or '.join(unclear)}." if unclear else ""
    return f"Beside {baseline}, {arm} {', and '.join(shown)}.{rest}"


def comparison_tables(comparison: Comparison) -> dict[str, Table]:
    """Returns each table by its title, for the terminal and the report. A column that no row has is left out."""
    start = "" if comparison.start is None else f"from {comparison.start:.1%} "
    goal = f"{start}to {comparison.target:.1%}" if comparison.target else "with no common target"
    return {
        f"Means of {comparison.seeds} seeds, {goal}": _aligned(
            [_arm_row(each, comparison.seeds) for each in comparison.arms]
        ),
        "Paired ratios and differences, with 95% intervals": _aligned(
            list(map(_difference_row, comparison.differences))
        ),
        "Verdicts": [{"arm": each.arm, "verdict": each.verdict} for each in comparison.differences],
    }


def _arm_row(summary: ArmSummary, seeds: int) -> dict[str, str]:
    return (
        {"arm": summary.arm, "tuned": ", ".join(f"{key}={value}" for key, value in summary.tuned.items())}
        | {"reached": "" if summary.reached is None else f"{summary.reached} of {seeds}"}
        | {
            _spaced(cost): f"{mean:,.1f}" if cost == "seconds" else f"{mean:,.0f}"
            for cost, mean in summary.to_target.items()
        }
        | {f"final {figure}, %": _points(each, "") for figure, each in summary.final.items()}
        | ({"final accuracy, %": _between(*summary.bounds)} if summary.bounds else {})
    )


def _difference_row(difference: Difference) -> dict[str, str]:
    return (
        {"arm": difference.arm, "baseline": difference.baseline}
        | {_spaced(cost): _ratio(each) for cost, each in difference.ratios.items()}
        | {f"final {figure}, points": _points(each, "+") for figure, each in difference.final.items()}
    )


def _ratio(ratio: Ratio) -> str:
    if ratio.bound:
        return f"{ratio.bound} {ratio.low if ratio.bound == 'at least' else ratio.high:.2f}"
    return f"{ratio.value:.2f} [{ratio.low:.2f}, {ratio.high:.2f}]"


def _points(estimate: Estimate, sign: str) -> str:
    return f"{100 * estimate.value:{sign}.1f} ± {100 * (estimate.high - estimate.value):.1f}"


def _between(low: float, high: float) -> str:
    return f"{100 * low:.1f} to {100 * high:.1f}, unranked"


def _spaced(name: str) -> str:
    return name.replace("_", " ")


def _aligned(rows: Table) -> Table:
    columns = {
        key: None for row in sorted(rows, key=len, reverse=True) for key in row if any(each.get(key) for each in rows)
    }
    return [{key: row.get(key, "") for key in columns} for row in rows]
