"""What every part's settings build on: strict tables, a choice between parts, and users' own objects."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, model_validator
from pydantic_core import CoreSchema, core_schema, to_jsonable_python

from forkwise.errors import UserError, suggest

_REFERENCES: dict[int, str] = {}


class Settings(BaseModel):
    """A table of the config. The docstring under each field is that key's entry in the manual."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, Mapping):
            for key in table:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
        return table


def stored(settings: Settings) -> dict[str, Any]:
    """As a run's files keep them. It is no method, since users' tasks choose their fields' names."""
    return settings.model_dump(mode="json", exclude_none=True)


Switch = BeforeValidator(lambda table: {} if table is True else None if table is False else table)
"""Marks an optional table that `true` turns on with its defaults, and `false` turns off."""


@dataclass(frozen=True, eq=False)
class OneOf:
    """Marks a field that holds a part, as in `Annotated[Signal, OneOf(Signal, SIGNALS)]`.

    The field takes a name, a table with `kind` and that part's settings, `file.py:name`, or an object.
    """

    base: type
    kinds: Mapping[str, type[Settings]]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        describe = core_schema.plain_serializer_function_ser_schema(self._describe)
        return core_schema.no_info_plain_validator_function(self._build, serialization=describe)

    def _build(self, choice: Any) -> Any:
        if isinstance(choice, self.base):
            return choice
        if not isinstance(choice, str | Mapping):
            raise ValueError(f"expected a name, a table or a {self.base.__name__}, not {choice!r}")
        table = {"kind": choice} if isinstance(choice, str) else dict(choice)
        kind = table.pop("kind", next(iter(self.kinds)))
        if not isinstance(kind, self.base) and ":" not in str(kind):
            if kind not in self.kinds:
                raise ValueError(f"unknown kind '{kind}'. {suggest(str(kind), self.kinds)}")
            return self.kinds[kind].model_validate(table)
        part = import_object(kind) if isinstance(kind, str) else kind
        if isinstance(part, type) and issubclass(part, self.base):
            return part(**table)
        if not isinstance(part, self.base):
            raise ValueError(f"{kind} is not a {self.base.__name__}")
        if not table:
            return part
        if not isinstance(part, Settings):
            raise ValueError(f"{reference_to(part)} is a finished object and takes no '{next(iter(table))}'")
        return type(part).model_validate(dict(part) | table)

    def _describe(self, part: Any) -> dict[str, Any]:
        names = {cls: name for name, cls in self.kinds.items()}
        table = stored(part) if isinstance(part, Settings) else {}
        return {"kind": names.get(type(part)) or reference_to(part), **table}


def import_object(reference: str) -> Any:
    """The object that `file.py:name` or `package.module:name` refers to."""
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f"'{reference}' names no object. Write it as file.py:name.")
    try:
        is_file = location.endswith(".py")
        module = _import_file(Path(location).resolve()) if is_file else importlib.import_module(location)
    except Exception as error:
        raise UserError(f"Can't import {location}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise UserError(f"{location} has no '{name}'. {suggest(name, public)}")
    found = getattr(module, name)
    _REFERENCES[id(found)] = reference
    return found


def reference_to(obj: Any) -> str:
    """How a run's config names a user's object: as it was imported, or else by module and name."""
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    imported = _REFERENCES.get(id(obj)) or _REFERENCES.get(id(named))
    return imported or f"{named.__module__}:{named.__qualname__}"


@functools.cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"forkwise_user_{len(sys.modules)}_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # The file may import its neighbours, as a script could.
    spec.loader.exec_module(module)
    return module


Function = Annotated[
    Callable[..., Any],
    BeforeValidator(lambda given: import_object(given) if isinstance(given, str) else given),
    PlainSerializer(reference_to, when_used="json"),
]
"""A setting that holds a user's callable, or names it."""
Keywords = Annotated[
    dict[str, Any], PlainSerializer(lambda kwargs: to_jsonable_python(kwargs, fallback=reference_to), when_used="json")
]
