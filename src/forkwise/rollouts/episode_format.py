"""Converts between an episode's token ids and its chat messages, using the chat template."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forkwise.errors import UserError
from forkwise.models.chat import ChatFormat
from forkwise.models.tree import shared_length
from forkwise.tasks.agents.base import EpisodicTask, TurnParser
from forkwise.trajectories import TOOLS, Message, Response, Tokens

_MARK = "ENDOFTHEMODELSTURN"
_TAGGED_JSON = {
    "start_anchor": "assistant\n",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}
"""The tool call format for a tokenizer with no `response_template`: JSON in tags, as Qwen and many others use."""


@dataclass(frozen=True)
class EpisodeFormat:
    """Only ever appends token ids, because re-rendering could rewrite earlier turns, such as by dropping reasoning."""

    chat: ChatFormat
    prompt: list[Message]
    task: EpisodicTask | None = None

    def message(self, before: Tokens, turn: Tokens) -> Message:
        """Parses a turn into an assistant message. Tool calls that can't be parsed stay in its content."""
        if self._tasks_parser:
            return self._tasks_parser(before, turn)
        response = self.chat.response(before, turn)
        message: Message = {"role": "assistant", "content": response.answer.strip()}
        if reasoning := response.reasoning:
            message["reasoning_content"] = reasoning
        return message | self._calls(before, turn) if self._tools else message

    def observation_tokens(self, turn: Tokens, message: Message, observed: list[Message]) -> Tokens:
        """Returns the token ids between two of the policy's turns: the observation, with the template's markup."""
        shown = [each | {"content": self.chat.escape_special_tokens(each["content"])} for each in observed]
        after = self.chat.tokenize(self._after(_placeholder_turn(message), shown))
        close = next((at for at, token in enumerate(after) if token in self.chat.end_tokens), None)
        if close is None:
            return after
        return after[close + 1 if turn[-1] in self.chat.end_tokens else close :]

    def check_calls_can_be_read(self) -> None:
        """Renders a tool call, and raises a UserError if it can't be parsed back, since the model could never learn."""
        if not self._tools or self._tasks_parser:
            return
        call = {"id": _call_id(0), "type": "function", "function": {"name": self._tools[0]["function"]["name"]}}
        asked = _placeholder_turn({"tool_calls": [call]})
        result = {"role": "tool", "tool_call_id": call["id"], "name": "", "content": ""}
        before, whole = self.chat.encode(self.prompt), self.chat.encode([*self.prompt, asked, result])
        turn = whole[shared_length(before, whole) :]
        if not self._calls(before, turn):
            raise UserError(
                f"Can't read tool calls as the chat template of {self.chat.tokenizer.name_or_path} writes them. "
                "Its tokenizer needs a response_template, unless calls are JSON in <tool_call> tags."
            )

    def _after(self, turn: Message, observed: list[Message]) -> str:
        """Returns the text that the template renders after the marker in `turn`."""
        _, found, after = self.chat.render([*self.prompt, turn, *observed]).rpartition(_MARK)
        if not found:
            raise UserError("The chat template leaves out the model's earlier turns, so episodes can't use it.")
        return after

    def _calls(self, before: Tokens, turn: Tokens) -> Message:
        tokenizer = self.chat.tokenizer
        try:
            if tokenizer.response_template:
                parsed = tokenizer.parse_response(list(turn), prefix=list(before), tools=self._tools)
            else:
                text = tokenizer.decode(list(turn[:-1] if turn[-1] in self.chat.end_tokens else turn))
                acted = Response(text, opener=self.chat.markers.opener(before)).answer
                parsed = tokenizer.parse_response(acted, _TAGGED_JSON, prefix="", tools=self._tools)
        except (ValueError, TypeError, KeyError, RecursionError):
            return {}
        functions = [call.get("function") for call in parsed.get("tool_calls") or ()]
        if not functions or not all(map(_is_call, functions)):
            return {}
        calls = [
            {"id": _call_id(len(before) + index), "type": "function", "function": {"arguments": {}} | function}
            for index, function in enumerate(functions)
        ]
        return {"content": parsed.get("content", "").strip(), "tool_calls": calls}

    @functools.cached_property
    def _tasks_parser(self) -> TurnParser | None:
        return self.task.turn_parser(self.chat.tokenizer, self._tools) if self.task else None

    @functools.cached_property
    def _tools(self) -> list[dict[str, Any]]:
        return [tool for message in self.prompt for tool in message.get(TOOLS, ())]


def _placeholder_turn(message: Message) -> Message:
    """Returns a message with the same structure, whose only text is a marker at its end."""
    if not (calls := message.get("tool_calls")):
        return {"role": "assistant", "content": _MARK}
    marked = [call | {"function": {"name": call["function"]["name"], "arguments": {"mark": _MARK}}} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": marked}


def _is_call(function: Any) -> bool:
    return (
        isinstance(function, Mapping)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments", {}), Mapping)
    )


def _call_id(number: int) -> str:
    return f"c{number:08d}"  # Mistral's templates demand nine letters or digits.
