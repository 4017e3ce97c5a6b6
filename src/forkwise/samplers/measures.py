"""What can be read from a model's states. Shapes: N tokens, L layers, E hidden size."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from torch import Tensor

    from forkwise.models.language_model import LanguageModel


@dataclass(frozen=True)
class Measure(ABC):
    """Readings with equal measures are computed together."""

    all_layers: ClassVar[bool] = False
    """Whether it takes the state after each layer, [N, L, E], and not just the final one, [N, E]."""

    @abstractmethod
    def __call__(self, model: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
        """[N, ...], from the states that predict the targets [N]."""


@dataclass(frozen=True)
class LogProbs(Measure):
    temperature: float = 1.0

    def __call__(self, model: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
        return model.distributions(hidden, self.temperature).gather(-1, targets[:, None])[:, 0]


@dataclass(frozen=True)
class Entropies(Measure):
    temperature: float = 1.0

    def __call__(self, model: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
        from forkwise.models.language_model import entropy

        return entropy(model.distributions(hidden, self.temperature))


@dataclass(frozen=True)
class TopTokens(Measure):
    """[N, 2, k]: the ids of the k likeliest tokens, best first, and their log-probabilities at temperature 1."""

    k: int = 20

    def __call__(self, model: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
        import torch

        logprobs, ids = model.distributions(hidden).topk(self.k)
        return torch.stack([ids.to(logprobs.dtype), logprobs], dim=1)  # fp32 is exact for ids below 2 ** 24.
