"""Checks that a reward function accepts the arguments that it would get, without calling it."""

import inspect
from typing import Any

from forkwise.errors import UserError
from forkwise.rewards.arguments import Arguments
from forkwise.rewards.functions import Reward
from forkwise.scheduling import run
from forkwise.tasks.agents.base import EpisodicTask
from forkwise.tasks.agents.episode import Episode
from forkwise.tasks.base import Task
from forkwise.trajectories import Problem, Response


def check_signature(reward: Reward, problem: Problem, task: Task) -> None:
    """Raises a UserError if the function needs an argument that this problem can't give, such as a missing column."""
    signature, calls = inspect.signature(reward.function), []

    def record(*args: Any, **keywords: Any) -> Any:
        calls.append((args, keywords))
        return [0.0] if reward.scores_groups else 0.0

    vars(record)["__signature__"] = signature
    stand_in = reward.model_copy(update={"function": record})
    response = Episode("") if isinstance(task, EpisodicTask) else Response("")
    if reward.scores_groups:
        run(stand_in.score_group(problem, [response], 0, 1, Arguments(task=task)))
    else:
        run(stand_in.score(problem, response))
    [(args, keywords)] = calls
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise UserError(f"The reward '{reward.name}' can't be called on {problem.origin}: {error}.") from error
