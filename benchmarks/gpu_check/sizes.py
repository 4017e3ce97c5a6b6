"""The models and the workloads: for a GPU, and for trying the same code on a CPU."""

from typing import NamedTuple


class Workload(NamedTuple):
    responses: int
    tokens: int

    def __str__(self):
        return f"{self.responses} x {self.tokens:,} tokens"


class Size(NamedTuple):
    checked: dict
    """The shape of the models whose results are checked."""
    branch: int
    """The length of the branches that they are checked on."""
    rows: int
    """The number of responses that those models sample."""
    timed: dict
    """The shape of the model that is timed."""
    workload: Workload
    generate_workload: Workload
    trl_workload: Workload
    """Smaller than `workload`, which would take many minutes with transformers' `generate`, TRL's sampler."""
    long_response: int
    """The length of the responses that train in segments."""
    limited_workload: Workload
    """For the run under a memory limit."""
    real_workload: Workload
    """For `--model`."""
    target_rate: int | None = None
    """The sampler's tokens per second on an H100."""
    target_speedup: float | None = None
    """Of a step of hdl over one of grpo."""


def _shape(vocabulary, width, inner_width, layers, heads, head_size):
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": head_size,
    }


_TINY = _shape(512, 32, 64, layers=2, heads=4, head_size=16)
_FEW = Workload(16, 8)
SIZES = {
    "1.7b": Size(
        checked=_shape(5000, 256, 64, layers=2, heads=16, head_size=128),  # The same heads, and so the same kernels.
        branch=2100,  # Some blocks of attention then lie within one branch, and some span a fork.
        rows=40,
        timed=_shape(151_936, 2048, 6144, layers=28, heads=16, head_size=128),
        workload=Workload(128, 4096),
        generate_workload=Workload(128, 256),
        trl_workload=Workload(64, 256),
        long_response=8192,
        limited_workload=Workload(16, 2048),
        real_workload=Workload(64, 512),
        target_rate=8300,
        target_speedup=1.3,
    ),
    "tiny": Size(_TINY, 150, 6, _TINY, Workload(16, 32), _FEW, _FEW, 320, _FEW, _FEW),
}
