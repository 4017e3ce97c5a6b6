"""A job's problems, as its model will see them."""

import logging
from dataclasses import replace

from forkwise.errors import UserError
from forkwise.models.chat import ChatFormat
from forkwise.runs.config import Config
from forkwise.tasks.data import ProblemSet, load_train_and_eval
from forkwise.trajectories import with_note

logger = logging.getLogger(__name__)


def load_problems(config: Config) -> tuple[ProblemSet | None, list[ProblemSet]]:
    """The training set, if there is one, and the evaluation sets."""
    train, evals = load_train_and_eval(config.task, config.data, config.prompt.system)
    instruction = config.blocks.instruction if config.blocks else ""
    return train and _instructed(train, instruction), [_instructed(each, instruction) for each in evals]


def fitting(problems: ProblemSet, chat: ChatFormat, response_tokens: int) -> ProblemSet:
    """The problems whose prompts are within the limit. The others are an error, or are skipped aloud."""
    limit = chat.prompt_limit(response_tokens)
    kept, reasons = [], []
    for problem in problems.problems:
        if (length := len(chat.encode(problem.prompt))) <= limit:
            kept.append(problem)
            continue
        reasons.append(f"{problem.origin}: the prompt has {length:,} tokens, over the limit of {limit:,}")
        if chat.settings.overlong == "error":
            raise UserError(f"{reasons[0]}. Raise prompt.max_tokens if the model allows, or set prompt.overlong=skip.")
    if not kept:
        raise UserError(f"Every prompt of {problems.name} is too long. {reasons[0]}.")
    if reasons:
        logger.warning("Skipped %d overlong prompts of %s. %s.", len(reasons), problems.name, reasons[0])
    return replace(problems, problems=kept, skipped=[*problems.skipped, *reasons])


def check_solutions_for_hints(data: ProblemSet) -> None:
    column = data.columns.get("solution", "solution")
    missing = [problem.origin for problem in data.problems if not problem.solution]
    if len(missing) == len(data.problems):
        raise UserError(
            f"Hints are written from reference solutions, and {data.name} has no text under '{column}'. "
            "Add that column, or name another with data.solution_column."
        )
    if missing:
        logger.warning("%d rows have no '%s' and get no hints, the first at %s.", len(missing), column, missing[0])


def _instructed(data: ProblemSet, instruction: str) -> ProblemSet:
    if not instruction:
        return data
    return replace(data, problems=[replace(each, prompt=with_note(each.prompt, instruction)) for each in data.problems])
