"""Post-training with verifiable rewards. docs/python.md says what is public: the names in `__all__`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forkwise.blocks.block import Block
    from forkwise.credit.base import Credit
    from forkwise.errors import UserError
    from forkwise.jobs.evaluate import evaluate
    from forkwise.jobs.select import select
    from forkwise.jobs.train import train
    from forkwise.samplers.policy import Policy
    from forkwise.signals.base import Scores, Signal
    from forkwise.tasks.agents.environment import Environment, Step
    from forkwise.tasks.base import Task
    from forkwise.tasks.rewards import trl_reward, verl_reward
    from forkwise.trajectories import Group, Problem, Response, Rollout, Sample, Verdict

_HOMES = {
    "blocks.block": ("Block",),
    "credit.base": ("Credit",),
    "errors": ("UserError",),
    "jobs.evaluate": ("evaluate",),
    "jobs.select": ("select",),
    "jobs.train": ("train",),
    "samplers.policy": ("Policy",),
    "signals.base": ("Scores", "Signal"),
    "tasks.agents.environment": ("Environment", "Step"),
    "tasks.base": ("Task",),
    "tasks.rewards": ("trl_reward", "verl_reward"),
    "trajectories": ("Group", "Problem", "Response", "Rollout", "Sample", "Verdict"),
}

__all__ = [
    "Block",
    "Credit",
    "Environment",
    "Group",
    "Policy",
    "Problem",
    "Response",
    "Rollout",
    "Sample",
    "Scores",
    "Signal",
    "Step",
    "Task",
    "UserError",
    "Verdict",
    "evaluate",
    "select",
    "train",
    "trl_reward",
    "verl_reward",
]


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that the command and its workers start quickly."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"forkwise.{module}"), name)
    raise AttributeError(f"module 'forkwise' has no attribute '{name}'")
