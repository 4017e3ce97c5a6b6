"""Shared code for belief-shift signals (arXiv 2609.11061). A belief is the answer that the model would give now."""

import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field

from forkwise.models.chat import ChatFormat
from forkwise.models.tree import shared_length
from forkwise.settings import Settings
from forkwise.signals.base import Scores, Signal
from forkwise.tasks.base import Task
from forkwise.trajectories import Floats, Indices, Rollout, Tokens


class Interruption(NamedTuple):
    context: Tokens
    """The tokens before the model's answer. They end with as much of the suffix as merges with no answer."""
    rest: str
    """The suffix's other text, with which an answer's first token starts."""
    answers: list[Tokens]
    """For each answer that was given, its tokens after the context."""


class BeliefShift(Signal, Settings):
    """Interrupts a response at each position, and prompts the model for its final answer."""

    prefers_lines: ClassVar[bool] = True

    suffix: str | None = Field(None, min_length=1)
    """The text that is appended to prompt for the final answer. By default, the task's."""

    def suited_to(self, task: Task) -> Self:
        return self.model_copy(update={"suffix": self.suffix or task.probe_suffix})

    def interrupted(
        self, root: Rollout, positions: Indices, chat: ChatFormat, answers: Sequence[str], room: int
    ) -> list[Interruption]:
        """Interrupts the root at each position. It stops once `room` more tokens wouldn't fit."""
        text = self.suffix or Task.probe_suffix
        in_line, on_new_line = (_split(each, answers, chat) for each in (text, text.removeprefix("\n")))

        def interrupt(at: int) -> Interruption:
            suffix = on_new_line if "\n" in chat.decode([root.tokens[at - 1]]) else in_line
            return suffix._replace(context=root.prompt_tokens + root.tokens[:at] + suffix.context)

        return list(
            itertools.takewhile(lambda each: len(each.context) + room <= chat.context, map(interrupt, positions))
        )


def _split(suffix: str, answers: Sequence[str], chat: ChatFormat) -> Interruption:
    """Tokenises the suffix and each answer together, since a token such as " -" may hold a part of both."""
    alone, together = chat.tokenize(suffix), [chat.tokenize(suffix + answer) for answer in answers]
    kept = min(shared_length(alone, each) for each in together)
    rest = chat.decode(alone).removeprefix(chat.decode(alone[:kept]))
    return Interruption(alone[:kept], rest, [each[kept:] for each in together])


def shifts(beliefs: Sequence[Floats], distance: Callable[[Floats, Floats], float], positions: Indices) -> Scores:
    """Scores each position by the belief's change up to the next, so that a fork resamples the step that caused it."""
    values = np.full(len(positions), np.nan)
    values[: len(beliefs[1:])] = list(itertools.starmap(distance, itertools.pairwise(beliefs)))
    return Scores(values)
