"""Applies a framework's rules to a job, checks the result, and accounts for every key that no rule read."""

import fnmatch
import json
import operator
from dataclasses import dataclass, field
from typing import Any

from forkwise.errors import UserError
from forkwise.integrations.convert.source import Rule, Source
from forkwise.methods.registry import load_config

_IMPORTING = ("task", "reward.functions")
"""Checking these would run the user's code, which may only be installed where the job trains."""


@dataclass(frozen=True)
class Conversion:
    settings: dict[str, Any]
    """Keywords for `forkwise.train`, with dotted keys."""
    dropped: dict[str, str]
    """Each key that was left out and doesn't change what the model learns, with the reason."""
    unmatched: dict[str, str]
    """Each key that forkwise can't follow, with what it does instead."""
    origins: dict[str, str] = field(repr=False)
    """Where each setting came from, for comments."""


def convert_source(source: Source) -> Conversion:
    """Returns the settings that the source sets, and those in which its defaults differ from forkwise's."""
    framework = source.framework
    rules = {ours: framework.rules.get(ours) or _copy(*keys) for ours, keys in framework.counterparts.items() if keys}
    rules |= {ours: rule for ours, (rule, _) in framework.extras.items()}
    values = {ours: value for ours, rule in rules.items() if (value := _applied(rule, ours, source)) is not None}
    defaults = load_config(None, {"model": "any", "method": values["method"]})
    settings, origins = {}, {}
    for ours, value in values.items():
        keys = [name for name in framework.counterparts.get(ours, ()) if name in source.read]
        is_default = ours not in ("method", "model.name") and value == operator.attrgetter(ours)(defaults)
        if any(map(source.has, keys)) or not is_default:
            settings[ours] = value
            origins[ours] = framework.extras[ours][1] if ours in framework.extras else _origin(source, keys, value)
    _check(settings, origins)
    for name in source.given:
        if name not in source.read and source.spelling(name) not in source.dropped | source.unmatched:
            _account_for(source, name)
    dropped = {name: why for name, why in source.dropped.items() if name not in source.unmatched}
    return Conversion(settings, dropped, source.unmatched, origins)


def _copy(name: str) -> Rule:
    return lambda source: value if (value := source[name]) != {} else None


def _applied(rule: Rule, ours: str, source: Source) -> Any:
    try:
        return rule(source)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:  # A value of a wrong shape.
        names = [source.spelling(name) for name in source.framework.counterparts.get(ours, ()) if source.has(name)]
        raise UserError(f"Can't make {ours} from {', '.join(names) or 'this config'}: {error}") from error


def _origin(source: Source, keys: list[str], ours: Any) -> str:
    """Names the keys that gave a setting, with their values where those are short and aren't the setting's own."""
    parts = []
    for name in keys:
        value, is_given = source[name], source.has(name)
        shown = json.dumps(value) if isinstance(value, str | int | float) and value != ours else ""
        if is_given or value not in (None, {}):
            parts.append(name + f" = {shown}" * (0 < len(shown) < 40) + " (default)" * (not is_given))
    return ", ".join(parts) or f"{source.framework.name}'s default"


def _check(settings: dict[str, Any], origins: dict[str, str]) -> None:
    try:
        load_config(None, {"model.name": "any"} | {key: settings[key] for key in settings if key not in _IMPORTING})
    except UserError as error:
        origin = next((origins[key] for key in settings if str(error).startswith(f"Setting {key}")), None)
        raise UserError(f"{error}. It comes from {origin}." if origin else str(error)) from error


def _account_for(source: Source, name: str) -> None:
    framework = source.framework
    reasons = (
        reason
        for reason, patterns in framework.irrelevant.items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())
    )
    if name in framework.unsupported and (unsupported := framework.unsupported[name])[0] != source.given[name]:
        source.differs(name, unsupported[1])
    elif name in framework.unsupported or name in framework.keys:
        source.drop(name, "No effect in this job")
    elif reason := next(reasons, None):
        source.drop(name, reason)
    else:
        source.differs(name, "forkwise doesn't know this key, so it has no effect")
