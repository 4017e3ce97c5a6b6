"""The memory of one rank's learner, from running the real one on fake tensors."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forkwise.footprint.model_size import ModelSize
from forkwise.footprint.tracing import FAKE_TENSORS, LiveTensors
from forkwise.footprint.workload import Parts, Training
from forkwise.learner.learner import Learner
from forkwise.learner.losses import Likelihood
from forkwise.learner.mini_batches import MiniBatch
from forkwise.learner.settings import OptimSettings
from forkwise.learner.weights import Weights
from forkwise.models.ancestors import Ancestors
from forkwise.models.language_model import LanguageModel
from forkwise.models.segments import MicroBatch, Segment
from forkwise.models.settings import MemorySettings
from forkwise.samplers.base import SamplingSettings
from forkwise.trajectories import Sample

_FP32 = 4
_TRACED_RECURRENT_TOKENS = 256
"""Recurrent layers loop in Python, and their memory is linear in the length. So a long row is traced as several."""


class MicroBatchShape(NamedTuple):
    depth: int
    """The number of its ancestors."""
    length: int
    """The tokens in each row. A segment of a prefix tree is one row."""
    rows: int
    trained: int
    """The tokens of each row that have logits."""


def learner_state(model: ModelSize, training: Training, ranks: int) -> Parts:
    """Returns what the learner holds from the start of a run to its end, besides the sampler's weights."""
    shard, loss = model.trained / ranks, training.loss
    # One process in fp32 updates the sampler's own weights.
    has_masters = ranks > 1 or model.itemsize < _FP32
    return {
        "fp32 master weights": _FP32 * shard if has_masters else 0,
        "optimiser state": _8bit_moments(model) if training.optim.adam_8bit else 2 * _FP32 * shard,
        "KL reference": model.itemsize * shard if loss.kl or loss.needs_reference else 0,
    }


def largest_micro_batch(model: LanguageModel, training: Training, ranks: int, budget: int) -> MicroBatchShape:
    """Returns a full micro-batch that starts as deep as any can, on the rank with the longest groups."""
    groups = training.groups[:: training.optim.mini_batches][::ranks]
    longest = max((each.length for each in groups), default=1)
    if model.shares_prefixes:
        responses = max(1, sum(each.response * each.size for each in groups))
        total = responses + sum(each.prompt for each in groups)
        length = min(total, budget)
        return MicroBatchShape(longest if total > budget else 0, length, 1, min(responses, length))
    rows = max(1, min(sum(each.size for each in groups), budget // longest))
    trained = max((each.response for each in groups), default=1)
    is_recurrent = set(getattr(model.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    pieces = math.ceil(longest / _TRACED_RECURRENT_TOKENS) if is_recurrent else 1
    return MicroBatchShape(0, math.ceil(longest / pieces), rows * pieces, math.ceil(trained / pieces))


def trace_micro_batch(
    model: LanguageModel, shape: MicroBatchShape, checkpointing: bool, with_entropy: bool, limit: float = math.inf
) -> Parts:
    """Returns the peak of a micro-batch, besides the fp32 sums of the gradients. Raises OverLimit above `limit`."""
    memory = MemorySettings(tokens=shape.length * shape.rows, gradient_checkpointing=checkpointing)
    loss = Likelihood(entropy_target=1 if with_entropy else None)  # Any loss takes only a few numbers for each token.
    model = model.copy()
    with FAKE_TENSORS:
        weights = Weights(model, OptimSettings())
        for state in weights.state().values():
            state["weight"].grad = torch.zeros_like(state["weight"])
        learner = _FirstMicroBatch(weights, loss, OptimSettings(), memory, SamplingSettings())
        batch = learner.plan([_sample(shape)] * shape.rows)
        assert batch
        return learner.trace(batch, limit)


def sharding_memory(model: ModelSize, *, frozen_too: bool) -> Parts:
    """FSDP gathers the weights outside the layers and those of two layers, and reduces a unit's gradients in fp32."""
    whole, layers = (model.parameters, model.by_layer) if frozen_too else (model.trained, model.trained_by_layer)
    largest_unit = max([model.trained - sum(model.trained_by_layer), *model.trained_by_layer])
    return {
        "gathered weights": model.itemsize * (whole - sum(layers) + 2 * max(layers, default=0)),
        "gradients to reduce": _FP32 * largest_unit,
    }


class _FirstMicroBatch(Learner):
    """Runs only the micro-batch at the end of the sequences, and skips the smaller passes over its ancestors."""

    def trace(self, batch: MiniBatch, limit: float) -> Parts:
        self._model.checkpoints_gradients = self._budget.checkpoints_gradients
        with LiveTensors(limit) as self._tensors, torch.enable_grad():
            self._backward(batch, old=None, reference=None)
        return {"ancestors": self._ancestor_bytes, "activations": self._tensors.peak - self._ancestor_bytes}

    def _micro_batches(self, batch: MiniBatch) -> list[MicroBatch]:
        return [super()._micro_batches(batch)[0]._replace(ancestors=[])]

    def _score(self, segment: Segment, ancestors: Ancestors, with_entropy: bool) -> Tensor:
        self._ancestor_bytes = self._tensors.live if segment.depth else 0
        return super()._score(segment, ancestors, with_entropy)


def _sample(shape: MicroBatchShape) -> Sample:
    prompt = (0,) * (shape.depth + shape.length - shape.trained + 1)
    return Sample(prompt, (0,) * shape.trained, *np.ones((3, shape.trained)))


def _8bit_moments(model: ModelSize) -> float:
    """bitsandbytes keeps an fp32 scale for each 256 values, and leaves a tensor of under 4,096 in fp32."""
    sizes = (each.numel() for each in model.skeleton.parameters() if each.requires_grad)
    return 2 * sum(size * (_FP32 if size < 4096 else 1 + _FP32 / 256) for size in sizes)
