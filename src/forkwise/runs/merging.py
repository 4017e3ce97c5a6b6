"""Builds a config by merging a method's preset, then a recipe or file, then flags."""

import contextlib
import functools
import logging
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from forkwise.core.credentials import is_reference, masked, without_secrets
from forkwise.core.errors import UserError, suggest
from forkwise.core.settings import StoredTable, UnknownKey, UnsetVariables, from_env, stored
from forkwise.runs.config import Config, is_table
from forkwise.runs.foreign_names import counterpart
from forkwise.runs.migration import upgrade_config
from forkwise.runs.trust import refuse_untrusted

logger = logging.getLogger(__name__)

Table = dict[str, Any]
Recipe = str | os.PathLike[str] | Table | None
Schema = TypeVar("Schema", bound=Config)

_RECIPES = Path(__file__).parents[1] / "recipes"
_PRESETS = _RECIPES / "methods"
_MAX_DEPTH = 32
"""How deep tables and lists may be nested in TOML, and the most parts of a dotted key."""
_ENDLESS_KEY = re.compile(r"(?<![\w-])(?:[\w-]++[ \t]*+\.[ \t]*+){500}")
"""tomllib's time and memory grow with the square of a key's parts, so such a key is refused unread."""


def load(schema: type[Schema], recipe: Recipe, flags: Mapping[str, Any], base: Table | None = None) -> Schema:
    """Returns the validated config. Later layers win: `base` (such as a stored config), preset, recipe, flags.

    `flags` may have dotted keys. A `base` that has a `format` is a stored config: what it lacks stays unset.
    """
    file = _upgraded(expand(schema, read_recipe(recipe))) if recipe else {}
    given = _upgraded(expand(schema, flags))
    if base and "format" in base:
        base = _as_stored(base)
    method = given.get("method") or file.get("method") or (base or {}).get("method") or "grpo"
    if file.get("method", method) != method:
        file = _without_algorithm(file, method)
    if "format" in file:
        file = _for_model(file, given.get("model"))
    preset = _read_named(_PRESETS, str(method), "method")
    if base and base.get("method") == method:
        preset = {}  # The base already includes the preset, and any overrides of it.
    table = functools.reduce(merge, [preset, file, given], base or {})
    refuse_untrusted(table)
    # Each call has messages hide the secrets that it finds. Only the config knows those in objects from Python.
    without_secrets({key: value for key, value in table.items() if key != "data"})
    try:
        config = schema.model_validate(table)
    except ValidationError as error:
        raise UserError(explain(error)) from error
    stored(config)
    return config


def _upgraded(layer: Table) -> Table:
    """Fills the gaps of a file or of flags that name their `format`, as a copy of a stored config does."""
    return upgrade_config(layer) if isinstance(layer.get("format"), int) else layer


def _as_stored(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_stored(each) for each in value]
    if isinstance(value, dict):
        return StoredTable({key: _as_stored(each) for key, each in value.items()})
    return value


def explain(error: ValidationError) -> str:
    """Returns a user-facing message for the variables that are not set, or else for the first validation error."""
    unset = [
        ((*_place_of(each), *place), variable)
        for each in error.errors()
        if isinstance(cause := each.get("ctx", {}).get("error"), UnsetVariables)
        for place, variable in cause.references
    ]
    if unset:
        return str(UnsetVariables(unset))
    first = error.errors()[0]
    key = ".".join(_place_of(first))
    found = "" if first["type"] in ("value_error", "missing") else f", not {masked(repr(first['input'])):.60}"
    message = first["msg"].removeprefix("Value error, ") + found
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        message = _foreign_name_hint(key, cause) or message
    return f"Setting {key}: {message}" if key else f"Settings: {message}"


def _foreign_name_hint(table: str, unknown: UnknownKey) -> str | None:
    """Returns a message that names our setting, if an unknown key or one below it is TRL's or verl's."""
    names = list(_dotted_keys(f"{table}.{unknown.key}" if table else unknown.key, unknown.value))
    if not unknown.is_near_miss:  # A near miss such as optim.beta is a typo for one of that table's own keys.
        names.append(unknown.key)
    for name in names:
        if found := counterpart(name):
            project, ours = found
            return f"'{name}' is {project}'s name. Here, set {ours}."
    return None


def _dotted_keys(key: str, value: Any) -> Iterator[str]:
    yield key
    if isinstance(value, Mapping):
        for inner, each in value.items():
            yield from _dotted_keys(f"{key}.{inner}", each)


