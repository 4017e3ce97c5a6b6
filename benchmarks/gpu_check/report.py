"""Prints results as they come, and then as a Markdown table. A section that crashes or hangs hides no other."""

import faulthandler
import multiprocessing
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

_TIMEOUT_SECONDS = 900


class Row(NamedTuple):
    name: str
    figure: str
    verdict: str = ""

    @classmethod
    def check(cls, name, passed, figure):
        return cls(name, figure, "ok" if passed else "FAILED")

    @classmethod
    def within(cls, name, value, limit):
        return cls.check(name, value <= limit, f"{value:.1e}, at most {limit:.1e}")

    @classmethod
    def target(cls, name, value, goal):
        """A figure that should reach a goal, if there is one. Missing it is no failure."""
        figure = f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
        if goal is None:
            return cls(name, figure)
        return cls(name, f"{figure}, for a target of {goal:,} on an H100", "met" if value >= goal else "missed")

    @classmethod
    def skipped(cls, reason):
        return cls("", reason, "skipped")

    def of(self, subject):
        return self._replace(name=f"{subject}: {self.name}")


class Report:
    def __init__(self, machine):
        """`machine` has the facts that head the table, by name."""
        self._machine, self.rows = machine, []

    @property
    def failures(self):
        return [(section, row) for section, row in self.rows if row.verdict in ("FAILED", "CRASHED")]

    def run(self, section, rows):
        """Records the rows of a generator that does the section's work."""
        print(f"\n{section}", flush=True)
        started = time.perf_counter()
        try:
            for row in rows:
                self._add(section, row)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            cause = str(error).strip().partition("\n")[0]
            self._add(section, Row("", f"{type(error).__name__}: {cause:.200}", "CRASHED"))
        self._add(section, Row("the section took", f"{time.perf_counter() - started:.0f} s"))

    def table(self):
        lines = [("Section", "Check", "Result", "Figure"), ("---",) * 4]
        lines += [("machine", name, "", value) for name, value in self._machine.items()]
        lines += [(section, row.name, row.verdict, row.figure) for section, row in self.rows]
        return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)

    def _add(self, section, row):
        self.rows.append((section, row))
        print(f"  {row.verdict:8}{': '.join(filter(None, (row.name, row.figure)))}", flush=True)


def _cell(text):
    return " ".join(text.split()).replace("|", r"\|")


def in_subprocess(function, *arguments):
    """Calls a function in a new process, which contains any CUDA error and frees all its GPU memory on exit."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_if_stuck) as process:
        return process.submit(function, *arguments).result()


def _exit_if_stuck():
    faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)
