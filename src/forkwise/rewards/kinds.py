"""The kinds of entry in `reward.functions`, and how to tell them apart."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from forkwise.rewards.calling import CallPolicy
from forkwise.rewards.functions import Reward
from forkwise.rewards.judge import RubricJudge
from forkwise.rewards.reward_model import RewardModel, names_a_model

MAY_CHANGE = frozenset({*CallPolicy.model_fields, "url", "api_key_env", "device", "batch_tokens"})
"""An entry's keys that say where and how it is called. They don't change what its score means."""
_KINDS: dict[str, type[CallPolicy]] = {"a function": Reward, "a reward model": RewardModel, "a judge": RubricJudge}


def _kind_of(entry: Any) -> str:
    """A table is of the kind that knows most of its keys, so that a misspelt one gets a fitting message."""
    if isinstance(entry, Mapping):
        return max(_KINDS, key=lambda name: len(entry.keys() & _KINDS[name].model_fields.keys()))
    built = (name for name, kind in _KINDS.items() if isinstance(entry, kind))
    return next(built, "a reward model" if names_a_model(entry) else "a function")


Entry = Annotated[
    Annotated[Reward, Tag("a function")]
    | Annotated[RewardModel, Tag("a reward model")]
    | Annotated[RubricJudge, Tag("a judge")],
    Discriminator(_kind_of),
]
