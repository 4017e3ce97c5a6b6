"""A policy together with what trains it."""

from dataclasses import dataclass
from pathlib import Path

from forkwise.credit.base import Credit
from forkwise.learner.learner import Learner
from forkwise.models.language_model import LanguageModel
from forkwise.models.loading import export
from forkwise.models.settings import ModelSettings
from forkwise.samplers.policy import Policy


@dataclass(frozen=True)
class Trainee:
    settings: ModelSettings
    model: LanguageModel
    """The copy that samples."""
    policy: Policy
    credit: Credit
    learner: Learner

    def export(self, folder: Path) -> None:
        export(self.model, self.policy.chat, folder, merge_adapter=self.settings.merge_adapter)
