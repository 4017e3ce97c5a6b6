"""The task `mixed`, in which each row has a task and rewards of its own, and the grader that keeps them apart."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Annotated, Any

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
        self._failed = dict.fromkeys(graders, 0)
        """For each task, the number of its problems since the last batch in which its grading worked."""
        counted = [grader.missing for grader in graders.values()]
        terms = dict.fromkeys(term for each in counted for term in each.terms)
        self.missing = MissingScores(terms, dict.fromkeys(term for each in counted for term in each.may_fail))
        for grader in graders.values():
            grader.missing = self.missing

    def for_problem(self, problem: Problem) -> Grader:
        grader = self._graders[self.task.name_of(problem)]
        grader.step, grader.max_steps, grader.chat = self.step, self.max_steps, self.chat
        return grader

    def stop_if_a_task_fails(self, batch: Sequence[tuple[Problem, float]]) -> None:
        """Takes each problem's ungraded share, on every rank. One task may fail while no batch does as a whole."""
        for name, before in self._failed.items():
            if shares := [share for problem, share in batch if self.task.name_of(problem) == name]:
                failed = self._failed[name] = before + len(shares) if fmean(shares) > FAILING_SHARE else 0
                # A small task has a problem or two in a batch, so short streaks come by chance.
                if before and failed >= 2 * FAILING_PROBLEMS:
                    self.missing.stop_if_failing(fmean(shares), f"the latest problems of task.tasks.{name}")

    async def grade(
        self, problem: Problem, responses: Sequence[Response], earlier: Sequence[Verdict | None] | None = None
    ) -> list[Verdict]:
        return await self.for_problem(problem).grade(problem, responses, earlier)
