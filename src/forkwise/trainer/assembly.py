"""Puts a run together from the parts that its config names, and lets each method change them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from forkwise.credit.length import LengthShaped
from forkwise.data.order import order_of
from forkwise.learner.building import learner_for
from forkwise.models.language_model import LanguageModel
from forkwise.rollouts.base import Strategy
from forkwise.samplers.frozen_policy import release_frozen_policies
from forkwise.samplers.policy import Policy
from forkwise.trainer.folder import RunFolder
from forkwise.trainer.job_inputs import model_settings
from forkwise.trainer.method import methods_of
from forkwise.trainer.resources import Resources
from forkwise.trainer.sampling import needs_whole_model
from forkwise.trainer.sources import OnlineSource, Source
from forkwise.trainer.trained_policy import TrainedPolicy
from forkwise.trajectories import MAIN_POLICY, Problem


@dataclass
class Assembly:
    """The parts of a run. A method may wrap or replace any of them, or add a policy."""

    resources: Resources
    folder: RunFolder
    problems: Sequence[Problem]
    strategy: Strategy
    policies: dict[str, Policy]
    """Every policy that a strategy can sample from, by name."""
    trained: dict[str, TrainedPolicy]
    """The policies that are trained, by name."""
    frozen: dict[str, LanguageModel] = field(default_factory=dict)
    """The models of the other policies, by name."""
    custom_source: Source | None = None
    """Replaces the online source. A method sets it if its batches are not sampled with the strategy."""

    @property
    def main(self) -> TrainedPolicy:
        return self.trained[MAIN_POLICY]

    def source(self) -> Source:
        if self.custom_source is not None:
            return self.custom_source
        config, credits = self.resources.config, {name: each.credit for name, each in self.trained.items()}
        order = order_of(self.problems, config.data, config.seed)
        return OnlineSource(config, self.problems, order, self.strategy, self.resources.grader, self.policies, credits)

    def make_room_to_sample(self) -> None:
        if self.resources.plan.offloads:
            for policy in self.trained.values():
                policy.learner.weights.offload()

    def release_samplers(self) -> None:
        for policy in self.policies.values():
            policy.sampler.release()
        release_frozen_policies()

    def close(self) -> None:
        """Closes the samplers that methods added."""
        for name in self.policies.keys() - {MAIN_POLICY}:
            self.policies[name].sampler.close()


def assemble(resources: Resources, folder: RunFolder) -> Assembly:
    config, model, policy = resources.config, resources.model, resources.policy
    plan, keep_copy = resources.plan, needs_whole_model(config)
    if plan.offloads:  # The optimiser's state starts on the device, where it may not fit beside a server that is awake.
        policy.sampler.release()
    learner = learner_for(model, config.loss, config.optim, plan.memory, config.sampling, keep_copy=keep_copy)
    main = TrainedPolicy(model_settings(config), model, policy, config.credit, learner)
    problems = resources.train.problems if resources.train else ()
    assembly = Assembly(resources, folder, problems, config.rollout, {MAIN_POLICY: policy}, {MAIN_POLICY: main})
    for method in methods_of(config):
        assembly.make_room_to_sample()
        method.assemble(assembly)
    main.credit = LengthShaped(main.credit, config.length, config.sampling.max_tokens)
    assembly.release_samplers()  # A resumed run starts with empty caches, and must match this one.
    return assembly
