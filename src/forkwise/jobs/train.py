"""`forkwise.train`."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forkwise.analysis.diagnostics import Warnings
from forkwise.analysis.progress import Display, RolloutSaver
from forkwise.analysis.report import ReportWriter
from forkwise.core import distributed, interrupts
from forkwise.core.errors import UserError
from forkwise.data.problem_sets import ProblemSet
from forkwise.jobs.outputs import (
    DataArgument,
    ModelArgument,
    PathLike,
    RewardArgument,
    TaskArgument,
    TokenizerArgument,
    claim,
    numbered,
)
from forkwise.methods.registry import expand, load_config
from forkwise.models.chat import ChatFormat
from forkwise.runs.callbacks import Callback
from forkwise.runs.config import Config
from forkwise.runs.folder import Line, RunFolder
from forkwise.runs.inputs import InputCheck
from forkwise.runs.merging import Recipe, Table, read_recipe
from forkwise.runs.migration import changed_prompts
from forkwise.runs.trackers import TRACKERS, check_installed
from forkwise.samplers.policy import Policy
from forkwise.training.early_stopping import EarlyStopping
from forkwise.training.method import methods_of
from forkwise.training.startup import open_job


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    """The run's folder. The trained model is in its `model/`."""
    steps: int
    accuracy_before: dict[str, float | None]
    """The accuracy on each evaluation set before the first step. None if over 5% of the responses were ungraded."""
    accuracy_after: dict[str, float | None]
    """The exported model's accuracy on each evaluation set."""


def train(
    recipe: Recipe = None,
    *,
    model: ModelArgument | None = None,
    tokenizer: TokenizerArgument | None = None,
    method: str | None = None,
    task: TaskArgument | None = None,
    data: DataArgument | None = None,
    eval_data: DataArgument | None = None,
    reward: RewardArgument | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    **settings: Any,
) -> TrainResult:
    """Trains a model.

    `recipe` is a built-in recipe's name or a TOML file. `model` is a Hub name, a folder, or a loaded model, which
    is trained in place. Any other key or table of the config is a keyword too, as in `optim={"lr": 1e-5}`.
    """
    named = {"model": model, "tokenizer": tokenizer, "method": method, "task": task, "data": data}
    named |= {"eval_data": eval_data, "reward": reward, "steps": steps, "seed": seed, "out": out}
    if not isinstance(callbacks, Sequence) or not all(isinstance(each, Callback) for each in callbacks):
        raise UserError(f"callbacks takes a list of forkwise.Callback objects, not {callbacks!r:.80}.")
    named |= settings
    with interrupts.handled(), distributed.process_group(), claim(*folder_choice(recipe, named, resume)) as path:
        # A reward that runs in the background may be in another directory while the run writes.
        folder = RunFolder(path.absolute())
        return replace(_run(configure(recipe, named, folder, resume), folder, callbacks), folder=path)


def _run(config: Config, folder: RunFolder, callbacks: Sequence[Callback]) -> TrainResult:
    inputs = InputCheck(folder.path, resumes=folder.has_checkpoint)
    with open_job(config, folder, **input_checks(config, folder, inputs)) as job:
        # These import torch, which a mistake in the settings or the data shouldn't wait for.
        from forkwise.training.assembly import assemble
        from forkwise.training.loop import Trainer

        assemble(job, folder)
        is_users_model = config.model is not None and config.model.loaded is not None
        distributed.on_every_rank(lambda: inputs.check_weights(job.models, job.learners, is_users_model=is_users_model))
        distributed.on_rank_zero(lambda: inputs.check_served(job.served))
        trainer = Trainer(job, folder, [*_built_in_callbacks(config, job.policies), *callbacks])
        distributed.on_rank_zero(inputs.save)
        exported_step = trainer.train()
    lines = trainer.run.history
    return TrainResult(folder.path, trainer.run.step, _accuracies(lines, 0), _accuracies(lines, exported_step))


