"""Runs the model's program. Nothing in this process is trusted, and it holds nothing secret."""

from __future__ import annotations

import builtins
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def load(name: str, sources: list[str]) -> dict[str, Any]:
    """Runs the sources as one module, and returns its names."""
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # They come from `site`, which is not loaded.
    sys.argv = ["program.py"]
    module = sys.modules[name] = type(sys)(name)
    for source in sources:
        exec(compile(source, "program.py", "exec", dont_inherit=True), vars(module))
    return vars(module)


def main(program: str) -> None:
    load("__main__", [program])
