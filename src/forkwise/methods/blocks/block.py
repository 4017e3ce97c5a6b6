"""`Block`, which declares a section of a response, and `Part`, which its reward function receives."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from forkwise.settings import Function, Settings
from forkwise.trajectories import Verdict

Baseline = Literal["none", "batch", "group", "ocb", "ocb-loo", "monte-carlo"]


class Block(Settings):
    """A contiguous span of a response's tokens that has its own reward."""

    name: Annotated[str, Field(min_length=1)]
    """The block's name in the logs, and in `part.earlier` for later blocks."""
    end: Annotated[str, Field(min_length=1)] | None = None
    """The text that ends the block. The last block runs to the end of the response, so it needs none."""
    reward: Function | None = None
    """A function of (part, problem). Without one, the block gets the task's reward for its own text."""
    verify: bool = False
    """Runs the task's verifier on the block even though it has a `reward` function, which can read `part.verdict`."""
    pattern: re.Pattern[str] | None = None
    """A regular expression that must occur in the block's text for it to be well formed."""
    worst: float = 0.0
    """The reward of a block that lacks its `end` or its `pattern`. Its `reward` function is then not called."""
    outcome: Function | None = None
    """A function of (part, reward) that later baselines are conditioned on. By default: correct, or reward > 0."""
    weight: NonNegativeFloat = 1.0
    """The weight of the block's mean loss."""
    baseline: Baseline | None = None
    """Replaces `blocks.baseline` for this block. The first block's baseline is the credit rule's."""

    @property
    def verified(self) -> bool:
        return self.verify or self.reward is None


@dataclass(frozen=True)
class Part:
    """The text and verdict of one block in one response."""

    text: str
    """The text after the previous block's end marker, up to and including this block's."""
    well_formed: bool
    verdict: Verdict | None
    """The task's verdict on the text, if the block is verified."""
    earlier: Mapping[str, "Part"]
    """The earlier parts of the same response, by block name."""
    reward: float | None = None
    """`reward` and `outcome` are only set on the parts in `earlier`."""
    outcome: Hashable = None
