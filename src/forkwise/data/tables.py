"""The rows of one file or split, which share their columns, and the values in their cells."""

import ast
import contextlib
import copy
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from forkwise.core import terminal
from forkwise.core.errors import UserError

Item = TypeVar("Item")
Values = Mapping[str, Any]
"""A row's cells, by column."""
LISTS = (list, tuple, np.ndarray)

Getter = Callable[[Values], Any]

_SAMPLE_SIZE = 500
_LABEL = re.compile(r"[\w./:-]{0,40}(?: [A-Za-z]+)?", re.ASCII)


def folded(name: object) -> str:
    return str(name).strip().casefold()


def value_at(values: Values, column: str) -> Any:
    """Returns a row's value in a column, or None. Case is ignored, and `a.b` reads the nested field `b` of `a`."""
    if (value := values.get(column)) is not None:
        return value
    outer, dot, inner = column.partition(".")
    if dot and (type(table := value_at(values, outer)) is dict or isinstance(table, Mapping)):
        return value_at(table, inner)
    return next((each for name, each in values.items() if each is not None and folded(name) == folded(column)), None)


def unless_blank(value: Any) -> Any:
    """Returns the value, or None for white space and NaN."""
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    return None if isinstance(value, float) and math.isnan(value) else value


def as_text(value: Any) -> str:
    """Returns a value as one would write it: a column of floats holds 42 as 42.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def texts_in(value: Any) -> Iterator[str]:
    """Yields a cell's text, or that of each item inside it."""
    if isinstance(value, (Mapping, *LISTS)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(each)
    elif isinstance(value, str | int | float) and as_text(value):
        yield as_text(value)


def squeezed(text: str) -> str:
    return " ".join(text.split())


def is_label(text: str) -> bool:
    """Returns whether text is only a word or two, such as a topic or an id."""
    return bool(_LABEL.fullmatch(text))


def listed(names: Iterable[Any]) -> str:
    return ", ".join(f"{name!r:.60}" for name in islice(names, 30))


def unpacked(text: str, parse_float: Callable[[str], Any] = float) -> Any:
    """Returns the list or table that a cell holds as JSON or as Python, as in a CSV file. Other text is unchanged."""
    if text.lstrip()[:1] not in ("[", "{"):
        return text
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=parse_float)
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="error"),  # An unknown escape, as in LaTeX, shows that it isn't Python's.
    ):
        return ast.literal_eval(text.strip().replace("}\n {", "}, {"))  # NumPy prints no comma between tables.
    return text


def has_words(text: str, words: str) -> bool:
    """Returns whether `words` occur in the text, and not only as a part of a longer word or number."""
    return words in text and bool(re.search(rf"(?<![A-Za-z\d]){re.escape(words)}(?![A-Za-z\d])", text))


class Row(NamedTuple):
    origin: str
    """The source, and the row's line in a JSONL file, its row in a spreadsheet, or else its 1-based index."""
    values: Values


class PaddedRow(dict[str, Any]):
    """A row with None in the columns that only other files have. A run's digest covers its `own` cells."""

    own: Values


class Table:
    def __init__(self, source: str, numbered: Iterable[tuple[int, Any]], downloads: Sequence[Path] = ()) -> None:
        self.source = source
        self.downloads = downloads
        """If the rows are from the Hub, the folders of their data set, outside which they may name no file."""
        self._numbers: list[int] = []
        self.records: list[Values] = []
        with terminal.progress(lambda: f"Reading {source}: {len(self.records):,} rows"):
            for number, record in numbered:
                self._numbers.append(number)
                self.records.append(record if type(record) is dict else self._as_dict(number, record))
        if not self.records:
            raise UserError(f"{source} has no rows.")
        self._blank = dict.fromkeys(chain.from_iterable(self.records))
        self.names = list(self._blank)

    def __iter__(self) -> Iterator[Row]:
        return map(Row, (f"{self.source}, row {number}" for number in self._numbers), self.records)

    def numbered(self) -> Iterator[tuple[int, Values]]:
        return zip(self._numbers, self.records, strict=True)

    def completed(self, values: Values) -> Values:
        """Returns a record with None in each column that it omits, as JSON rows may."""
        return values if len(values) == len(self._blank) else {**self._blank, **values}

    def getter(self, column: str | None) -> Getter:
        """Returns a function that does what `value_at` does, but quickly, and gives None for a blank cell."""
        keys = [name for name in self.names if column and folded(name) == folded(column)]
        if len(keys) == 1:
            [key] = keys
            return lambda values: unless_blank(values.get(key))
        outer, dot, _ = (column or "").partition(".")
        if column and (keys or (dot and any(isinstance(cell, Mapping) for cell in self.cells(outer)))):
            return lambda values: unless_blank(value_at(values, column))
        return _nothing

    def first_filled(self, columns: Iterable[str]) -> str | None:
        """Returns the first of the columns that has a value in any row."""
        for column in columns:
            get = self.getter(column)
            if get is not _nothing and any(get(values) is not None for values in self.records):
                return column
        return None

    def sample(self, having: str | None = None) -> Sequence[Values]:
        """Returns records from all over the table, to detect its shape from: only those `having` a column, if given."""
        get = self.getter(having)
        found = [values for values in spread(self.records) if not having or get(values) is not None]
        is_sparse = len(found) < _SAMPLE_SIZE / 2 and get is not _nothing
        return spread([values for values in self.records if get(values) is not None]) if is_sparse else found

    def cells(self, column: str | None) -> list[Any]:
        """Returns a sample of a column's values."""
        return list(map(self.getter(column), self.sample(having=column))) if column else []

    def first_value(self, column: str | None) -> Any:
        return next((cell for cell in map(self.getter(column), self.sample()) if cell is not None), None)

    def without(self, columns: Iterable[str]) -> "Table":
        """Returns the table with these columns hidden. Its records keep them."""
        hidden, table = set(map(folded, columns)), copy.copy(self)
        table.names = [name for name in self.names if folded(name) not in hidden]
        return table

    def _as_dict(self, number: int, record: Any) -> Values:
        if isinstance(record, Mapping):
            return dict(record)
        if isinstance(record, list):
            return {str(place): value for place, value in enumerate(record)}
        raise UserError(f"{self.source}, row {number}: expected an object with named fields, not {record!r:.60}")


def _nothing(values: Values) -> None:
    return None


def spread(items: Sequence[Item]) -> Sequence[Item]:
    """Returns items at irregular intervals, so that a pattern such as answers 0, 1, 2, 3, 0, ... can't hide."""
    if len(items) <= _SAMPLE_SIZE:
        return items
    golden_ratio = 0.6180339887
    return [items[int(count * golden_ratio % 1 * len(items))] for count in range(_SAMPLE_SIZE)]
