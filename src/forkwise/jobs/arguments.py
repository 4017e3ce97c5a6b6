"""The types of the arguments that `train`, `evaluate` and `select` share."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from forkwise.rewards.functions import Reward
from forkwise.tasks.base import Task

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

PathLike: TypeAlias = str | os.PathLike[str]
Table: TypeAlias = Mapping[str, Any]
"""A table of the config, with the keys in docs/settings.md."""

ModelArgument: TypeAlias = Union[PathLike, Table, "PreTrainedModel", "PeftModel"]
TokenizerArgument: TypeAlias = Union[PathLike, "PreTrainedTokenizerBase"]
TaskArgument: TypeAlias = str | Table | Task
_Source: TypeAlias = Union[PathLike, Sequence[Mapping[str, Any]], "Dataset", "DatasetDict"]
DataArgument: TypeAlias = _Source | Sequence[_Source] | Table
_Reward: TypeAlias = str | Callable[..., Any] | Reward | Table | PathLike
RewardArgument: TypeAlias = _Reward | Sequence[_Reward]
