"""Splits a mini-batch into passes that fit the memory budget, in a way that leaves its gradient the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from forkwise.models.tree import pack
from forkwise.trajectories import Floats, Indices, Sample, Tokens


@dataclass(frozen=True)
class Pass:
    """Samples that go through the model together. The flat arrays have an entry for each trained token."""

    sequences: list[Tokens]
    positions: list[Indices]
    """Where each sequence's trained tokens are."""
    advantages: Floats
    sampler_logprobs: Floats
    shares: Floats
    """Each token's weight over the mini-batch's denominator, so that the loss is a plain sum."""
    samples: Indices


def plan_passes(
    samples: Sequence[Sample], average: str, limit: int, budget: int, *, shared: bool, skip_flat: bool
) -> list[Pass]:
    """`limit` is the longest response. With `skip_flat`, samples with no advantage count, but don't run."""
    samples = [sample for sample in samples if sample.weights.any()]
    sizes = [np.count_nonzero(sample.weights) for sample in samples]
    denominators = {
        "token": [sum(sizes)] * len(samples),
        "response": [size * len(samples) for size in sizes],
        "constant": [limit * len(samples)] * len(samples),
    }[average]
    running = [
        (sample, np.flatnonzero(sample.weights), denominator)
        for sample, denominator in zip(samples, denominators, strict=True)
        if not skip_flat or sample.advantages[sample.weights != 0].any()
    ]
    sequences = [sample.prompt_tokens + sample.tokens[: at[-1] + 1] for sample, at, _ in running]
    passes = []
    for indices in pack(sequences, budget, shared=shared):
        part = [running[index] for index in indices]
        passes.append(
            Pass(
                sequences=[sequences[index] for index in indices],
                positions=[len(sample.prompt_tokens) + at for sample, at, _ in part],
                advantages=np.concatenate([sample.advantages[at] for sample, at, _ in part]),
                sampler_logprobs=np.concatenate([sample.logprobs[at] for sample, at, _ in part]),
                shares=np.concatenate([sample.weights[at] / denominator for sample, at, denominator in part]),
                samples=np.repeat(np.arange(len(part)), [len(at) for _, at, _ in part]),
            )
        )
    return passes
