"""A comparison's folder: the job, and `results.jsonl`, which has a line for each finished run."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from forkwise.analysis.paired import COSTS, FIGURES
from forkwise.core.credentials import comparable, without_secrets
from forkwise.core.errors import UserError, check_format
from forkwise.core.files import json_line, replace_file
from forkwise.jobs.outputs import is_empty
from forkwise.runs.folder import flatten
from forkwise.runs.merging import Table, read_toml
from forkwise.runs.records import Line, checked, parse_json, read_text
from forkwise.training.early_stopping import SET_ASIDE

FORMAT = 2
"""In format 1, every point of a curve has an accuracy."""


class Result(TypedDict):
    format: int
    run: str
    changes: dict[str, Any]
    stopped_at: float | None
    """The target at which the run was ended, if it was."""
    curve: list[dict[str, float]]


def curve_of(lines: Sequence[Line]) -> list[dict[str, float]]:
    """Returns a point for each evaluated step, with each figure's mean over the evaluation sets.

    An offline run has paid for its pool before its first step.
    """
    evaluations = defaultdict(list)
    for line in lines:
        if "eval_accuracy" in line and line.get("dataset") != SET_ASIDE:
            evaluations[line["step"]].append(line | {"accuracy": line["eval_accuracy"]})
    steps = [line for line in lines if "tokens_trained" in line]
    counts_environment = bool(steps) and "environment_steps" in steps[0]  # A run that 0.2.0 began has no whole count.
    costs = [cost for cost in COSTS if cost != "environment_steps" or counts_environment]
    spent = [dict.fromkeys(costs, 0) | {"tokens_generated": sum(line.get("pool_tokens", 0) for line in steps)}]
    for line in steps:  # A second policy's update has its own key, such as hinter/tokens_trained.
        trained = sum(value for key, value in line.items() if key.endswith("tokens_trained"))
        spent.append({cost: spent[-1][cost] + (line | {"tokens_trained": trained}).get(cost, 0) for cost in costs})
    return [
        {"step": step} | _figures(sets) | {cost: round(spent[step][cost], 3) for cost in costs}
        for step, sets in evaluations.items()
    ]


def _figures(sets: Sequence[Line]) -> dict[str, float]:
    """Returns the figures that every set has, or else bounds on the accuracy."""
    if any(each["accuracy"] is None for each in sets):
        names = ["accuracy_low", "accuracy_high"]
        sets = [dict.fromkeys(names, each["accuracy"]) | each for each in sets]  # An exact figure is its own bounds.
    else:
        names = [name for name in FIGURES if all(each.get(name) is not None for each in sets)]
    return {name: round(fmean(each[name] for each in sets), 4) for name in names}


class ComparisonFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._job, self._file = path, path / "job.toml", path / "results.jsonl"
        texts = read_text(self._file).splitlines() if self._file.exists() else []
        self._results: dict[str, Result] = {}
        for number, text in enumerate(texts, start=1):
            if text.strip():
                origin = f"{self._file}, line {number}"
                result = checked(parse_json(text, origin), _RESULT, origin)
                check_format(origin, result["format"], FORMAT)
                self._results[result["run"]] = result

    def hold(self, job: Table) -> None:
        """Stores the job that all arms share, or checks that it is the one whose results are here."""
        if not is_empty(self.path) and not self._file.exists():
            raise UserError(f"{self.path} holds something other than a comparison. Name a new folder with --out.")
        if self._results or (self.path / "runs").exists():
            before, now = (flatten(comparable(each), keep_empty=True) for each in (read_toml(self._job), job))
            for key in sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key)):
                raise UserError(f"{self.path} has runs of a job with another {key}. Name a new folder with --out.")
        self._write()
        replace_file(self._job, tomli_w.dumps(without_secrets(job)).encode())

    def run(self, name: str) -> Path:
        return self.path / "runs" / name

    def result(self, name: str, stop_at: float | None) -> Result | None:
        result = self._results.get(name)
        if result and (stopped := result["stopped_at"]) and (not stop_at or stop_at > stopped):
            raise UserError(f"{self.path} has runs that were stopped at {stopped:.0%}. Name a new folder with --out.")
        return result

    def add(self, result: Result) -> None:
        self._results[result["run"]] = result
        self._write()

    def _write(self) -> None:
        replace_file(self._file, "".join(map(json_line, self._results.values())).encode())


_RESULT = TypeAdapter(Result)
