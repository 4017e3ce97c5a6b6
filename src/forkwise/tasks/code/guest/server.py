"""Answers the judge's calls, from inside the program's process."""

from __future__ import annotations

import posix
import sys

from . import script, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def main(sources: list[str], link: int) -> None:
    names = script.load("program", sources)
    objects: list[Any] = []
    handles: dict[int, int] = {}

    def to_handle(value: Any) -> int:
        if id(value) not in handles:
            handles[id(value)] = len(objects)
            objects.append(value)
        return handles[id(value)]

    def look_up(name: str) -> Any:
        if name not in names:
            raise NameError(f"the program does not define '{name}'")
        return names[name]

    def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs), [*args, *kwargs.values()]

    def getitem(container: Any, key: Any) -> Any:
        return container[key]

    operations: dict[str, Callable[..., Any]] = {
        operation.__name__: operation for operation in (look_up, call, getattr, setattr, getitem, iter, next, len, bool)
    }
    with open(link, "rb") as requests, open(link, "wb", closefd=False) as replies:
        for line in requests:
            operation, *arguments = wire.decode(line, objects.__getitem__)
            try:
                reply = wire.encode([None, operations[operation](*arguments)], to_handle)
            except Exception as error:
                standard = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                reply = wire.encode([standard.__name__, str(error)], to_handle)
            sys.stdout.flush()
            replies.write(reply)
            replies.flush()
    posix._exit(0)
