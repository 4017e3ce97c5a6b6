"""Loads a job's data, grader, model and sampler. The cheap checks run first, and the weights load last."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from forkwise import terminal
from forkwise.config.schema import Config
from forkwise.data.problem_sets import ProblemSet
from forkwise.errors import UserError
from forkwise.models.chat import ChatFormat
from forkwise.models.language_model import LanguageModel
from forkwise.models.loading import describe, load_chat, load_model
from forkwise.models.settings import ModelSettings
from forkwise.rewards.grader import Grader
from forkwise.samplers.policy import Policy
from forkwise.tasks.base import opened
from forkwise.trainer.method import methods_of
from forkwise.trainer.problems import filter_overlong_prompts, load_problems
from forkwise.trainer.sampling import choose_sampler
from forkwise.trainer.saved_model import is_checkpoint


@dataclass(frozen=True)
class Resources:
    config: Config
    model: LanguageModel
    policy: Policy
    grader: Grader
    train: ProblemSet | None
    evals: list[ProblemSet]


class JobInputs(NamedTuple):
    """All that a job loads before its weights."""

    chat: ChatFormat
    grader: Grader
    train: ProblemSet | None
    evals: list[ProblemSet]


@contextlib.contextmanager
def open_inputs(
    config: Config,
    *,
    problems: tuple[ProblemSet | None, list[ProblemSet]] | None = None,
    needs_train: bool = False,
    grades: bool = True,
    check: Callable[[ProblemSet | None, ChatFormat], None] | None = None,
) -> Iterator[JobInputs]:
    """Yields a job's inputs, and closes its task afterwards.

    `grades` is whether the job will grade any response. `check` runs last, and may raise.
    `problems` is the result of `load_problems`, if the caller has it already.
    """
    settings = model_settings(config)
    with opened(config.task):
        grader = Grader(config.task, config.reward, needed=grades)
        for scorer in config.reward.scorers if grades else ():
            scorer.check()
        train, evals = problems or load_problems(config)
        if needs_train and train is None:
            raise UserError("There are no problems to work on. Name a file with --data.")
        chat = load_chat(settings, config.prompt)
        for method in methods_of(config) if grades else ():
            grader = method.grader(grader, chat)
        grader.chat = chat
        train = train and filter_overlong_prompts(train, chat, config.sampling.max_tokens)
        evals = [
            filter_overlong_prompts(each, chat, config.eval.sampling(config.sampling).max_tokens) for each in evals
        ]
        if check:
            check(train, chat)
        yield JobInputs(chat, grader, train, evals)


@contextlib.contextmanager
def open_resources(config: Config, **options: Any) -> Iterator[Resources]:
    """Yields a job's resources, and closes them afterwards. It takes the options of `open_inputs`."""
    with open_inputs(config, **options) as (chat, grader, train, evals), contextlib.ExitStack() as stack:
        settings = model_settings(config)
        for scorer in config.reward.scorers if options.get("grades", True) else ():
            scorer.start(settings, config.prompt)
        open_sampler = stack.enter_context(choose_sampler(config, settings, chat))
        with terminal.progress(lambda: f"Loading {settings.name}"):
            model = load_model(settings, config.seed)
        sampler = stack.enter_context(contextlib.closing(open_sampler(model)))
        terminal.say(describe(model))
        yield Resources(config, model, Policy(sampler, chat, config.sampling, config.seed), grader, train, evals)


def model_settings(config: Config) -> ModelSettings:
    if config.model is None:
        raise UserError("Name a model with --model.")
    if is_checkpoint(Path(name := config.model.name).expanduser()):
        raise UserError(f"{name} is a checkpoint. Make a model of it first: forkwise export {name} --out FOLDER")
    return config.model
