"""The `[reward]` table, and the Grader, which combines a task's verifier and a user's rewards into one Verdict."""

import difflib
import logging
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Discriminator, Tag, field_validator

from forkwise.core import distributed
from forkwise.core.errors import UserError, suggest
from forkwise.core.pictures import has_tag
from forkwise.core.scheduling import external_call, gather
from forkwise.core.settings import one_or_many
from forkwise.core.terminal import EVERY_RANK
from forkwise.core.types import UNGRADED, Problem, Response, Verdict, as_messages
from forkwise.core.user_code import Components, UserCall, as_components, as_reward, is_built_in
from forkwise.rewards.arguments import Arguments, ArgumentSettings, Chat
from forkwise.rewards.calling import CallPolicy
from forkwise.rewards.functions import CALL_FAILED, Reward, Scorer, Term
from forkwise.rewards.judge import RubricJudge
from forkwise.rewards.reward_model import RewardModel, names_a_model
from forkwise.tasks.agents.environment import Episode
from forkwise.tasks.base import Task

logger = logging.getLogger(__name__)


_MAY_CHANGE = frozenset({*CallPolicy.model_fields, "url", "api_key_env", "device", "batch_tokens"})
"""An entry's keys that say where and how it is called. They don't change what its score means."""
_KINDS: dict[str, type[CallPolicy]] = {"a function": Reward, "a reward model": RewardModel, "a judge": RubricJudge}

FAILING_SHARE = 0.75
"""With more than this share ungraded, a batch has failed as a whole. Calls that are retried end last, so a streak of
failures within a batch would prove nothing."""
FAILING_PROBLEMS = 8
"""Failures on fewer problems may be the fault of their rows."""

TASK = "task"
"""The name of the task's own verifier among the terms."""
_MAX_FEEDBACK_CHARS = 20_000
"""Hindsight tokenises feedback, and it is saved with each rollout."""


def _kind_of(entry: Any) -> str:
    """A table is of the kind that knows most of its keys, so that a misspelt one gets a fitting message."""
    if isinstance(entry, Mapping):
        return max(_KINDS, key=lambda name: len(entry.keys() & _KINDS[name].model_fields.keys()))
    built = (name for name, kind in _KINDS.items() if isinstance(entry, kind))
    return next(built, "a reward model" if names_a_model(entry) else "a function")


Entry = Annotated[
    Annotated[Reward, Tag("a function")]
    | Annotated[RewardModel, Tag("a reward model")]
    | Annotated[RubricJudge, Tag("a judge")],
    Discriminator(_kind_of),
]


class MissingScores:
    """A term is *missing* if it is None or NaN, and has *failed* if its call timed out or ran out of retries."""

    def __init__(self, terms: Iterable[str], may_fail: Iterable[str]) -> None:
        self.terms = list(terms)
        self.may_fail = list(may_fail)
        self._reported: set[str] = set()
        self._latest_error = ""

    def count(self, verdicts: Sequence[Verdict]) -> dict[str, int]:
        """Returns `missing/TERM` for each term, and `failed/TERM` for each that has a timeout or retries."""
        missing = {f"missing/{term}": sum(_is_missing(term, each) for each in verdicts) for term in self.terms}
        failed = {f"failed/{term}": sum(has_failed(term, each) for each in verdicts) for term in self.may_fail}
        return missing | failed

    def report(self, problem: Problem, verdict: Verdict) -> None:
        """Logs a warning for each of the verdict's missing terms, unless that term has had one."""
        if verdict.error:
            self._latest_error = verdict.error
        for term in self.terms:
            if term not in self._reported and _is_missing(term, verdict):
                self._reported.add(term)
                logger.warning(
                    "The reward's term '%s' is None or NaN on %s, so that response has no score for it. From now on, "
                    "this is only counted, as missing/%s.",
                    *(term, problem.origin, term),
                    extra=EVERY_RANK,
                )

    def failed_share(self, verdicts: Sequence[Verdict]) -> float:
        """Returns the share that is ungraded, leaving out those with a reward whose deciding term doesn't apply."""
        failed = [each.error is not None or (each.reward is None and bool(self.terms)) for each in verdicts]
        return sum(failed) / max(1, len(verdicts))

    def stop_if_failing(self, ungraded: float, batch: str) -> None:
        """Raises a UserError if too large a share of a batch is ungraded. Every rank must call it, with that share."""
        if ungraded > FAILING_SHARE:
            error = next(filter(None, distributed.all_gather(self._latest_error)), "no score was given")
            raise UserError(
                f"Grading keeps failing: {ungraded:.0%} of the responses to {batch} could not be graded. "
                f"The latest error: {error}"
            )


def has_failed(term: str, verdict: Verdict) -> bool:
    return bool(verdict.components.get(f"{term}/{CALL_FAILED}"))


def _is_missing(term: str, verdict: Verdict) -> bool:
    return verdict.components.get(term, 0.0) is None and not has_failed(term, verdict)


