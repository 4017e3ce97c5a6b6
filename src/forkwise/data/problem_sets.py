"""Loads the sets of problems that the `[data]` table describes, and orders them for a run.

The order depends only on the seed, so a resumed run continues it exactly.
"""

import contextlib
import functools
import gc
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from forkwise.core import terminal
from forkwise.core.chat_text import templated_turn
from forkwise.core.errors import UserError
from forkwise.core.types import Problem, as_messages, with_note
from forkwise.core.user_code import blaming
from forkwise.data.checks import check_problems
from forkwise.data.files import DataSource, describe, has_splits, read_tables, table_of
from forkwise.data.identity import Sides, hold_out, identities, questions, split_off_shared
from forkwise.data.mixing import split_by_task, with_readers
from forkwise.data.rows import RowReader, picture_columns
from forkwise.data.settings import DataSettings, as_sources
from forkwise.data.tables import PaddedRow, Table, listed, spread
from forkwise.tasks.base import Split, Task
from forkwise.tasks.mixture import Mixture, by_task, task_of

logger = logging.getLogger(__name__)

_REASONS_SHOWN = 3

Order = Callable[[int], int]
"""Maps the number of a draw, from 0, to the index of the problem that is drawn."""
Splitter = Callable[["ProblemSet", float], Sides]
"""Holds out a fraction of a set, by a rule that is not this package's."""


@dataclass(frozen=True)
class ProblemSet:
    """Problems that are trained on, or evaluated, together."""

    name: str
    problems: Sequence[Problem]
    columns: dict[str, str] = field(default_factory=dict)
    """The column that was used for each role. Where files differ, their columns are joined by commas."""
    skipped: list[str] = field(default_factory=list)
    """For each row that was left out: its file, its number and the reason."""
    left_out: Sequence[str] = ()
    """The columns that have no role. Only the task and the rewards see them."""

    def summary(self) -> str:
        columns = ", ".join(f"{role} from '{column}'" for role, column in self.columns.items())
        left_out = f". Columns left out: {listed(self.left_out)}" if self.left_out else ""
        counts = f"{len(self.problems):,} problems, {len(self.skipped):,} rows skipped"
        return f"{counts}: {columns}{left_out}" if columns else counts + left_out

    def mapped(self, change: Callable[[Problem], Problem]) -> "ProblemSet":
        """Returns the set with each problem changed."""
        changed: list[Problem] = []
        progress = terminal.progress(lambda: f"Preparing {self.name}: {len(changed):,} of {len(self.problems):,} rows")
        with _without_garbage_collection(), progress:
            changed.extend(map(change, self.problems))
        return replace(self, problems=changed)


def read_problems(source: Any, task: Task, data: DataSettings, system_prompt: str | None = None) -> ProblemSet:
    """Returns the problems in one or more sources, read as training data: with `data.split` and `data.limit`."""
    return _set_with_instructions(_read_train(as_sources(source), task, data), task, system_prompt)


def load_train_and_eval(
    task: Task, data: DataSettings, system_prompt: str | None = None, split: Splitter | None = None
) -> tuple[ProblemSet | None, list[ProblemSet]]:
    """Returns a job's training set, if it has one, and its evaluation sets. Mixed tasks are evaluated apart."""
    eval_sources = _eval_sources(data)
    train = _read_train(data.train, task, data) if data.train else _generate(task, "train", data)
    evals = []
    for source, name in zip(eval_sources, _distinct_names(eval_sources), strict=True):
        tables = read_tables(source, data.subset, data.eval_split, "test", has_pictures=picture_columns(data))
        parts = defaultdict(list)
        for own, table in chain.from_iterable(split_by_task(table, task).items() for table in tables):
            parts[_part_name(name, own)].append((0, table))
        evals += [_collect(part, own_tables, task, data) for part, own_tables in parts.items()]
    if not data.train and not evals and not data.held_out and (generated := _generate(task, "eval", data)):
        evals += _apart(generated, task)
    held_out: list[ProblemSet] = []
    if data.held_out:
        if train is None:
            raise UserError("data.held_out is a fraction of the training data, and there is none.")
        train, held = _hold_out(train, task, data, split)
        held_out = _apart(held, task)
    # The job's system prompt comes first, since some rows may have it already.
    evals = [_set_with_instructions(problems, task, system_prompt) for problems in evals]
    train = train and without_evaluated(_set_with_instructions(train, task, system_prompt), evals, task, data)
    return train, [*evals, *(_set_with_instructions(problems, task, system_prompt) for problems in held_out)]


def _apart(whole: ProblemSet, task: Task) -> list[ProblemSet]:
    parts = by_task(whole.problems, task)
    return [replace(whole, name=_part_name(whole.name, name), problems=own) for name, own in parts.items()]


