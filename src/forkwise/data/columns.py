"""Chooses the columns that hold a table's prompts, answers and solutions."""

from collections.abc import Mapping, Sequence

from forkwise.data.messages import as_prompt, last_assistant_text
from forkwise.data.settings import DataSettings
from forkwise.data.tables import Table
from forkwise.errors import UserError
from forkwise.tasks.base import Task
from forkwise.tasks.choice import ChoiceTask

CONVERSATIONS = ("messages", "conversations")
"""Columns that hold whole conversations, by the convention of data for supervised training."""

_OTHER_PROMPTS = ("query", "instruction", "input", "conversations", "question.stem", "question_stem")
_STEMS = ("ctx", "goal", "sentence")
"""These are prompts only beside options."""


def choose_columns(
    table: Table, task: Task, data: DataSettings, *, has_options: bool, needs_prompt: bool
) -> dict[str, str]:
    """Returns the column for each role: the one that the user named, or else the first usual one that has values."""
    prompts = [*task.prompt_columns, *_OTHER_PROMPTS, *(_STEMS if has_options else ())]
    usual = {
        "prompt": [name for name in prompts if not _holds_tables(table, name)] if not data.prompt_template else [],
        "answer": [*task.answer_columns, *(ChoiceTask.answer_columns if has_options else ())],
        "solution": task.solution_columns,
    }
    named = {"prompt": data.prompt_column, "answer": data.answer_column, "solution": data.solution_column}
    candidates = {role: [name] if (name := named[role]) else usual[role] for role in usual}
    chosen = {role: name for role in usual if (name := table.first_filled(candidates[role]))}
    if not data.answer_column and chosen.get("answer") == "answer" and _is_worked_out(table, "answer"):
        chosen = {"solution": "answer"} | chosen | {"answer": "final_answer"}
    has_solutions = "solution" in chosen or _ends_in_responses(table, chosen.get("prompt"))
    needed = {
        "prompt": needs_prompt and task.needs_prompt and not data.prompt_template,
        "answer": task.needs_answer and not has_solutions,
    }
    for role in usual:
        if role not in chosen and (named[role] or needed.get(role)):
            raise UserError(_no_column(table, role, candidates[role]))
    return chosen


def _first_value(table: Table, column: str | None) -> object:
    get = table.getter(column)
    return next((value for values in table.sample() if (value := get(values)) is not None), None)


def _holds_tables(table: Table, column: str) -> bool:
    return isinstance(_first_value(table, column), Mapping)


def _is_worked_out(table: Table, column: str) -> bool:
    """Returns whether a column has prose that marks no result, while `final_answer` has the result."""
    value = _first_value(table, column)
    is_prose = isinstance(value, str) and len(value.split()) > 5 and not ("####" in value or "\\boxed" in value)
    return is_prose and bool(table.first_filled(["final_answer"]))


def _ends_in_responses(table: Table, column: str | None) -> bool:
    try:
        return last_assistant_text(as_prompt(_first_value(table, column))) is not None
    except ValueError:
        return False


def _no_column(table: Table, role: str, candidates: Sequence[str]) -> str:
    is_spreadsheet = table.source.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    tried = " or ".join(map(repr, dict.fromkeys(candidates)))
    return (
        f"{table.source} has no {role} column: found no values under {tried}. "
        f"Its columns are: {table.listed_names()}. Name the right one with data.{role}_column"
        + (", or build the prompt from several with data.prompt_template." if role == "prompt" else ".")
        + (" The header must be the first row, with no title above it." if is_spreadsheet else "")
    )
