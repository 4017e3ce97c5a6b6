"""Samples and grades evaluation sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forkwise import peers
from forkwise.evaluation.settings import EvalSettings
from forkwise.rollouts import explorer_for
from forkwise.samplers.policy import Policy
from forkwise.tasks.data import ProblemSet
from forkwise.tasks.grader import Grader
from forkwise.trajectories import Group


@dataclass(frozen=True)
class Evaluation:
    dataset: str
    accuracy: float
    """avg@k of `correct`."""
    details: dict[str, Any]
    """Other figures, as JSON values."""


def evaluate_sets(
    sets: Sequence[ProblemSet], policy: Policy, grader: Grader, settings: EvalSettings
) -> list[Evaluation]:
    """The seeds don't depend on the step, so evaluations in a run differ by the weights alone."""
    policy = replace(policy, sampling=settings.sampling(policy.sampling))
    evaluations = []
    for each in sets:

        async def sample(index: int, each: ProblemSet = each) -> Group:
            explorer = explorer_for(each.problems[index], policy, grader, ("eval", each.name, index))
            return Group(explorer.problem, await explorer.roots(settings.samples))

        groups = peers.spread(sample, range(len(each.problems))[: settings.limit])
        accuracy = np.mean([member.verdict.correct for group in groups for member in group.members])
        evaluations.append(Evaluation(each.name, float(accuracy), {"problems": len(groups)}))
    return evaluations
