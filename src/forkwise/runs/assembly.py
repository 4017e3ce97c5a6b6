"""Puts a run together from the parts that its config names."""

from forkwise.credit.base import Credit
from forkwise.credit.length import LengthShaped
from forkwise.learner.learner import Learner
from forkwise.learner.weights import Weights
from forkwise.runs.bench import Bench, model_settings
from forkwise.runs.folder import RunFolder
from forkwise.runs.loop import Loop
from forkwise.runs.sources import OnlineSource
from forkwise.runs.trainee import Trainee
from forkwise.trajectories import MAIN_POLICY


def assemble(bench: Bench, folder: RunFolder) -> Loop:
    config = bench.config
    assert bench.train
    credit: Credit = LengthShaped(config.credit, config.length, config.sampling.max_tokens)
    learner = Learner(Weights(bench.model, config.optim), config.loss, config.optim, config.memory, config.sampling)
    policies = {MAIN_POLICY: bench.policy}
    trainees = {MAIN_POLICY: Trainee(model_settings(config), bench.model, bench.policy, credit, learner)}
    credits = {name: trainee.credit for name, trainee in trainees.items()}
    source = OnlineSource(config, bench.train.problems, config.rollout, bench.grader, policies, credits)
    return Loop(bench, policies, trainees, source, folder)
