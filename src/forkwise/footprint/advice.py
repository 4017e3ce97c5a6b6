"""Finds settings that make a job fit its device, by estimating it again with each."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forkwise.errors import UserError
from forkwise.footprint.estimate import Estimate, Estimator
from forkwise.footprint.job import Job
from forkwise.models.settings import LoraSettings
from forkwise.trajectories import MAIN_POLICY

_LEAST_SAVING = 0.02
"""A setting is worth naming if it saves this fraction of the peak, in a phase that doesn't fit."""
_FEWEST_TOKENS = 512
_USABLE_HOST_SHARE = 0.8

Change = Callable[[Job], Job]


@dataclass(frozen=True)
class Advice:
    setting: str
    """As `--set` takes it."""
    peak: int
    """The peak with this setting and all before it."""
    fits: bool


def advise(estimator: Estimator, job: Job) -> list[Advice]:
    """Returns settings that make the job fit, or else all that help. It prefers those that cost only time."""

    def attempt(changes: Mapping[str, Change]) -> Estimate | None:
        try:
            return estimator.estimate(functools.reduce(lambda job, change: change(job), changes.values(), job))
        except UserError:  # Such as a cache that is too small for one sequence.
            return None

    chosen: dict[str, Change] = {}
    best = estimator.estimate(job)
    for options in _options(job):
        before = chosen
        for setting, change in options.items():  # The mildest that fits, or else the mildest that saves the most.
            found = attempt(before | {setting: change}) if best.fits is False else None
            if found and _is_better(found, best):
                chosen, best = before | {setting: change}, found
    for setting in reversed(list(chosen)[:-1]):  # A later setting may have made this one needless.
        others = {other: change for other, change in chosen.items() if other != setting}
        if (found := attempt(others)) and not _is_better(best, found):
            chosen, best = others, found
    steps = {setting: attempt(dict(list(chosen.items())[: count + 1])) for count, setting in enumerate(chosen)}
    return [Advice(setting, found.peak, bool(found.fits)) for setting, found in steps.items() if found]


def describe_need(estimate: Estimate) -> str:
    """Returns a sentence that compares what a job needs with what its device has."""
    assert estimate.available is not None
    if (cache := estimate.cache) and estimate.peak <= estimate.available and not estimate.fits:
        needed, left = size_text(cache.least), size_text(cache.takes or 0)
        return f"Its longest sequence needs a KV cache of {needed}, and an estimated {left} are left for it."
    return f"Its estimated peak is {size_text(estimate.peak)}, and {size_text(estimate.available)} are available."


def describe_advice(advice: Sequence[Advice]) -> Iterator[str]:
    """Yields the lines to show for a job that doesn't fit."""
    if advice:
        yield "These settings would help. Each peak includes those above it:"
    for each in advice:
        yield f"  --set {each.setting:36}{size_text(each.peak):>11}" + ("  fits" if each.fits else "")
    if not any(each.fits for each in advice):
        yield "To fit, it needs a lower sampling.max_tokens, a smaller model, or more GPUs under torchrun."
    yield "If the device has more than this, or you want to try all the same, raise memory.device_gb above the peak."


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _is_better(estimate: Estimate, other: Estimate) -> bool:
    if other.fits:
        return False
    return estimate.fits or _excess(estimate) < _excess(other) - _LEAST_SAVING * estimate.peak


def _excess(estimate: Estimate) -> float:
    return sum(max(0, sum(parts.values()) - (estimate.available or 0)) for parts in estimate.phases.values())


def _options(job: Job) -> Iterator[Mapping[str, Change]]:
    """Yields the values to try for each setting, mildest first."""
    main, memory = job.workloads[MAIN_POLICY], job.memory
    if job.device.type == "cpu" and not memory.device_gb and job.available:  # It then chooses the other three.
        gigabytes = float(f"{_USABLE_HOST_SHARE * job.available / 1e9:.2g}")
        yield {f"memory.device_gb={gigabytes:g}": _memory(device_gb=gigabytes)}
    if memory.gradient_checkpointing is False:
        yield {"memory.gradient_checkpointing=true": _memory(gradient_checkpointing=True)}
    if memory.tokens:
        halves = (memory.tokens >> shift for shift in range(1, memory.tokens.bit_length()))
        yield {f"memory.tokens={each}": _memory(tokens=each) for each in halves if each >= _FEWEST_TOKENS}
    if memory.cache_gb:
        sizes = (2.0**power for power in range(6, -5, -1))
        yield {f"memory.cache_gb={gb:g}": _memory(cache_gb=gb) for gb in sizes if gb < memory.cache_gb}
    yield {"optim.adam_8bit=true": _8bit_adam}
    if job.device.native_dtype.itemsize == 2:
        yield {"model.dtype=bfloat16": _model(dtype="bfloat16")}
    yield {"model.lora=true": _model(lora=main.model.lora or LoraSettings())}
    if not main.on_servers:
        yield {"model.quantize=4bit": _model(quantize="4bit")}


def _memory(**changes: Any) -> Change:
    return lambda job: replace(job, memory=job.memory.model_copy(update=changes))


def _model(**changes: Any) -> Change:
    """Changes the main policy's model, and that of any policy that inherits its settings."""

    def change(job: Job) -> Job:
        main = job.workloads[MAIN_POLICY].model
        heirs = {name: each for name, each in job.workloads.items() if each.model == main}
        changed = {name: replace(each, model=main.model_copy(update=changes)) for name, each in heirs.items()}
        return replace(job, workloads={**job.workloads, **changed})

    return change


def _8bit_adam(job: Job) -> Job:
    main = job.workloads[MAIN_POLICY]
    assert main.training
    training = replace(main.training, optim=main.training.optim.model_copy(update={"adam_8bit": True}))
    return replace(job, workloads={**job.workloads, MAIN_POLICY: replace(main, training=training)})
