"""A job on a device, and the plan that fits it there."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from forkwise.footprint.device import Device
from forkwise.footprint.workload import Parts, Workload
from forkwise.models.settings import MemorySettings
from forkwise.samplers.embedded.sizing import SamplerPlan


@dataclass(frozen=True)
class Job:
    workloads: Mapping[str, Workload]
    """By policy."""
    memory: MemorySettings
    device: Device
    ranks: int = 1
    besides: Parts = field(default_factory=dict)
    """What else stays on the device, such as a reward model."""
    server_share: float = 0
    """The share of the device that vLLM takes while it samples."""

    @property
    def available(self) -> float | None:
        limit, available = self.memory.device_bytes, self.device.available
        if limit and self.device.type == "cpu":  # Then the choice depends on the settings alone.
            return limit
        return min((each for each in (limit, available) if each is not None), default=None)


@dataclass(frozen=True)
class Plan:
    memory: MemorySettings
    """The job's settings, with the micro-batch and checkpointing as chosen."""
    sampler: SamplerPlan = field(default_factory=SamplerPlan)
    offloads: bool = False
    """Whether the optimiser's state waits on the host during sampling."""
