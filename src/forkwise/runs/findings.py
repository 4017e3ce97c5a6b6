"""What a run's metrics say is going wrong, in plain words. Training warns of these, and the report lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

_RECENT_STEPS = 10


@dataclass(frozen=True)
class _Check:
    metric: str
    low: float
    high: float
    message: str


_CHECKS = (
    _Check(
        "groups/no_signal", 0, 0.75,
        "{:.0%} of groups give no signal, since all their rewards are equal. If the problems are too hard, try "
        "--method hill or a larger rollout.group_size; if too easy, harder data or filter.drop_uniform=true.",
    ),
    _Check("truncated", 0, 0.3, "{:.0%} of responses are cut off at the limit. Try a larger sampling.max_tokens."),
    _Check(
        "reflection/agreement", 0.8, 1,
        "Only {:.0%} of reflections agree with the verifier, so this model may be too small to gain from them. "
        "Try rollout.signal=entropy, or compare signals with `forkwise forks --rank`.",
    ),
    _Check(
        "grader_errors", 0, 0.05,
        "The grader failed on {:.0%} of responses, which get no gradient. "
        "See why with `forkwise grade`, or try a larger task.timeout.",
    ),
    _Check(
        "logprob_gap", 0, 0.1,
        "The sampler and the learner have drifted apart, by {:.2f} nats a token. "
        "Try model.dtype=float32, and check that a server has the same model and precision.",
    ),
    _Check("updates_not_finite", 0, 0, "Some gradients were not finite, and were dropped. Try a lower optim.lr."),
)  # fmt: skip


def findings(lines: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """A message for each metric whose mean over the latest steps is out of its range."""
    recent = [line for line in lines if "tokens_trained" in line][-_RECENT_STEPS:]
    found = {}
    for check in _CHECKS:
        values = [line[check.metric] for line in recent if line.get(check.metric) is not None]
        if values and not check.low <= fmean(values) <= check.high:
            found[check.metric] = check.message.format(fmean(values))
    return found
