"""Starts a job. The cheap checks run first, then torch is imported, and the weights load last."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from forkwise.core import distributed, terminal
from forkwise.core.allocator import small_kernel_caches
from forkwise.core.errors import UserError
from forkwise.core.files import json_line
from forkwise.core.pictures import without_pictures
from forkwise.core.types import Problem, Prompt, with_note
from forkwise.data.problem_sets import ProblemSet, load_train_and_eval
from forkwise.data.settings import MAX_PROMPT_CHARS
from forkwise.models.chat import ChatFormat, PromptLengths
from forkwise.models.location import check_exists
from forkwise.models.settings import PromptSettings
from forkwise.rewards.grader import Grader
from forkwise.rewards.mixed import grader_for, scorers_of
from forkwise.runs.config import Config
from forkwise.runs.folder import RunFolder
from forkwise.runs.migration import hold_out_as_0_2, rows_of_0_2
from forkwise.tasks.base import Task, opened
from forkwise.training.job import JobInputs, LoadedJob, model_settings
from forkwise.training.method import methods_of

logger = logging.getLogger(__name__)

_CHARACTERS_SHOWN = 400

_Check = Callable[[ProblemSet | None, ChatFormat], None]


@contextlib.contextmanager
def open_job(
    config: Config,
    run_folder: RunFolder | None = None,
    *,
    needs_train: bool = False,
    grades: bool = True,
    check: _Check | None = None,
) -> Iterator[LoadedJob]:
    """Yields a job with its model and sampler, and closes them afterwards. The options are those of `open_inputs`.

    A job that trains gives its folder, and is then fitted to the device.
    """
    with small_kernel_caches(), open_inputs(config, needs_train=needs_train, grades=grades, check=check) as inputs:
        if distributed.rank() == 0 and (problems := inputs.train or next(iter(inputs.evals), None)):
            _show_first(problems, inputs.chat, config.task)
        from forkwise.training.assembly import load_weights  # It imports torch.

        with load_weights(inputs, run_folder, grades=grades) as job:
            yield job


@contextlib.contextmanager
def open_inputs(
    config: Config, *, needs_train: bool = False, grades: bool = True, check: _Check | None = None
) -> Iterator[JobInputs]:
    """Yields a job's inputs, and closes its task afterwards.

    `grades` is whether the job will grade any response. `check` runs last, and may raise.
    """
    with opened(config.task):
        grader = grader_for(config.task, config.reward, functools.partial(Grader, needed=grades))
        train, evals = load_problems(config)
        if needs_train and train is None:
            raise UserError("There are no problems to work on. Name a file with --data.")
        samples_train = all(method.samples_online() or method.needs_verdicts() for method in methods_of(config))
        for problems in filter(None, [*evals, train if samples_train else None]):
            if column := problems.columns.get("text"):
                raise UserError(
                    f"{problems.name} has no prompt column, and only sft trains on plain text. "
                    f"If '{column}' holds prompts, set data.prompt_column={column}."
                )
        settings = model_settings(config)
        check_exists(settings)
        if grades:
            for scorer in scorers_of(config.task, config.reward):
                scorer.check()

        # It takes seconds, and a mistake in the settings, the data or a model's name shouldn't wait for that.
        with terminal.progress(lambda: "Loading PyTorch"):
            from forkwise.models.loading import load_chat

        chat = load_chat(settings, config.prompt)
        if grades:
            for method in methods_of(config):
                grader = method.grader(grader, chat)
        grader.chat = chat
        train, evals = without_overlong_prompts(train, evals, chat, config)
        if check:
            check(train, chat)
        yield JobInputs(config, chat, grader, train, evals)


def _show_first(problems: ProblemSet, chat: ChatFormat, task: Task) -> None:
    """No check finds every misread file, and one look at what the model is given finds most."""
    first = problems.problems[0]
    if task.writes_prompts:
        text = json_line(dict(first.columns)).strip()
    else:
        text = (first.solution or "") if first.is_plain_text else without_pictures(chat.render(first.prompt))
    if len(text) > 2 * _CHARACTERS_SHOWN:
        text = f"{text[:_CHARACTERS_SHOWN]}\n[...]\n{text[-_CHARACTERS_SHOWN:]}"
    terminal.say(f"{problems.name}: {problems.summary()}\n--- {first.origin}\n{text}")
    for name, reference in (("answer", first.answer), ("solution", None if first.is_plain_text else first.solution)):
        if reference is not None:
            terminal.say(f"--- {name}: {str(reference)[:_CHARACTERS_SHOWN]}")


def load_problems(config: Config) -> tuple[ProblemSet | None, list[ProblemSet]]:
    """Returns the training set, if there is one, and the evaluation sets. It needs no tokenizer."""
    instruction = "\n\n".join(filter(None, (method.instruction() for method in methods_of(config))))

    def finished(data: ProblemSet) -> ProblemSet:
        data = rows_of_0_2(data) if config.data.earlier_rows else data
        data = _without_overlong(data, _excess_characters, MAX_PROMPT_CHARS, config.prompt, "Remove the row")
        if not instruction:
            return data
        return data.mapped(lambda problem: replace(problem, prompt=with_note(problem.prompt, instruction)))

    split = hold_out_as_0_2 if config.data.earlier_rows else None
    train, evals = load_train_and_eval(config.task, config.data, config.prompt.system, split)
    return train and finished(train), [finished(each) for each in evals]


def without_overlong_prompts(
    train: ProblemSet | None, evals: Sequence[ProblemSet], chat: ChatFormat, config: Config
) -> tuple[ProblemSet | None, list[ProblemSet]]:
    """Applies `filter_overlong_prompts` to a job's sets, each with the length of its own responses."""
    if config.task.writes_prompts:
        return train, list(evals)
    eval_tokens = config.eval.sampling(config.sampling).max_tokens
    train = train and filter_overlong_prompts(train, chat, config.sampling.max_tokens)
    return train, [filter_overlong_prompts(each, chat, eval_tokens) for each in evals]


