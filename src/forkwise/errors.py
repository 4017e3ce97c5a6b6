"""The one exception that users are meant to see."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a job's input. Its message names the cause, and needs no traceback."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    names = list(valid)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def check_format(subject: object, version: int, latest: int) -> int:
    """Refuses what a later forkwise stored."""
    if version > latest:
        raise UserError(f"{subject} has format {version}, and this forkwise reads {latest}. Upgrade it.")
    return version
