"""Communication between the ranks of a torchrun job. Without torchrun, the same code runs with one rank.

Every rank must make the same calls to this package, in the same order.
"""

from forkwise.distributed.collectives import (
    OnDemand,
    all_gather,
    all_to_all,
    barrier,
    gather_to_rank_zero,
    map_over_ranks,
    merged,
    on_every_rank,
    on_rank_zero,
    scatter_from_rank_zero,
    work_on_every_rank,
)
from forkwise.distributed.group import (
    alone,
    is_own,
    local_rank,
    local_world_size,
    process_group,
    rank,
    skip_shutdown,
    world_size,
)
from forkwise.distributed.signals import sharing_signals

__all__ = [
    "OnDemand",
    "all_gather",
    "all_to_all",
    "alone",
    "barrier",
    "gather_to_rank_zero",
    "is_own",
    "local_rank",
    "local_world_size",
    "map_over_ranks",
    "merged",
    "on_every_rank",
    "on_rank_zero",
    "process_group",
    "rank",
    "scatter_from_rank_zero",
    "sharing_signals",
    "skip_shutdown",
    "work_on_every_rank",
    "world_size",
]
