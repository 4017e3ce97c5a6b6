"""Chooses the settings that fit a job to its device, and adds up one rank's memory in each phase of a step."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from forkwise.footprint.device import Device
from forkwise.footprint.job import Job, Plan
from forkwise.footprint.model_size import ModelSize
from forkwise.footprint.sampler_plan import ElasticCache, plan_samplers
from forkwise.footprint.sampling import SamplerSize
from forkwise.footprint.tracing import OverLimit
from forkwise.footprint.update import (
    MicroBatchShape,
    largest_micro_batch,
    learner_state,
    sharding_memory,
    trace_micro_batch,
)
from forkwise.footprint.workload import Parts, largest, named, total
from forkwise.learner.building import check_device, check_trainable
from forkwise.models.settings import MemorySettings, ModelSettings
from forkwise.trajectories import MAIN_POLICY

_MOST_TOKENS = 16_384
_FRAGMENTATION = 0.15
"""An allowance for what CUDA's allocator can't reuse, as a share of the activations. It is assumed, not measured."""
_SLEEPING_SERVER = 2e9
"""An allowance for the context and the graphs that vLLM keeps while it sleeps. It is assumed too."""


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    phases: dict[str, dict[str, int]]
    """Each phase's bytes, by what they hold."""
    peak: int
    cache: ElasticCache | None
    available: int | None
    fits: bool | None
    """None if the device's size is unknown."""


