"""`forkwise grade`: tries a verifier on responses that a file already holds."""

import contextlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from forkwise.errors import UserError, suggest
from forkwise.runs.folder import replace_file
from forkwise.runs.layers import load_config
from forkwise.runs.records import json_line
from forkwise.scheduling import gather, run
from forkwise.tasks.base import Task
from forkwise.tasks.columns import choose_columns, column_names, make_problem, value_at
from forkwise.tasks.data import framed, read_train_rows
from forkwise.tasks.files import Row
from forkwise.tasks.grader import Grader
from forkwise.trajectories import Response, Verdict


@dataclass(frozen=True)
class Graded:
    origin: str
    verdict: Verdict


def grade(settings: Mapping[str, Any], response_column: str) -> list[Graded]:
    """A verdict for each row. A row that can't be used gets one with an error."""
    config = load_config(None, settings)
    data = config.data
    if config.out and any(Path(config.out).resolve() == Path(str(source)).resolve() for source in data.train):
        raise UserError(f"--out would overwrite the data in {config.out}.")
    config.task.check()
    grader = Grader(config.task, config.reward)
    rows = list(read_train_rows(data.train, data))
    if all(value_at(row.values, response_column) is None for row in rows):
        raise UserError(
            f"{rows[0].source} has no column '{response_column}'; name the responses with --response-column. "
            + suggest(response_column, column_names(rows))
        )
    columns = choose_columns(rows, config.task, data.named_columns, needs_prompt=False)

    async def judge(row: Row) -> Graded:
        text = value_at(row.values, response_column)
        try:
            problem = framed(make_problem(row.values, row.origin, columns, config.task), config.task, config.prompt.system)
        except ValueError as error:
            return Graded(row.origin, Verdict(correct=False, reward=None, error=str(error)))
        [verdict] = await grader.grade(problem, [Response("" if text is None else str(text))])
        return Graded(row.origin, verdict)

    with contextlib.closing(config.task):
        graded = run(gather(map(judge, rows)))
    if config.out:
        lines = (json_line({"origin": each.origin, **asdict(each.verdict)}) for each in graded)
        replace_file(Path(config.out), "".join(lines).encode())
    return graded