def _place_of(error: ErrorDetails) -> list[str]:
    """Returns the keys that lead to an error, without the names that pydantic gives to the members of a union."""
    return [part for part in map(str, error["loc"]) if part.isidentifier() or part.isdigit()]


def parse_assignments(assignments: Iterable[str]) -> Table:
    """Parses `--set key=value` flags. A value that is not valid TOML is taken as a string."""
    table = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, such as optim.lr=1e-5, not '{assignment}'.")
        try:
            table[key.strip()] = _parse_toml(f"value = {text}", f"--set {key:.60}")["value"]
        except ValueError:
            table[key.strip()] = text
    return table


def expand(schema: type[Config], settings: Mapping[str, Any]) -> Table:
    """Returns the settings as nested tables: expands dotted keys and shorthands, and drops None values."""
    table: Table = {}
    for key, value in settings.items():
        if value is None:
            continue
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if key in ("method", "out"):  # They choose the preset and the folder, before there is a config.
            value = from_env(value, key)
        key, value = schema.expand_shorthand(key, value)
        first, *inner = key.split(".")
        if len(inner) >= _MAX_DEPTH:
            raise UserError(f"The setting {key:.60} is nested more than {_MAX_DEPTH} levels deep.")
        for part in reversed(inner):
            value = {part: value}
        table[first] = _merge_values(table.get(first), value)
    return table


def read_recipe(recipe: str | os.PathLike[str] | Table) -> Table:
    if isinstance(recipe, dict):  # A comparison's job, whose stored file lacks its secrets.
        return recipe
    path = Path(recipe)
    return read_toml(path) if path.suffix == ".toml" else _read_named(_RECIPES, str(recipe), "recipe")


def read_toml(path: Path) -> Table:
    try:
        return _parse_toml(path.read_text("utf-8-sig"), path)
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {path}: {error}") from error


def _parse_toml(text: str, origin: object) -> Table:
    with contextlib.suppress(RecursionError):
        if not _ENDLESS_KEY.search(text) and not _is_deeper(table := tomllib.loads(text), _MAX_DEPTH):
            return table
    raise UserError(f"Can't read {origin}: it is nested more than {_MAX_DEPTH} levels deep.")


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(each, levels - 1) for each in inner)


def _read_named(folder: Path, name: str, what: str) -> Table:
    names = sorted(path.stem for path in folder.glob("*.toml"))
    if name not in names:
        raise UserError(f"There is no {what} '{name}'. {suggest(name, names)}")
    return read_toml(folder / f"{name}.toml")


def _without_algorithm(file: Table, method: str) -> Table:
    """Returns a recipe without the tables that presets set, because those are specific to the recipe's method."""
    algorithm = {table for preset in _PRESETS.glob("*.toml") for table in read_toml(preset)}
    kept = {key: value for key, value in file.items() if key not in algorithm}
    if dropped := [f"[{key}]" for key in file if key not in kept]:
        logger.warning(
            "Using the method %s in place of the recipe's %s, so its %s settings are ignored.",
            method,
            file["method"],
            ", ".join(dropped),
        )
    return kept


def _for_model(run: Table, given: Any) -> Table:
    """Returns a run's config without its model's commit, if the job names another model, which has no such commit."""
    match run.get("model"), given:
        case {"name": name, "load_args": {"revision": str(revision), **load_args}}, {"name": other}:
            if other != name and re.fullmatch(r"[0-9a-f]{40}", revision):
                return run | {"model": run["model"] | {"load_args": load_args}}
    return run


def merge(lower: Table, upper: Table) -> Table:
    """Returns two layers of expanded settings as one."""
    if upper.keys() & {"steps", "epochs"}:
        lower = type(lower)({key: value for key, value in lower.items() if key not in ("steps", "epochs")})
    return _merge_values(lower, upper)


def _merge_values(lower: Any, upper: Any) -> Any:
    """Merges tables key by key, with `upper` winning. If `upper` changes the `kind`, `lower` is discarded."""
    if isinstance(lower, Mapping) and "kind" in lower and isinstance(upper, str):
        upper = {"kind": upper}
    if upper is True and isinstance(lower, Mapping):  # `true` enables a table, and this one is already enabled.
        return lower
    if not is_table(upper) or (is_reference(upper) and not isinstance(lower, Mapping)):
        return upper
    if isinstance(lower, str):
        lower = {"kind": lower}
    if not isinstance(lower, Mapping) or lower.get("kind", upper.get("kind")) != upper.get("kind", lower.get("kind")):
        return upper
    merged = {**lower, **{key: _merge_values(lower.get(key), value) for key, value in upper.items()}}
    return StoredTable(merged) if isinstance(lower, StoredTable) else merged
