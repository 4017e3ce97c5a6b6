"""What a task must say: how a row becomes a problem, and how a response is judged."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from forkwise.settings import Settings
from forkwise.trajectories import Problem, Response, Verdict

Split = Literal["train", "eval"]


class Task(Settings, ABC):
    """A kind of problem and its verifier. Its fields are the `[task]` table."""

    instruction: str | None = None
    """A paragraph that is added to each problem's last user message."""

    prompt_columns: ClassVar[Sequence[str]] = ("prompt", "problem", "question", "messages")
    """Where a row keeps each field when the user doesn't say, best first. A dot reaches into a table."""
    answer_columns: ClassVar[Sequence[str]] = ("answer", "reward_model.ground_truth", "ground_truth")
    solution_columns: ClassVar[Sequence[str]] = ("solution",)
    needs_answer: ClassVar[bool] = True
    """Whether data with neither an answer nor a solution column is refused."""
    finds_solutions: ClassVar[bool] = False
    """Whether `solution` can give one for a row that has none."""
    probe_suffix: ClassVar[str] = "\nThe final answer is "
    """Text that makes a model commit to an answer in the middle of a response, for belief probes."""
    probe_length: ClassVar[int] = 1
    """How many tokens after the suffix show what it believes."""

    def check(self) -> None:
        """Raises a UserError if this machine can't run the verifier. It is called before a model loads."""

    def generate(self, split: Split) -> Sequence[Mapping[str, Any]] | None:
        """The rows of a task that brings its own."""
        return None

    def prepare(self, problem: Problem) -> Problem:
        """Puts a problem, as its columns gave it, into the form that `verify` expects.

        A ValueError says why the row can't be used; the row is then reported and skipped.
        """
        return problem

    @abstractmethod
    async def verify(self, problem: Problem, response: Response) -> Verdict:
        """Judges one response. A failure of the grader itself is a Verdict with `error` and no reward."""

    async def solution(self, problem: Problem) -> str | None:
        """The reference solution. It may be slow to make, so ask only when it is needed."""
        return problem.solution

    async def equivalent(self, first: str, second: str) -> bool:
        """Whether two of `Verdict.answer` are the same answer, for votes."""
        return first == second

    def close(self) -> None:
        """Ends any worker processes. The task starts new ones if it is used again."""
