"""Chooses the step to export, and stops a run that no longer improves."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from forkwise.core.errors import UserError
from forkwise.runs.callbacks import Callback, Run
from forkwise.runs.config import LOWER_IS_BETTER, EvalSettings
from forkwise.runs.folder import RunFolder
from forkwise.runs.records import Line

logger = logging.getLogger(__name__)

SET_ASIDE = "set-aside"
"""The name of an evaluation set that a method takes from the training data, only to choose the best step."""


def best_step_callbacks(settings: EvalSettings, sets: Sequence[str]) -> list[Callback]:
    """Returns what chooses the step to export, if anything does. `sets` names the run's evaluation sets.

    Prompts that were set aside choose alone, so that the other sets' figures are unbiased. But a job that names a
    metric for sets of its own gets what it asks for.
    """
    own = [name for name in sets if name != SET_ASIDE]
    if own and settings.best_by and (settings.metric or SET_ASIDE not in sets):
        return [BestStep(settings.best_by, ignored=[SET_ASIDE])]
    return [BestStep(settings.best_by or "accuracy", ignored=own)] if SET_ASIDE in sets else []


def is_early_check(settings: EvalSettings, sets: Sequence[str], step: int, every: int) -> bool:
    """Returns whether to evaluate before the first regular evaluation, by which time the best step may be long past.

    Steps 1, 2, 4 and so on are. Patience counts evaluations, so a job that sets it has only the regular ones.
    """
    return SET_ASIDE in sets and not settings.patience and step < every and step.bit_count() == 1


class BestStep(Callback):
    """Marks the step with the best evaluation for export. The mean reward breaks a tie, and then the earlier step."""

    def __init__(self, metric: str, ignored: Sequence[str] = ()) -> None:
        self._ignored = ignored
        self._key = "eval_accuracy" if metric == "accuracy" else metric
        self._sign = -1 if metric in LOWER_IS_BETTER else 1

    def on_start(self, run: Run) -> None:
        self._choose(run)
        best = self._best(_evaluations(run))
        if best is not None and best != run.best_step:
            logger.warning("Step %d has the best evaluation so far, but no checkpoint, so it can't be exported.", best)

    def on_evaluation(self, run: Run, metrics: Line) -> None:
        if metrics["eval_accuracy"] is None:
            logger.warning("Too many responses are ungraded, so step %d can't be chosen as the best.", run.step)
        elif self._key not in metrics and metrics["dataset"] not in self._ignored:
            figures = ", ".join(key.removesuffix("_se") for key in metrics if key.endswith("_se"))
            absence = f"eval.metric is {self._key}, but {metrics['dataset']} has no such figure. It has: {figures}."
            if not self._key.startswith(("majority@", "weighted_vote@")):
                raise UserError(absence)
            logger.warning("%s Voting needs responses with an answer.", absence)  # A later step may have some.
        self._choose(run)

    def _choose(self, run: Run) -> None:
        available = {run.step, *RunFolder(run.folder).checkpoint_steps()}
        run.best_step = self._best({step: lines for step, lines in _evaluations(run).items() if step in available})

    def _best(self, evaluations: dict[int, list[Line]]) -> int | None:
        def score(step: int) -> tuple[float, float]:
            return _mean(choosing[step], self._key, self._sign), _mean(choosing[step], "mean_reward")

        choosing = {
            step: [line for line in lines if line["dataset"] not in self._ignored]
            for step, lines in evaluations.items()
        }
        return max(sorted(step for step in choosing if choosing[step]), key=score, default=None)


@dataclass(frozen=True)
class EarlyStopping(Callback):
    """Stops a run once `patience` evaluations have followed the best step."""

    patience: int

    def on_start(self, run: Run) -> None:
        if run.best_step is not None and sum(step > run.best_step for step in _evaluations(run)) >= self.patience:
            run.stop()

    def on_evaluation(self, run: Run, metrics: Line) -> None:
        self.on_start(run)


def _evaluations(run: Run) -> dict[int, list[Line]]:
    """Returns the lines of each evaluation that can be ranked, by step.

    One that gives only bounds can't. Nor can one whose data or grading code is not that of the latest.
    """
    lines = defaultdict(list)
    for line in run.history:
        if "eval_accuracy" in line:
            lines[line["step"]].append(line)
    latest = {line["dataset"]: line for line in lines.get(max(lines, default=0), ())}

    def can_be_ranked(own: Sequence[Line]) -> bool:
        if {line["dataset"] for line in own} != latest.keys():
            return False
        return all(line["eval_accuracy"] is not None and _measure_alike(line, latest[line["dataset"]]) for line in own)

    return {step: own for step, own in lines.items() if can_be_ranked(own)}


def _measure_alike(first: Line, second: Line) -> bool:
    """Lines from earlier releases have no digests."""
    return all(first[key] == second[key] for key in ("data_digest", "code_digest") if key in first and key in second)


def _mean(lines: Sequence[Line], key: str, sign: int = 1) -> float:
    """Returns a figure's signed mean over the data sets, or the worst possible value if one of them has none."""
    values = [value for line in lines if isinstance(value := line.get(key), int | float)]
    if len(values) < len(lines):
        return -math.inf
    return float(f"{sign * fmean(values):.5g}")  # Lines keep six digits, and their rounding must not break a tie.
