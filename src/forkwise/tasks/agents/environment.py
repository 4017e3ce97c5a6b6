"""The `Environment` interface for multi-turn tasks, the session that calls one, and the episode that results."""

import copy
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forkwise.core import metrics
from forkwise.core.errors import UserError
from forkwise.core.pictures import inline_picture, is_image, joined, source_in
from forkwise.core.types import Message, Problem, Response, as_messages
from forkwise.core.user_code import UserCall, as_reward

_MALFORMED_CALL = "Error: this tool call is malformed, so it was not run."


@dataclass(frozen=True)
class Step:
    """The result of one action."""

    observation: str | list[Message] = ""
    """What the model sees next. Text becomes a user message. So does a PIL image, or a list of texts and images."""
    reward: float | None = 0.0
    """An episode's reward is the sum over its steps. None means the environment failed: the episode ends ungraded."""
    done: bool = False
    correct: bool | None = None
    """Whether the episode is a success if it ends here. By default, whether its reward is at least 1."""
    feedback: str = ""
    """Describes the outcome if the episode ends here, for the hindsight signal.

    The model never sees it while acting.
    """


class Environment(ABC):
    """The environment of one episode. Any of its methods may be `async`."""

    replayable: bool = True
    """Whether a fork may repeat its root's actions. Turn it off where actions have side effects."""

    @abstractmethod
    def reset(self, problem: Problem) -> str | Awaitable[str | None] | None:
        """Starts the episode. A first observation, if there is one, is added to the problem's prompt."""

    @abstractmethod
    def step(self, action: Any) -> Step | Awaitable[Step]:
        """Applies an action: the text of the model's turn, without its reasoning."""

    def close(self) -> Awaitable[None] | None:
        """Frees the episode's resources. It is called however the episode ends."""
        return None

    def snapshot(self) -> Any:
        """Returns the state, as a value that `copy.deepcopy` can copy.

        If it is None, forks replay the actions instead.
        """
        return None

    def restore(self, snapshot: Any) -> Awaitable[None] | None:
        """Restores a snapshot from another episode of the same problem. It is called after `reset`."""
        raise NotImplementedError("an environment that has snapshot() needs restore() too")


@dataclass(frozen=True, eq=False)
class Session:
    """Calls a user's environment on the right thread, and validates what it returns."""

    environment: Environment
    problem: Problem
    action_in: Callable[[Message], Any]

    async def reset(self) -> str:
        opening = _with_tags(await self._call(self.environment.reset, self.problem))
        if not isinstance(opening, str | None):
            raise self._user_call("reset").bad_result(opening, "expected the first observation as text, or None")
        return opening or ""

    async def step(self, turn: Message, truncated: bool = False) -> Step:
        """Passes a turn to the environment. A malformed call gets an error as its result, and the others still run."""
        errors = [
            {"role": "tool", "tool_call_id": call["id"], "name": "unknown", "content": _MALFORMED_CALL}
            for call in turn.get("invalid_tool_calls", ())
        ]
        if errors and not turn.get("tool_calls") and not truncated:
            return Step(errors)
        action = self.action_in(turn | {"finish_reason": "length"} if truncated else turn)
        metrics.count("environment_steps")
        step = await self._call(self.environment.step, action, responses=(turn["content"],))
        blame = self._user_call("step")
        if not isinstance(step, Step):
            raise blame.bad_result(step, "expected a forkwise.Step")
        if not isinstance(step.observation, str):
            step = replace(step, observation=_with_tags(step.observation))
        if not (isinstance(step.observation, str) or _is_chat(step.observation)):
            raise blame.bad_result(step, "an observation must be text, or messages with a role and content")
        if errors and isinstance(step.observation, list):
            # Most templates match results to calls by their order.
            observed = sorted(step.observation + errors, key=lambda each: each.get("tool_call_id", "~"))
            step = replace(step, observation=observed)
        reward = as_reward(step.reward, blame)
        return replace(step, reward=reward, done=bool(step.done) or reward is None)

    async def snapshot(self) -> Any:
        """Returns a copy of the environment's state, which later steps can't change."""
        return await self._call(copy.deepcopy, await self._call(self.environment.snapshot))

    async def restore(self, snapshot: Any) -> None:
        await self._call(self.environment.restore, copy.deepcopy(snapshot))

    async def close(self) -> None:
        await self._call(self.environment.close)

    @property
    def has_async_close(self) -> bool:
        return inspect.iscoroutinefunction(self.environment.close)

    async def _call(self, method: Callable[..., Any], *arguments: Any, responses: tuple[str, ...] = ()) -> Any:
        return await self._user_call(getattr(method, "__name__", "call"), responses).call(method, *arguments)

    def _user_call(self, method: str, responses: tuple[str, ...] = ()) -> UserCall:
        return UserCall(f"{type(self.environment).__name__}.{method}", self.problem, responses)


