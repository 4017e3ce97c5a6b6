"""Files that a job writes at its end."""

from pathlib import Path

from forkwise.errors import UserError
from forkwise.runs.folder import writing


def new_file(path: Path) -> Path:
    """Checks, before any work is done, that a file can be written and would replace nothing."""
    if path.exists():
        raise UserError(f"{path} exists already. Name a new file.")
    with writing(path):
        path.touch()
        path.unlink()
    return path
