"""The range in which each metric's running mean should stay."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forkwise.tracking import advice
from forkwise.tracking.advice import Situation, Table, mean_of

MOST_WITHOUT_SIGNAL = 0.75


@dataclass(frozen=True)
class Check:
    metric: str
    is_bad: Callable[[float], bool]
    problem: str
    advise: Callable[[Situation], str]
    measure: Callable[[Sequence[Table], str], float | None] = mean_of


def _invalid_share(lines: Sequence[Table], metric: str) -> float | None:
    return sum(shares.values()) if (shares := advice.invalid_hints(lines)) else None


CHECKS = (
    Check(
        "groups/no_signal",
        lambda share: share > MOST_WITHOUT_SIGNAL,
        "{:.0%} of groups give no signal, since all their rewards are equal.",
        advice.for_no_signal,
    ),
    Check(
        "truncated",
        lambda share: share > 0.3,
        "{:.0%} of responses are cut off at the token limit.",
        advice.for_truncation,
    ),
    Check(
        "reflection/agreement",
        lambda share: share < 0.8,
        "Only {:.0%} of reflections agree with the verifier, so this model may be too small to gain from them.",
        advice.for_reflections,
    ),
    Check(
        "hints/invalid",
        lambda share: share > 0.5,
        "{:.0%} of hints are invalid, and can't rescue a problem.",
        advice.for_invalid_hints,
        _invalid_share,
    ),
    Check(
        "grader_errors",
        lambda share: share > 0.05,
        "The grader failed on {:.0%} of responses, which get no gradient.",
        advice.for_grader_errors,
    ),
    Check(
        "logprob_gap",
        lambda nats: nats > 0.1,
        "The sampler and the learner have drifted apart, by {:.2f} nats per token.",
        advice.for_drift,
    ),
    Check("updates_not_finite", bool, "Some gradients were not finite, and were dropped.", advice.for_overflow),
)


def silent_terms(lines: Sequence[Table]) -> list[Check]:
    """Returns a check for each of the reward's terms that scored no response in the whole run."""
    keys = {key for line in lines if "tokens_trained" in line for key in line}
    terms = sorted(key.removeprefix("missing/") for key in keys if key.startswith("missing/"))
    problem = "One of the reward's terms has only ever been None or NaN."
    return [
        Check(f"missing/{term}", bool, problem, functools.partial(advice.for_silent_term, term))
        for term in terms
        if f"reward/{term}" not in keys
    ]


def constant_terms(lines: Sequence[Table]) -> list[Check]:
    """Returns a check for each of the reward's terms that gave every response of the whole run the same score."""
    steps, checks = [line for line in lines if "tokens_trained" in line], []
    for metric in (key for line in steps[-1:] for key in line if key.startswith("reward_range/")):
        term = metric.removeprefix("reward_range/")
        score = steps[-1].get(f"reward/{term}")
        figures = ((line.get(f"reward/{term}"), line.get(metric), line.get(f"missing/{term}", 0)) for line in steps)
        if score is not None and all(each == (score, 0, 0) for each in figures):
            name = term.replace("{", "{{").replace("}", "}}")
            problem = f"The reward's term '{name}' has been {score:g} for every response so far, so it teaches nothing."
            checks.append(Check(metric, operator.not_, problem, functools.partial(advice.for_constant_term, term)))
    return checks
