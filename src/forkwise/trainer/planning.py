"""Fits a run to its device before the weights load, as a dry run does, and says what it chose."""

import dataclasses
import logging

import torch

from forkwise import distributed, terminal
from forkwise.config.schema import Config
from forkwise.errors import UserError
from forkwise.footprint.advice import advise, describe_advice, describe_need
from forkwise.footprint.device import Device, find_device
from forkwise.footprint.estimate import Estimator
from forkwise.footprint.job import Job, Plan
from forkwise.footprint.workload import Parts, Workload
from forkwise.learner.budget import describe_micro_batches
from forkwise.models.classifier import count_parameters
from forkwise.models.fusion import fusion_pays, try_fusion
from forkwise.models.hardware import current
from forkwise.models.language_model import LanguageModel
from forkwise.models.loading import load_source
from forkwise.models.skeleton import build_skeleton
from forkwise.rewards.reward_model import RewardModel
from forkwise.trainer.outline import Outline

logger = logging.getLogger(__name__)

_AMPLE_BYTES_PER_PARAMETER = 128


def job_of(config: Config, outline: Outline, ranks: int, local_ranks: int) -> Job:
    device, share = find_device(outline.main.model, local_ranks), 0.0
    if config.vllm and device.type == "cuda":
        share = config.vllm.gpu_share
        if share and not config.vllm.start and device.available and device.total:
            # The user's server runs already. What it holds now, it gives back for each update.
            share = max(share, 1 - (device.available + device.baseline) / device.total)
            device = dataclasses.replace(device, available=device.total - device.baseline)
    return Job(outline.workloads, config.memory, device, ranks, _reward_models(config, device), share)


def plan_run(config: Config, outline: Outline) -> Plan:
    """Raises a UserError, with the settings that would help, if the run can't fit. All ranks get the same plan."""
    job, estimator = job_of(config, outline, distributed.world_size(), distributed.local_world_size()), Estimator()
    devices, shares = zip(*distributed.all_gather((job.device, job.server_share)), strict=True)
    job = dataclasses.replace(job, device=min(devices, key=lambda each: each.available or 0), server_share=max(shares))
    if job.device.type == "cpu" and not config.memory.device_gb and _has_ample_memory(job):
        return Plan(config.memory)
    with terminal.progress(lambda: "Fitting the job to the device"):
        estimate = estimator.estimate(job)
    if estimate.fits:
        return estimate.plan
    verdict = f"The job doesn't fit {job.device.name}. {describe_need(estimate)}"
    limit = config.memory.device_bytes
    if limit and estimate.available and limit > estimate.available and limit >= estimate.peak:
        logger.warning("%s It starts all the same, since memory.device_gb allows that much.", verdict)
        return estimate.plan
    raise UserError("\n".join([verdict, *describe_advice(advise(estimator, job)), "--dry-run shows each part."]))


def fuse_if_it_pays(model: LanguageModel, workload: Workload | None) -> None:
    groups = workload.training.groups if workload and workload.training else []
    if fusion_pays(model, sum(each.prompt + each.response * each.size for each in groups) // distributed.world_size()):
        with terminal.progress(lambda: "Compiling the update"), current(model.device):
            try_fusion(model)


def describe_plan(plan: Plan, device_type: str) -> str:
    memory = plan.memory
    line = f"Training in {describe_micro_batches(memory.tokens_on(device_type), bool(memory.gradient_checkpointing))}."
    if plan.offloads:
        return f"{line} The optimiser's state waits on the host during sampling."
    return f"{line} The KV cache stays allocated during updates." if plan.sampler.keeps_pool else line


def _has_ample_memory(job: Job) -> bool:
    """Returns whether the host has several times what the default settings take, so that no estimate is needed."""
    models = (build_skeleton(each.model, load_source(each.model), torch.float32)[0] for each in job.workloads.values())
    parameters = sum(weight.numel() for model in models for weight in model.parameters())
    return _AMPLE_BYTES_PER_PARAMETER * parameters < job.device.host


def _reward_models(config: Config, device: Device) -> Parts:
    """Returns the weights of each reward model that shares the policy's device."""
    models = {
        each.name: each.model_settings(config.model) for each in config.reward.scorers if isinstance(each, RewardModel)
    }
    return {
        f"{name}: weights": count_parameters(model) * device.dtype_of(model).itemsize
        for name, model in models.items()
        if model.device.partition(":")[0] in ("auto", device.type)
    }
