"""`ChatFormat`, which everything else asks about a model's chat template and tokens.

It renders a prompt, gives each assistant turn of a transcript as tokens, and parses a sampled turn. For that it uses
`chat_template.py`, which works on text, and `responses.py`, which reads tool calls. `PromptLengths` and `cut_after`
measure text while tokenising as little of it as they can.

A message has a `role` and a `content`. An assistant's may add `reasoning_content` and `tool_calls`, each of which has
an `id` and a `function` with a `name` and a table of `arguments`. A tool's result adds `tool_call_id` and `name`.
Content is always text, in which a picture is a tag (`core/pictures.py`).
"""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from forkwise.core import chat_text
from forkwise.core.chat_text import ESCAPE, MARKER_TOKENS, open_marker, templated_turn
from forkwise.core.errors import UserError
from forkwise.core.pictures import FIRST_TOKEN, escape_tags, pictures_in, text_tokens
from forkwise.core.types import TOOLS, Message, Prompt, Response, Tokens, as_messages, tools_of
from forkwise.models.chat_template import PLACEHOLDER, QUESTION, RESULT, ChatTemplate, call_id, calling, tool_call
from forkwise.models.pieces import token_pieces
from forkwise.models.processor import Processor
from forkwise.models.responses import Calls, ResponseFormat
from forkwise.models.settings import PromptSettings

_MARKUP_TOKENS = 40
"""More than the reasoning markers at the end of a generation prompt take."""
_SPECIAL_TOKENS = 4
"""More than a tokenizer adds to a raw prompt, and than a cut in the middle of a word adds to a text."""
_ALWAYS_COUNTED = 12_500
"""So many tokens cost little to count, and an exact length tells the user what limit to set."""

# A call to this tool shows whether a format reads numbers as numbers, and digits in a text as text.
_SAMPLE_ARGUMENTS = {"code": "0042", "count": 7}
_SAMPLE_TYPES = {"code": {"type": "string", "description": "A"}, "count": {"type": "integer", "description": "B"}}
_SAMPLE_SCHEMA = {"type": "object", "properties": _SAMPLE_TYPES, "required": list(_SAMPLE_TYPES)}
_SAMPLE_TOOL = {"type": "function", "function": {"name": "tool", "description": "C", "parameters": _SAMPLE_SCHEMA}}


