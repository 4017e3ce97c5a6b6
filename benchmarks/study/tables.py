"""Records the study's outcomes in results.json, and writes their tables into docs/study.md.

python -m benchmarks.study.tables runs/study
"""

import json
import re
import sys
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.study.beds.base import Gate
from forkwise.analysis.comparison import Comparison
from forkwise.report.comparison import comparison_tables

METHODS = ("hdl", "belief-shift", "bae", "hill", "gist")
RESULTS, PAGE = Path(__file__).with_name("results.json"), Path(__file__).parents[2] / "docs/study.md"


def markdown(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def gate_row(gate):
    limits = [f"{word} {limit:g}" for word, limit in (("at least", gate.low), ("at most", gate.high)) if limit]
    return {"gate": gate.name, "needs": " and ".join(limits), "measured": f"{round(gate.value, 2):g}"}


def section(result):
    (title, arms), (_, differences), _ = comparison_tables(TypeAdapter(Comparison).validate_python(result)).items()
    differences = [row for row in differences if row["seconds"]]  # There is no ratio if both arms missed the target.
    gates = [gate_row(Gate(**gate)) for gate in result["gates"]]
    return f"{markdown(gates)}\n{title}:\n\n{markdown(arms)}\n{markdown(differences)}"


def page():
    """Returns the page, with each method's tables between its two markers."""
    text = PAGE.read_text("utf-8")
    for method, result in json.loads(RESULTS.read_text()).items():
        before, _, after = re.split(f"<!-- /?{method} -->\n", text)
        text = f"{before}<!-- {method} -->\n{section(result)}<!-- /{method} -->\n{after}"
    return text


def record(folder):
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for method in METHODS:
        if (outcome := folder / method / "comparison.json").exists():
            gates = json.loads((folder / "starts" / f"{method}.json").read_text())
            results[method] = json.loads(outcome.read_text(), parse_float=lambda text: float(f"{float(text):.5g}"))
            results[method]["gates"] = gates
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
    PAGE.write_text(page(), "utf-8")
