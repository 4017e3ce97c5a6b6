"""`forkwise preview` and `forkwise grade`: try a job's data and its verifier, with no weights."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from forkwise.core.chat_text import map_texts
from forkwise.core.errors import UserError, suggest
from forkwise.core.files import json_line, replace_file
from forkwise.core.pictures import without_pictures
from forkwise.core.scheduling import gather, run
from forkwise.core.types import UNGRADED, Response, Verdict
from forkwise.data.mixing import with_readers
from forkwise.data.problem_sets import ProblemSet, read_train_tables, with_instructions
from forkwise.data.rows import RowReader
from forkwise.data.tables import Row, Table, value_at
from forkwise.methods.registry import load_config
from forkwise.models.location import check_exists
from forkwise.rewards.grader import Grader
from forkwise.rewards.mixed import grader_for, scorers_of
from forkwise.runs.config import Config
from forkwise.tasks.base import opened
from forkwise.training.startup import filter_overlong_prompts, load_problems


@dataclass(frozen=True)
class Preview:
    problems: ProblemSet
    rows: Iterator[dict[str, Any]]
    """Each has `origin`, `prompt`, `answer` any `solution` or `completion`; with a model, `rendered` and `tokens`."""


def preview(settings: Mapping[str, Any]) -> Preview:
    """Returns the training problems as a run would read them."""
    config = load_config(None, settings)
    problems, _ = load_problems(config)
    if problems is None:
        raise UserError("Name a data file, or a task that makes its own problems.")
    chat = None
    if config.model and not config.task.writes_prompts:
        check_exists(config.model)
        from forkwise.models.loading import load_chat  # It imports torch.

        chat = load_chat(config.model, config.prompt)
        problems = filter_overlong_prompts(problems, chat, config.sampling.max_tokens)

    def rows(problems: ProblemSet) -> Iterator[dict[str, Any]]:
        for problem in problems.problems:
            row = {"origin": problem.origin, "prompt": problem.prompt, "answer": problem.answer}
            if config.task.writes_prompts:  # All that a program gets is its row.
                row["prompt"] = json_line(dict(problem.columns)).strip()
            if problem.solution:
                row["solution"] = problem.solution
            if problem.completion:
                row["completion"] = problem.completion
            if chat and not problem.is_plain_text:
                row |= {"rendered": chat.render(problem.prompt), "tokens": len(chat.encode(problem.prompt))}
            yield map_texts(without_pictures, row)

    return Preview(problems, rows(problems))


@dataclass(frozen=True)
class Graded:
    origin: str
    verdict: Verdict
    missing: Mapping[str, int] = field(default_factory=dict)
    """The row's share of the counts `missing/TERM` and `failed/TERM`."""


def grade(settings: Mapping[str, Any], response_column: str) -> list[Graded]:
    """Returns a verdict for each row. An unusable row gets a verdict with an `error`."""
    config = load_config(None, settings)
    if config.blocks:
        raise UserError("Blocks are split on sampled token ids, which a file lacks. Test them with `forkwise eval`.")
    grader = grader_for(config.task, config.reward, Grader)
    files = [table for _, table in read_train_tables(config.data.train, config.data)]
    if config.out and any(Path(config.out).resolve() == Path(table.source).resolve() for table in files):
        raise UserError(f"--out would overwrite the data in {config.out}.")
    if config.out and not _may_replace(Path(config.out)):
        raise UserError(f"{config.out} exists, and is not an output of grade. Name a new file.")
    with opened(config.task):
        for scorer in scorers_of(config.task, config.reward):
            scorer.check()
            scorer.start(config.model, config.prompt)
        graded = [each for table in files for each in run(_grade_file(table, response_column, grader, config))]
    if config.out:
        lines = (json_line({"origin": each.origin, **asdict(each.verdict)}) for each in graded)
        replace_file(Path(config.out), "".join(lines).encode())
    return graded


def _may_replace(file: Path) -> bool:
    """Returns whether the file is missing, is empty, or holds earlier verdicts."""
    try:
        with file.open("rb") as lines:
            first = lines.readline(2**24)
        return not first or {"origin", "correct"} <= json.loads(first).keys() <= {"origin", *asdict(UNGRADED)}
    except FileNotFoundError:
        return True
    except (OSError, ValueError, AttributeError):
        return False


async def _grade_file(rows: Table, response_column: str, grader: Grader, config: Config) -> list[Graded]:
    if all(value_at(row.values, response_column) is None for row in rows):
        raise UserError(
            f"{rows.source} has no column '{response_column}'; name the responses with --response-column. "
            + suggest(response_column, rows.names)
        )

    async def judge(row: Row, reader: RowReader) -> Graded:
        try:
            problem = reader.problem(row.values, row.origin)
        except ValueError as error:
            return Graded(row.origin, Verdict(correct=False, reward=None, error=str(error)))
        text = value_at(row.values, response_column)
        response = Response("" if text is None else str(text))
        [verdict] = await grader.grade(with_instructions(problem, config.task, config.prompt.system), [response])
        return Graded(row.origin, verdict, grader.missing.count([verdict]))

    return await gather(judge(*each) for each in with_readers(rows, config.task, config.data, needs_prompt=False))
