"""What every job with a model starts from. The cheap checks come first, and the weights last."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from forkwise.errors import UserError
from forkwise.models.chat import ChatFormat
from forkwise.models.language_model import LanguageModel
from forkwise.models.loading import load_chat, load_model
from forkwise.models.settings import ModelSettings
from forkwise.runs.config import Config
from forkwise.runs.sampling import check_servers, open_sampler
from forkwise.samplers.policy import Policy
from forkwise.tasks.data import ProblemSet, load_train_and_eval
from forkwise.tasks.grader import Grader

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bench:
    config: Config
    model: LanguageModel
    policy: Policy
    grader: Grader
    train: ProblemSet | None
    evals: list[ProblemSet]


@contextlib.contextmanager
def open_bench(config: Config, *, needs_train: bool = False) -> Iterator[Bench]:
    with contextlib.closing(config.task):
        settings = model_settings(config)
        config.task.check()
        grader = Grader(config.task, config.reward)
        train, evals = load_train_and_eval(config.task, config.data, config.prompt.system)
        if needs_train and train is None:
            raise UserError("There are no problems to work on. Name a file with --data.")
        chat = load_chat(settings, config.prompt)
        train = train and fitting(train, chat, config.sampling.max_tokens)
        evals = [fitting(each, chat, config.eval.sampling(config.sampling).max_tokens) for each in evals]
        check_servers(config, chat)
        model = load_model(settings, config.seed)
        with contextlib.closing(open_sampler(config, model, chat)) as sampler:
            yield Bench(config, model, Policy(sampler, chat, config.sampling, config.seed), grader, train, evals)


def model_settings(config: Config) -> ModelSettings:
    if config.model is None:
        raise UserError("Name a model with --model.")
    return config.model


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
