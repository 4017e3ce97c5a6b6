"""`forkwise baselines`: which of a block's baselines is closest to the truth, for this model."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkwise import peers
from forkwise.errors import UserError
from forkwise.runs.folder import RunFolder
from forkwise.runs.layers import expand, load_config

if TYPE_CHECKING:
    from forkwise.evaluation.baselines import BaselineError

_FROM_A_RUN = ("format", "method", "data", "task", "reward", "prompt", "blocks", "sampling", "memory")


def compare_baselines(settings: Mapping[str, Any], problems: int, samples: int) -> list["BaselineError"]:
    """Studies the first training problems. A run brings its own data, task and blocks."""
    name = expand(settings).get("model", {}).get("name")
    run = RunFolder(Path(str(name)).expanduser()).stored_config() or {}
    base = {"blocks": {"kind": "confidence"}} | {key: run[key] for key in _FROM_A_RUN if key in run}
    config = load_config(None, settings, base=base)
    if config.blocks is None or len(config.blocks.blocks(config.task)) < 2:
        raise UserError("Only blocks after the first have baselines. Declare at least two under [blocks].")

    from forkwise.evaluation.baselines import study_baselines
    from forkwise.runs.bench import open_bench

    with peers.joined(), open_bench(config, needs_train=True) as bench:
        assert bench.train
        return study_baselines(bench.train.problems[:problems], bench.policy, bench.grader, config.blocks, samples)
