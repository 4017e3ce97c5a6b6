"""Records the study's outcomes in results.json, and writes their tables into docs/study.md.

python -m benchmarks.study.tables runs/study
"""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.study.beds.base import Gate
from forkwise.analysis.comparison import Comparison, comparison_tables

METHODS = ("hdl", "belief-shift", "bae", "hill", "gist", "distill")
EXPERIMENTS = (*METHODS, "belief-shift-steps")
RESULTS, PAGE = Path(__file__).with_name("results.json"), Path(__file__).parents[2] / "docs/study.md"


def markdown(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def gate_row(gate):
    limits = [f"{word} {limit:g}" for word, limit in (("at least", gate.low), ("at most", gate.high)) if limit]
    return {"gate": gate.name, "needs": " and ".join(limits), "measured": f"{round(gate.value, 2):g}"}


def section(result):
    """Shows the costs to the target if runs stopped there, and otherwise only the final figures."""
    comparison = TypeAdapter(Comparison).validate_python(result)
    goal = f"to {comparison.target:.1%}" if comparison.target else ""
    if comparison.arms[0].final:
        arms = [replace(each, reached=None, to_target={}) for each in comparison.arms]
        differences = [replace(each, ratios={}) for each in comparison.differences]
        comparison, goal = replace(comparison, arms=arms, differences=differences), "to the end of the run"
    arms, differences, _ = comparison_tables(comparison).values()
    differences = [row for row in differences if any(list(row.values())[2:])]  # Both arms may have missed the target.
    gates = [gate_row(Gate(**gate)) for gate in result["gates"]]
    title = f"Means of {comparison.seeds} seeds, from {comparison.start:.1%} {goal}:\n"
    return "\n".join([*([markdown(gates)] if gates else []), title, markdown(arms), markdown(differences)])


def page():
    """Returns the page, with each experiment's tables between its two markers."""
    text = PAGE.read_text("utf-8")
    for name, result in json.loads(RESULTS.read_text()).items():
        before, _, after = re.split(f"<!-- /?{name} -->\n", text)
        text = f"{before}<!-- {name} -->\n{section(result)}<!-- /{name} -->\n{after}"
    return text


def record(folder):
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in EXPERIMENTS:
        if (outcome := folder / name / "comparison.json").exists():
            results[name] = json.loads(outcome.read_text(), parse_float=lambda text: float(f"{float(text):.5g}"))
            gates = folder / "starts" / f"{name}.json"
            results[name]["gates"] = json.loads(gates.read_text()) if name in METHODS else []
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
    PAGE.write_text(page(), "utf-8")
