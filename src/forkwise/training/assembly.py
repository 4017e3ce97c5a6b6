"""Loads a job's weights and sampler, then adds what training needs and lets each method change the parts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from forkwise.core import distributed, terminal
from forkwise.core.types import MAIN_POLICY
from forkwise.learner.building import learner_for
from forkwise.models.chat import ChatFormat
from forkwise.models.devices import limited
from forkwise.models.language_model import LanguageModel
from forkwise.models.loading import describe, load_model, pinned
from forkwise.models.settings import ModelSettings
from forkwise.rewards.mixed import scorers_of
from forkwise.rollouts.credit import LengthShaped
from forkwise.runs.config import Config
from forkwise.runs.folder import RunFolder
from forkwise.samplers.base import Sampler
from forkwise.samplers.embedded.sampler import EmbeddedSampler
from forkwise.samplers.policy import Policy
from forkwise.samplers.vllm.sampler import VllmSampler
from forkwise.samplers.vllm.startup import ServerRequirements, open_servers
from forkwise.training.job import JobInputs, LoadedJob, model_settings
from forkwise.training.memory.planning import describe_plan, fuse_if_it_pays, outline_of, plan_run
from forkwise.training.memory.sampling import Plan
from forkwise.training.method import methods_of


@contextlib.contextmanager
def load_weights(inputs: JobInputs, run_folder: RunFolder | None, *, grades: bool) -> Iterator[LoadedJob]:
    """The second half of `startup.open_job`."""
    config, chat = inputs.config, inputs.chat
    settings = model_settings(config)
    plan, workloads = Plan(config.memory), {}
    if run_folder:
        settings = pinned(settings)  # A resume must load the same weights, wherever the branch has moved.
        config = config.model_copy(update={"model": settings})
        outline = outline_of(replace(inputs, config=config), run_folder)
        plan, workloads = plan_run(config, outline), outline.workloads
    if grades:
        for scorer in scorers_of(config.task, config.reward):
            scorer.start(settings, config.prompt)

    with choose_sampler(config, settings, chat, plan) as open_sampler:
        sharded = bool(run_folder) and distributed.world_size() > 1 and not workloads[MAIN_POLICY].keeps_copy
        with terminal.progress(lambda: f"Loading {settings.name}"):
            model = load_model(settings, config.seed, sharded=sharded)
            if model.vision and inputs.has_pictures:
                model.vision.check()
        with limited(model.device, config.memory.device_bytes):
            policy = Policy(open_sampler(model), chat, config.sampling, config.seed)
            policies = {MAIN_POLICY: replace(policy, with_alternatives=config.loss.score_centering)}
            try:
                fuse_if_it_pays(model, workloads.get(MAIN_POLICY))
                terminal.say(describe(model))
                if run_folder:
                    terminal.say(describe_plan(plan, model.device.type))
                yield LoadedJob(
                    config=config,
                    chat=chat,
                    grader=inputs.grader,
                    train=inputs.train,
                    evals=inputs.evals,
                    plan=plan,
                    strategy=config.rollout,
                    workloads=workloads,
                    policies=policies,
                    models={MAIN_POLICY: model},
                )
            finally:
                for policy in reversed(policies.values()):  # Methods may have added some.
                    policy.sampler.close()


def assemble(job: LoadedJob, folder: RunFolder) -> None:
    """Makes a job ready to train."""
    config = job.config
    # The optimiser's state starts on the device, where it may not fit beside a server that is awake.
    if job.plan.offloads:
        job.policy.sampler.release()
    job.learners[MAIN_POLICY] = learner_for(job.model, config.loss, config.optim, job.plan.memory, config.sampling)
    job.credits[MAIN_POLICY] = config.credit.with_chat(job.chat)
    for method in methods_of(config):
        job.make_room_to_sample()
        method.assemble(job, folder)
    job.credits[MAIN_POLICY] = LengthShaped(job.credits[MAIN_POLICY], config.length, config.sampling.max_tokens)
    for learner in job.learners.values():
        learner.samplers = [policy.sampler for policy in job.policies.values()]
    job.release_samplers()  # A resumed run starts with empty caches, and must match this one.


@contextlib.contextmanager
def choose_sampler(
    config: Config, model: ModelSettings, chat: ChatFormat, plan: Plan
) -> Iterator[Callable[[LanguageModel], Sampler]]:
    """Yields a factory for the sampler. vLLM servers start now, so that a bad one fails before weights load."""
    if not (vllm := config.vllm):
        yield functools.partial(
            EmbeddedSampler, chat=chat, memory=plan.memory, repeatable=config.repeatable, plan=plan.sampler
        )
        return
    with open_servers(vllm, server_requirements(config, model, chat)) as servers:
        yield functools.partial(VllmSampler, servers, vllm, chat=chat, memory=plan.memory)


def server_requirements(config: Config, model: ModelSettings, chat: ChatFormat) -> ServerRequirements:
    assert config.vllm
    longest = max(config.sampling.max_tokens, config.eval.max_tokens or 0)
    length = min((config.prompt.max_tokens or 1) + longest, chat.context)
    return ServerRequirements.of(model, config.sampling, length, config.vllm, _learners_gpu(model.device))


def _learners_gpu(device: str) -> int | None:
    """Returns its index, or None if the learner is not on CUDA."""
    kind, _, index = device.partition(":")
    if kind == "cuda" or (kind == "auto" and torch.cuda.is_available()):
        return int(index) if index.isdecimal() else distributed.local_rank()
    return None