def input_checks(config: Config, folder: RunFolder, inputs: InputCheck) -> dict[str, Any]:
    """Returns a run's options for `open_inputs`."""
    methods, data = methods_of(config), config.data
    evaluates = bool(data.eval or data.eval_split or data.held_out)
    return {
        "needs_train": all(method.needs_problems() for method in methods),
        "grades": evaluates or all(method.needs_verdicts() for method in methods),
        "check": functools.partial(_check_inputs, config, folder, inputs),
    }


def _built_in_callbacks(config: Config, policies: Mapping[str, Policy]) -> list[Callback]:
    trackers = [TRACKERS[name](config) for name in config.log.trackers]
    stopping = [EarlyStopping(config.eval.patience)] if config.eval.patience else []
    display, saver = Display(config.log.samples), RolloutSaver(config.log, policies)
    return [*trackers, display, Warnings(config), saver, *stopping, ReportWriter()]


def folder_choice(recipe: Recipe, settings: Mapping[str, Any], resume: bool) -> tuple[Any, str, Callable[[Path], bool]]:
    """Returns what to `claim`: `out`, or the first unused of runs/NAME, runs/NAME-2... To resume, the last in use."""

    def holds_a_run(path: Path) -> bool:
        return (path / "config.toml").exists()

    named = _named(recipe, settings)
    name = recipe if recipe and not isinstance(recipe, dict) else str(named.get("method", "grpo"))
    out, default = named.get("out"), f"runs/{Path(name).stem}"
    if resume and not out:
        out = [default, *itertools.takewhile(holds_a_run, numbered(default))][-1]
    return out, default, lambda path: not holds_a_run(path)


def configure(recipe: Recipe, settings: Mapping[str, Any], folder: RunFolder, resume: bool) -> Config:
    """Returns the run's config, after checking that it may use the folder. To resume, only the folder need be named."""
    earlier = None
    if resume and (folder.has_checkpoint or (folder.path / "config.toml").exists()):
        # With no checkpoint, ignore the stored config if the caller named a model.
        starts_anew = not folder.has_checkpoint and "model" in _named(recipe, settings)
        earlier = None if starts_anew else folder.inheritable_config()
        config = load_config(recipe, settings, base=earlier)
        folder.check_resumable(config)
    else:
        config = load_config(recipe, settings)
        folder.check_free(output for method in config.methods for output in method.outputs)
    _check_settings(config, earlier or {})
    config = config.with_default_rates()
    distributed.barrier()  # No rank may write before all have checked the folder.
    return config


def _named(recipe: Recipe, settings: Mapping[str, Any]) -> dict[str, Any]:
    return expand(read_recipe(recipe) if recipe else {}) | expand(settings)


def _check_settings(config: Config, earlier: Table) -> None:
    check_installed(config.log.trackers)
    methods = methods_of(config)
    for method in methods:
        method.check_settings(earlier)
    if config.sampling.temperature == 0 and all(method.samples_online() for method in methods):
        raise UserError("Training needs a sampling.temperature above 0. For greedy evaluation, set eval.temperature.")
    if config.eval.metric and not config.has_eval_sets:
        raise UserError("eval.metric picks the best evaluation, and there is nothing to evaluate on. Add --eval-data.")


def _check_inputs(
    config: Config, folder: RunFolder, inputs: InputCheck, problems: ProblemSet | None, chat: ChatFormat
) -> None:
    from forkwise.learner.building import check_trainable  # It brings in torch.

    assert config.model
    check_trainable(config.model, config.optim)
    # A task may make new problems at every start, so only data that the job names has to stay the same.
    distributed.on_rank_zero(lambda: inputs.check_data(problems.problems if problems and config.data.train else None))
    if problems and folder.has_checkpoint:
        columns, stored = problems.columns.get("prompt", ""), folder.stored_config() or {}
        if change := changed_prompts(stored, problems.problems, columns, config.data.last_assistant):
            raise UserError(f"Can't resume {folder.path}: {change}. A new run can start from --model {folder.path}.")
    distributed.on_rank_zero(lambda: inputs.check_code(config))
    for method in methods_of(config):
        method.check_inputs(problems, chat, folder)


def _accuracies(lines: list[Line], step: int) -> dict[str, float | None]:
    return {line["dataset"]: line["eval_accuracy"] for line in lines if "dataset" in line and line["step"] == step}