class GradingSettings(ArgumentSettings):
    """The terms whose weighted sum is the reward."""

    functions: Annotated[tuple[Entry, ...], one_or_many()] = ()
    """Your rewards: each `file.py:name`, a reward model's name, or a table for a function, a model or a judge."""
    task_weight: float = 1.0
    """The weight of the task's own verifier. At 0 it still decides what is correct."""
    correct: str | None = None
    """The reward or component that decides what is correct; by default the task, or the only function."""

    @field_validator("functions")
    @classmethod
    def _deduplicate_names(cls, rewards: tuple[Entry, ...]) -> tuple[Entry, ...]:
        named: dict[str, Entry] = {}
        for reward in rewards:
            name, copies = reward.name, 1
            while name in named or name == TASK:
                copies += 1
                name = f"{reward.name}_{copies}"
            named[name] = reward.model_copy(update={"name": name})
        return tuple(named.values())

    @property
    def scorers(self) -> list[Scorer]:
        """The reward models and the judges, which must be started before they grade."""
        return [each for each in self.functions if isinstance(each, Scorer)]

    def as_rewards(self) -> list[Reward]:
        return [each.as_reward() if isinstance(each, Scorer) else each for each in self.functions]


def without_call_policies(reward: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored `[reward]` table without the keys that a resumed job may change, such as a `timeout`."""
    functions = [_without(function, _MAY_CHANGE) for function in reward.get("functions", ())]
    for function in functions:
        if "request" in function:  # A judge's reply that is cut off has no score, so its limit changes none.
            function["request"] = _without(function["request"], {"max_tokens", "max_completion_tokens"})
    return {**reward, "functions": functions}


def _without(table: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _shows_pictures(problem: Problem, responses: Sequence[Response]) -> bool:
    texts = [message["content"] for message in as_messages(problem.prompt)]
    for episode in (each for each in responses if isinstance(each, Episode)):
        texts += [episode.opening, *(message["content"] for turn in episode.turns for message in turn.observed)]
    return any(map(has_tag, texts))


class Grader:
    """Grades a problem's responses. Each term's unweighted score is kept in `Verdict.components`."""

    def __init__(self, task: Task, settings: GradingSettings, *, needed: bool = True) -> None:
        self.task = task
        self.step = 0
        """The number of finished steps. TRL's functions get it, and `max_steps`, in `trainer_state`."""
        self.max_steps = 0
        self.chat: Chat | None = None
        """The model's chat format, once that is loaded."""
        self._settings, self._rewards = settings, settings.as_rewards()
        self._reward_models = [each.name for each in settings.scorers if isinstance(each, RewardModel)]
        self._single = [reward for reward in self._rewards if not reward.scores_groups]
        self._batched = [reward for reward in self._rewards if reward.scores_groups]
        self._weights = {TASK: settings.task_weight} if task.has_verifier() else {}
        self._weights |= {reward.name: reward.weight for reward in self._rewards}
        self.missing = MissingScores(self._weights, [reward.name for reward in self._rewards if reward.may_fail])
        if not self._weights and not needed:
            return
        if not self._weights:
            raise UserError("Nothing can judge a response: choose a task with a verifier, or set reward.functions.")
        if not any(self._weights.values()):
            raise UserError("Every reward has a weight of 0, so there is nothing to learn from.")
        self._correctness_key = _choose_correctness_key(settings.correct, list(self._weights))

    async def grade(
        self, problem: Problem, responses: Sequence[Response], earlier: Sequence[Verdict | None] | None = None
    ) -> list[Verdict]:
        """Returns a verdict for each response. `earlier` has each response's previous verdict, or None.

        Per-response terms are reused from `earlier`. Batched functions may compare the responses of a group, so they
        are always called again on all of them.
        """
        if not responses or not self._weights:  # Distillation alone needs no grades.
            return [Verdict(correct=False, reward=None) for _ in responses]
        if self._reward_models and _shows_pictures(problem, responses):
            raise UserError(
                f"The reward model '{self._reward_models[0]}' reads only text, and {problem.origin} has an image. Use "
                "a judge that can see, or a reward function, which may read problem.images."
            )
        pairs = zip(responses, earlier or [None] * len(responses), strict=True)
        verdicts = await gather(self._grade_single(problem, response, known) for response, known in pairs)
        batched = await gather(
            reward.score_group(problem, responses, self.step, self.max_steps, self._arguments)
            for reward in self._batched
        )
        return [
            self._finalize(problem, _with_terms(verdict, terms))
            for verdict, *terms in zip(verdicts, *batched, strict=True)
        ]

    def for_problem(self, problem: Problem) -> "Grader":
        """Returns the grader of the problem's own task, which is another only in a mixed task."""
        return self

    @property
    def scores_groups(self) -> bool:
        return bool(self._batched)

    @property
    def _arguments(self) -> Arguments:
        return Arguments(self._settings, self.task, self.chat)

    async def _grade_single(self, problem: Problem, response: Response, known: Verdict | None) -> Verdict:
        """Returns a partial verdict with the per-response terms. `_finalize` computes the total reward."""
        if known is not None and known is not UNGRADED:
            return self._without_batched_terms(known)
        verdict = await self._verify(problem, response) if TASK in self._weights else UNGRADED
        terms = await gather(reward.score(problem, response, self._arguments) for reward in self._single)
        return _with_terms(verdict, terms)

    async def _verify(self, problem: Problem, response: Response) -> Verdict:
        blame = UserCall(f"The verifier of {type(self.task).__name__}", problem, (response.text,))
        # A built-in verifier has its own timeouts, and may rightly wait long for a worker.
        with blame.for_errors() if is_built_in(self.task) else blame.watched(), external_call():
            verdict = await self.task.verify(problem, response)
        if not isinstance(verdict, Verdict):
            raise blame.bad_result(verdict, "expected a forkwise.Verdict")
        score = as_reward(verdict.reward, blame, self._weights[TASK])
        return replace(verdict, components={**verdict.components, **as_components(verdict.components), TASK: score})

    def _without_batched_terms(self, verdict: Verdict) -> Verdict:
        """Returns an earlier verdict without the components and feedback that depended on the rest of its group."""
        stale = tuple(f"{reward.name}/" for reward in self._batched)
        kept = {name: value for name, value in verdict.components.items() if not f"{name}/".startswith(stale)}
        default = _default_feedback(verdict.correct, verdict.reward if verdict.graded else None)
        feedback = "" if verdict.feedback == default else verdict.feedback
        return replace(verdict, components=kept, feedback=feedback)

    def _finalize(self, problem: Problem, verdict: Verdict) -> Verdict:
        components = dict(verdict.components)
        scores = [
            weight * score
            for name, weight in self._weights.items()
            if weight and (score := components[name]) is not None
        ]
        # Leaving a failed term out of the sum would pay it 0, so the whole grade fails.
        lost_a_term = any(weight and has_failed(name, verdict) for name, weight in self._weights.items())
        failed = not scores or lost_a_term or components.get(TASK, 0.0) is None
        reward = None if failed else math.fsum(scores)
        correct = verdict.correct if self._correctness_key == TASK else self._is_correct(problem, components)
        undecided = correct is None and not failed
        error = None
        if failed:
            error = verdict.error or "no score was given"
        elif undecided:
            error = verdict.error
        feedback = verdict.feedback[:_MAX_FEEDBACK_CHARS]
        feedback = feedback or _default_feedback(bool(correct), None if undecided else reward)
        verdict = Verdict(bool(correct), reward, feedback, verdict.answer, components, error, undecided=undecided)
        self.missing.report(problem, verdict)
        return verdict

    def _is_correct(self, problem: Problem, components: Components) -> bool | None:
        """Returns None if the term that decides it gave no score."""
        name = self._correctness_key
        # A value that a TRL function logs may be a mean over the group, so only its score counts.
        has_extras = any(reward.name == name and reward.form != "trl" for reward in self._rewards)
        best_first = (f"{name}/correct", f"{name}/acc", name) if has_extras else (name,)
        found = [key for key in best_first if key in components][:1]
        found = found or [key for key in components if key.endswith(f"/{name}")]
        if len(found) > 1:
            raise UserError(f"reward.correct = '{name}' could mean {' or '.join(found)}. Write one in full.")
        if not found and all(components[term] is not None for term in self._weights):
            raise UserError(
                f"reward.correct = '{name}', but {problem.origin} got no such score. " + suggest(name, components)
            )
        if not found or (score := components[found[0]]) is None:
            return None
        owner = found[0].removesuffix("/correct")
        if components.get(owner, 0.0) is None:  # A Verdict has a `correct` even when it has no reward.
            return None
        return score >= 1


def _with_terms(verdict: Verdict, terms: Sequence[Term]) -> Verdict:
    parts: list[Verdict | Term] = [verdict, *terms]
    return replace(
        verdict,
        components={name: value for part in parts for name, value in part.components.items()},
        feedback="\n".join(part.feedback for part in parts if part.feedback),
        answer=next((part.answer for part in parts if part.answer is not None), None),
        error=next((part.error for part in parts if part.error), None),
    )


def _choose_correctness_key(choice: str | None, terms: list[str]) -> str:
    if choice is None:
        if TASK in terms or len(terms) == 1:
            return terms[0]
        raise UserError(
            f"Say which reward decides whether a response is correct: set reward.correct to one of "
            f"{', '.join(terms)}, or to a component that one of them returns, such as acc."
        )
    # Components are known only after a call, but a misspelt function can be caught before a model loads.
    term, slash, _ = choice.partition("/")
    meant_a_term = slash or term == TASK or difflib.get_close_matches(term, terms, cutoff=0.85)
    if meant_a_term and term not in terms and choice not in terms:
        raise UserError(f"reward.correct names no reward: '{term}'. {suggest(term, terms)}")
    return choice


def _default_feedback(correct: bool, reward: float | None) -> str:
    """Returns the feedback for a verifier that returns only a number."""
    if reward is None:
        return "The response could not be graded."
    return f"The response is {'correct' if correct else 'incorrect'}. Its score is {reward:g}."
