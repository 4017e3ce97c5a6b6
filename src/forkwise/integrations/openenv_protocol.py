"""How a model's turns become an OpenEnv server's actions, and its observations become text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forkwise.errors import UserError, suggest
from forkwise.integrations.content import as_text

_BOOKKEEPING = ("metadata", "reward", "done")


@dataclass(frozen=True)
class Actions:
    """Reads actions by the JSON schema that the server publishes."""

    schema: Mapping[str, Any]
    field: str | None
    """The one field that a turn fills in. If it is None, a turn is a whole JSON object."""

    @classmethod
    def of(cls, schema: Mapping[str, Any], field: str | None) -> "Actions":
        fields = {name: each for name, each in schema.get("properties", {}).items() if name not in _BOOKKEEPING}
        if field and field not in fields:
            raise UserError(f"The server's actions have no field '{field}'. {suggest(field, fields)}")
        needed = schema.get("required") or list(fields)
        return cls({**schema, "properties": fields}, field or (needed[0] if len(needed) == 1 else None))

    @property
    def are_tool_calls(self) -> bool:
        """Whether the server is an MCP environment."""
        return {"tool_name", "arguments"} <= self.schema["properties"].keys()

    @property
    def request(self) -> str:
        """A sentence that asks the model for an action."""
        if self.are_tool_calls:
            return "Act by calling the tools."
        if self._is_text:
            return "In each turn, reply with your action."
        schema = self.schema["properties"][self.field] if self.field else self.schema
        return f"In each turn, reply only with JSON that follows this schema: {json.dumps(schema)}"

    def read(self, turn: str) -> dict[str, Any]:
        """Raises a ValueError that the model can learn from, if its turn is no action."""
        if self.field and self._is_text:
            return {self.field: turn}
        try:
            value = json.loads(turn.strip().strip("`").removeprefix("json"), parse_constant=_refuse)
        except (ValueError, RecursionError):
            raise ValueError("That is not valid JSON.") from None
        if not self.field and not isinstance(value, dict):
            raise ValueError("That is not a JSON object.")
        return {self.field: value} if self.field else value

    @property
    def _is_text(self) -> bool:
        schema = self.schema["properties"].get(self.field, {})
        return any(each.get("type") == "string" for each in (schema, *schema.get("anyOf", ())))


def observation_text(observation: Mapping[str, Any], field: str | None) -> str:
    """Returns one field, or else every field that has a value: as it is if that is one text, and otherwise as JSON."""
    if field and field not in observation:
        raise UserError(f"The server's observation has no field '{field}'. {suggest(field, observation)}")
    names = [field] if field else [name for name in observation if name not in _BOOKKEEPING]
    shown = {name: observation[name] for name in names if observation[name] not in (None, "", [], {})}
    if len(shown) <= 1 and all(isinstance(each, str) for each in shown.values()):
        return "".join(shown.values())
    return json.dumps(shown, ensure_ascii=False)


def tool_result_text(observation: Mapping[str, Any]) -> str:
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    return as_text(result["content"] if isinstance(result, dict) and result.get("content") else result)


def _refuse(constant: str) -> None:
    raise ValueError(constant)
