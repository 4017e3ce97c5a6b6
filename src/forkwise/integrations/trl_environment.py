"""Runs one episode's tools and environment as TRL's GRPOTrainer does."""

import copy
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from forkwise.errors import UserError
from forkwise.integrations.content import as_text
from forkwise.references import name_of
from forkwise.tasks.agents.environment import Step
from forkwise.tasks.agents.tools import Toolbox, trl_content
from forkwise.trajectories import Problem
from forkwise.user_code import Blame


class Pool:
    """One factory's instances. They are built once and reset often, as in TRL, since one may hold a connection."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self.probe = self._build()
        """An instance to read the tools from. It plays too."""
        self._idle = deque([self.probe])

    def lend(self, borrower: object) -> Any:
        """Returns an instance, which is taken back only when `borrower` is freed: rewards read it after its episode."""
        instance = self._idle.popleft() if self._idle else self._build()
        weakref.finalize(borrower, self._idle.append, instance)
        return instance

    def _build(self) -> Any:
        with Blame(f"The environment factory {name_of(self._factory)}").watched():
            instance = self._factory()
        if not callable(getattr(instance, "reset", None)):
            raise UserError(f"{name_of(self._factory)} made {instance!r:.80}, which has no reset method.")
        return instance


def tools_of(instance: Any) -> dict[str, Callable[..., Any]]:
    """Returns the methods that the model may call. They are listed on the class, so that no property runs."""
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_"))
    return {name: getattr(instance, name) for name in names if name not in ("reset", "get_reward")}


@dataclass
class TrlEnvironment(Toolbox):
    pools: Mapping[str | None, Pool]
    """By the value of a row's `environment` column, or under None if every row has the same."""
    max_iterations: int | None
    replayable: bool = True
    instance: Any = None
    """The user's object."""
    iterations: int = 0

    def reset(self, problem: Problem) -> Any:
        if not self.pools:
            return None
        row = copy.deepcopy(dict(problem.columns))  # An environment may keep a cell as its state, and change it.
        self.instance = self.pools[None if None in self.pools else row.pop("environment")].lend(self)
        self.tools = {**self.tools, **tools_of(self.instance)}
        with Blame(f"{type(self.instance).__name__}.reset", problem).for_errors():
            opening = self.instance.reset(**row)
        return as_text(opening) if isinstance(opening, list) else opening

    async def step(self, action: list[dict[str, Any]]) -> Step:
        if self.iterations == self.max_iterations:
            return Step(done=True)
        self.iterations += 1
        return await super().step(sorted(action, key=self._is_async))  # TRL's order.

    def shown(self, name: str, result: Any) -> str:
        return as_text(trl_content(result))

    def snapshot(self) -> int | None:
        """An instance may hold anything, such as a connection, so a fork replays its root's calls on another."""
        return None if self.pools else self.iterations

    def restore(self, snapshot: int) -> None:
        self.iterations = snapshot

    def _is_async(self, call: dict[str, Any]) -> bool:
        return inspect.iscoroutinefunction(self.tools.get(call["function"]["name"]))
