"""Converts between a user's object and its reference in a config, such as `file.py:name`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from forkwise.errors import UserError, suggest
from forkwise.user_code import exit_call, users_traceback
from forkwise.user_modules import import_file

AS_OBJECT = " (passed as an object)"
"""The suffix on a stored reference that can't be imported again, such as a closure's or a partial's."""

_imported: dict[int, tuple[object, str]] = {}
"""Maps id(object) to each imported object and its reference. Holding the object stops its id from being reused."""


def import_object(reference: str) -> Any:
    """Imports and returns the object that `file.py:name` or `package.module:name` refers to."""
    check_rebuildable(reference)
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f"'{reference}' names no object. Write it as file.py:name.")
    try:
        is_file = location.endswith(".py")
        module = import_file(Path(location).resolve()) if is_file else importlib.import_module(location)
    except (Exception, SystemExit) as error:
        cause = f"it called {exit_call(error)}" if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
        summary = f"Can't import {location}: {cause}"
        raise UserError("\n\n".join([summary, *users_traceback(error)])) from error
    if not hasattr(module, name):
        if location == "__main__" or "<" in name:
            check_rebuildable(reference + AS_OBJECT)
        public = [known for known in vars(module) if not known.startswith("_")]
        raise UserError(f"{location} has no '{name}'. {suggest(name, public)}")
    found = getattr(module, name)
    _imported[id(found)] = found, reference
    return found


def check_rebuildable(reference: str) -> None:
    if reference.endswith(AS_OBJECT):
        raise UserError(
            f"This run was given {reference.removesuffix(AS_OBJECT)} as a Python object, which its config can't "
            "rebuild. Pass that object again, from Python."
        )


def name_of(obj: Any) -> str:
    """Returns the reference of a function, a class or an imported object. Any other object gets its class's."""
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    _, imported = _imported.get(id(obj)) or _imported.get(id(named)) or (None, None)
    return imported or f"{named.__module__}:{named.__qualname__}"


def is_importable(obj: Any) -> bool:
    """Returns whether importing `name_of(obj)` yields this same object."""
    module = sys.modules.get(getattr(obj, "__module__", ""))
    return id(obj) in _imported or getattr(module, getattr(obj, "__qualname__", ""), None) is obj


def reference_to(obj: Any) -> str:
    """Returns the reference to store in a run's config. It ends in `AS_OBJECT` if it can't be imported again."""
    return name_of(obj) if is_importable(obj) else name_of(obj) + AS_OBJECT


def without_marks(value: Any) -> Any:
    """Strips `AS_OBJECT` from stored settings, so that they can be compared with format 1, which never has it."""
    if isinstance(value, dict):
        return {key: without_marks(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_marks(each) for each in value]
    return value.removesuffix(AS_OBJECT) if isinstance(value, str) else value