def _with_tags(observation: Any) -> Any:
    """Returns an observation in which any content with images has become text, with a tag for each."""
    if shows_image(observation):
        return content_text(observation)
    if not isinstance(observation, list) or not all(isinstance(each, Mapping) for each in observation):
        return observation
    return [
        {**each, "content": content_text(each["content"])} if shows_image(each.get("content")) else each
        for each in observation
    ]


def _is_chat(observation: Any) -> bool:
    def is_message(each: Any) -> bool:
        return isinstance(each, Mapping) and all(isinstance(each.get(key), str) for key in ("role", "content"))

    return isinstance(observation, list) and bool(observation) and all(map(is_message, observation))


@dataclass(frozen=True)
class Turn:
    """One turn of the model, and the environment's result for it."""

    start: int
    """The index of the turn's first token in the episode."""
    message: Message
    step: Step | None
    """None if the episode's limit cut the turn off, so that it never reached the environment."""
    snapshot: Any = None
    """A snapshot of the environment before the turn."""
    truncated: bool = False
    """Whether a limit of tokens ended the turn."""

    @property
    def observed(self) -> list[Message]:
        if self.step is None or (self.step.done and not self.step.observation):
            return []
        return as_messages(self.step.observation)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the snapshot out of a pickle: it may be large, or refer to this process's resources."""
        return vars(self) | {"snapshot": None}


@dataclass(frozen=True)
class Episode(Response):
    """A multi-turn response. Its tokens and text include the observations between turns, and end with the last turn."""

    opening: str = ""
    """The first observation."""
    turns: tuple[Turn, ...] = ()
    replayable: bool = True
    played_in: weakref.ref[Environment] | None = field(default=None, compare=False, repr=False)
    """It is weak, since an episode is kept for long after its group is graded, and an environment may be large."""

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the environment out of a pickle. An episode is graded by the process that played it."""
        return vars(self) | {"played_in": None}

    @property
    def environment(self) -> Environment | None:
        """The environment as the episode left it, for rewards that read its state. It lasts as long as the explorer."""
        return self.played_in() if self.played_in else None

    @property
    def reasoning(self) -> str:
        """The reasoning of all the turns."""
        return "\n".join(filter(None, (turn.message.get("reasoning_content") for turn in self.turns)))

    @property
    def answer(self) -> str:
        """The text that follows the last turn's reasoning."""
        return self.turns[-1].message["content"] if self.turns else ""

    @property
    def messages(self) -> list[Message]:
        return [message for turn in self.turns for message in (turn.message, *turn.observed)]

    def can_return_to(self, turn: int) -> bool:
        """Returns whether an environment can be restored to its state before a turn."""
        return turn == 0 or self.replayable or self.turns[turn].snapshot is not None


def shows_image(content: Any) -> bool:
    """Returns whether content is an image, or a list with one. A search result may only be of the type `image`."""
    blocks = content if isinstance(content, list | tuple) else [content]
    return any(is_image(each) and (not isinstance(each, Mapping) or _has_data(each)) for each in blocks)


def _has_data(block: Mapping[str, Any]) -> bool:
    return source_in({key: block.get(key) for key in ("image", "image_url", "source", "data")}) is not None


def content_text(content: Any) -> str:
    """Joins a message's content blocks, as other projects write them. Any other value is shown as Python prints it."""
    blocks = content if isinstance(content, list | tuple) else [content]
    if any(
        isinstance(each, Mapping) and each.get("type") == "input_audio" and "input_audio" in each for each in blocks
    ):
        raise UserError("A tool or an environment returned a sound, and episodes can only hold text and images.")
    if not (shows_image(content) or (isinstance(content, list) and blocks and all(map(_is_text_block, blocks)))):
        return str(content)
    try:
        parts = (each["text"] if _is_text_block(each) else each for each in blocks)
        return joined([inline_picture(part) if shows_image(part) else str(part) for part in parts])
    except ValueError as error:
        raise UserError(f"A tool or an environment returned an image that can't be used: {error}.") from error


def _is_text_block(block: Any) -> bool:
    return isinstance(block, Mapping) and block.get("type") == "text" and "text" in block
