"""A chat template, at the level of text.

A template is a program, and declares nothing about what it writes. So to learn what stands around a message, we render
a chat with a placeholder for that message's text, and read what comes before and after it.
"""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

import jinja2

from forkwise.core import chat_text
from forkwise.core.errors import UserError
from forkwise.core.pictures import TAG, as_parts, has_tag
from forkwise.core.types import TEMPLATE_ARGS, TOOLS, Message, as_messages, tools_of
from forkwise.models.processor import Processor

PLACEHOLDER = "7q3z9x5k1w8j"
"""Stands for a message's text."""
QUESTION: Message = {"role": "user", "content": "Hello."}
RESULT: Message = {"role": "tool", "content": "Done.", "name": "tool", "tool_call_id": "c00000000"}
_REPLY: Message = {"role": "assistant", "content": PLACEHOLDER}


def without_extras(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages without the tools and the template's variables that a prompt carries."""
    return [_without(message, TOOLS, TEMPLATE_ARGS) for message in messages]


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def call_id(number: int) -> str:
    return f"c{number:08d}"  # Mistral's templates demand nine letters or digits.


def tool_call(id: str, function: dict[str, Any]) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": function}


def calling(results: Sequence[Message], arguments: dict[str, Any]) -> Message:
    """Returns an assistant message that makes the call for each of the results."""
    calls = []
    for result in results:
        function = {"name": result.get("name") or "tool", "arguments": arguments}
        calls.append(tool_call(result.get("tool_call_id", call_id(0)), function))
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _with_reasoning_apart(message: Message) -> Message:
    """Moves the reasoning at the start of an assistant's content to `reasoning_content`."""
    if message["role"] != "assistant" or message.get("reasoning_content"):
        return message
    reasoning, content = chat_text.leading_reasoning(message["content"])
    return message | {"content": content, "reasoning_content": reasoning}


def _in_parts(message: Message) -> Message:
    return message | {"content": as_parts(message["content"])}


class ChatTemplate:
    """Renders messages. In the text that it returns, a marker that a message only quotes is escaped."""

    def __init__(
        self, tokenizer: Any, arguments: dict[str, Any], end_tokens: Collection[int], processor: Processor | None = None
    ) -> None:
        self._processor = processor
        self._tokenizer, self._arguments, self._source = tokenizer, arguments, str(tokenizer.chat_template)
        self._opener = chat_text.opener_in(self._source)
        self._added = tokenizer.added_tokens_decoder
        self._ends = {self._added[token].content for token in end_tokens if token in self._added}
        self._options = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}
        self._checked_shapes: set[int] = set()
        self.markers = {
            id: token.content
            for id, token in self._added.items()
            if token.special or (token.content.strip() and token.content in self._source)
        }
        """The special tokens, and the template's other added tokens, such as DeepSeek's roles and `<tool_call>`."""

    def render(self, messages: Sequence[Message], reply: bool = True, **arguments: Any) -> str:
        """Returns the messages' text, and with `reply` the opening of the next turn. Refuses to lose any of them."""
        if self._opener not in ("", "<think>"):  # Such a template would take `<think>` tags for part of a reply.
            messages = [_with_reasoning_apart(message) for message in messages]
        text = self.apply(messages, reply, **arguments)
        kinds = [(each["role"], bool(each["content"]), len(each.get("tool_calls") or ())) for each in messages]
        if (shape := hash((*kinds, bool(tools_of(list(messages)))))) not in self._checked_shapes:
            self._refuse_losses(messages, reply, arguments)
            self._checked_shapes.add(shape)
        return text

    def apply(self, messages: Sequence[Message], reply: bool, **arguments: Any) -> str:
        """Like `render`, but lets the template leave out what it has no place for."""
        return self._run([self._prepared(message) for message in messages], reply, arguments)

    def escape(self, value: Any) -> Any:
        """Escapes the markers in a text, or in every text of a table or a list."""
        return chat_text.escape_in(value, self._any_marker)

    def prefilled(self, messages: Sequence[Message], **arguments: Any) -> str:
        """Appends the prefill to the template's opening of a response. The template would trim it, or its reasoning."""
        *earlier, last = messages
        if not earlier:
            raise UserError("The chat template failed: it has no place for the prompt's last assistant message.")
        opening, prefill = self.render(earlier, **arguments), last["content"]
        # Some templates name a channel, or leave a space, between the generation prompt and a message's text.
        in_full = self.render([*earlier, _REPLY], reply=False, **arguments).rpartition(PLACEHOLDER)[0]
        if in_full.startswith(opening) and "think" not in in_full[len(opening) :] and not prefill.startswith("<|"):
            opening = in_full
        if "<think>" in prefill:  # The prefill's own reasoning replaces any that the template begins.
            opening = re.sub(r"(?:<think>\s*(?:</think>\s*)?|</think>\s*)\Z", "", opening)
        return opening + prefill

    def as_it_is(self, text: str, user_header: str) -> str:
        """Returns a prompt that is templated already, with the start token that this template would add."""
        if user_header not in self._bare_prompt:
            raise UserError(
                f"The prompt {text!r:.60} is templated already, but not as {self._tokenizer.name_or_path} templates "
                "it. Give it as messages, or set prompt.raw=true to send it as it is."
            )
        if self.without_end(text) != text and not text.rstrip().endswith(self._prompt_ending or PLACEHOLDER):
            raise UserError(
                f"The prompt {text!r:.60} is templated already, and ends with a finished turn. End it with the opening "
                "of the assistant's turn, or set prompt.raw=true to send it as it is."
            )
        start = self._tokenizer.bos_token or ""
        return start + text.removeprefix(start) if self._bare_prompt.startswith(start) else text

    def ends_a_user_turn(self, text: str) -> bool:
        """Returns whether the text holds all the markup that the template puts after a user's message."""
        return bool(self._prompt_ending) and self._prompt_ending in text

    def without_end(self, text: str) -> str:
        """Returns the text without the end token that it closes with, if there is one."""
        trimmed = text.rstrip()
        return next((trimmed.removesuffix(end) for end in self._ends if trimmed.endswith(end)), text)

    def written(self, before: Sequence[Message], message: Message) -> tuple[str, str]:
        """Returns what the model must write for an assistant message, and the end token, if the template has one."""
        if self._opener:
            message = _with_reasoning_apart(message)
        text = self._last_turn(before, message)
        if message["content"].strip() not in chat_text.unescape(text):  # It may have cut at a quoted `</think>`.
            text = self._last_turn(before, message | {"content": chat_text.escape_in(message["content"])})
        # `render` lets a template drop the text beside a call, which is harmless only in a turn that is context.
        is_beside_call = message.get("tool_calls") and message["content"].strip()
        if is_beside_call and PLACEHOLDER not in self._last_turn(before, message | {"content": PLACEHOLDER}):
            raise UserError(
                f"The chat template of {self._tokenizer.name_or_path} leaves out the text beside a tool call, so it "
                f"can't be trained on: {message['content']!r:.60}. Remove it, or give a template as prompt.template."
            )
        if reasoning := message.get("reasoning_content"):
            marked = self.apply([*before, message | {"reasoning_content": PLACEHOLDER}], reply=False)
            if PLACEHOLDER not in marked:  # The template has no place for reasoning.
                answer = text.removeprefix(chat_text.leading_markup(text))
                text = chat_text.with_reasoning(self.escape(reasoning), answer, self._opener)
        return self._split_end(text)

    def between(self, prompt: Sequence[Message], observed: Sequence[Message]) -> str:
        """Returns the text from the end of one of the model's turns to the start of its next, with the end token."""
        results = [message for message in observed if message["role"] == "tool"]
        turn = calling(results, {"mark": PLACEHOLDER}) if results else _REPLY
        if results and PLACEHOLDER not in self.apply([*prompt, turn], reply=False):
            turn = _REPLY  # The model writes its calls as text, which the environment reads.
        own, _ = self._split_end(self._after([*prompt, turn], reply=False))
        return self._after([*prompt, turn, *observed], reply=True).removeprefix(own)

    def turn_ends(self) -> set[int]:
        """Returns the added tokens with which the template ends a reply, and a turn that calls a tool."""
        ends: set[int] = set()
        with contextlib.suppress(UserError):  # If real prompts fail too, they report it.
            ends.update(self._reply_closers()[:1])
            around_call = self._tokens_around_call()
            if not any(token in ends or self.markers.get(token) in self._ends for token in around_call):
                special = [token for token in around_call[-2:] if token in self._added and self._added[token].special]
                ends.update(special[:1])
        return ends

    def _reply_closers(self) -> list[int]:
        """Returns the added tokens right after a reply's text, except those that also follow its reasoning."""
        # Some templates close a turn only when another follows. Others close the last one in a way of its own.
        closing = self._reply_closing.strip() or self._after([QUESTION, _REPLY, QUESTION], reply=False).strip()
        thought = self.render([QUESTION, _REPLY | {"reasoning_content": PLACEHOLDER}], reply=False)
        after_reasoning = self._tokenize("".join(thought.split(PLACEHOLDER)[1:-1]))
        closers = itertools.takewhile(self._added.__contains__, self._tokenize(closing))
        return [token for token in closers if token not in after_reasoning]

    def _tokens_around_call(self) -> list[int]:
        """Returns the tokens from a call's last argument to the end of its turn, and the first one of its result."""
        chat = [QUESTION, calling([RESULT], {"mark": PLACEHOLDER})]
        own = self._tokenize(self._after(chat, reply=False).rstrip())
        return self._tokenize(self._after([*chat, RESULT], reply=False))[: len(own) + 1]

    def _last_turn(self, before: Sequence[Message], message: Message) -> str:
        """Returns an assistant message's text as the last of a chat, without its header."""
        # A template may rewrite earlier turns once another follows, so compare only what comes after them.
        *earlier, last = before
        before = [*earlier, _without(last, "tool_calls") | {"content": PLACEHOLDER}]
        opening = self._after(before, reply=True)
        header = opening.removesuffix(chat_text.trailing_markup(opening))
        whole = self.render([*before, message], reply=False).partition(PLACEHOLDER)[2]
        if not whole.startswith(header):
            raise UserError(
                f"The chat template can't start a reply after a message whose role is '{last['role']}': it opens one "
                f"with {header!r}, but writes one as {whole!r:.120}. Change the data, or set prompt.template."
            )
        return whole.removeprefix(header)

    def _split_end(self, text: str) -> tuple[str, str]:
        """Splits a turn's text into what the model says and its end token, which is "" if the text has none."""
        if end := chat_text.any_of(self._ends).search(text):
            return text[: end.start()], end[0]
        return text.removesuffix(self._reply_closing), ""

    def _after(self, messages: Sequence[Message], reply: bool) -> str:
        """Returns what the template writes after the messages' last placeholder."""
        return self.render(messages, reply).rpartition(PLACEHOLDER)[2]

    def _tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _prepared(self, message: Message) -> Message:
        """Escapes a message, and gives its reasoning both of the names that templates look for."""
        given = {key: value for key, value in message.items() if value or key == "content"}
        if message["role"] == "tool":
            return self.escape(given)
        prepared = chat_text.escape_in(given, self._turn_marker)
        if calls := given.get("tool_calls"):
            prepared["tool_calls"] = self.escape(calls)
        if reasoning := prepared.get("reasoning_content"):
            prepared["thinking"] = reasoning
            if calls and given["content"] and self._opener == "<|channel|>":
                # gpt-oss has one place for the text before a call.
                prepared |= {"thinking": f"{reasoning}\n\n{prepared['content']}", "content": ""}
        return prepared

    def _run(self, messages: Sequence[Message], reply: bool, arguments: dict[str, Any]) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                f"{self._tokenizer.name_or_path} has no chat template. "
                "Set prompt.raw=true for a base model, or give one as prompt.template."
            )
        own = messages[0].get(TEMPLATE_ARGS, {})
        # transformers takes variables and its own options alike as keywords, and data must not set those.
        if options := sorted(self._options.intersection(own)):
            raise UserError(f"A row's {TEMPLATE_ARGS} can't set '{options[0]}', which is no variable of the template.")
        arguments = self._arguments | own | arguments
        if tools := tools_of(list(messages)):
            arguments["tools"] = tools
        if self._processor and any(has_tag(each["content"]) for each in messages):
            return self._with_pictures(messages, reply, arguments, self._processor)
        return self._fill([_in_parts(each) for each in messages] if self._needs_parts else messages, reply, arguments)

    def _with_pictures(
        self, messages: Sequence[Message], reply: bool, arguments: dict[str, Any], processor: Processor
    ) -> str:
        """Gives the template content parts, and puts each picture's tag back in the slot that it writes."""
        slot, tags = processor.slot, [tag for each in messages for tag in TAG.findall(each["content"])]
        quoted = chat_text.escape_in(list(messages), chat_text.any_of([slot]))
        given = [_in_parts(each) if self._needs_parts or has_tag(each["content"]) else each for each in quoted]
        if "image" not in self._source and processor.own.chat_template:  # Only the processor's knows of pictures.
            arguments = arguments | {"chat_template": processor.own.chat_template}
        first, *rest = self._fill(given, reply, arguments).split(slot)
        if len(rest) != len(tags):
            roles = " or ".join(dict.fromkeys(repr(each["role"]) for each in messages if has_tag(each["content"])))
            raise UserError(
                f"The chat template of {processor.name} leaves out an image, in a message whose role is {roles}. "
                "Change the data, or give a template as prompt.template."
            )
        return first + "".join(tag + text for tag, text in zip(tags, rest, strict=True))

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates print nothing for content that is plain text."""
        with contextlib.suppress(UserError):
            question = QUESTION | {"content": PLACEHOLDER}
            plain, parts = (self._fill([each], True, self._arguments) for each in (question, _in_parts(question)))
            return PLACEHOLDER in parts and PLACEHOLDER not in plain
        return False

    def _fill(self, messages: Sequence[Message], reply: bool, arguments: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=reply, **arguments
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The chat template failed: {error}") from error

    def _refuse_losses(self, messages: Sequence[Message], reply: bool, arguments: dict[str, Any]) -> None:
        """Renders a chat of the same shape, with a mark for each text and call, and looks for every mark."""
        marks: dict[str, str] = {}

        def mark(what: str) -> str:
            marks[text := f"{PLACEHOLDER}_{len(marks)}_"] = what
            return text

        marked = []
        for number, message in enumerate(messages, 1):
            stand_in = {key: value for key, value in message.items() if value} | {"content": ""}
            if calls := message.get("tool_calls"):
                stand_in["tool_calls"] = [
                    call | {"function": {"name": mark(f"tool call {place} of message {number}"), "arguments": {}}}
                    for place, call in enumerate(calls, 1)
                ]
            elif message["content"]:
                stand_in["content"] = mark(f"message {number}, whose role is '{message['role']}'")
            marked.append(stand_in)
        text = self._run(marked, reply, arguments)
        template = f"The chat template of {self._tokenizer.name_or_path}"
        if tools_of(marked) and text == self._run([_without(each, TOOLS) for each in marked], reply, arguments):
            raise UserError(
                f"{template} has no place for tools. "
                "Choose a model that was trained to call them, or give a template as prompt.template. "
                "To leave out a row's tools, add their column to data.ignore_columns."
            )
        if lost := [what for each, what in marks.items() if each not in text]:
            raise UserError(f"{template} leaves out {lost[0]}. Change the data, or give a template as prompt.template.")

    @functools.cached_property
    def _bare_prompt(self) -> str:
        return self.render(as_messages(PLACEHOLDER))

    @functools.cached_property
    def _prompt_ending(self) -> str:
        """The markup after a user's message, or "" if it has no marker, so that any text might hold it."""
        ending = self._bare_prompt.rpartition(PLACEHOLDER)[2].strip()
        return ending if self.escape(ending) != ending else ""

    @functools.cached_property
    def _reply_closing(self) -> str:
        return self._after([QUESTION, _REPLY], reply=False)

    @functools.cached_property
    def _turn_marker(self) -> re.Pattern[str]:
        """Finds what could end a message or start one. A prompt may still show the model its tags for calls."""
        plain = ""
        for chat in ([QUESTION], [QUESTION, _REPLY, QUESTION], [QUESTION | {"role": "system"}, QUESTION]):
            with contextlib.suppress(UserError):
                plain += self._run(chat, True, {})
        used = {
            token.content
            for token in self._added.values()
            if token.content in plain or (token.special and token.content in self._source)
        }
        return chat_text.any_of((used | self._ends) - chat_text.MARKER_TOKENS)

    @functools.cached_property
    def _any_marker(self) -> re.Pattern[str]:
        """Also finds tags such as `</tool_call>`, but not a `<think>` that decodes as ordinary text."""
        in_text = {token.content for token in self._added.values() if not token.special} & chat_text.MARKER_TOKENS
        return re.compile(f"{chat_text.any_of({*self.markers.values()} - in_text).pattern}|{self._turn_marker.pattern}")
