"""reasoning-gym's generated tasks, by name."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from forkwise.errors import UserError, require_extra, suggest
from forkwise.rewards.calling import Caller, CallFailed, CallPolicy
from forkwise.settings import Keywords, one_or_many
from forkwise.tasks.base import Split, Task, text_to_grade
from forkwise.trajectories import Problem, Response, Verdict
from forkwise.user_code import Blame


class ReasoningGymTask(Task):
    """Generates reasoning-gym's problems, and gives each answer that project's own score."""

    names: Annotated[tuple[str, ...], one_or_many()] = Field(min_length=1)
    """The tasks, such as `leg_counting`. Several are mixed in equal proportions."""
    config: Keywords = {}  # noqa: RUF012
    """Their options, such as `max_animals`. With several tasks, a table of options for each name."""
    train_size: PositiveInt = 2048
    """The number of training problems. Any that is also held out is left out."""
    eval_size: PositiveInt = 128
    """The number of held-out problems."""
    seed: NonNegativeInt = 0
    """Seeds the problems."""
    timeout: PositiveFloat = 10
    """Seconds that scoring one answer may take. A slower answer gets no reward."""
    instruction: str | None = "Put only your final answer between <answer> and </answer>."
    """A paragraph that is added to each problem's last user message."""

    needs_answer: ClassVar[bool] = False
    probe_suffix: ClassVar[str] = "\n<answer>"

    def check(self) -> None:
        self._entry(0)

    def generate(self, split: Split) -> Sequence[Mapping[str, Any]]:
        held_out = [self._row(index) for index in range(self.eval_size)]
        if split == "eval":
            return held_out
        taken = {row["prompt"] for row in held_out}
        rows = map(self._row, range(self.eval_size, self.eval_size + self.train_size))
        if not (kept := [row for row in rows if row["prompt"] not in taken]):
            raise UserError("These tasks have so few problems that all are held out. Lower task.eval_size.")
        return kept

    def prepare(self, problem: Problem) -> Problem:
        if not isinstance(problem.columns.get("entry"), int):
            raise ValueError("it has no `entry`. The task reasoning-gym grades only the problems that it generates")
        return problem

    async def verify(self, problem: Problem, response: Response) -> Verdict:
        from reasoning_gym.utils import extract_answer

        if (answer := extract_answer(text_to_grade(problem, response))) is None:
            return Verdict(False, 0.0, "The response has no answer between <answer> and </answer>.")
        index = problem.columns["entry"]
        name = self.names[index % len(self.names)]

        def score() -> float:
            return float(self._datasets[name].score_answer(answer, copy.deepcopy(self._entry(index))))

        try:
            reward = await self._caller.call(lambda: score, Blame(f"The scorer of {name}", problem, (answer,)))
        except CallFailed as failure:
            return Verdict(False, None, answer=answer, error=str(failure))
        return Verdict(reward >= 1, reward, answer=answer)

    def _row(self, index: int) -> dict[str, Any]:
        entry, name = self._entry(index), self.names[index % len(self.names)]
        return {"prompt": entry["question"], "answer": entry["answer"], "data_source": name, "entry": index}

    def _entry(self, index: int) -> dict[str, Any]:
        """A row holds only this index, since an entry's metadata may be any Python object."""
        if index not in self._entries:
            name = self.names[index % len(self.names)]
            with Blame(f"reasoning-gym's {name}").for_errors():
                self._entries[index] = self._datasets[name][index // len(self.names)]
        return self._entries[index]

    @functools.cached_property
    def _entries(self) -> dict[int, dict[str, Any]]:
        return {}

    @functools.cached_property
    def _caller(self) -> Caller:
        """With a retry, an answer that makes a scorer raise is ungraded, and doesn't stop the job."""
        return Caller("task", CallPolicy(timeout=self.timeout, retries=1, backoff=0))

    @functools.cached_property
    def _datasets(self) -> dict[str, Any]:
        require_extra("The task reasoning-gym", "reasoning-gym")
        from reasoning_gym.factory import DATASETS, create_dataset

        options = self.config if len(self.names) > 1 else {self.names[0]: self.config}
        for name in options.keys() - set(self.names):
            raise UserError(f"With several tasks, task.config has a table for each name, and '{name}' is none of them.")
        datasets = {}
        for name in self.names:
            if name not in DATASETS:
                raise UserError(f"reasoning-gym has no task '{name}'. {suggest(name, DATASETS)}")
            # An entry's seed is the data set's plus its index, so nearby seeds would share most of their problems.
            ours = {"seed": self.seed << 24, "size": self.eval_size + self.train_size}
            try:
                datasets[name] = create_dataset(name, **ours, **options.get(name, {}))
            except (AssertionError, TypeError, ValueError) as error:
                raise UserError(f"task.config doesn't fit reasoning-gym's {name}: {error}") from error
        return datasets
