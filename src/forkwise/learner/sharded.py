"""The learner under torchrun. The ranks exchange samples to even out their work, and train with FSDP2."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from forkwise import distributed
from forkwise.learner.learner import Learner
from forkwise.learner.lockstep import Lockstep
from forkwise.learner.mini_batches import MiniBatch, WeightedSample, assign_to_ranks, trees_of
from forkwise.learner.placeholders import Placeholders
from forkwise.learner.settings import OptimSettings
from forkwise.learner.weights import Weights, trainable
from forkwise.models.ancestors import Ancestors
from forkwise.models.language_model import LanguageModel
from forkwise.models.segments import MicroBatch, Segment, padding
from forkwise.models.tree import count_nodes

T = TypeVar("T")


class ShardedLearner(Learner):
    """FSDP's collectives run in lockstep, so each rank pads its passes until all make the same ones."""

    def __init__(self, weights: "ShardedWeights", *settings: Any) -> None:
        super().__init__(weights, *settings)
        self._lockstep = Lockstep(weights.model)
        self._padding = padding(weights.model.shares_prefixes)
        with torch.no_grad():  # FSDP sets itself up in its first pass, and can't be reset before that.
            weights.model.score(self._padding, weights.model.ancestors([]), temperature=1.0, with_entropy=False)

    def accumulate(self, batch: MiniBatch, old: Tensor | None = None) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        for sums in distributed.all_gather(super().accumulate(batch, old)):
            for name, value in sums.items():
                totals[name] += value
        return totals

    def _sum(self, counts: Sequence[int]) -> Sequence[int]:
        return [sum(each) for each in zip(*distributed.all_gather(counts), strict=True)]

    def _share(self, samples: list[WeightedSample]) -> list[WeightedSample]:
        return _balanced(samples)

    def _segments(self, batch: MiniBatch) -> list[Segment]:
        own = super()._segments(batch)
        self._lockstep.check()
        return self._padded(own, max(distributed.all_gather(len(own))))

    def _micro_batches(self, batch: MiniBatch) -> list[MicroBatch]:
        own = super()._micro_batches(batch)
        self._lockstep.check()
        counts = distributed.all_gather([len(each.ancestors) for each in own])
        most = [max(each) for each in itertools.zip_longest(*counts, fillvalue=0)]
        own += [MicroBatch([], self._padding, np.empty(0, dtype=np.int64))] * (len(most) - len(own))
        return [each._replace(ancestors=self._padded(each.ancestors, n)) for each, n in zip(own, most, strict=True)]

    def _padded(self, segments: list[Segment], count: int) -> list[Segment]:
        return segments + [self._padding] * (count - len(segments))

    def _within_memory(self, work: Callable[..., T], *arguments: Any) -> T:
        return super()._within_memory(self._lockstep.run, work, *arguments)

    def _score(self, segment: Segment, ancestors: Ancestors, with_entropy: bool) -> Tensor:
        self._lockstep.check()  # Asking whether to stop is a collective too.
        return super()._score(segment, ancestors, with_entropy)


class ShardedWeights(Weights):
    """Keeps the fp32 master weights in a separate, sharded model."""

    def __init__(self, model: LanguageModel, optim: OptimSettings, *, keep_copy: bool = True) -> None:
        """With `keep_copy`, the rank's sampler keeps `model` whole. Otherwise its weights become placeholders."""
        self._samplers_model, self._keep_copy = model, keep_copy
        super().__init__(model, optim)

    @torch.no_grad()
    def sync_model(self) -> None:
        if self._samplers_model.placeholders:
            return
        for name, parameter in self._parameters.items():
            parameter.copy_(cast(DTensor, self._masters[name].to(parameter.dtype)).full_tensor())

    def save_reference(self) -> None:
        # The masters were just upcast from the model's dtype, so casting them back is lossless.
        self._reference = {
            name: _shard(each).to(self._parameters[name].dtype, copy=True) for name, each in self._masters.items()
        }

    @contextlib.contextmanager
    def reference(self) -> Iterator[None]:
        current = {name: _shard(each).clone() for name, each in self._masters.items()}
        self._overwrite(self._reference)
        try:
            yield
        finally:
            self._overwrite(current)

    def _make_masters(self) -> dict[str, Tensor]:
        self.model = _sharded(self.model, self._keep_copy)
        return trainable(self.model)

    def _movable_masters(self) -> list[Tensor]:
        return []  # FSDP keeps views of them.

    def _norm(self, gradients: list[Tensor]) -> float:
        return math.hypot(*distributed.all_gather(super()._norm([_shard(each) for each in gradients])))

    def _overwrite(self, shards: dict[str, Tensor]) -> None:
        for name, master in self._masters.items():
            _shard(master).copy_(shards[name])


def _balanced(samples: list[WeightedSample]) -> list[WeightedSample]:
    """Sends each of this rank's trees to the rank that will train on it, and returns the samples that arrive here."""
    trees, rank, world_size = trees_of(samples), distributed.rank(), distributed.world_size()
    sizes = distributed.all_gather([count_nodes([each.sequence for each in tree]) for tree in trees])
    ranks = assign_to_ranks([size for own in sizes for size in own], world_size)
    outgoing: list[list[WeightedSample]] = [[] for _ in range(world_size)]
    for tree, destination in zip(trees, ranks[sum(map(len, sizes[:rank])) :], strict=False):
        outgoing[destination] += tree
    return [sample for received in distributed.all_to_all(outgoing) for sample in received]


def _sharded(original: LanguageModel, keep_copy: bool) -> LanguageModel:
    """Returns a sharded copy, with trainable weights in fp32. It shares any frozen weights that the original keeps."""
    model = original.copy()
    placeholders = original.placeholders = None if keep_copy else Placeholders(original)
    backend = torch.distributed.get_default_backend_for_device(model.device)
    mesh = DeviceMesh.from_group(torch.distributed.new_group(backend=backend), model.device.type)
    precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    frozen = {each for each in model.parameters() if not each.requires_grad}
    if placeholders:  # FSDP would cast a weight of another dtype, and can't shard a scalar.
        frozen = {each for each in frozen if each.dtype != model.dtype or not each.ndim}
    for module in [*reversed(model.layers), model]:  # One at a time, since the whole model may not fit in fp32.
        for parameter in module.parameters():
            if parameter.requires_grad and not isinstance(parameter, DTensor):
                parameter.data = parameter.data.float()
        unit = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True, ignored_params=frozen)
        # The loss is already divided by the global denominator, so sum the ranks' gradients.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if placeholders:
            for name, weight in model.named_parameters():
                if isinstance(weight, DTensor):
                    placeholders.replace(original.get_parameter(name), weight)
    register_fsdp_forward_method(model, "score")
    return model


def _shard(tensor: Tensor) -> Tensor:
    """Returns a writable view of this rank's shard."""
    return cast(DTensor, tensor.detach()).to_local()
