"""`forkwise.train`."""

import contextlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkwise import peers
from forkwise.errors import UserError
from forkwise.runs.config import Config
from forkwise.runs.folder import Line, RunFolder, writing
from forkwise.runs.layers import load_config
from forkwise.runs.trackers import check_installed


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    """The run. The trained model is in its `model/`."""
    steps: int
    accuracy_before: dict[str, float]
    """For each evaluation set, before the first step."""
    accuracy_after: dict[str, float]
    """For each evaluation set, of the exported model."""


def train(recipe: str | os.PathLike[str] | None = None, *, resume: bool = False, **settings: Any) -> TrainResult:
    """Trains a model.

    `recipe` is a built-in recipe's name or a TOML file. The settings are the config's keys and tables, as in
    `train(model="...", method="hdl", task="math", data="train.jsonl", optim={"lr": 1e-5})`.
    """
    config = load_config(recipe, settings)
    folder = RunFolder(Path(config.out or _default_folder(Path(recipe or config.method).stem, resume)))
    if resume and (stored := folder.stored_config()):
        config = load_config(recipe, settings, base=stored)
        folder.check_resumable(config)
    else:
        folder.check_free()
    _check(config)

    # These bring in torch, which takes seconds. A mistake in the settings shouldn't wait for that.
    from forkwise.runs.assembly import assemble
    from forkwise.runs.bench import open_bench

    with open_bench(config, needs_train=True) as bench, contextlib.ExitStack() as held:

        def lock() -> None:
            with writing(folder.path):
                held.enter_context(folder.locked())

        peers.on_leader(lock)
        loop = assemble(bench, folder)
        loop.run()
    lines = loop.journal.lines
    return TrainResult(folder.path, loop.progress.step, _accuracies(lines, 0), _accuracies(lines, loop.exported_step))


def _check(config: Config) -> None:
    check_installed(config.log.trackers)
    if config.sampling.temperature == 0:
        raise UserError("Training needs a sampling.temperature above 0. For greedy evaluation, set eval.temperature.")


def _default_folder(name: str, resume: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2 and so on; or, to resume, the last that is taken."""
    paths = (Path("runs") / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    last = next(paths)
    if not (last / "config.toml").exists():
        return last
    while ((path := next(paths)) / "config.toml").exists():
        last = path
    return last if resume else path


def _accuracies(lines: list[Line], step: int) -> dict[str, float]:
    return {line["dataset"]: line["eval_accuracy"] for line in lines if "dataset" in line and line["step"] == step}
