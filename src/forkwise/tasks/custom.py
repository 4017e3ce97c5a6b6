"""The task for a job that only has reward functions."""

from typing import ClassVar

from forkwise.errors import UserError
from forkwise.tasks.base import Task
from forkwise.trajectories import Problem, Response, Verdict


class CustomTask(Task):
    """Has no verifier: the functions in `[reward]` do all the grading."""

    needs_answer: ClassVar[bool] = False

    def has_verifier(self) -> bool:
        return False

    async def verify(self, problem: Problem, response: Response) -> Verdict:
        raise UserError("The custom task has no verifier. Its responses are judged by reward.functions.")
