"""Parses a completion into a chat message, by the rules of TRL's GRPOTrainer."""

from collections.abc import Mapping, Sequence
from typing import Any

from forkwise.trajectories import Message, Tokens


def parse_completion(tokenizer: Any, prefix: Tokens, tokens: Tokens, tools: Sequence[Message] = ()) -> Message:
    """Takes reasoning and tool calls out of the content, where the tokenizer's `response_template` finds them.

    With no template, or if a call is malformed, the content is the whole text.
    """
    parsed = _parsed(tokenizer, prefix, tokens, tools) if tokenizer.response_template else None
    if not parsed or not all(map(_names_a_function, calls := parsed.get("tool_calls") or ())):
        return {"role": "assistant", "content": tokenizer.decode(list(tokens), skip_special_tokens=True)}
    for call in calls:
        if call["function"].get("arguments") is None:
            call["function"]["arguments"] = {}
    if isinstance(content := parsed.get("content") or "", str):
        content = content.removesuffix(tokenizer.eos_token or "")
    return {"role": "assistant", **parsed, "content": content}


def _parsed(tokenizer: Any, prefix: Tokens, tokens: Tokens, tools: Sequence[Message]) -> Message | None:
    try:
        return tokenizer.parse_response(list(tokens), prefix=list(prefix), tools=list(tools))
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _names_a_function(call: Any) -> bool:
    function = call.get("function") if isinstance(call, Mapping) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)
