"""Outlines a run before its weights load, fits it to its device, and says what it chose. A dry run does the same."""

import contextlib
import dataclasses
import heapq
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from forkwise.core import distributed, terminal
from forkwise.core.errors import UserError
from forkwise.core.types import MAIN_POLICY, Problem
from forkwise.learner.mini_batches import describe_micro_batches
from forkwise.models.chat import ChatFormat, PromptLengths
from forkwise.models.classifier import count_parameters
from forkwise.models.devices import (
    baseline_bytes,
    current,
    describe_device,
    free_bytes,
    pick_device,
    pick_dtype,
    total_bytes,
)
from forkwise.models.language_model import LanguageModel
from forkwise.models.loading import build_skeleton, load_chat, load_source, placement
from forkwise.models.settings import ModelSettings, PromptSettings
from forkwise.models.sharing import fusion_pays, try_fusion
from forkwise.rewards.mixed import scorers_of
from forkwise.rollouts.strategy import group_size_of, needs_of
from forkwise.runs.config import Config
from forkwise.runs.folder import RunFolder
from forkwise.samplers.vllm.completions import exact_modes
from forkwise.training.job import JobInputs, model_settings, needs_whole_model
from forkwise.training.memory.estimate import Estimator, advise, describe_advice, describe_need, dtype_on
from forkwise.training.memory.sampling import Plan
from forkwise.training.memory.workload import Device, GroupShape, Job, Outline, Parts, Training, Workload
from forkwise.training.method import methods_of

logger = logging.getLogger(__name__)

_MEASURED_PROMPTS = 1024
"""Only the prompts with the most characters are tokenised, since a million would take minutes."""
_PROGRAM_PROMPT_TOKENS = 1024
"""What a program's prompts are taken to have, unless `prompt.max_tokens` limits them."""
_MEASURED_PICTURES = 16
"""Measuring a picture runs the processor. The other prompts count as the shortest of these."""
_AMPLE_BYTES_PER_PARAMETER = 128
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def outline_of(inputs: JobInputs, folder: RunFolder) -> Outline:
    """Raises a UserError for whatever a method would refuse as it assembles the run, if that needs no weights."""
    config, chat = inputs.config, inputs.chat
    needs = needs_of(config.rollout)
    problems = inputs.train.problems if inputs.train else ()
    outline = Outline(chat, inputs.train, folder, _lengths(problems, chat, config), len(problems))

    count, limit = config.problems_per_step, config.sampling.max_tokens
    size = group_size_of(config.rollout)
    rounds = 1 + config.filter.max_refills if config.filter.drop_uniform else 1
    if config.sample_ahead:
        rounds += 1
    rollouts = {"step": outline.groups(count * rounds, size, limit)}
    evaluated = _lengths(
        [problem for each in inputs.evals for problem in each.problems[: config.eval.limit]], chat, config
    )
    eval_limit = config.eval.sampling(config.sampling).max_tokens
    rollouts["evaluation"] = [GroupShape(prompt, eval_limit, config.eval.samples) for prompt in evaluated]
    outline.workloads[MAIN_POLICY] = Workload(
        model_settings(config),
        chat.context,
        rollouts,
        scores=needs.scored_rollouts > 0,
        on_servers=bool(config.vllm),
        keeps_copy=needs_whole_model(config) or inputs.has_pictures,
        training=Training(outline.groups(count, size, limit), config.loss, config.optim),
    )
    for role, name in needs.models.items():
        if role == MAIN_POLICY:
            raise UserError(f"'{role}' is the role of the model that is trained. Give {name} another in Needs.models.")
        model = ModelSettings(name=str(name))
        attempts = [GroupShape(each.length, 1, 1) for each in outline.step for _ in range(needs.scored_rollouts)]
        context = load_chat(model, PromptSettings()).context
        outline.workloads[role] = Workload(model, context, {"step": attempts}, loads_late=True)
    for method in methods_of(config):
        method.outline(outline)
    outline.main.keeps_copy |= needs.local_model or not _vllm_can_score(config, outline.main)
    return outline


def _vllm_can_score(config: Config, main: Workload) -> bool:
    """Returns whether vLLM gives the run's log-probabilities exactly. It scores given tokens only at temperature 1."""
    if main.scores and config.sampling.scoring_temperature != 1:
        return False
    return bool(exact_modes(config.sampling))


def _lengths(problems: Sequence[Problem], chat: ChatFormat, config: Config) -> list[int]:
    if config.task.writes_prompts:
        length = min(chat.prompt_limit(1), config.prompt.max_tokens or _PROGRAM_PROMPT_TOKENS)
        return [length] * min(len(problems), _MEASURED_PROMPTS)
    prompts = (each.prompt for each in problems if not each.is_plain_text)
    if chat.processor and chat.processor.is_loaded:
        largest = heapq.nlargest(_MEASURED_PICTURES, prompts, key=PromptLengths(chat, chat.context).most_tokens)
        lengths = sorted((len(chat.encode(prompt)) for prompt in largest), reverse=True)
        return lengths + lengths[-1:] * (min(len(problems), _MEASURED_PROMPTS) - len(lengths))
    longest = heapq.nlargest(_MEASURED_PROMPTS, prompts, key=lambda prompt: len(str(prompt)))
    return sorted((len(chat.encode(prompt)) for prompt in longest), reverse=True)


def job_of(config: Config, outline: Outline, ranks: int, local_ranks: int) -> Job:
    device, share = _find_device(outline.main.model, local_ranks), 0.0
    if config.vllm and device.type == "cuda":
        share = config.vllm.gpu_share
        if share and not config.vllm.start and device.available and device.total:
            # The user's server runs already. What it holds now, it gives back for each update.
            share = max(share, 1 - (device.available + device.baseline) / device.total)
            device = dataclasses.replace(device, available=device.total - device.baseline)
    return Job(outline.workloads, config.memory, device, ranks, _reward_models(config, device), share)


def _find_device(model: ModelSettings, local_ranks: int = 1) -> Device:
    """Returns the model's device, as it is before the job loads anything."""
    name, host = model.device, _host_memory() / local_ranks
    accelerator = re.fullmatch(r"(cuda|mps|xpu)(:\d+)?", name)
    if accelerator and not torch.get_device_module(kind := accelerator[1]).is_available():
        return Device(kind, f"{name} (not on this machine)", torch.bfloat16, baseline_bytes(kind), None)
    device = pick_device(name) if model.loaded is None else placement(model)[0]
    baseline = baseline_bytes(device.type)
    if device.type == "cpu":  # What is free changes from minute to minute, and must not decide whether a job starts.
        available = total = host
    else:
        # The user's own model is in use already, and the estimate counts it too.
        loaded = () if model.loaded is None else model.loaded.parameters()
        available = free_bytes(device) + sum(each.nbytes for each in loaded if each.device == device)
        total = total_bytes(device)
    return Device(device.type, describe_device(device), pick_dtype("auto", device), baseline, available, total, host)


def _host_memory() -> int:
    """psutil doesn't see a container's limit."""
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
        return min(total, int(_CGROUP_LIMIT.read_text()))
    return total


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
        with terminal.progress(lambda: "Compiling the update"), current(model.device), model.gathering():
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
    parts: Parts = defaultdict(float)
    for scorer in scorers_of(config.task, config.reward):
        model = scorer.model_settings(config.model)
        if model and model.device.partition(":")[0] in ("auto", device.type):
            parts[f"{scorer.name}: weights"] += count_parameters(model) * dtype_on(device, model).itemsize
    return dict(parts)