@dataclass(frozen=True)
class ChatFormat:
    """A model's tokenizer, together with the job's prompt settings."""

    tokenizer: Any
    settings: PromptSettings
    end_tokens: frozenset[int]
    """Every EOS token that the tokenizer, the model's config or its generation config declares, and the turn's end."""
    context: int
    """The model's context length."""
    processor: Processor | None = None

    def render(self, prompt: Prompt, **template_args: Any) -> str:
        """Returns the prompt's text as the model sees it. It ends in the text of a last assistant message, if any."""
        messages = as_messages(prompt)
        if self.settings.raw:
            if tools_of(messages) or any(message.get("tool_calls") for message in messages):
                raise UserError("With prompt.raw=true, a prompt has no place for tools or their calls.")
            return "\n\n".join(message["content"] for message in messages)
        if turn := templated_turn(messages[0]["content"]):
            if messages[1:] or tools_of(messages):
                raise UserError("A prompt that is templated already can't be given tools, or more turns.")
            return self.template.as_it_is(messages[0]["content"], turn.header)
        if isinstance(prompt, str) and self.template.ends_a_user_turn(prompt):
            raise UserError(
                f"The prompt {prompt!r:.60} holds the chat template's own markup. To send prompts as they are, set "
                "prompt.raw=true. To template them all the same, give them as messages."
            )
        if messages[-1]["role"] == "assistant":
            return self.template.prefilled(messages, **template_args)
        return self.template.render(messages, **template_args)

    def encode(self, prompt: Prompt, **template_args: Any) -> Tokens:
        """Returns a prompt's token ids."""
        return self.encode_rendered(self.render(prompt, **template_args))

    def encode_rendered(self, text: str) -> Tokens:
        """Special tokens are added only to a raw prompt that lacks a start token."""
        start = self.tokenizer.bos_token
        tokens = self.tokenize(text, self.settings.raw and not (start and text.startswith(start)))
        if tokens and tokens[-1] >= FIRST_TOKEN:
            raise UserError("A raw prompt can't end in an image. Put some text after it.")
        return tokens

    def turns(
        self, prompt: Prompt, rest: Sequence[Message], only: Sequence[int] | None = None
    ) -> list[tuple[Tokens, Tokens]]:
        """Returns the context and the tokens of each assistant message in `rest`, the messages after the prompt.

        `only` chooses some of those messages, by their place among the assistant's.
        """
        messages, turns = as_messages(prompt), []
        replies = [(index, message) for index, message in enumerate(rest) if message["role"] == "assistant"]
        for index, message in replies if only is None else [replies[place] for place in only]:
            before = [*messages, *rest[:index]]
            if index and not self.settings.raw:  # Here a last assistant message is a whole turn, and no prefill.
                context, is_verbatim = self.tokenize(self.template.render(before)), False
            else:
                context, is_verbatim = self.encode(before), self.settings.raw or before[-1]["role"] == "assistant"
            turns.append(self._turn(context, before, message, is_verbatim))
        return turns

    def between_turns(self, prompt: Prompt, observed: Sequence[Message]) -> Tokens:
        """Returns the tokens from the end token of the model's turn, through `observed`, to the start of its next."""
        escaped = self.escape_special_tokens(list(observed))
        if self.settings.raw:
            return self.tokenize(f"\n\n{self.render(escaped)}")
        return self.tokenize(self.template.between(as_messages(prompt), escaped))

    def parse(self, context: Tokens, tokens: Tokens, tools: Sequence[Message] | None = None) -> Message:
        """Returns a sampled turn as an assistant message. Calls are read if `tools` is given, even if it is empty.

        Malformed calls are under `invalid_tool_calls`, each with an `id` and its `text`. Ids sort in the turn's order.
        """
        format = None if tools is None else self._format_of_calls or self._declared_format
        return self._parse(context, tokens, tools or (), format)

    def check_tools(self, prompt: Prompt) -> None:
        """Raises a UserError if the prompt has tools whose calls can't be read, since the model could never learn."""
        if tools_of(prompt) and not self._format_of_calls:
            _, tokens = self._sample_call()
            raise UserError(
                f"Can't read tool calls as the chat template of {self.tokenizer.name_or_path} writes them: "
                f"{self._exact_text(tokens)!r}. Describe their format in prompt.response_template."
            )

    def prompt_limit(self, response_tokens: int, table: str = "sampling") -> int:
        """Returns the maximum prompt length. `table` names the config table that set `response_tokens`, for errors."""
        if self.settings.max_tokens:
            return min(self.settings.max_tokens, self.context - 1)
        if response_tokens >= self.context:
            raise UserError(
                f"{table}.max_tokens is {response_tokens:,}, which leaves no room for a prompt: "
                f"the model's context is {self.context:,} tokens."
            )
        return self.context - response_tokens

    def tokenize(self, text: str, add_special_tokens: bool = False) -> Tokens:
        """Returns the token ids of text, with no template. An escaped marker is spelled out in ordinary tokens."""
        if self.processor and pictures_in(text):
            return self.processor.tokenize(text, lambda expanded: self.tokenize(expanded, add_special_tokens))
        first, *others = text.split(ESCAPE)
        tokens = self.tokenizer.encode(first, add_special_tokens=add_special_tokens, verbose=False)
        for piece in others:
            tokens += self.tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        return tuple(tokens)

    def escape_special_tokens(self, value: Any) -> Any:
        """Makes a text, or each text in a table or a list, safe to put in a message: no marker in it is a token."""
        encodable = chat_text.map_texts(lambda text: text.encode(errors="replace").decode(), value)
        return self.template.escape(encodable)

    def decode(self, tokens: Sequence[int]) -> str:
        return escape_tags(self.tokenizer.decode(text_tokens(tokens), skip_special_tokens=True))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Returns the text that each token adds. A character that spans several tokens goes with the last one."""
        return token_pieces(tokens, self._exact_text)

    def response(self, prompt_tokens: Tokens, tokens: Tokens, truncated: bool = False) -> Response:
        """Decodes the tokens that follow a prompt into a Response, which can tell its reasoning from its answer."""
        opener, markers = self.opener(prompt_tokens), self._special_reasoning_markers
        marked_text = None
        if not markers.keys().isdisjoint(tokens) or opener.startswith(tuple(markers.values())):
            marked_text = self._decode_keeping(markers, tokens, chat_text.escape_in)
        return Response(self.decode(tokens), tokens, truncated, opener, marked_text)

    def opener(self, prompt_tokens: Tokens) -> str:
        """Returns the marker of the reasoning that the prompt's last turn leaves open, or "" if there is none."""
        for at in reversed(range(len(prompt_tokens))):
            if prompt_tokens[at] in self._boundaries:
                return open_marker(self._exact_text(prompt_tokens[at + 1 :]))
        # No token marks the turns, so tell a marker that is used from one that an instruction mentions.
        text = self._exact_text(prompt_tokens)
        if not (opener := open_marker(text)):
            return ""
        before, _, after = text.rpartition(opener)
        return opener if not after.strip() or re.search(r"[\n:] *\Z", before) else ""

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.settings.template_args, self.end_tokens, self.processor)

    def fingerprint(self) -> str:
        """Returns a hash of the vocabulary. Two tokenizers have the same hash exactly when their ids mean the same."""
        return hashlib.sha256(json.dumps(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def _exact_text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(text_tokens(tokens))

    def _decode_keeping(self, markers: dict[int, str], tokens: Tokens, escape: Callable[[str], str]) -> str:
        """A model that has a token for a marker is only quoting when it spells the marker out, so that is escaped."""
        text = ""
        for marker, run in itertools.groupby(tokens, markers.get):
            same = list(run)
            text += marker * len(same) if marker else escape(self.decode(same))
        return text

    @functools.cached_property
    def _special_reasoning_markers(self) -> dict[int, str]:
        """The markers of reasoning that `decode` drops."""
        added = self.tokenizer.added_tokens_decoder
        return {id: token.content for id, token in added.items() if token.special and token.content in MARKER_TOKENS}

    @functools.cached_property
    def _boundaries(self) -> set[int]:
        """The markers that reasoning never runs past, such as those between turns."""
        markers = {id for id, text in self.template.markers.items() if text not in MARKER_TOKENS}
        return markers - {self.tokenizer.bos_token_id}

    def _turn(
        self, context: Tokens, before: list[Message], message: Message, is_verbatim: bool
    ) -> tuple[Tokens, Tokens]:
        """Returns a turn's context and tokens. A turn after a raw prompt or a prefill is verbatim."""
        content = cut_after(self.context, message["content"], self)  # What is cut is still too long to be used.
        text, end = self.template.without_end(content), ""
        if not is_verbatim:
            text, end = self.template.written(before, message | {"content": text})
        elif message.get("tool_calls"):
            raise UserError("A turn with tool calls can't follow a raw prompt or a prefill.")
        elif reasoning := message.get("reasoning_content"):
            text = chat_text.with_reasoning(reasoning, text)

        # The context may have begun the turn, by opening its reasoning or by closing it.
        begun = chat_text.trailing_markup(self._exact_text(context[-_MARKUP_TOKENS:]))
        opener = self.opener(context)
        if opener and (closer := chat_text.closing_marker(opener)) not in text:  # Thinking is on, and the turn doesn't.
            text = f"{closer}\n\n{text.lstrip().removeprefix(opener).lstrip()}"
        elif begun and text.startswith(begun):
            text = text.removeprefix(begun)
        elif opener:
            text = text.lstrip().removeprefix(opener).lstrip()
        elif begun and not is_verbatim:
            if chat_text.leading_reasoning(text)[0]:  # Thinking is off, and the turn thinks.
                context = context[: -len(self.tokenize(begun))]
            else:
                text = text.removeprefix(chat_text.leading_markup(text))
        if end:
            return context, self.tokenize(text + end)
        return context, (*self.tokenize(text), self._end_after(message))

    def _end_after(self, message: Message) -> int:
        """Returns the token that ends a turn whose own text has none, such as the one that starts GLM's next turn."""
        between = self.between_turns([QUESTION], [RESULT if message.get("tool_calls") else QUESTION])
        for token in (*between[:1], self.tokenizer.eos_token_id, *sorted(self.end_tokens)):
            if token in self.end_tokens:
                return token
        raise UserError(f"{self.tokenizer.name_or_path} declares no end token, so no solution can teach it to stop.")

    def _parse(
        self, context: Tokens, tokens: Tokens, tools: Sequence[Message], format: ResponseFormat | None
    ) -> Message:
        fields: Message = {}
        calls: Calls = []
        if format:
            said = tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens
            text = self._decode_keeping(self.template.markers, said, self.template.escape)
            text, calls = format.take_calls(self.opener(context), text, self._exact_text(tokens[len(said) :]), tools)
            tokens = self.tokenize(text)
            if format.reads_content:
                fields = format.message(self._exact_text(context), text)
        if not fields:
            response = self.response(context, tokens)
            fields = {"content": response.answer.strip(), "reasoning_content": response.reasoning}
        message: Message = {"role": "assistant", "content": ""} | {key: each for key, each in fields.items() if each}
        for number, call in enumerate(calls, start=len(context)):  # So no two turns of an episode share an id.
            if isinstance(call, str):
                message.setdefault("invalid_tool_calls", []).append({"id": call_id(number), "text": call})
            else:
                message.setdefault("tool_calls", []).append(tool_call(call_id(number), call))
        return message | {"content": escape_tags(message["content"])}  # Splitting off reasoning undid the escapes.

    def _sample_call(self) -> tuple[Tokens, Tokens]:
        [turn] = self.turns([QUESTION | {TOOLS: [_SAMPLE_TOOL]}], [calling([RESULT], _SAMPLE_ARGUMENTS)])
        return turn

    @functools.cached_property
    def _format_of_calls(self) -> ResponseFormat | None:
        """The first format with which a call that the template writes parses back. A setting allows no other."""
        known = () if self.settings.response_template else ResponseFormat.known()
        try:
            context, tokens = self._sample_call()
        except UserError:
            return None
        for format in filter(None, (self._declared_format, *known)):
            calls = self._parse(context, tokens, [_SAMPLE_TOOL], format).get("tool_calls", ())
            if [call["function"] for call in calls] == [{"name": "tool", "arguments": _SAMPLE_ARGUMENTS}]:
                return format
        return None

    @functools.cached_property
    def _declared_format(self) -> ResponseFormat | None:
        if given := self.settings.response_template:
            try:
                return ResponseFormat(given)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise UserError(f"prompt.response_template is not a response template: {error}") from error
        with contextlib.suppress(ValueError):  # It may need a newer transformers.
            return ResponseFormat(own) if (own := self.tokenizer.response_template) else None
        return None


class PromptLengths:
    """A token has at least one byte. So a prompt fits if its bytes fit in the room that the template leaves."""

    def __init__(self, chat: ChatFormat, limit: int) -> None:
        self._chat, self._limit = chat, limit
        self._rooms: dict[Hashable, int] = {}

    def excess(self, prompt: Prompt) -> str | None:
        """Returns None if the prompt fits, and else its length in words, such as "2,100 tokens"."""
        if self._surely_fits(prompt):
            return None
        text = self._chat.render(prompt)
        if self.most_tokens(text) + _SPECIAL_TOKENS <= self._limit:
            return None
        start = cut_after(max(self._limit, _ALWAYS_COUNTED), text, self._chat)
        if start != text:
            return f"at least {len(self._chat.tokenize(start)) - _SPECIAL_TOKENS:,} tokens"
        length = len(self._chat.encode(prompt))
        return f"{length:,} tokens" if length > self._limit else None

    def most_tokens(self, prompt: Prompt) -> int:
        """Returns a bound on the tokens of a prompt's text and pictures."""
        text = prompt if isinstance(prompt, str) else "".join(each["content"] for each in prompt)
        if text.isascii():  # Then it has no picture's tag.
            return len(text)
        processor = self._chat.processor
        return len(text.encode()) + (sum(map(processor.most_tokens, pictures_in(text))) if processor else 0)

    def _surely_fits(self, prompt: Prompt) -> bool:
        shape: Hashable
        if isinstance(prompt, str):
            shape, text = None, prompt
        else:
            shape = tuple(each["role"] if len(each) == 2 else repr(each | {"content": ""}) for each in prompt)
            text = "".join(each["content"] for each in prompt)
        if shape not in self._rooms:
            self._rooms[shape] = self._room_in(prompt)
        fits = self.most_tokens(text) <= self._rooms[shape]
        if not fits or self._chat.settings.raw:
            return fits
        return not templated_turn(text) and not self._chat.template.ends_a_user_turn(text)  # `render` checks these.

    def _room_in(self, prompt: Prompt) -> int:
        """Returns how many tokens of text a prompt of this shape may hold. The placeholders' tokens are the margin."""
        hollow = [message | {"content": PLACEHOLDER} for message in as_messages(prompt)]
        repeats = max(1, self._chat.render(hollow).count(PLACEHOLDER) - len(hollow) + 1)
        return (self._limit - len(self._chat.encode(hollow))) // repeats


def cut_after(limit: int, text: str, chat: ChatFormat, *, from_end: bool = False) -> str:
    """Returns the text, or a start or end of it that has over `limit` tokens. The cost depends only on the limit."""
    size = 8 * (limit + _SPECIAL_TOKENS)
    while size < len(text):
        part = text[-size:] if from_end else text[:size]
        encodable = part.encode(errors="replace").decode()  # A lone surrogate would crash the tokenizer.
        if len(chat.tokenize(encodable)) > limit + _SPECIAL_TOKENS:
            return part
        size *= 2
    return text
