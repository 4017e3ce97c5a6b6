"""Builds a Config from layers: a preset, then a recipe or file, then flags."""

import functools
import logging
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from forkwise.errors import UserError, suggest
from forkwise.runs.config import Config

logger = logging.getLogger(__name__)

Table = dict[str, Any]

_RECIPES = Path(__file__).parents[1] / "recipes"
_SHORTHANDS = {"model": "name", "data": "train", "reward": "functions", "task": "kind"}
"""The key that a bare value for a table stands for, as in `model = "..."`."""
_ALGORITHM = ("rollout", "filter", "length", "credit", "loss", "blocks", "hints", "offline")
"""The tables that presets set."""


def load_config(recipe: str | os.PathLike[str] | None, flags: Mapping[str, Any], base: Table | None = None) -> Config:
    """`flags` may have dotted keys. `base`, such as a run's stored config, lies under all else."""
    file, given = expand(read_recipe(recipe)) if recipe else {}, expand(flags)
    method = given.get("method") or file.get("method") or (base or {}).get("method") or "grpo"
    if file.get("method", method) != method:
        file = _without_algorithm(file, method)
    preset = _read_named(_RECIPES / "methods", str(method), "method")
    if base and base.get("method") == method:
        preset = {}  # It is in there already, with whatever was changed.
    try:
        return Config.model_validate(functools.reduce(_merge, [preset, file, given], base or {}))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in map(str, first["loc"]) if part.isidentifier() or part.isdigit())
        found = "" if first["type"] in ("value_error", "missing") else f", not {first['input']!r:.60}"
        message = first["msg"].removeprefix("Value error, ") + found
        raise UserError(f"Setting {key}: {message}" if key else f"Settings: {message}") from error


def parse_assignments(assignments: Iterable[str]) -> Table:
    """`--set key=value` flags. A value is TOML if it can be, and else text."""
    table = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, such as optim.lr=1e-5, not '{assignment}'.")
        try:
            table[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            table[key.strip()] = text
    return table


def expand(settings: Mapping[str, Any]) -> Table:
    """Spells out dotted keys and shorthands, and drops what is None."""
    table: Table = {}
    for key, value in settings.items():
        if value is None:
            continue
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if key in _SHORTHANDS and (not isinstance(value, Mapping) or hasattr(value, "save_to_disk")):
            key = f"{key}.{_SHORTHANDS[key]}"
        if key == "blocks" and isinstance(value, list | tuple):
            value = {"parts": value}
        if key == "blocks" and isinstance(value, Mapping) and "parts" in value:
            value = {"kind": "declared", **value}
        first, *inner = ("data.eval" if key == "eval_data" else key).split(".")
        for part in reversed(inner):
            value = {part: value}
        table[first] = _merge_values(table.get(first), value)
    return table


def read_recipe(recipe: str | os.PathLike[str]) -> Table:
    path = Path(recipe)
    return read_toml(path) if path.suffix == ".toml" else _read_named(_RECIPES, str(recipe), "recipe")


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Can't read {path}: {error}") from error


def _read_named(folder: Path, name: str, what: str) -> Table:
    names = sorted(path.stem for path in folder.glob("*.toml"))
    if name not in names:
        raise UserError(f"There is no {what} '{name}'. {suggest(name, names)}")
    return read_toml(folder / f"{name}.toml")


def _without_algorithm(file: Table, method: str) -> Table:
    """A recipe's own parts belong to its own method."""
    kept = {key: value for key, value in file.items() if key not in _ALGORITHM}
    if dropped := [f"[{key}]" for key in file if key not in kept]:
        logger.warning("The method %s replaces %s, and its %s.", method, file["method"], ", ".join(dropped))
    return kept


def _merge(lower: Table, upper: Table) -> Table:
    if upper.keys() & {"steps", "epochs"}:
        lower = {key: value for key, value in lower.items() if key not in ("steps", "epochs")}
    return _merge_values(lower, upper)


def _merge_values(lower: Any, upper: Any) -> Any:
    """Tables merge key by key. A part of another kind starts from its own defaults."""
    if isinstance(lower, Mapping) and "kind" in lower and isinstance(upper, str):
        upper = {"kind": upper}
    if upper is True and isinstance(lower, Mapping):  # It turns on what is on already.
        return lower
    if not isinstance(upper, Mapping) or hasattr(upper, "save_to_disk"):
        return upper
    if isinstance(lower, str):
        lower = {"kind": lower}
    if not isinstance(lower, Mapping) or lower.get("kind", upper.get("kind")) != upper.get("kind", lower.get("kind")):
        return upper
    return {**lower, **{key: _merge_values(lower.get(key), value) for key, value in upper.items()}}
