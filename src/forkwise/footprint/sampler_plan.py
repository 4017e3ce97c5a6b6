"""Divides among the samplers what the weights and the update leave of a device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from forkwise.footprint.job import Job, Plan
from forkwise.footprint.sampling import SamplerSize
from forkwise.footprint.workload import Parts, largest, named, total
from forkwise.models.settings import MemorySettings
from forkwise.samplers.embedded.sizing import SamplerPlan, has_room_to_merge

_KEPT_POOL_SHARE = 0.8
"""How much a pool that stays allocated may take of what an update leaves free."""


@dataclass(frozen=True)
class ElasticCache:
    """A KV cache that is sized from an accelerator's free memory."""

    least: int
    """What holds the longest sequence. The estimate counts this, unless the pool stays allocated."""
    full: int
    """What holds all of a rollout's responses at once."""
    takes: int | None
    """None if the device's size is unknown."""


def plan_samplers(
    job: Job, memory: MemorySettings, samplers: Mapping[str, SamplerSize], sampling: Parts, update: Parts
) -> tuple[Plan, ElasticCache | None]:
    """Returns the plan, and adds the samplers' memory to the two phases.

    Every sampler keeps its cache until the update, but only one engine runs at a time.
    """
    active = {name: each for name, each in samplers.items() if each.least_cache()}
    merged = sum(each.merged_copy() for each in active.values())
    merges = has_room_to_merge(merged, job.device.type, (job.available or 0) - total(sampling))
    copies = named({name: each.copies(merges) for name, each in active.items()})
    working = largest(*(named({name: each.working_memory()}) for name, each in active.items()))
    sampling |= copies | working
    room_beside_update = (job.available or math.inf) - max(total(sampling), total(update) + total(copies))

    if job.device.type == "cpu":
        # The heap keeps the sampler's pages, and they are too scattered for the update to reuse.
        least = max((each.least_cache() for each in active.values()), default=0)
        most = max(least, room_beside_update / len(active)) if active and memory.device_gb else None
        plan = SamplerPlan(most, merges_adapter=merges)
        caches = named({name: {"KV cache": each.cache(plan)} for name, each in active.items()})
        sampling |= caches
        update["freed by the sampler"] = total(caches) + total(copies)
        return Plan(memory, plan), None

    needed = sum(each.cache(SamplerPlan()) if memory.cache_gb else each.step_cache() for each in active.values())
    offloads = _offload_if_short(job, sampling, needed)
    # A pool that stays can't grow for a longer prompt, such as hindsight's. So it needs room for twice the responses.
    most_kept = _KEPT_POOL_SHARE * room_beside_update
    keeps = bool(active) and not offloads and (needed if memory.cache_gb else 2 * needed) <= most_kept < math.inf
    late = sum(each.model.parameters * each.model.itemsize for each in active.values() if each.workload.loads_late)
    plan = SamplerPlan(most_kept / len(active) if keeps else None, total(working) + late, keeps, merges)

    pools = _pools(active, plan, free=(job.available or 0) - total(sampling) + plan.working_bytes)
    counted = pools if keeps or memory.cache_gb else {name: each.least_cache() for name, each in active.items()}
    caches = named({name: {"KV cache": size} for name, size in counted.items()})
    sampling |= caches
    if keeps:
        update |= caches | copies
    if memory.cache_gb or not active:
        return Plan(memory, plan, offloads), None
    least = sum(each.least_cache() for each in active.values())
    full = max(least, sum(each.full_cache() for each in active.values()))
    cache = ElasticCache(round(least), round(full), total(pools) if job.available else None)
    return Plan(memory, plan, offloads), cache


def _offload_if_short(job: Job, sampling: Parts, needed: float) -> bool:
    """Takes the optimiser's state out of the sampling phase if the pools need the room, and the host has it."""
    # Under torchrun, the master weights are FSDP's, and stay on the device.
    kinds = ("optimiser state", "fp32 master weights") if job.ranks == 1 else ("optimiser state",)
    state = {part: size for part, size in sampling.items() if part.endswith(kinds)}
    is_short = job.available is not None and total(sampling) + needed > job.available
    if job.device.type == "mps":  # Its memory is the host's.
        return False
    if not is_short or not 0 < 2 * total(state) < job.device.host:  # Pinned memory is rounded up to powers of two.
        return False
    for part in state:
        del sampling[part]
    return True


def _pools(samplers: Mapping[str, SamplerSize], plan: SamplerPlan, free: float) -> Parts:
    """Returns the size that each sampler gives its pool, if they start in this order."""
    pools: Parts = {}
    for name, sampler in samplers.items():
        pools[name] = sampler.cache(plan, max(0, free - total(pools)), sharing=len(samplers) - len(pools))
    return pools