class Estimator:
    """Estimates jobs. It remembers each trace, so variants of a job cost little."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[str, torch.dtype], ModelSize] = {}
        self._traces: dict[tuple[object, ...], Parts] = {}
        self._exceeded: dict[tuple[object, ...], float] = {}
        """The highest limit at which each unfinished trace gave up."""

    def size_of(self, model: ModelSettings, device: Device) -> ModelSize:
        key = repr(model), device.dtype_of(model)
        if key not in self._sizes:
            self._sizes[key] = ModelSize.of(model, key[1])
        return self._sizes[key]

    def _check(self, job: Job) -> None:
        """Raises a UserError if a model can't train on the job's device and ranks, or a KV cache is too small."""
        for each in job.workloads.values():
            if each.training:
                check_trainable(each.model, each.training.optim, job.ranks)
                check_device(each.training.optim, job.device.type, job.ranks)
            size = self.size_of(each.model, job.device)
            SamplerSize(size, each, job.memory, job.device.type, job.ranks).check_cache()

    def estimate(self, job: Job) -> Estimate:
        """Checks the job, and estimates the fastest settings that fit, or else those that need the least memory."""
        self._check(job)
        *faster, smallest = _choices(job)
        for memory in faster if job.available else ():
            with contextlib.suppress(OverLimit):
                if (estimate := self._estimate(job, memory, gives_up=True)).fits:
                    return estimate
        return self._estimate(job, smallest, gives_up=False)

    def _estimate(self, job: Job, memory: MemorySettings, gives_up: bool) -> Estimate:
        device, available = job.device, job.available
        sizes = {name: self.size_of(each.model, device) for name, each in job.workloads.items()}
        held = {"the process": device.baseline} | _held(job, sizes) | job.besides
        sampling, update = dict(held), dict(held)
        if job.server_share:
            sampling["vLLM"], update["vLLM"] = job.server_share * (device.total or available or 0), _SLEEPING_SERVER
        limit = available - total(update) if available and gives_up else math.inf
        # One learner runs at a time.
        update |= largest(*(named({name: self._update(job, name, memory, limit)}) for name in job.workloads))
        samplers = {
            name: SamplerSize(sizes[name], each, memory, device.type, job.ranks) for name, each in job.workloads.items()
        }
        plan, cache = plan_samplers(job, memory, samplers, sampling, update)

        phases, main = {"sampling": sampling, "update": update}, sizes[MAIN_POLICY]
        if job.ranks > 1 and not job.workloads[MAIN_POLICY].keeps_copy:  # Each rank loads the model, then shards it.
            others = {"the process": device.baseline, "vLLM": sampling.get("vLLM", 0)} | job.besides
            phases["loading"] = others | {"weights": main.parameters * main.itemsize}
        if device.type == "cpu" and job.workloads[MAIN_POLICY].model.merge_adapter and main.has_adapter:
            phases["export"] = held | {"merged weights": main.parameters * main.itemsize}
        peak = total(largest(*phases.values()))
        fits = None
        if available is not None:
            fits = peak <= available and (cache is None or cache.least <= (cache.takes or 0))
        rounded = {name: {part: round(size) for part, size in each.items() if size} for name, each in phases.items()}
        return Estimate(plan, rounded, peak, cache, None if available is None else round(available), fits)

    def _update(self, job: Job, name: str, memory: MemorySettings, limit: float) -> Parts:
        """Returns what one policy's update adds to its learner's state."""
        workload = job.workloads[name]
        if not (training := workload.training):
            return {}
        size = self.size_of(workload.model, job.device)
        parts = {"gradients": 4 * size.trained / job.ranks, "a dequantised matrix": size.dequantized_bytes}
        if job.ranks > 1:
            parts |= sharding_memory(size, frozen_too=not workload.keeps_copy)
        shape = largest_micro_batch(size.skeleton, training, job.ranks, memory.tokens_on(job.device.type))
        variant = bool(memory.gradient_checkpointing), bool(training.loss.entropy_target)
        parts |= self._traced(size, shape, variant, limit - total(parts))
        if job.device.type == "cuda":
            parts["fragmentation"] = _FRAGMENTATION * parts.get("activations", 0)
        return parts

    def _traced(self, size: ModelSize, shape: MicroBatchShape, variant: tuple[bool, bool], limit: float) -> Parts:
        if (key := (size.skeleton, shape, *variant)) not in self._traces:
            if limit <= self._exceeded.get(key, 0):
                raise OverLimit
            self._exceeded[key] = limit
            self._traces[key] = size.traced(lambda: trace_micro_batch(*key, limit)) or {}
        return self._traces[key]


def _choices(job: Job) -> Iterator[MemorySettings]:
    """Yields the values that the settings leave open, fastest first."""
    memory, is_cpu = job.memory, job.device.type == "cpu"
    most = memory.tokens_on("cpu") if is_cpu else _MOST_TOKENS
    choices = [(most >> shift, False) for shift in range(4)] + [(most >> shift, True) for shift in range(6)]
    if memory.gradient_checkpointing is not None:
        choices = [(most >> shift, memory.gradient_checkpointing) for shift in range(6)]
    if memory.tokens:
        choices = list(dict.fromkeys((memory.tokens, checkpointing) for _, checkpointing in choices))
    # Rounding depends on the choice, and a run on a CPU must repeat on a machine with more or less memory.
    for tokens, checkpointing in choices[:1] if is_cpu and not memory.device_gb else choices:
        yield memory.model_copy(update={"tokens": tokens, "gradient_checkpointing": checkpointing})


def _held(job: Job, sizes: Mapping[str, ModelSize]) -> Parts:
    """Returns what stays in memory through both phases. Adapters on the same base share its frozen weights."""
    parts: dict[str, Parts] = {}
    main, main_is_whole = sizes[MAIN_POLICY], job.ranks == 1 or job.workloads[MAIN_POLICY].keeps_copy
    for name, size in sizes.items():
        frozen, trained = size.frozen_bytes, size.trained * size.itemsize
        if name != MAIN_POLICY and size.source.base == main.source.base and main_is_whole:
            frozen -= min(frozen, main.frozen_bytes)
        if job.ranks > 1 and not job.workloads[name].keeps_copy:
            frozen, trained = frozen / job.ranks, 0
        parts[name] = {"weights": frozen, "adapter": trained} if size.has_adapter else {"weights": frozen + trained}
        if training := job.workloads[name].training:
            parts[name] |= learner_state(size, training, job.ranks)
    return named(parts)
