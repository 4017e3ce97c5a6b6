"""`forkwise.train`."""

import contextlib
import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkwise import peers
from forkwise.errors import UserError
from forkwise.jobs.outputs import numbered
from forkwise.models.chat import ChatFormat
from forkwise.report import write_report
from forkwise.runs.config import Config
from forkwise.runs.folder import Line, RunFolder
from forkwise.runs.layers import expand, load_config, read_recipe
from forkwise.runs.preparation import check_inputs, check_settings, needs_data
from forkwise.runs.problems import check_solutions_for_hints
from forkwise.runs.trackers import check_installed
from forkwise.tasks.data import ProblemSet

logger = logging.getLogger(__name__)

Recipe = str | os.PathLike[str] | None


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    """The run. The trained model is in its `model/`."""
    steps: int
    accuracy_before: dict[str, float]
    """For each evaluation set, before the first step."""
    accuracy_after: dict[str, float]
    """For each evaluation set, of the exported model."""


def train(recipe: Recipe = None, *, resume: bool = False, **settings: Any) -> TrainResult:
    """Trains a model.

    `recipe` is a built-in recipe's name or a TOML file. The settings are the config's keys and tables, as in
    `train(model="...", method="hdl", task="math", data="train.jsonl", optim={"lr": 1e-5})`.
    """
    with peers.joined():
        config, folder = _settle(recipe, settings, resume)

        # These bring in torch, which takes seconds. A mistake in the settings shouldn't wait for that.
        from forkwise.runs.assembly import assemble
        from forkwise.runs.bench import open_bench

        check = functools.partial(_check_inputs, config, folder)
        opening = open_bench(config, needs_train=needs_data(config), grades=_grades(config), check=check)
        with opening as bench, contextlib.ExitStack() as held:
            peers.on_leader(lambda: held.enter_context(folder.locked()))
            loop = assemble(bench, folder)
            exported_step = loop.run()
            peers.on_leader(lambda: _write_report(folder.path))
    lines = loop.journal.lines
    return TrainResult(folder.path, loop.progress.step, _accuracies(lines, 0), _accuracies(lines, exported_step))


def _write_report(folder: Path) -> None:
    try:
        write_report([folder], folder / "report.html")
    except Exception as error:  # The model is saved by now, and nothing about a page should fail the run.
        logger.warning("The report was not written (%s). `forkwise report %s` tries again.", error, folder)


def _settle(recipe: Recipe, settings: Mapping[str, Any], resume: bool) -> tuple[Config, RunFolder]:
    """The run's config and its folder. To resume, only the folder need be named."""
    named = expand(read_recipe(recipe) if recipe else {}) | expand(settings)
    name = Path(recipe or str(named.get("method", "grpo"))).stem
    folder = RunFolder(Path(str(named.get("out") or _default_folder(name, resume))))
    if resume and (stored := folder.stored_config()):
        # A run with no checkpoint starts afresh, so a job that is named in full owes nothing to the old one.
        config = load_config(recipe, settings, base=stored if folder.has_checkpoint or "model" not in named else None)
        folder.check_resumable(config)
    else:
        config = load_config(recipe, settings)
        folder.check_free()
    _check(config)
    peers.share(None)  # No peer may write before all have looked.
    return config, folder


def _check(config: Config) -> None:
    check_installed(config.log.trackers)
    check_settings(config)
    if config.sampling.temperature == 0 and not config.offline:
        raise UserError("Training needs a sampling.temperature above 0. For greedy evaluation, set eval.temperature.")


def _check_inputs(config: Config, folder: RunFolder, problems: ProblemSet | None, chat: ChatFormat) -> None:
    check_inputs(config, folder.path, problems, chat)
    if config.hints and problems and not config.task.finds_solutions:
        check_solutions_for_hints(problems)


def _grades(config: Config) -> bool:
    """Whether the run has any response to judge. One that only imitates needs no verifier."""
    offline, data = config.offline, config.data
    samples = not offline or (offline.uses_data and (offline.source == "samples" or config.difficulty))
    return bool(samples or data.eval or data.eval_split or data.held_out)


def _default_folder(name: str, resume: bool) -> Path:
    """The first free one of runs/NAME, runs/NAME-2 and so on; or, to resume, the last that is taken."""
    paths = numbered(f"runs/{name}")
    last = next(paths)
    if not (last / "config.toml").exists():
        return last
    while ((path := next(paths)) / "config.toml").exists():
        last = path
    return last if resume else path


def _accuracies(lines: list[Line], step: int) -> dict[str, float]:
    return {line["dataset"]: line["eval_accuracy"] for line in lines if "dataset" in line and line["step"] == step}
