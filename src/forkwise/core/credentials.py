"""Keeps secrets out of what forkwise stores and prints.

Any string in the settings may be a reference, `{ env = "NAME" }`. A literal secret is stored as a reference too, so
stored settings never hold one. It is recognised by its name, by its form, or by being in the environment as a secret.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from pydantic import HttpUrl

Place = tuple[str | int, ...]
"""The keys and indices that lead to a value in nested tables and lists."""

LEFT_OUT = "FORKWISE_SECRET_"
"""Starts the name of the variable that stands in for a literal secret. The secret's place completes it."""
_MASK = "[secret]"

# A name says what it holds in its last word: `api_key` is a key, and `key_column` is a column.
_SECRET_NAME = re.compile(
    r"(.*_)?(secrets?|pass(word|wd|phrase)s?|credentials?|auth(orization)?|bearer|cookies?|headers"
    r"|(api|access|auth|secret|private|hf|hub)_?(key|token)s?)(_\d+)?|token"
)
_AMBIGUOUS_NAME = re.compile(r"(.*_)?(key|token|sig(nature)?)(_\d+)?")
"""Such a name holds a secret unless its value is plain words or has markup, as `answer_key` and `eos_token` do."""
_WORD = r"(?:[A-Z]?[a-z]{1,16}\d?|\d{1,2})"
_OPAQUE = re.compile(rf"(?![a-z_.]{{1,16}}$|{_WORD}(?:[_.]{_WORD})*$)[\w.~+/=%:-]{{8,}}")
_KEY_FORMS = re.compile(r"://[^/\s]*?([^/\s:@]+)@|\b(?:Bearer|Basic) (?=\S*\d)(\S{8,})|(?<![^\s=:\"'])(sk-[\w-]{8,})")
"""A URL's password, the value of an Authorization header, and the keys of most LLM providers."""
_ASSIGNMENT = re.compile(r"(?<![\w-])(?:--([\w-]++) ++|([\w-]++)=)([\w.~+/=%:-]++)(?![^\s&;])")
"""A name and its value within a string: in a command line, a URL's query or a connection string."""
_QUOTED_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]++)["']? *+[:=] *+["']([^\s"']++)["']""")
"""The same in JSON, or in TOML that had a mistake and was taken as text."""

_LABELLED = (("task", "tasks"), ("compare", "arms"))
"""The tables whose keys are labels that the user chose. A task called `auth` holds no credentials."""

_seen: set[str] = set()
"""The secrets that this process's jobs were given."""


def is_reference(value: Any) -> bool:
    """Returns whether a value is `{ env = "NAME" }`. The name is in capitals, so `{ env = "maze" }` is plain data."""
    if not isinstance(value, dict) or value.keys() != {"env"}:
        return False
    return isinstance(value["env"], str) and bool(re.fullmatch(r"[A-Z_][A-Z0-9_]*", value["env"]))


def references_in(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Yields the place and the variable of each reference in nested tables and lists."""
    if is_reference(value):
        yield place, value["env"]
    elif isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from references_in(each, (*place, key))


def replace_references(value: Any, replace: Callable[[str], Any]) -> Any:
    """Returns the value with `replace(variable)` for each reference. What holds none is returned as it is."""
    if is_reference(value):
        return replace(value["env"])
    if not any(references_in(value)):
        return value
    if isinstance(value, dict):
        return type(value)({key: replace_references(each, replace) for key, each in value.items()})
    return type(value)(replace_references(each, replace) for each in value)


def without_secrets(settings: Any, place: Place = ()) -> Any:
    """Returns settings with a reference in place of each literal secret. `masked` hides those from then on.

    If a secret is the value of a variable such as HF_TOKEN, the reference names that variable.
    """
    variables = {value: name for name, value in os.environ.items() if len(value) >= 16 and _is_named(name, value)}
    _seen.update(variables)

    def clean(value: Any, place: Place, names: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping) and not is_reference(value):
            return {key: clean(each, (*place, key), _with_keys(names, [key])) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [clean(each, (*place, index), (*names, *_flag_of(value, index))) for index, each in enumerate(value)]
        if not isinstance(value, str) or value.endswith(" (passed as an object)"):
            return value
        secrets = [*_secrets_in(value), *(secret for secret in variables if secret in value)]
        if value and any(_is_named(name, value) for name in names):
            secrets.append(value)
        if not secrets:
            return value
        for secret in secrets:
            remember(secret)
        return {"env": variables.get(value) or LEFT_OUT + re.sub(r"[^A-Z0-9]", "_", dotted(place).upper())}

    return clean(settings, place, _with_keys((), place))


def _with_keys(names: tuple[str, ...], keys: Iterable[object]) -> tuple[str, ...]:
    """Returns the names that lead to a value, after more keys, which may be dotted. A label counts as no name."""
    for key in keys:
        for name in [""] if names[-2:] in _LABELLED else str(key).split("."):
            names = (*names, "" if names[-2:] in _LABELLED else name)
    return names


def comparable(settings: Any) -> Any:
    """Returns stored settings with all secrets and references alike. A job with another key is the same job."""
    return replace_references(without_secrets(settings), lambda variable: _MASK)


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def remember(secret: str) -> None:
    """Has `masked` hide a secret. A short one would be found in ordinary text."""
    if len(secret) >= 8:
        _seen.add(secret)


def masked(text: str) -> str:
    """Hides the secrets in text that may quote one, such as the message of a user's exception."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return text


def _is_named(name: str, value: str) -> bool:
    """Returns whether a key, a flag or a variable of this name makes its value a secret."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()
    return bool(_SECRET_NAME.fullmatch(words) or (_AMBIGUOUS_NAME.fullmatch(words) and _OPAQUE.fullmatch(value)))


def _flag_of(arguments: list[Any] | tuple[Any, ...], index: int) -> list[str]:
    """Returns the flag that an argument in a command line belongs to, or nothing."""
    for position in range(index, max(index - 8, -1), -1):
        if isinstance(argument := arguments[position], str) and argument.startswith("--"):
            return [argument] if position < index and "=" not in argument else []
    return []


def _secrets_in(text: str) -> Iterator[str]:
    for groups in _KEY_FORMS.findall(text):
        yield "".join(groups)
    for *name, value in (*_ASSIGNMENT.findall(text), *_QUOTED_ASSIGNMENT.findall(text)):
        if _is_named("".join(name), value):
            yield value
    if re.fullmatch(r"[\w.-]+", text) and any(map(_looks_random, re.findall(r"[A-Za-z0-9]{24,}", text))):
        yield text


def _looks_random(word: str) -> bool:
    """A generated key changes case at about every other letter. Names do so less, and hashes have only one case."""
    runs = re.findall(r"[A-Z]+|[a-z]+|\d+", word)
    return word not in (word.lower(), word.upper()) and len(word) < 2.6 * len(runs)


def base_url(text: str, advice: str = "") -> str:
    """Validates a server's URL. No message repeats it, since it may hold a key."""
    try:
        url = HttpUrl(text)
    except ValueError:
        raise ValueError("this is not a server's URL. Write it as http://host:8000") from None
    if url.username or url.password or url.query or url.fragment:
        raise ValueError(f"a server's URL can't have a password or a query. {advice}".rstrip())
    return str(url).rstrip("/")


def uses_proxy(url: str) -> bool:
    """Returns whether the environment's proxy settings apply. A proxy can't reach this machine's own servers."""
    return urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")
