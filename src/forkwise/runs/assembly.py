"""Puts a run together from the parts that its config names."""

from forkwise.credit.length import LengthShaped
from forkwise.learner.building import learner_for
from forkwise.runs.bench import Bench, model_settings
from forkwise.runs.folder import RunFolder
from forkwise.runs.loop import Loop
from forkwise.runs.preparation import offline_examples, training_problems
from forkwise.runs.sources import OfflineSource, OnlineSource, Source
from forkwise.runs.trainee import Trainee
from forkwise.trajectories import MAIN_POLICY


def assemble(bench: Bench, folder: RunFolder) -> Loop:
    config = bench.config
    credit = LengthShaped(config.credit, config.length, config.sampling.max_tokens)
    policies = {MAIN_POLICY: bench.policy}
    source: Source
    if config.offline:
        source = OfflineSource(config, offline_examples(bench, folder.path))
    else:
        problems = training_problems(bench, folder.path)
        source = OnlineSource(config, problems, config.rollout, bench.grader, policies, {MAIN_POLICY: credit})
    bench.policy.sampler.release()  # A resumed run starts with an empty cache, and must match.
    learner = learner_for(bench.model, config.loss, config.optim, config.memory, config.sampling)
    trainees = {MAIN_POLICY: Trainee(model_settings(config), bench.model, bench.policy, credit, learner)}
    return Loop(bench, policies, trainees, source, folder)