def _part_name(whole: str, task: str) -> str:
    return f"{whole}/{task}" if task else whole


def without_evaluated(train: ProblemSet, evals: Sequence[ProblemSet], task: Task, data: DataSettings) -> ProblemSet:
    """Returns the training set without the problems that are in an evaluation set, unless `data` asks for them."""
    if not evals:
        return train
    with terminal.progress(lambda: f"Looking for evaluation problems in {train.name}"):
        evaluated = [problem for each in evals for problem in each.problems]
        kept, shared = split_off_shared(train.problems, evaluated, task)
    if not shared:
        return train
    overlap = f"{len(shared):,} of the {len(train.problems):,} problems of {train.name} are in an evaluation set"
    if data.train_on_eval:
        logger.warning("%s, and are trained on too.", overlap)
        return train
    if not kept:
        raise UserError(
            f"Every problem of {train.name} is in an evaluation set, so none is left to train on. Evaluate on other "
            "problems, or on some of these with data.held_out. To train on them too, set data.train_on_eval=true."
        )
    logger.warning("%s, so they are not trained on.", overlap)
    reasons = [f"{problem.origin}: it is in an evaluation set" for problem in shared]
    return replace(train, problems=kept, skipped=[*train.skipped, *reasons])


def _eval_sources(data: DataSettings) -> Sequence[DataSource]:
    with_splits = [source for source in (*data.train, *data.eval) if has_splits(source)]
    for key in ("subset", "split", "eval_split"):
        if getattr(data, key) and not with_splits:
            raise UserError(f"data.{key} is for data sets on the Hub, and this job names none.")
    return data.eval or (with_splits if data.eval_split else ())


def read_train_tables(sources: Sequence[DataSource], data: DataSettings) -> Iterator[tuple[int, Table]]:
    """Yields each table of the training data, after the index of its source."""
    if not sources:
        raise UserError("The data has no rows.")
    left = data.limit
    for index, source in enumerate(sources):
        for table in read_tables(source, data.subset, data.split, limit=left, has_pictures=picture_columns(data)):
            yield index, table
            if left and not data.weights and not (left := left - len(table.records)):
                return


def _read_train(sources: Sequence[DataSource], task: Task, data: DataSettings) -> ProblemSet:
    return _collect("+".join(map(_short_name, sources)), read_train_tables(sources, data), task, data)


def _generate(task: Task, split: Split, data: DataSettings) -> ProblemSet | None:
    with blaming(task, "generate"):
        records = task.generate(split)
    if records is None:
        return None
    table = table_of(f"the task's {split} set", records, data.limit if split == "train" else None)
    name = "held-out" if split == "eval" else split
    return _collect(name, [(0, table)], task, DataSettings(ignore_columns=data.ignore_columns), checks=False)


def _collect(
    name: str, tables: Iterable[tuple[int, Table]], task: Task, data: DataSettings, *, checks: bool = True
) -> ProblemSet:
    problems: list[Problem] = []
    skipped: list[str] = []
    readers: list[RowReader] = []
    with _without_garbage_collection():
        for source, table in tables:
            read: dict[RowReader, list[Problem]] = {}
            with terminal.progress(lambda: f"Preparing {name}: {len(problems):,} rows"):
                for row, reader in with_readers(table, task, data, source=source):
                    own = read.setdefault(reader, [])
                    try:
                        own.append(reader.problem(row.values, row.origin))
                        problems.append(own[-1])
                    except ValueError as error:
                        skipped.append(f"{row.origin}: {error}")
            readers += read
            for reader, own in read.items() if checks else ():
                check_problems(spread(own), reader)
        blank = dict.fromkeys(column for reader in readers for column in reader.table.names)
        if any(len(reader.table.names) < len(blank) for reader in readers):
            problems = [_padded(problem, blank) for problem in problems]
    used: dict[str, dict[str, None]] = defaultdict(dict)
    for role, column in chain.from_iterable(reader.columns.items() for reader in readers):
        used[role][column] = None
    if skipped:
        reasons = "".join(f"\n  {reason}" for reason in skipped[:_REASONS_SHOWN])
        if not problems:
            raise UserError(f"None of the {len(skipped)} rows of {name} can be used:{reasons}")
        more = "\n  ..." if len(skipped) > _REASONS_SHOWN else ""
        total = len(skipped) + len(problems)
        logger.warning("Skipped %d of %d rows of %s:%s%s", len(skipped), total, name, reasons, more)
    left_out = list(dict.fromkeys(column for reader in readers for column in reader.left_out))
    if task.writes_prompts:  # A program gets every column.
        left_out = []
    return ProblemSet(name, problems, {role: ", ".join(names) for role, names in used.items()}, skipped, left_out)


