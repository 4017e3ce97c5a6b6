"""Selects the responses, tokens and weights to train on from one problem's candidates.

`Funnel` and `PoolStats` count what passes each stage, and explain why a selection is empty.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from forkwise.core.scheduling import gather
from forkwise.core.types import Mask, Rollout
from forkwise.methods.offline.rules import Candidates, Quota, bolt_weights, correct, curvature_scores, incorrect
from forkwise.methods.offline.settings import OfflineSettings
from forkwise.samplers.policy import Policy


@dataclass(frozen=True)
class SelectedResponse:
    rollout: Rollout
    mask: Mask
    """The supervised tokens. The others are context."""
    weight: float
    curvature: float
    """For the report only: the response's share of the mismatch between the candidates and the Gibbs target."""


def is_eligible(candidates: Candidates, settings: OfflineSettings) -> bool:
    if settings.prompts == "solved":
        return bool(correct(candidates.graded))
    return settings.prompts == "all" or (
        len(correct(candidates.hot)) >= settings.correct and len(incorrect(candidates.cold)) >= settings.incorrect
    )


async def select_from(candidates: Candidates, settings: OfflineSettings, policy: Policy) -> list[SelectedResponse]:
    """Returns the selected responses, without those whose token mask is empty.

    Weights are normalised over all the candidates, and not again over those that are selected.
    """
    if not (graded := candidates.graded):
        return []
    ratios = bolt_weights([each.verdict.reward or 0.0 for each in graded], settings.beta)
    weights = ratios if settings.weights == "bolt" else np.ones_like(ratios)
    empirical = np.full(len(graded), 1 / len(graded))
    curvatures = curvature_scores(ratios * empirical, empirical)

    quota = Quota(settings.correct, settings.incorrect, policy.random(("select", candidates.index)))
    responses = await settings.responses.choose(candidates, quota, policy)
    if settings.keeps_only_correct(settings.weights):
        responses = correct(responses)
    chosen = sorted(map(graded.index, responses))
    masks = await gather(settings.tokens.mask(graded[index], policy) for index in chosen)
    return [
        SelectedResponse(graded[index], mask, weights[index], curvatures[index])
        for index, mask in zip(chosen, masks, strict=True)
        if mask.any()
    ]


@dataclass
class Funnel:
    prompts: int = 0
    candidates: int = 0
    """The number of responses in the pool."""
    tokens_generated: int = 0
    eligible_prompts: int = 0
    responses: int = 0
    """The number of selected responses."""
    response_tokens: int = 0
    """The number of tokens that the policy wrote in the selected responses."""
    supervised_tokens: int = 0
    correct_tokens: int = 0
    """The number of those `response_tokens` that are in correct responses. A selection of format 1 has no count."""
    supervised_correct_tokens: int = 0

    def add_sampled(self, candidates: Candidates) -> None:
        self.prompts += 1
        for rollout in candidates.hot + candidates.cold:
            self.candidates += 1
            self.tokens_generated += int(rollout.written.sum())

    def add_selected(self, kept: Sequence[SelectedResponse]) -> None:
        self.eligible_prompts += 1
        for each in kept:
            self.responses += 1
            written, supervised = int(each.rollout.written.sum()), int(each.mask.sum())
            self.response_tokens += written
            self.supervised_tokens += supervised
            if each.rollout.verdict.correct:
                self.correct_tokens += written
                self.supervised_correct_tokens += supervised

    @property
    def supervised_share(self) -> float | None:
        """The share of correct responses' tokens that are supervised. BOLT's weights leave the others almost none."""
        return self.supervised_correct_tokens / self.correct_tokens if self.correct_tokens else None

    def __str__(self) -> str:
        text = (
            f"prompts            {self.prompts:>12,}\n"
            f"eligible prompts   {self.eligible_prompts:>12,}\n"
            f"responses          {self.responses:>12,} of {self.candidates:,} sampled\n"
            f"supervised tokens  {self.supervised_tokens:>12,} of {self.response_tokens:,} in those responses"
        )
        if self.supervised_share is not None:
            text += f"\n  in correct ones  {self.supervised_share:>12.0%} of their tokens"
        return text


