"""Adds up the memory of a job's models on one rank, for each phase of a step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

from forkwise.footprint.device import Device
from forkwise.footprint.model_size import ModelSize
from forkwise.footprint.sampling import SamplerSize
from forkwise.footprint.update import learner_state, update_memory
from forkwise.footprint.workload import Parts, Workload, largest
from forkwise.learner.building import check_device, check_trainable
from forkwise.models.settings import MemorySettings, ModelSettings
from forkwise.trajectories import MAIN_POLICY


@dataclass(frozen=True)
class Job:
    workloads: Mapping[str, Workload]
    """By policy."""
    memory: MemorySettings
    device: Device
    ranks: int = 1
    besides: Parts = field(default_factory=dict)
    """What else stays on the device, such as a reward model."""


@dataclass(frozen=True)
class ElasticCache:
    """A KV cache that is sized from an accelerator's free memory."""

    least: int
    """What holds the longest sequence. The estimate counts this."""
    full: int
    """What holds all of a rollout's responses at once."""
    takes: int | None
    """What it will take of the memory that is free now. None if the device is not on this machine."""


@dataclass(frozen=True)
class Estimate:
    phases: dict[str, dict[str, int]]
    """Each phase's bytes, by what they hold."""
    peak: int
    cache: ElasticCache | None
    available: int | None
    fits: bool | None
    """None if the device is not on this machine."""


class Estimator:
    """Estimates jobs. It traces each model once, so variants of a job cost little."""

    def __init__(self) -> None:
        self._sizes: dict[tuple[str, torch.dtype], ModelSize] = {}

    def size_of(self, model: ModelSettings, device: Device) -> ModelSize:
        key = repr(model), device.dtype_of(model)
        if key not in self._sizes:
            self._sizes[key] = ModelSize.of(model, key[1])
        return self._sizes[key]

    def estimate(self, job: Job) -> Estimate:
        """Raises a UserError if a model can't train on the job's device and ranks, or a KV cache is too small."""
        device, ranks = job.device, job.ranks
        for each in job.workloads.values():
            if each.training:
                check_trainable(each.model, each.training.optim, ranks)
                check_device(each.training.optim, device.type, ranks)
        sizes = {name: self.size_of(each.model, device) for name, each in job.workloads.items()}
        samplers = {
            name: SamplerSize(sizes[name], each, job.memory, device.type, ranks) for name, each in job.workloads.items()
        }
        for sampler in samplers.values():
            sampler.check_cache()
        held = {"the process": device.baseline} | _held(job, sizes) | job.besides
        caches = {
            name: {"KV cache": each.least_cache() if each.is_elastic else each.cache()}
            | {"packed linears": each.packed_linears()}
            for name, each in samplers.items()
        }
        # Every sampler keeps its cache until the update, but only one engine runs at a time. So does one learner.
        running = largest(*(_named({name: each.working_memory()}) for name, each in samplers.items()))
        updates = (
            _named({name: update_memory(sizes[name], each, job.memory, device.type, ranks)})
            for name, each in job.workloads.items()
            if each.training
        )
        phases = {"sampling": held | _named(caches) | running, "update": held | largest(*updates)}
        if device.type == "cpu":  # The heap keeps these pages, and they are too scattered for the update to reuse.
            phases["update"]["freed by the sampler"] = _total(_named(caches))
        main = sizes[MAIN_POLICY]
        if ranks > 1 and not job.workloads[MAIN_POLICY].keeps_copy:  # Each rank loads the model, and then shards it.
            phases["loading"] = {"the process": device.baseline, "weights": main.parameters * main.itemsize}
        if device.type == "cpu" and job.workloads[MAIN_POLICY].model.merge_adapter and main.has_adapter:
            phases["export"] = held | {"merged weights": main.parameters * main.itemsize}

        peak, available = _total(largest(*phases.values())), device.available
        cache = _elastic_cache(list(samplers.values()), None if available is None else available - _total(held))
        fits = None if available is None else peak <= available
        if fits and available and cache and cache.takes is not None:
            fits = cache.least <= cache.takes <= available - (_total(phases["sampling"]) - cache.least)
        rounded = {name: {part: round(size) for part, size in each.items() if size} for name, each in phases.items()}
        return Estimate(rounded, peak, cache, None if available is None else round(available), fits)


def _held(job: Job, sizes: Mapping[str, ModelSize]) -> Parts:
    """Returns what stays in memory through both phases. Adapters on the same base share its frozen weights."""
    parts: dict[str, Parts] = {}
    main, main_is_whole = sizes[MAIN_POLICY], job.ranks == 1 or job.workloads[MAIN_POLICY].keeps_copy
    for name, size in sizes.items():
        is_shared = name != MAIN_POLICY and size.source.base == main.source.base and main_is_whole
        frozen = size.frozen_bytes - is_shared * min(size.frozen_bytes, main.frozen_bytes)
        trained = size.trained * size.itemsize
        if job.ranks > 1 and not job.workloads[name].keeps_copy:
            frozen, trained = frozen / job.ranks, 0
        parts[name] = {"weights": frozen, "adapter": trained} if size.has_adapter else {"weights": frozen + trained}
        if training := job.workloads[name].training:
            parts[name] |= learner_state(size, training, job.ranks)
    return _named(parts)


def _elastic_cache(samplers: Iterable[SamplerSize], free: float | None) -> ElasticCache | None:
    elastic = [each for each in samplers if each.is_elastic and each.least_cache()]
    if not elastic:
        return None
    takes = 0.0
    for started, sampler in enumerate(elastic):
        takes += sampler.cache(max(0, (free or 0) - takes), sharing=len(elastic) - started)
    least, full = sum(each.least_cache() for each in elastic), sum(each.full_cache() for each in elastic)
    return ElasticCache(round(least), round(max(least, full)), None if free is None else round(takes))


def _named(by_policy: Mapping[str, Parts]) -> Parts:
    """Returns the parts of several policies as one table. Those of a policy other than the main one get its name."""
    return {
        part if name == MAIN_POLICY else f"{name}: {part}": size
        for name, parts in by_policy.items()
        for part, size in parts.items()
    }


def _total(parts: Parts) -> int:
    return sum(map(round, parts.values()))