def filter_overlong_prompts(problems: ProblemSet, chat: ChatFormat, response_tokens: int) -> ProblemSet:
    """Returns the problems whose prompts fit. A longer one raises or is skipped, as `prompt.overlong` says."""
    limit, advice = chat.prompt_limit(response_tokens), "Raise prompt.max_tokens if the model allows"
    return _without_overlong(problems, PromptLengths(chat, limit).excess, limit, chat.settings, advice)


def _excess_characters(prompt: Prompt) -> str | None:
    length = len(prompt) if isinstance(prompt, str) else sum([len(message["content"]) for message in prompt])
    return f"{length:,} characters" if length > MAX_PROMPT_CHARS else None


def _without_overlong(
    data: ProblemSet, excess: Callable[[Prompt], str | None], limit: int, settings: PromptSettings, advice: str
) -> ProblemSet:
    kept: list[Problem] = []
    reasons = []
    with terminal.progress(lambda: f"Measuring the prompts of {data.name}: {len(kept):,} of {len(data.problems):,}"):
        for problem in data.problems:
            try:
                length = None if problem.is_plain_text else excess(problem.prompt)
            except UserError as error:
                raise UserError(f"{problem.origin}: {error}") from error
            if length is None:
                kept.append(problem)
                continue
            reasons.append(f"{problem.origin}: the prompt has {length}, over the limit of {limit:,}")
            if settings.overlong == "error":
                raise UserError(f"{reasons[0]}. {advice}, or set prompt.overlong=skip.")
    if not kept:
        raise UserError(f"Every prompt of {data.name} is too long. {reasons[0]}.")
    if reasons:
        logger.warning("Skipped %d overlong prompts of %s. %s.", len(reasons), data.name, reasons[0])
    return replace(data, problems=kept, skipped=[*data.skipped, *reasons])
