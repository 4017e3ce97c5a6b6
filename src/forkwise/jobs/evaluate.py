"""`forkwise.evaluate`."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from forkwise.core import distributed, interrupts, terminal
from forkwise.core.errors import UserError
from forkwise.core.files import json_line, replace_file, writing
from forkwise.core.settings import from_env, stored
from forkwise.core.types import Group
from forkwise.jobs.outputs import (
    DataArgument,
    ModelArgument,
    PathLike,
    RewardArgument,
    TaskArgument,
    TokenizerArgument,
    claim,
    is_empty,
)
from forkwise.methods.registry import RESPONSE_TABLES, expand, load_config
from forkwise.models.settings import WHICH_WEIGHTS
from forkwise.runs.config import Config
from forkwise.runs.folder import RunFolder
from forkwise.runs.merging import Table
from forkwise.training.saved_model import SavedModel, check_frozen_weights
from forkwise.training.startup import open_job

FORMAT = 2
"""In format 2, an accuracy may be null."""

_RESULTS, _RESPONSES = "results.json", "responses.jsonl"
_INHERITED = ("format", "method", "seed", "memory", *RESPONSE_TABLES)
"""The tables inherited from a run. Training parts, such as the credit rule, are left out, so they need not load."""
_OF_THE_RUNS_SOURCES = {
    *("train", "eval", "weights", "subset", "split", "eval_split", "held_out", "limit"),
    *("earlier_rows", "fetch_images"),
}
"""The keys of `[data]` that say which rows a run read, or trust them. The others say how a row becomes a problem."""


@dataclass(frozen=True)
class EvalResult:
    folder: Path
    """Holds `results.json`, and every response in `responses.jsonl`."""
    accuracy: float | None
    """The mean accuracy over the evaluation sets. None if over 5% of a set's responses were ungraded."""
    sets: dict[str, dict[str, Any]]
    """Every metric of each evaluation set."""


def evaluate(
    *,
    model: ModelArgument | None = None,
    tokenizer: TokenizerArgument | None = None,
    task: TaskArgument | None = None,
    data: DataArgument | None = None,
    reward: RewardArgument | None = None,
    samples: int | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    **settings: Any,
) -> EvalResult:
    """Evaluates a model, an adapter, a run or a checkpoint, with `samples` responses to each problem of `data`.

    Any other key or table of the config is a keyword too, as in `eval={"temperature": 0.6}`.
    """
    named = {"model": model, "tokenizer": tokenizer, "task": task, "data": data, "reward": reward}
    given = expand(named | {"eval.samples": samples, "seed": seed, "out": out} | settings)
    with interrupts.handled(), distributed.process_group(), claim(given.get("out"), "runs/eval", is_empty) as folder:
        source = Path(str(from_env(given.get("model", {}).get("name"), "model.name"))).expanduser()
        saved = SavedModel.at(source)
        config = _configure(given, saved.run if saved else RunFolder(source))
        distributed.on_rank_zero(lambda: _check_free(folder))

        model_to_load = saved.settings(_without(given["model"], {"name"})) if saved else config.model
        with open_job(config.model_copy(update={"model": model_to_load})) as job:
            from forkwise.training.evaluation import evaluate_sets  # It imports torch.

            if not job.evals:
                raise UserError("The task has only training problems. Set data.held_out, or name a file with --data.")
            if saved:
                saved.load_into(job.model)
                job.policy.sampler.refresh()
            elif (source / "model" / "adapter_config.json").exists() and "quantize" not in given["model"]:
                check_frozen_weights(RunFolder(source), job.model)
            totals = {each.name: len(each.problems[: config.eval.limit]) for each in job.evals}
            done: Counter[str] = Counter()

            def keep(name: str, groups: Sequence[Group]) -> None:
                distributed.on_rank_zero(lambda: _save(folder / _RESPONSES, name, groups, first=done[name]))
                done[name] += len(groups)
                terminal.say(f"{name}: {done[name]:,} of {totals[name]:,} problems")

            terminal.say(f"Sampling {sum(totals.values()) * config.eval.samples:,} responses into {folder}")
            evaluations = evaluate_sets(job.evals, job.policy, job.grader, config.eval, keep)
        sets = {each.dataset: {"accuracy": each.accuracy, **each.details} for each in evaluations}
        accuracies = [each.accuracy for each in evaluations if each.accuracy is not None]
        result = EvalResult(folder, fmean(accuracies) if len(accuracies) == len(sets) else None, sets)
        used = {key: table for key, table in stored(config).items() if key in (*_INHERITED, "model", "data", "eval")}
        text = json.dumps({"format": FORMAT, "accuracy": result.accuracy, "sets": sets, "config": used}, indent=1)
        distributed.on_rank_zero(lambda: replace_file(folder / _RESULTS, text.encode()))
    return result


def _configure(given: Table, run: RunFolder) -> Config:
    """Returns the job's config. Training data keys such as `data.train` are read as their evaluation equivalents."""
    data = dict(given.get("data", {}))
    for key, counterpart in (("train", "eval"), ("split", "eval_split")):
        if key in data and "held_out" not in data:
            data.setdefault(counterpart, data.pop(key))
    limit = data.pop("limit", None)
    given = expand({"eval.limit": limit} | given | {"data": data})
    run_config = run.inheritable_config()
    config = load_config(None, given, base=run_config and _inherited(run_config, given))
    if not config.has_eval_sets:
        raise UserError("There are no problems to evaluate. Name a file with --data.")
    return config


def _inherited(run: Table, given: Table) -> Table:
    """Returns the settings inherited from a run. New data, new sampling settings and a new task replace the run's."""
    if "kind" in given.get("task", {}):
        run = _without(run, {"reward"})
    data, replaced = run.get("data", {}), {"metric", *given.get("sampling", {})}
    if "eval" in given["data"]:
        data = _without(data, _OF_THE_RUNS_SOURCES)
        if given["data"].keys() & {"prompt_column", "prompt_template"}:  # Either replaces the other.
            data = _without(data, {"prompt_column", "prompt_template"})
        replaced.add("limit")
    # An exported adapter records which base it has, and how that was quantised. A merged model is not rounded again.
    model = _without(run.get("model", {}), {"lora", "device", "tokenizer", "quantize"})
    return {key: run[key] for key in _INHERITED if key in run} | {
        "model": model
        | {"load_args": _without(model.get("load_args", {}), {"quantization_config", "token", *WHICH_WEIGHTS})},
        "data": data,
        "eval": _without(run.get("eval", {}), replaced),
    }


def _without(table: Mapping[str, Any], keys: set[str]) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def _check_free(folder: Path) -> None:
    for name in (_RESULTS, _RESPONSES):
        if (folder / name).exists():
            raise UserError(f"{folder} holds '{name}' already. Choose another --out.")


def _save(path: Path, dataset: str, groups: Sequence[Group], first: int) -> None:
    with writing(path), path.open("a") as file:
        for index, group in enumerate(groups, first):
            problem = group.problem
            asked = {"origin": problem.origin, "prompt": problem.prompt, "reference": problem.answer}
            for sample, member in enumerate(group.members):
                place = {"format": FORMAT, "dataset": dataset, "problem": index, "sample": sample}
                response = {"response": member.text, "ids": member.tokens, "truncated": member.response.truncated}
                file.write(json_line(place | asked | response | asdict(member.verdict)))
