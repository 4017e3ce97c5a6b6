"""Divides a table's rows among the tasks of a mixed task, so that each task finds its own columns in its own rows."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from forkwise.core.errors import UserError
from forkwise.data.rows import RowReader
from forkwise.data.settings import DataSettings
from forkwise.data.tables import Row, Table, Values, as_text, listed
from forkwise.tasks.base import Task
from forkwise.tasks.mixture import Mixture


def with_readers(table: Table, task: Task, data: DataSettings, **options: Any) -> Iterable[tuple[Row, RowReader]]:
    """Returns each row in order, with the reader of its task."""
    if not isinstance(task, Mixture):
        return zip(table, itertools.repeat(RowReader(table, task, data, **options)))
    table, readers = _with_task_names(table, task), {}
    for name, part in _split(table, task.column).items():
        try:
            readers[name] = RowReader(part, task.by_name[name], data, **options)
        except UserError as error:
            raise UserError(f"In the rows of '{name}': {error}") from error
    return ((row, readers[row.values[task.column]]) for row in table)


def split_by_task(table: Table, task: Task) -> dict[str, Table]:
    """Returns the rows under their tasks' names. If the job has one task, its name is empty."""
    return _split(_with_task_names(table, task), task.column) if isinstance(task, Mixture) else {"": table}


def _split(table: Table, column: str) -> dict[str, Table]:
    parts: defaultdict[str, list[tuple[int, Values]]] = defaultdict(list)
    for number, values in table.numbered():
        parts[values[column]].append((number, values))
    return {name: Table(table.source, rows, table.downloads) for name, rows in parts.items()}


def _with_task_names(table: Table, task: Mixture) -> Table:
    """Returns the table with each row's task under `task.column`, as text. Raises a UserError if a row has none."""
    known, column = task.by_name, task.column
    if table.first_filled([column]):
        names = ["" if cell is None else as_text(cell) for cell in map(table.getter(column), table.records)]
    else:
        stem = Path(table.source.removesuffix(".gz")).stem
        on_hub = table.source.rpartition(" (")[0]  # Its split follows its name.
        if not (name := next((each for each in (stem, on_hub) if each in known), None)):
            raise UserError(
                f"{table.source} has no column '{column}' to name each row's task. Set task.column, or give all its "
                f"rows one task, by adding its name to task.tasks."
            )
        names = [name] * len(table.records)
    if unclaimed := [(row.origin, name) for row, name in zip(table, names, strict=True) if name not in known]:
        values = listed(dict.fromkeys(name for _, name in unclaimed))
        raise UserError(
            f"No task claims {len(unclaimed):,} of the rows, the first at {unclaimed[0][0]}: their '{column}' is "
            f"{values}, and task.tasks has {listed(known)}. Add a task for each, or remove the rows."
        )
    rows = zip(table.numbered(), names, strict=True)
    return Table(table.source, ((number, {**values, column: name}) for (number, values), name in rows), table.downloads)
