"""One HTML file that shows what a job did."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def write_report(runs: Sequence[Path], out: Path) -> None:
    pass


def write_groups(
    out: Path,
    title: str,
    records: Sequence[Mapping[str, Any]],
    tables: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
) -> None:
    pass