def _padded(problem: Problem, blank: dict[str, None]) -> Problem:
    row = PaddedRow({**blank, **problem.columns})
    row.own = problem.columns
    return replace(problem, columns=row)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Python would search a growing list of problems for cycles again and again, and find none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _short_name(source: DataSource) -> str:
    if not isinstance(source, str):
        return "data"
    return source if has_splits(source) else Path(Path(source).name.removesuffix(".gz")).stem


def _distinct_names(sources: Sequence[DataSource]) -> list[str]:
    """Returns a short name for each source, or a longer one where they clash, as gsm8k/test and math/test would."""
    names = [_short_name(source) for source in sources]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else source if isinstance(source, str) else f"{name}-{place}"
        for place, (name, source) in enumerate(zip(names, sources, strict=True), start=1)
    ]


def _hold_out(
    whole: ProblemSet, task: Task, data: DataSettings, split: Splitter | None
) -> tuple[ProblemSet, ProblemSet]:
    with terminal.progress(lambda: f"Holding out a part of {whole.name}"):
        keys = identities(whole.problems, task) if data.held_out_by == "problem" else questions(whole.problems)
        kept, held = split(whole, data.held_out) if split else hold_out(whole.problems, keys, data.held_out)
    if not kept:
        raise UserError(f"data.held_out = {data.held_out} leaves nothing of {whole.name} to train on.")
    return replace(whole, problems=kept), ProblemSet("held-out", held, whole.columns)


def _set_with_instructions(bare: ProblemSet, task: Task, system_prompt: str | None) -> ProblemSet:
    if not task.instruction and not system_prompt and not isinstance(task, Mixture):
        return bare
    return bare.mapped(lambda problem: with_instructions(problem, task, system_prompt))


def with_instructions(problem: Problem, task: Task, system_prompt: str | None) -> Problem:
    """Returns the problem with the task's instruction and the system prompt added."""
    if problem.is_plain_text:
        return problem
    prompt, own_task = problem.prompt, task_of(task, problem)
    if own_task is not task and own_task.instruction:
        prompt = with_note(prompt, own_task.instruction)
    if task.instruction:
        prompt = with_note(prompt, task.instruction)
    if not system_prompt:
        return replace(problem, prompt=prompt)
    messages = as_messages(prompt)
    own = [message["content"] for message in messages if message["role"] == "system"]
    if own and own != [system_prompt]:
        raise UserError(
            f"{problem.origin} has a system message of its own, and the job sets another. Remove one of the two."
        )
    if templated_turn(text := messages[0]["content"]):
        if system_prompt not in text:
            raise UserError(f"{problem.origin} is templated already, so prompt.system can't be added to it.")
        return replace(problem, prompt=prompt)
    return replace(problem, prompt=messages if own else [{"role": "system", "content": system_prompt}, *messages])


def order_of(problems: Sequence[Problem], data: DataSettings, seed: int) -> Order:
    """Returns the order that `data.weights` and `data.shuffle` ask for."""
    if not data.weights:
        return epochs(len(problems), data, seed)
    sources = np.array([problem.source for problem in problems])
    members = [np.flatnonzero(sources == source) for source in range(len(data.weights))]
    for source, indices in zip(data.train, members, strict=True):
        if not len(indices):
            raise UserError(f"No problem of {describe(source)} is left, so it can't have its share of data.weights.")
    orders = [epochs(len(indices), data, seed, stream=source + 1) for source, indices in enumerate(members)]
    total = sum(map(Fraction, data.weights))
    shares = [Fraction(weight) / total for weight in data.weights]

    def index(draw: int) -> int:
        source, earlier = _turn(draw, shares)
        return int(members[source][orders[source](earlier)])

    return index


def epochs(size: int, data: DataSettings, seed: int, stream: int = 0) -> Order:
    """Returns an order that draws each of `size` items once in each epoch."""

    @functools.lru_cache(maxsize=2)
    def shuffled(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch, stream] if stream else [seed, epoch]).permutation(size)

    return lambda draw: draw % size if data.shuffle is False else int(shuffled(draw // size)[draw % size])


def _turn(draw: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """Returns the source of a draw, and how many earlier draws it had.

    A source's k-th turn comes at the time (k + 1/2) / share, so that even a single step has the right mix.
    """
    half, start = Fraction(1, 2), max(0, draw - len(shares))
    turns = [math.ceil(start * share - half) for share in shares]
    while True:
        source = min(range(len(shares)), key=lambda each: (turns[each] + half) / shares[each])
        if sum(turns) == draw:
            return source, turns[source]
        turns[source] += 1
