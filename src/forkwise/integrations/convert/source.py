"""The job that is being converted: its keys, and what became of each."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from forkwise.config.foreign_names import Keys
from forkwise.data.files import read_tables
from forkwise.errors import UserError

Rule = Callable[["Source"], Any]
"""Returns a setting's value, or None to leave it at forkwise's default."""

_INTERPOLATION = re.compile(r"\$\{([^${}]*)\}")
_MAX_INTERPOLATIONS = 32


@dataclass(frozen=True)
class Framework:
    """What the converter knows of TRL, open-r1 or verl."""

    name: str
    counterparts: Mapping[str, Keys]
    """Its column of the table in config/foreign_names.py."""
    rules: Mapping[str, Rule]
    """A setting without a rule is a copy of its one counterpart."""
    extras: Mapping[str, tuple[Rule, str]]
    """Settings for what it does with no key to say so, each with the reason."""
    defaults: Keys
    """Defaults that the table lacks, or that differ from the table's."""
    unsupported: Mapping[str, tuple[Any, str]]
    """Maps a key that forkwise lacks to the value that turns it off, and to what forkwise does instead."""
    irrelevant: Mapping[str, str]
    """Maps a reason to the keys, as glob patterns, that are dropped for it. None of them changes what is learned."""
    usual_name: Callable[[str], str]
    """Returns the table's name for a key that has several."""
    interpolates: bool = False

    @functools.cached_property
    def keys(self) -> Keys:
        return {name: default for row in self.counterparts.values() for name, default in row.items()} | self.defaults


@dataclass
class Source:
    framework: Framework
    written: Mapping[str, Any]
    """The keys as the user wrote them."""
    ranks: int = 1
    read: set[str] = field(default_factory=set)
    dropped: dict[str, str] = field(default_factory=dict)
    unmatched: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        usual = self.framework.usual_name
        self._spellings = {usual(name): name for name, value in self.written.items() if value is not None}
        self.given = {name: self.written[spelling] for name, spelling in self._spellings.items()}
        """The keys that have a value, under the table's names."""
        self.nulls = {usual(name) for name in self.written} - self.given.keys()

    def __getitem__(self, name: str) -> Any:
        """Returns a key's value, or else its default, as the type that the table gives it."""
        self.read.add(name)
        default = self.framework.keys[name]
        kind = default if isinstance(default, type) else type(default)
        if kind is dict and name not in self.given:
            return self._table_under(name)
        value = self.given.get(name, None if default is kind else default)
        if value is None or kind is object:
            return self._resolved(value, name)
        return _as_type(self._resolved(value, name), kind, self.spelling(name))

    def spelling(self, name: str) -> str:
        return self._spellings.get(name, name)

    def has(self, name: str) -> bool:
        """Returns whether the user set this key, or one under it."""
        return any(key == name or key.startswith(f"{name}.") for key in self.given)

    def positive(self, name: str) -> Any:
        if (value := self[name]) is not None and value <= 0:
            raise UserError(f"{self.spelling(name)} must be above 0, not {value}.")
        return value

    def choose(self, name: str, ours: Mapping[Any, Any], nearest: Any) -> Any:
        """Returns our value for the key's. If there is none, it lists the key as unmatched, and returns `nearest`."""
        if (value := self[name]) not in ours:
            self.differs(name, f"forkwise has no '{value:.40}', so the job trains with '{nearest}'")
        return ours.get(value, ours[nearest])

    def differs(self, name: str, how: str) -> None:
        self.unmatched[self.spelling(name)] = how

    def drop(self, name: str, why: str) -> None:
        if name in self.given:
            self.dropped[self.spelling(name)] = why

    def first_row(self, data: Any, subset: str | None = None, split: str | None = None) -> Mapping[str, Any]:
        """Returns the first row of the training data. Raises a UserError if it can't be read."""
        several = isinstance(data, list) and data and not isinstance(data[0], Mapping)
        return next(read_tables(data[0] if several else data, subset, split, limit=1)).records[0]

    def _table_under(self, name: str) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in self.given.items():
            if key.startswith(f"{name}.") and self.spelling(key) not in self.dropped:
                self.read.add(key)
                *path, last = key.removeprefix(f"{name}.").split(".")
                functools.reduce(lambda inner, part: inner.setdefault(part, {}), path, table)[last] = self._resolved(
                    value, key
                )
        return table

    def _resolved(self, value: Any, name: str) -> Any:
        """Replaces Hydra's `${key}`, `${oc.select:key,default}` and `${oc.env:NAME,default}`."""
        if isinstance(value, list) and self.framework.interpolates:
            return [self._resolved(each, name) for each in value]
        for _ in range(_MAX_INTERPOLATIONS):
            if not (self.framework.interpolates and isinstance(value, str) and (match := _INTERPOLATION.search(value))):
                return value
            if (found := self._looked_up(match[1])) is None:
                break
            value = found if match[0] == value else f"{value[: match.start()]}{found}{value[match.end() :]}"
        raise UserError(f"Can't resolve '{value!s:.80}' in {self.spelling(name)}. Write its value there.")

    def _looked_up(self, expression: str) -> Any:
        resolver, _, arguments = expression.rpartition(":") if "," not in expression else expression.partition(":")
        key, comma, fallback = (part.strip(" '\"") for part in arguments.partition(","))
        if resolver == "oc.env":
            return os.environ.get(key, fallback if comma else None)
        if resolver not in ("", "oc.select"):
            return None
        self.read.add(key := self.framework.usual_name(key))
        default = self.framework.keys.get(key, object)
        return self.given.get(key, (fallback if comma else None) if isinstance(default, type) else default)


def _as_type(value: Any, kind: type, name: str) -> Any:
    if kind is list:
        return list(value) if isinstance(value, list | tuple) else [value]
    if kind is str and isinstance(value, bool | os.PathLike):  # YAML reads `no` as false.
        return str(value)
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{name}: {error.errors()[0]['msg']}, not {value!r:.60}") from error


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))
