"""A job's two records: `JobInputs` before its weights load, and `LoadedJob` after. `open_job` makes both."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

from forkwise.core.errors import UserError
from forkwise.core.types import MAIN_POLICY, Batch
from forkwise.data.problem_sets import ProblemSet
from forkwise.models.chat import ChatFormat
from forkwise.models.settings import ModelSettings
from forkwise.rewards.grader import Grader
from forkwise.rollouts.credit import Credit
from forkwise.rollouts.strategy import Strategy
from forkwise.runs.config import Config
from forkwise.samplers.policy import Policy, release_frozen_policies
from forkwise.training.memory.workload import Workload
from forkwise.training.saved_model import check_is_model

if TYPE_CHECKING:  # These import torch, which takes seconds.
    from forkwise.learner.learner import Learner
    from forkwise.models.language_model import LanguageModel
    from forkwise.training.memory.sampling import Plan


class BatchSource(Protocol):
    """Where a run's batches come from."""

    uses_sampler: ClassVar[bool]
    """Whether it needs the samplers to have the latest weights."""

    def __len__(self) -> int:
        """Returns the number of problems in an epoch."""

    def batch(self, step: int, cursor: int, steps_left: int = 0) -> Batch:
        """Returns a step's batch, given that `cursor` problems are consumed. A resume restores nothing else."""


@dataclass
class JobInputs:
    """All that a job loads before its weights."""

    config: Config
    chat: ChatFormat
    grader: Grader
    train: ProblemSet | None
    evals: list[ProblemSet]

    @property
    def has_pictures(self) -> bool:
        """Whether any prompt has one. Measuring that prompt has loaded the processor."""
        return bool(self.chat.processor and self.chat.processor.is_loaded)


@dataclass
class LoadedJob(JobInputs):
    """A job with its weights. A method may wrap or replace any part, or add a policy to the tables below."""

    plan: Plan
    strategy: Strategy
    workloads: Mapping[str, Workload]
    """What a run asks of each policy. Empty in a job that doesn't train."""
    policies: dict[str, Policy]
    """Every policy that a strategy can sample from, by name."""
    models: dict[str, LanguageModel]
    """The model of each policy. It is the copy that the sampler uses."""
    learners: dict[str, Learner] = field(default_factory=dict)
    """The learner of each policy that is trained."""
    credits: dict[str, Credit] = field(default_factory=dict)
    """The credit rule of each policy that is trained."""
    served: dict[str, list[float]] = field(default_factory=dict)
    """Each frozen model on a server, by its name there, with its scores of a fixed text. A resume compares them."""
    source: BatchSource | None = None
    """Replaces the rollout queue. A method sets it if its batches are not sampled with the strategy."""

    @property
    def policy(self) -> Policy:
        return self.policies[MAIN_POLICY]

    @property
    def model(self) -> LanguageModel:
        return self.models[MAIN_POLICY]

    def make_room_to_sample(self) -> None:
        if self.plan.offloads:
            for learner in self.learners.values():
                learner.weights.offload()

    def release_samplers(self) -> None:
        for policy in self.policies.values():
            policy.sampler.release()
        release_frozen_policies()


def model_settings(config: Config) -> ModelSettings:
    if config.model is None:
        raise UserError("Name a model with --model.")
    check_is_model(config.model.name)
    return config.model


def needs_whole_model(config: Config) -> bool:
    """Returns whether each rank must keep the whole model from the start. If not, a part can still ask for it."""
    return not config.vllm or getattr(config.model, "loaded", None) is not None
