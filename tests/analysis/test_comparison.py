import math
import random

import pytest
from scipy import stats

from forkwise.analysis import paired
from forkwise.analysis.comparison import comparison_tables, summarize


def curve(seconds, *accuracies):
    """A run that is evaluated every `seconds`, and generates 10 tokens a second."""
    return [
        {"accuracy": accuracy, "seconds": n * seconds, "tokens_generated": 10 * n * seconds, "tokens_trained": 0}
        for n, accuracy in enumerate(accuracies)
    ]


def compared(arm, baseline, target=0.5):
    return summarize({"old": baseline, "new": arm}, {"old": {}, "new": {}}, ["old"], target, has_finals=True)


def test_the_cost_is_interpolated_at_the_first_crossing():
    assert paired.cost_to(0.5, curve(10, 0.1, 0.4, 0.8, 0.2, 0.9))["seconds"] == pytest.approx(12.5)
    assert paired.cost_to(0.5, curve(10, 0.5, 0.5))["seconds"] == 0
    assert paired.cost_to(0.5, curve(10, 0.1, 0.4)) is None


def test_ratios_and_differences_are_those_of_a_paired_t_test():
    ours, theirs = [3, 5, 4, 9], [4, 9, 5, 20]
    arm = [curve(each, 0, 0.5, 0.6 + each / 100) for each in ours]
    [difference] = compared(arm, [curve(each, 0, 0.5, 0.6) for each in theirs]).differences
    logs = stats.ttest_rel(list(map(math.log, ours)), list(map(math.log, theirs))).confidence_interval()
    ratio, final = difference.ratios["seconds"], difference.final["accuracy"]
    assert (ratio.low, ratio.high) == pytest.approx(tuple(map(math.exp, logs)))
    assert (final.low, final.high) == pytest.approx(stats.ttest_1samp([n / 100 for n in ours], 0).confidence_interval())
    assert "tokens_trained" not in difference.ratios


def test_environment_steps_are_compared_if_both_arms_have_them():
    def playing(seconds):
        return [point | {"environment_steps": point["seconds"] ** 2} for point in curve(seconds, 0, 0.5)]

    assert paired.ratios(0.5, [playing(1), playing(2)], [playing(2), playing(4)])["environment_steps"].value == 0.25
    assert "environment_steps" not in paired.ratios(0.5, [playing(1), playing(2)], [curve(2, 0, 0.5)] * 2)


def test_equal_arms_are_told_apart_one_time_in_twenty():
    rng = random.Random(0)

    def arm():
        return [curve(rng.lognormvariate(0, 0.3), 0, 1) for _ in range(5)]

    wrong = [paired.ratios(0.5, arm(), arm())["seconds"].side_of(1) != 0 for _ in range(500)]
    assert sum(wrong) / len(wrong) == pytest.approx(0.05, abs=0.025)


@pytest.mark.parametrize(
    ("seconds", "last", "verdict"),
    [
        ([9, 11, 10], 0.6, "These seeds can't tell new from old."),
        ([5, 5.1, 5], 0.6, "Beside old, new reaches the target sooner, and generates fewer tokens on the way. These"),
        ([20, 21, 20], 0.4, "Beside old, new reaches the target later"),
        ([5, 5.1, 5], 0.4, "Beside old, new ends less accurate. These seeds can't tell them apart in seconds"),
    ],
)
def test_a_verdict_claims_only_what_an_interval_shows(seconds, last, verdict):
    """In the last case the new arm is cheap, but never reaches the target."""
    comparison = compared([curve(each, 0, last) for each in seconds], [curve(10, 0, 0.6)] * 3)
    assert comparison.differences[0].verdict.startswith(verdict)


def test_a_missed_target_gives_a_bound_or_no_ratio():
    reaching, missing = [curve(10, 0, 0.5)] * 2, [curve(10, 0, 0.5), curve(40, 0, 0.4)]
    assert paired.ratios(0.5, reaching, missing)["seconds"].bound == "at most"
    assert paired.ratios(0.5, missing, missing) == {}
    arms, differences, _ = comparison_tables(compared([curve(40, 0, 0.4)] * 2, reaching)).values()
    assert [row["reached"] for row in arms] == ["2 of 2", "0 of 2"] and differences[0]["seconds"] == "at least 4.00"


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        (
            [0.6] * 15 + [0.4],
            [0.4] * 16,
            "Beside old, new misses the target in fewer seeds, and reaches the target soon",
        ),
        ([0.6] * 15 + [0.4], [0.6] * 16, "Beside old, new reaches the target sooner"),
        ([0.6, 0.4] * 8, [0.4, 0.6] * 8, "These seeds can't tell new from old."),
        ([0.4] * 16, [0.4] * 16, "These seeds can't tell new from old. Neither reached the target."),
    ],
)
def test_a_few_misses_do_not_hide_a_clear_winner(ours, theirs, verdict):
    comparison = compared([curve(2, 0, last) for last in ours], [curve(10, 0, last) for last in theirs])
    assert comparison.differences[0].verdict.startswith(verdict)


def test_the_default_target_is_one_that_every_run_reaches_and_none_starts_at():
    assert paired.common_target([curve(1, 0.1, 0.58, 0.3), curve(1, 0.2, 0.7)]) == 0.58
    comparison = compared([curve(1, 0.2, 0.1)] * 2, [curve(1, 0.2, 0.7)] * 2, target=None)
    assert comparison.target is None and comparison.differences[0].verdict == "Beside old, new ends less accurate."


def test_tuning_prefers_reaching_the_target_and_then_reaching_it_soon():
    slow, quick, missing, worse = curve(9, 0, 0.6), curve(1, 0, 0.6), curve(1, 0, 0.4), curve(1, 0, 0.3)
    order = [[worse, worse], [missing, worse], [quick, missing], [slow, slow], [quick, slow]]
    assert sorted(order[1::2] + order[::2], key=lambda curves: paired.merit(0.5, curves)) == order


def with_bounds(run, index, low, high):
    costs = {cost: run[index][cost] for cost in paired.costs_of([run])}
    return [*run[:index], costs | {"accuracy_low": low, "accuracy_high": high}, *run[index + 1 :]]


@pytest.mark.parametrize(
    ("index", "high", "is_ranked"), [(0, 0.3, False), (1, 0.4, True), (1, 0.9, False), (3, 1, True), (4, 1, False)]
)
def test_an_arm_is_not_ranked_if_its_outcome_rests_on_an_evaluation_with_only_bounds(index, high, is_ranked):
    runs = [curve(seconds, 0.1, 0.3, 0.6, 0.7, 0.8) for seconds in (1, 2)]
    outcome = compared([runs[0], with_bounds(runs[1], index, 0.2, high)], runs)
    [difference], (_, arm) = outcome.differences, outcome.arms
    assert bool(difference.ratios) == bool(difference.final) == bool(arm.to_target) == is_ranked
    assert ("too many responses of new were ungraded" in difference.verdict) != is_ranked


def test_an_unranked_arm_is_shown_with_bounds_and_never_chosen_by_tuning():
    known = [curve(1, 0.1, 0.2)] * 2
    bounded = [with_bounds(curve(1, 0.1, 0.9), 1, 0.5, 1.0)] * 2
    means, *_ = comparison_tables(compared(bounded, known, target=None)).values()
    assert [row["final accuracy, %"] for row in means] == ["20.0 ± 0.0", "50.0 to 100.0, unranked"]
    assert paired.merit(None, bounded) < paired.merit(None, known)
