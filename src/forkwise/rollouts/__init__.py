"""How a problem's group of rollouts grows."""

from collections.abc import Mapping

from forkwise.rollouts.branching import Branching
from forkwise.rollouts.episodes import EpisodeExplorer
from forkwise.rollouts.explorer import Explorer
from forkwise.rollouts.independent import Independent
from forkwise.samplers.policy import Policy
from forkwise.settings import Settings
from forkwise.tasks.agents.base import EpisodicTask
from forkwise.tasks.grader import Grader
from forkwise.trajectories import Place, Problem

STRATEGIES: dict[str, type[Settings]] = {"independent": Independent, "branching": Branching}


def explorer_for(
    problem: Problem, policy: Policy, grader: Grader, place: Place, others: Mapping[str, Policy] | None = None
) -> Explorer:
    """The kind of explorer that the grader's task needs."""
    kind = EpisodeExplorer if isinstance(grader.task, EpisodicTask) else Explorer
    return kind(problem, policy, grader, place, others or {})
