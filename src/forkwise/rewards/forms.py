"""The calling conventions of forkwise, TRL and verl: how to tell them apart, and TRL's hooks."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

Form = Literal["forkwise", "trl", "verl"]


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def form_of(function: Callable[..., Any]) -> Form:
    signature = inspect.signature(function)
    names = list(signature.parameters)
    if {"completions", "completion_ids", "prompts", "environments"}.intersection(names):
        return "trl"
    if {"solution_str", "solution_strs"}.intersection(names):
        return "verl"
    # Check the second name: `f(text, answer)` would compare a Response with a Problem, and always score 0.
    if len(names) >= 2 and "problem".startswith(names[1].lstrip("_")):
        return "forkwise"
    raise ValueError(
        f"can't tell how to call {name_of(function)}{signature}. A reward takes (response, problem), TRL's "
        "(completions, **kwargs) or verl's (data_source, solution_str, ground_truth, extra_info); "
        "or set its form to 'forkwise', 'trl' or 'verl'"
    )


def trainer_state(step: int, max_steps: int) -> Any:
    """Returns TRL's `trainer_state`. Call it off the event loop: the import takes seconds, while deadlines run."""
    from transformers import TrainerState

    return TrainerState(global_step=step, max_steps=max_steps)


class TrlLog:
    """Collects what one call of a TRL function gives to `log_extra` and `log_metric`, for each completion."""

    def __init__(self, completions: int) -> None:
        self.extras: list[dict[str, Any]] = [{} for _ in range(completions)]

    def extra(self, column: str, values: Sequence[Any]) -> None:
        for extras, value in zip(self.extras, values, strict=False):
            extras[column] = value

    def metric(self, name: str, value: float) -> None:
        self.extra(name, [value] * len(self.extras))
