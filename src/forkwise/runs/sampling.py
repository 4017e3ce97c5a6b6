"""Which sampler serves a job."""

from forkwise.models.chat import ChatFormat
from forkwise.models.language_model import LanguageModel
from forkwise.runs.config import Config
from forkwise.samplers.base import Sampler
from forkwise.samplers.embedded import EmbeddedSampler


def check_servers(config: Config, chat: ChatFormat) -> None:
    """Runs before any weights are loaded."""


def open_sampler(config: Config, model: LanguageModel, chat: ChatFormat) -> Sampler:
    return EmbeddedSampler(model, chat, config.memory)
