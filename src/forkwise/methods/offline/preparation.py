"""Prepares an offline run's training data, and outlines it for the memory estimate.

The data is saved in the run's folder, so a resumed run has the same data.
"""

from __future__ import annotations

import heapq
import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq

from forkwise.core import distributed, terminal
from forkwise.core.credentials import comparable
from forkwise.core.errors import UserError
from forkwise.core.files import replace_file
from forkwise.core.types import Problem, Sample, as_messages
from forkwise.data.problem_sets import ProblemSet, without_evaluated
from forkwise.methods.offline.pools import Plan, Pool, check_tokenizer, reading
from forkwise.methods.offline.selections import Examples, Provenance, Selection, rules_of
from forkwise.methods.offline.settings import OfflineConfig, OfflineSettings
from forkwise.methods.offline.solutions import Solutions, are_played, check_solutions, demonstrations_of, solutions_of
from forkwise.methods.offline.validation import (
    read_set_aside,
    set_aside_count,
    split,
    validation_problems,
    write_set_aside,
)
from forkwise.models.chat import ChatFormat
from forkwise.runs.folder import RunFolder
from forkwise.training.early_stopping import SET_ASIDE
from forkwise.training.job import LoadedJob
from forkwise.training.memory.workload import GroupShape, Outline

logger = logging.getLogger(__name__)

_DIGEST_FILE = "selection.sha256"
_solutions: dict[int, Solutions] = {}
"""By the id of a job's training set, for as long as that lasts."""


def check_inputs(config: OfflineConfig, folder: Path, train: ProblemSet | None, chat: ChatFormat) -> None:
    """Checks the solutions, selection or pool that the run will train on. It runs before the weights load."""
    offline = config.offline
    assert offline
    if offline.uses_solutions:
        assert train
        if not config.task.finds_solutions:
            check_solutions(train)
    elif offline.selection:
        provenance = _provenance(selection := Selection.named(offline.selection))
        check_tokenizer(provenance.tokenizer, provenance.model, chat, selection.folder)
    elif not _has_started_training(folder):
        check_pool(config, Selection(folder / "selection"), train, chat)


def check_pool(config: OfflineConfig, selection: Selection, train: ProblemSet | None, chat: ChatFormat) -> None:
    pool = pool_for(config, selection)
    if config.offline and config.offline.uses_data:
        assert train
        problems, _ = split(train.problems, config.offline.validation, config.task)
        pool.check_resumable(_plan(config, problems, chat))
    elif plan := pool.plan():
        check_tokenizer(plan.identity["tokenizer"], plan.config["model"]["name"], chat, pool.folder)


def pool_for(config: OfflineConfig, selection: Selection) -> Pool:
    assert config.offline
    return (Selection.named(config.offline.pool) if config.offline.pool else selection).pool


def prepare_selection(config: OfflineConfig, job: LoadedJob, selection: Selection) -> Provenance:
    """Samples the pool's missing chunks, and makes the selection unless an up-to-date one exists."""
    pool = pool_for(config, selection)
    if config.offline and config.offline.uses_data:
        assert job.train
        problems, set_aside = split(job.train.problems, config.offline.validation, config.task)
        pool.fill(_plan(config, problems, job.chat), problems, job.policy, job.grader)
    else:
        set_aside = distributed.on_rank_zero(lambda: read_set_aside(Selection(pool.folder.parent)))
        if (plan := pool.plan()) and (parts := len(pool.files())) < plan.parts:
            logger.warning("%s is unfinished: it has %d of its %d files.", pool.folder, parts, plan.parts)
    provenance = distributed.on_rank_zero(selection.provenance)
    if provenance and comparable(provenance.rules) == comparable(rules_of(config, pool)):
        return provenance
    distributed.on_rank_zero(lambda: write_set_aside(selection, set_aside))
    if set_aside:
        terminal.say(f"set aside {len(set_aside):,} problems, to choose the best step")
    return selection.make(pool, config, job.policy)


def offline_examples(
    config: OfflineConfig, job: LoadedJob, run: RunFolder
) -> tuple[Sequence[Sequence[Sample]], list[Problem]]:
    """Returns each problem's Samples, and the problems that are set aside."""
    offline, chat, folder = config.offline, job.chat, run.path
    assert offline
    if offline.uses_solutions:
        assert job.train
        if are_played(job.train, config.task):
            keep_failures = offline.prompts == "all"
            return demonstrations_of(job.train.problems, job.policy, job.grader, keep_failures=keep_failures), []
        return _measured_once(job.train, chat, offline), []
    if selection := _finished_selection(offline, folder):
        provenance = _provenance(selection)
        if offline.selection:
            _print_selection_rules(selection, provenance.rules, offline.rules())
            provenance.warn_if_sparse()
    else:
        run.write_initial_config(config)
        provenance = prepare_selection(config, job, selection := Selection(folder / "selection"))
    terminal.say(provenance.funnel)
    digest = distributed.on_rank_zero(lambda: _check_digest(selection, folder))
    distributed.on_rank_zero(lambda: replace_file(folder / _DIGEST_FILE, f"{digest}\n".encode()))

    set_aside: list[Problem] = []
    left_out: set[int] = set()
    if offline.validation:
        set_aside, left_out = validation_problems(selection, offline.validation, job)
    if offline.prompts == "solved":
        left_out |= selection.unsolved()
    if job.evals and not offline.uses_data:  # Otherwise, loading the data has left those out.
        left_out |= _evaluated(selection, job.evals, config)
    uniform = offline.weights == "uniform"
    only_correct = offline.keeps_only_correct("uniform" if uniform else provenance.rules["weights"])
    examples = Examples(selection, folder, uniform=uniform, only_correct=only_correct, without=left_out)
    if not examples:
        raise UserError(f"{selection.folder} has no correct response to train on. Set offline.prompts=all to use it.")
    return examples, set_aside


