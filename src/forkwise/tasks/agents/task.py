"""The task for a job with a user's own environment."""

import inspect
from typing import Any, Self

from pydantic import model_validator

from forkwise.errors import UserError
from forkwise.references import name_of
from forkwise.settings import Function, Keywords
from forkwise.tasks.agents.base import EpisodicTask
from forkwise.tasks.agents.environment import Environment
from forkwise.tasks.agents.episode import Episode
from forkwise.trajectories import Problem


class AgentTask(EpisodicTask):
    """Plays each problem in an environment of yours."""

    environment: Function
    """A subclass of `forkwise.Environment`, or a function that makes one, as `file.py:name`."""
    kwargs: Keywords = {}  # noqa: RUF012
    """Keyword arguments for `environment`."""

    @model_validator(mode="after")
    def _refuse_what_cannot_be_made(self) -> Self:
        make: Any = self.environment
        if isinstance(make, type) and not issubclass(make, Environment):
            raise ValueError(
                f"{name_of(make)} must be a subclass of forkwise.Environment. "
                "If it was written for TRL, choose the task trl, and set task.environment_factory"
            )
        if inspect.isabstract(make):
            raise ValueError(f"{name_of(make)} needs {' and '.join(sorted(make.__abstractmethods__))}")
        try:
            inspect.signature(make).bind(**self.kwargs)
        except TypeError as error:
            raise ValueError(f"task.kwargs don't fit {name_of(make)}: {error}") from error
        return self

    def new_environment(self) -> Environment:
        made = self.environment(**self.kwargs)
        if not isinstance(made, Environment):
            raise UserError(f"{name_of(self.environment)} returned {made!r:.80}, not a forkwise.Environment.")
        return made

    def trl_arguments(self, problem: Problem, episode: Episode) -> dict[str, Any]:
        return {"environments": problem.columns.get("environments", episode.environment)}