@dataclass
class PoolStats:
    """Statistics of a pool, for messages. Their memory use doesn't grow with the pool."""

    histogram: Counter[tuple[int, int]] = field(default_factory=Counter)
    """The number of prompts for each pair of (correct hot responses, incorrect cold responses)."""
    filtered: Counter[str] = field(default_factory=Counter)
    """The number of prompts that the difficulty filter dropped, by reason."""
    responses: Counter[str] = field(default_factory=Counter)

    def add(self, candidates: Candidates, drop_reason: str | None) -> None:
        if drop_reason:
            self.filtered[drop_reason] += 1
        else:
            self.histogram[len(correct(candidates.hot)), len(incorrect(candidates.cold))] += 1
        for rollout in candidates.hot + candidates.cold:
            self.responses["all"] += 1
            self.responses["correct"] += rollout.verdict.correct
            self.responses["truncated"] += rollout.response.truncated
            self.responses["failed"] += not rollout.verdict.graded

    def filter_summary(self) -> str:
        return (
            f"The difficulty filter dropped {self.filtered['too hard']:,} problems as too hard and "
            f"{self.filtered['too easy']:,} as too easy, and kept {self.histogram.total():,}."
        )

    def empty_filter_message(self) -> str:
        remedy = "Widen difficulty.min_rate and difficulty.max_rate, or use other data."
        return " ".join([self.filter_summary(), remedy, *self._sampling_advice()])

    def empty_selection_message(self, funnel: Funnel, settings: OfflineSettings) -> str:
        if not self.histogram:
            return self.empty_filter_message()
        if funnel.eligible_prompts:
            cause = [
                f"The rules keep no token of the {funnel.eligible_prompts:,} eligible prompts.",
                "Try offline.tokens=all, which also suits responses of one token, or another offline.responses.",
            ]
        elif settings.prompts == "solved":
            cause = [
                f"None of the {self.histogram.total():,} prompts has a correct response.",
                "Use easier problems or a warm start (--method sft). To weigh responses by a reward that never counts "
                "as correct, set offline.prompts=all.",
            ]
        else:
            cause = self._quota_advice(settings)
        return " ".join([*cause, *self._sampling_advice()])

    def _quota_advice(self, settings: OfflineSettings) -> list[str]:
        hard = sum(count for (right, _), count in self.histogram.items() if right < settings.correct)
        easy = sum(count for (_, wrong), count in self.histogram.items() if wrong < settings.incorrect)
        sentences = [
            f"None of the {self.histogram.total():,} prompts qualifies: {hard:,} have fewer than {settings.correct} "
            f"correct responses at the higher temperature, and {easy:,} have fewer than {settings.incorrect} "
            "incorrect ones at the lower."
        ]
        lowered = {(min(right, settings.correct), min(wrong, settings.incorrect)) for right, wrong in self.histogram}
        right, wrong = max(lowered, key=lambda quota: (quota[0] > 0, min(quota), quota))
        if right:
            count = sum(count for (hot, cold), count in self.histogram.items() if hot >= right and cold >= wrong)
            sentences.append(
                f"With offline.correct={right} and offline.incorrect={wrong}, {count:,} would, with no new sampling."
            )
        if hard >= easy:
            return [*sentences, "For more, use easier problems, a warm start (--method sft) or more offline.samples."]
        return [*sentences, "For more, use harder problems, or set offline.prompts=solved."]

    def _sampling_advice(self) -> list[str]:
        shares = {name: count / self.responses["all"] for name, count in self.responses.items()}
        sentences = []
        if shares["truncated"] > 0.3:
            sentences.append(f"{shares['truncated']:.0%} of responses are cut off: raise sampling.max_tokens.")
        if shares["failed"] > 0.05:
            sentences.append(f"The grader failed on {shares['failed']:.0%} of responses.")
        if not shares["correct"]:
            sentences.append("No response at all is correct: test the verifier with `forkwise grade`.")
        return sentences