def _measured_once(train: ProblemSet, chat: ChatFormat, offline: OfflineSettings) -> Solutions:
    """The memory estimate and the run both need the solutions, and rendering every turn may take minutes."""
    if id(train) not in _solutions:
        _solutions[id(train)] = solutions_of(train, chat, offline.train_on)
        weakref.finalize(train, _solutions.pop, id(train))
    return _solutions[id(train)]


def _finished_selection(offline: OfflineSettings, folder: Path) -> Selection | None:
    """Returns the selection that the run in `folder` trains on, or None if it must first make one."""
    if offline.selection:
        return Selection.named(offline.selection)
    return Selection(folder / "selection") if _has_started_training(folder) else None


def _plan(config: OfflineConfig, problems: Sequence[Problem], chat: ChatFormat) -> Plan:
    assert config.offline
    offline = config.offline
    return Plan.of(config, chat, problems, offline.samples, offline.temperatures, offline.chunk)


def _provenance(selection: Selection) -> Provenance:
    provenance = selection.provenance()
    assert provenance
    return provenance


def _has_started_training(folder: Path) -> bool:
    """Returns whether the run has already trained on its own selection, which is then reused even if inputs changed."""
    return RunFolder(folder).has_checkpoint and Selection(folder / "selection").file.exists()


def _check_digest(selection: Selection, folder: Path) -> str:
    """Returns the selection's digest. Raises a UserError if the run has trained on one with another."""
    file, digest = folder / _DIGEST_FILE, selection.digest()
    if RunFolder(folder).has_checkpoint and file.exists() and file.read_text().strip() != digest:
        raise UserError(
            f"{selection.file} has changed since {folder} began to train on it. "
            f"Put it back, or start a new run with --model {folder}."
        )
    return digest


def _print_selection_rules(selection: Selection, stored: dict[str, Any], requested: dict[str, Any]) -> None:
    weights = "uniform" if requested["weights"] == "uniform" else stored["weights"]
    rules = f"responses {stored['responses']['kind']}, tokens {stored['tokens']['kind']}, weights {weights}"
    terminal.say(f"Training on {selection.folder} as it was selected: {rules}.")
    if any(stored[key] != requested[key] for key in requested if key != "weights") or weights != requested["weights"]:
        terminal.say("To choose from its pool by this job's own rules, set offline.pool in place of offline.selection.")


def _evaluated(selection: Selection, evals: Sequence[ProblemSet], config: OfflineConfig) -> set[int]:
    """Returns the indices of the selection's problems that are not to be trained on, because they are evaluated."""

    def as_in_a_row(problem: Problem) -> Problem:
        return Problem([{"role": each["role"], "content": each["content"]} for each in as_messages(problem.prompt)])

    problems = selection.problems()
    selected = ProblemSet(str(selection.folder), list(problems.values()))
    kept = without_evaluated(selected, [each.mapped(as_in_a_row) for each in evals], config.task, config.data)
    kept_ids = set(map(id, kept.problems))
    return {index for index, problem in problems.items() if id(problem) not in kept_ids}


def outline_offline(config: OfflineConfig, outline: Outline) -> None:
    """Replaces a step's rollouts and its groups. A pool's responses all count, since its selection is not yet known."""
    offline, main, train, folder = config.offline, outline.main, outline.train, outline.folder.path
    assert offline and main.training
    limit = config.sampling.max_tokens
    outline.step.clear()
    if offline.uses_solutions and train and are_played(train, config.task):
        groups = outline.groups(outline.problems, 1, limit)
    elif offline.uses_solutions:
        assert train
        groups = _measured_once(train, outline.chat, offline).shapes
    elif selection := _finished_selection(offline, folder):
        _check_digest(selection, folder)
        groups = list(_stored_groups([selection.file]))
    else:
        if offline.uses_data:
            sampled = outline.problems - set_aside_count(outline.problems, offline.validation)
            groups = outline.groups(max(1, sampled), len(offline.temperatures) * offline.samples, limit)
        else:
            groups = list(_stored_groups(pool_for(config, Selection(folder)).files()))
        main.rollouts["pool"], main.scores = _longest(offline.chunk, groups), True
        main.keeps_copy = True  # A selection may need entropies, which vLLM can't give.
    if offline.validation:
        prompt, response = max(group.prompt for group in groups), config.eval.sampling(config.sampling).max_tokens
        count = max(1, set_aside_count(len(groups), offline.validation))
        main.rollouts[SET_ASIDE] = [GroupShape(prompt, response, config.eval.samples)] * count
    main.training.groups, outline.problems = _longest(config.problems_per_step, groups), len(groups)


def _longest(count: int, groups: list[GroupShape]) -> list[GroupShape]:
    return heapq.nlargest(count, groups, key=lambda group: group.length)


def _stored_groups(files: Iterable[Path]) -> Iterator[GroupShape]:
    """Yields the shape of each problem's rows in a pool or a selection, by its longest response."""
    for file in files:
        rows: list[tuple[int, ...]] = []
        with reading(file), pq.ParquetFile(file) as parquet:
            for batch in parquet.iter_batches(1024, columns=["problem", "prompt_tokens", "tokens"]):
                columns = batch["problem"], *map(pc.list_value_length, (batch["prompt_tokens"], batch["tokens"]))
                rows += zip(*(each.to_pylist() for each in columns), strict=True)
        for _, own in groupby(rows, key=lambda row: row[0]):
            _, prompts, responses = zip(*own, strict=True)
            yield GroupShape(max(prompts), max(responses), len(responses))
