"""The task `mixed`, in which each row has a task and rewards of its own, and the grader that keeps them apart."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator, model_serializer, model_validator

from forkwise.core.credentials import is_reference
from forkwise.core.errors import UserError
from forkwise.core.settings import OneOf, Settings, StoredTable
from forkwise.core.types import Problem, Response, Verdict
from forkwise.rewards.functions import Scorer
from forkwise.rewards.grader import (
    FAILING_PROBLEMS,
    FAILING_SHARE,
    Grader,
    GradingSettings,
    MissingScores,
    without_call_policies,
)
from forkwise.tasks import TASKS
from forkwise.tasks.base import Task
from forkwise.tasks.code import CodeTask
from forkwise.tasks.math.task import MathTask
from forkwise.tasks.mixture import Mixture


class TaskEntry(Settings):
    task: Annotated[Task, OneOf(Task, TASKS)]
    """The entry itself is the task: a name, or a table with its `kind` and its settings."""
    reward: GradingSettings | None = None
    """Takes the place of the job's `[reward]` on this task's rows."""

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, given: Any) -> Any:
        if isinstance(given, TaskEntry):
            return given
        if not isinstance(given, Mapping) or is_reference(given):
            return {"task": given}
        task = StoredTable(given) if isinstance(given, StoredTable) else dict(given)
        reward = task.pop("reward", None)
        if reward is not None and (is_reference(reward) or not isinstance(reward, Mapping | GradingSettings)):
            reward = {"functions": reward}
        return {"task": task, "reward": reward}

    @model_serializer(mode="wrap")
    def _flatten(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        table = dump(self)
        return table.pop("task") | table

    @field_validator("task")
    @classmethod
    def _check_mixable(cls, task: Task) -> Task:
        if isinstance(task, Mixture) or task.writes_prompts:
            raise ValueError("neither a program nor another mixed task can be part of a mixed task")
        return task


class MixedTask(Mixture):
    """Grades each row with its own task and rewards, and reports an accuracy for each task."""

    tasks: dict[str, TaskEntry] = Field(min_length=1)
    """The task for each value of the column."""

    @property
    def by_name(self) -> Mapping[str, Task]:
        return {name: entry.task for name, entry in self.tasks.items()}

    @field_validator("tasks")
    @classmethod
    def _share_equal_tasks(cls, entries: dict[str, TaskEntry]) -> dict[str, TaskEntry]:
        """Ten sources of math would otherwise start ten pools of workers."""
        shared = {repr(each.task): each.task for each in entries.values() if type(each.task) in (MathTask, CodeTask)}
        return {
            name: entry.model_copy(update={"task": shared.get(repr(entry.task), entry.task)})
            for name, entry in entries.items()
        }


def rewards_by_task(task: Task, reward: GradingSettings) -> dict[str, GradingSettings]:
    """Takes the job's `[task]` and `[reward]`. If it has one task, its name is empty."""
    if not isinstance(task, MixedTask):
        return {"": reward}
    return {name: entry.reward or reward for name, entry in task.tasks.items()}


def what_grades(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored config's `[task]` and `[reward]`, without the keys that only say how a reward is called."""
    task = dict(config.get("task", {}))
    if task.get("kind") == "mixed":
        task["tasks"] = {
            name: {**entry, "reward": without_call_policies(entry["reward"])} if "reward" in entry else entry
            for name, entry in task.get("tasks", {}).items()
        }
    return {"task": task, "reward": without_call_policies(config.get("reward", {}))}


def scorers_of(task: Task, reward: GradingSettings) -> list[Scorer]:
    """Returns each of a job's reward models and judges once."""
    return list({id(each): each for own in rewards_by_task(task, reward).values() for each in own.scorers}.values())


def grader_for(task: Task, reward: GradingSettings, build: Callable[[Task, GradingSettings], Grader]) -> Grader:
    """Returns the job's grader, given how to build that of a single task."""
    if not isinstance(task, MixedTask):
        return build(task, reward)
    graders = {}
    for name, own in rewards_by_task(task, reward).items():
        try:
            graders[name] = build(task.by_name[name], own)
        except UserError as error:
            raise UserError(f"In task.tasks.{name}: {error}") from error
    return MixedGrader(task, graders)


class MixedGrader(Grader):
    task: MixedTask

    def __init__(self, task: MixedTask, graders: Mapping[str, Grader]) -> None:
        super().__init__(task, GradingSettings())
        self._graders = graders
        counted = [grader.missing for grader in graders.values()]
        terms = dict.fromkeys(term for each in counted for term in each.terms)
        self.missing = MissingScores(terms, dict.fromkeys(term for each in counted for term in each.may_fail))
        for grader in graders.values():
            grader.missing = self.missing

    def for_problem(self, problem: Problem) -> Grader:
        grader = self._graders[self.task.name_of(problem)]
        grader.step, grader.max_steps, grader.chat = self.step, self.max_steps, self.chat
        return grader

    async def grade(
        self, problem: Problem, responses: Sequence[Response], earlier: Sequence[Verdict | None] | None = None
    ) -> list[Verdict]:
        return await self.for_problem(problem).grade(problem, responses, earlier)


class Grading(NamedTuple):
    """How the grading of one problem's responses went."""

    task: str | None
    """The problem's task, if the job has several."""
    ungraded: float
    """The share that could not be graded."""
    error: str | None

    @classmethod
    def of(cls, problem: Problem, verdicts: Sequence[Verdict], grader: Grader) -> "Grading":
        task = grader.task.name_of(problem) if isinstance(grader.task, Mixture) else None
        error = next((each.error for each in verdicts if each.error), None)
        return cls(task, grader.missing.failed_share(verdicts), error)


class FailingTasks:
    """Notices a dead grader of one task, which may be too small a part of each batch for the batch to fail."""

    def __init__(self) -> None:
        self._failed: Counter[str] = Counter()
        """For each task, its problems in the batches since the last in which its grading worked."""

    def check(self, batch: Sequence[Grading]) -> None:
        """Raises a UserError if a task has failed in consecutive batches, on more problems than chance explains."""
        for task in dict.fromkeys(each.task for each in batch if each.task is not None):
            own, before = [each for each in batch if each.task == task], self._failed[task]
            is_failing = fmean(each.ungraded for each in own) > FAILING_SHARE
            self._failed[task] = before + len(own) if is_failing else 0
            if before and self._failed[task] >= 2 * FAILING_PROBLEMS:
                error = next((each.error for each in reversed(own) if each.error), "no score was given")
                raise UserError(
                    f"Grading keeps failing in task.tasks.{task}: over {FAILING_SHARE:.0%} of the responses to its "
                    f"last {self._failed[task]} problems could not be graded. The latest error: {error}"
                )
