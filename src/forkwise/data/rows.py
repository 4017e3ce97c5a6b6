"""Turns the rows of a table into problems."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forkwise.core.chat_text import templated_turn
from forkwise.core.types import TEMPLATE_ARGS, TOOLS, Message, Problem, Prompt, as_messages
from forkwise.core.user_code import blaming, is_built_in
from forkwise.data.choices import Choices, find_options
from forkwise.data.columns import CHAT_COLUMNS, choose_columns, joined_columns
from forkwise.data.messages import PartReader, as_prompt
from forkwise.data.pictures import PICTURES, RowPictures, is_picture
from forkwise.data.settings import DataSettings, PromptTemplate
from forkwise.data.tables import LISTS, Table, Values, as_text, folded, has_words, is_label, squeezed, texts_in
from forkwise.tasks.base import Task

logger = logging.getLogger(__name__)

ANSWER_MARK = re.compile(r"(?:\\boxed\{|####|<answer>|\banswer(?: is|:))[\s*$(:]*", re.IGNORECASE)


class RowReader:
    """Works out a table's shape once, so that each row takes little time. Raises a UserError if that is ambiguous."""

    def __init__(
        self, table: Table, task: Task, data: DataSettings, *, source: int = 0, needs_prompt: bool = True
    ) -> None:
        self.table, self.task, self.data, self._source = table, task, data, source
        self._is_built_in = is_built_in(task)
        self._template = PromptTemplate(data.prompt_template) if data.prompt_template else None
        shown = set(map(folded, self._template.variables if self._template else ()))
        visible = table.without(data.ignore_columns or ())
        options = find_options(visible, task, data)
        self.columns = choose_columns(visible, task, data, has_options=bool(options), needs_prompt=needs_prompt)
        """The column for each role."""
        if not data.verbatim and "text" not in self.columns:
            self.columns |= joined_columns(visible.without(shown), self.columns.get("prompt"))

        wants_text_alone = not needs_prompt or (data.skip_images and data.names_the_prompt and not data.verbatim)
        pictures = [] if wants_text_alone else [name for name in visible.names if PICTURES.fullmatch(folded(name))]
        self._pictures = {name: table.getter(name) for name in pictures}
        self._folder = Path(table.source).parent if Path(table.source).is_file() else Path()
        if filled := [name for name in pictures if any(is_picture(name, cell) for cell in table.cells(name))]:
            self.columns["images"] = ", ".join(filled)

        used = [*self.columns.values(), *(options.names if options else ()), *shown, *filled]
        used += [name.partition(".")[0] for name in used]
        self.left_out, self.unused = table.without(used).names, visible.without(used).names
        """The columns that have no role: all of them, and those that the user didn't ask to ignore."""

        self._get = {role: table.getter(column) for role, column in self.columns.items()}
        self._get_answer, self._get_solution = (table.getter(self.columns.get(role)) for role in ("answer", "solution"))
        self._chat_roles = [role for role in CHAT_COLUMNS if role in self.columns]
        self._makes_messages = data.as_messages or bool(self._chat_roles)
        self._is_prompt_column = folded(self.columns.get("prompt")) == "prompt"
        if self._template:
            self.columns = {"prompt": "data.prompt_template"} | self.columns
            if task.needs_answer and folded(answer := self.columns.get("answer")) in shown:
                logger.warning("data.prompt_template shows '%s', which is the answer in %s.", answer, table.source)
        self._choices = None
        if options or task.needs_options:
            sample = list(self._sample(having=options.names[0] if options else None))
            self._choices = Choices(table, options, task, data, sample)
        if options:
            self.columns["choices"] = ", ".join(options.names)

    def problem(self, values: Values, origin: str) -> Problem:
        """Returns a row's problem, prepared by the task. Raises a ValueError with the reason if the row is unusable."""
        try:
            problem = self._read(values, origin)
        except ValueError:
            if not self.task.writes_prompts:
                raise
            problem = Problem("", self._get_answer(values), None, self.table.completed(values), origin, self._source)
        if problem.answer is None and problem.solution is None and self.task.needs_answer:
            raise ValueError("it has no answer")
        if self._choices:
            problem = self._choices.add_to(problem)
        if self._is_built_in:
            return self.task.prepare(problem)
        with blaming(self.task, "prepare", problem, passing=ValueError):
            prepared = self.task.prepare(problem)
            return replace(prepared, source=self._source) if self._source else prepared

    def _read(self, values: Values, origin: str) -> Problem:
        values = self.table.completed(values)
        if self.data.skip_images or "text" in self._get:
            for column, get in self._pictures.items():
                if is_picture(column, get(values)):
                    raise ValueError(f"it has a picture. To use its text alone, add '{column}' to data.ignore_columns")
        if "text" in self._get:
            if not isinstance(text := self._get["text"](values), str):
                raise ValueError(f"'{self.columns['text']}' has no text")
            return Problem("", None, text, values, origin, self._source, is_plain_text=True)
        prompt = self._with_pictures(self._prompt_cell(values, origin), values)
        answer, solution = self._get_answer(values), self._get_solution(values)
        if solution is not None:
            solution = _solution_in(solution, answer, lambda part: self._row_pictures(values).for_part(part))
        if isinstance(prompt, str) and not isinstance(solution, list) and not self._makes_messages:
            return Problem(prompt, answer, solution, values, origin, self._source)

        # The assistant's turns in a `prompt` column are given to the model. Any others show it what to write.
        is_given = self._is_prompt_column and isinstance(prompt, list)
        messages, completion = self._split(as_messages(prompt), solution, is_given)
        if self._makes_messages or isinstance(prompt, list):
            prompt = self._with_chat_columns(messages, values) if self._chat_roles else messages
        text = solution if isinstance(solution, str) else _first_reply(completion)
        return Problem(prompt, answer, text, values, origin, self._source, (), completion, is_transcript=not is_given)

    def _with_pictures(self, cell: Any, values: Values) -> Prompt:
        if self.data.skip_images:
            return as_prompt(cell, _refuse_image)
        if not self._pictures:  # Only a content part can bring one.
            return as_prompt(cell, lambda part: self._row_pictures(values).for_part(part))
        pictures = self._row_pictures(values)
        return pictures.placed_in(as_prompt(cell, pictures.for_part))

    def _row_pictures(self, values: Values) -> RowPictures:
        cells = {name: get(values) for name, get in self._pictures.items()}
        return RowPictures(cells, self._folder, self.table.downloads, bool(self.data.fetch_images))

    def _prompt_cell(self, values: Values, origin: str) -> Any:
        if self._template:
            if not (text := self._template.render(values, origin)).strip():
                raise ValueError("data.prompt_template gives no text")
            return text
        if "prompt" not in self._get:
            return ""
        if (cell := self._get["prompt"](values)) is None:
            raise ValueError(f"'{self.columns['prompt']}' is empty")
        if "story" in self._get and isinstance(cell, str):
            story = "\n\n".join(texts_in(self._get["story"](values)))
            # A question may repeat its story. A word or two is in it only by chance.
            if story and (is_label(story) or squeezed(story) not in squeezed(cell)):
                cell = f"{cell}\n\n{story}" if self.columns["story"] == "input" else f"{story}\n\n{cell}"
        return cell

    def _split(
        self, prompt: list[Message], solution: Prompt | None, is_given: bool
    ) -> tuple[list[Message], list[Message]]:
        """Returns the prompt and its completion: the solution's messages, or else the prompt's last one."""
        completion: list[Message] = []
        if prompt[-1]["role"] == "assistant" and not self._is_prefill(prompt[-1], is_given):
            prompt, completion = prompt[:-1], prompt[-1:]
        if not prompt or (len(prompt) == 1 and prompt[0]["role"] == "assistant"):
            raise ValueError("the prompt has only an assistant message")
        if isinstance(solution, list):  # A whole conversation repeats the prompt first.
            completion = solution[len(prompt) :] if solution[: len(prompt)] == prompt else solution
        return prompt, [] if isinstance(solution, str) else completion

    def _is_prefill(self, last: Message, is_given: bool) -> bool:
        if not last["content"] or "tool_calls" in last:
            return False
        if self.data.last_assistant:
            return self.data.last_assistant == "prefill"
        is_only_reference = self.task.needs_answer and not self.columns.keys() & {"answer", "solution"}
        return is_given and not is_only_reference

    def _with_chat_columns(self, messages: list[Message], values: Values) -> list[Message]:
        cells = {role: self._get[role](values) for role in self._chat_roles}
        given = {role: CHAT_COLUMNS[role][1](cell) for role, cell in cells.items() if cell is not None}
        system, history, text = given.get("system", ""), given.get("history", []), messages[0]["content"]
        if templated_turn(text):
            if history or system not in text:
                column = self.columns["history" if history else "system"]
                raise ValueError(f"it is templated already, so add '{column}' to its text, or to data.ignore_columns")
        elif messages[0]["role"] == "system":
            both = text if system in text else f"{system}\n\n{text}"
            messages = [messages[0] | {"content": both}, *history, *messages[1:]]
        else:
            messages = [{"role": "system", "content": system}, *history, *messages] if system else history + messages
        tools = [] if _lists_tools(messages[0], given.get("tools", [])) else given.get("tools")
        extras = {TOOLS: tools, TEMPLATE_ARGS: given.get("template arguments")}
        return [messages[0] | {key: value for key, value in extras.items() if value}, *messages[1:]]

    def _sample(self, having: str | None) -> Iterator[Problem]:
        for values in self.table.sample(having):
            with contextlib.suppress(ValueError):  # The row is reported when its turn comes.
                yield self._read(values, self.table.source)


def _lists_tools(first: Message, tools: Sequence[Message]) -> bool:
    """Returns whether a system message holds the tools' schemas already, as in Hermes's data."""
    names = (re.escape(str(tool["function"]["name"])) for tool in tools)
    return first["role"] == "system" and all(re.search(rf"name\W: \W{name}\W", first["content"]) for name in names)


def picture_columns(data: DataSettings) -> Callable[[str], object] | None:
    """Returns a test for the columns whose pictures the model is shown."""
    ignored = set(map(folded, data.ignore_columns or ()))
    return None if data.skip_images else lambda name: PICTURES.fullmatch(folded(name)) and folded(name) not in ignored


def states_answer(text: str, answer: Any) -> bool:
    """Returns whether the text holds the reference answer, or marks a final answer."""
    _, *marked = ANSWER_MARK.split(text)
    return any(marked[-1:]) or any(has_words(text.casefold(), each.strip("$").casefold()) for each in texts_in(answer))


def _refuse_image(part: Any) -> str:
    raise ValueError("a message has an image, and data.skip_images is set")


def _solution_in(cell: Any, answer: Any, read_image: PartReader) -> Prompt | None:
    """Returns a cell's text or messages. Of a list of solutions it takes the first, and a list of steps it joins."""
    if isinstance(cell, int | float):
        return as_text(cell)
    if isinstance(cell, LISTS) and len(cell) and all(isinstance(each, str) for each in cell):
        texts = [each for each in cell if each.strip()] or [""]
        is_whole = "\n" in texts[0].strip() or states_answer(texts[0], answer)
        return (texts[0] if is_whole else "\n".join(texts)) or None
    with contextlib.suppress(ValueError):
        messages = as_prompt(cell, read_image)
        if isinstance(messages, list) and any(each["role"] == "assistant" for each in messages):
            return messages
    return cell if isinstance(cell, str) else None  # JSON with no assistant in it is a reply's own text.


def _first_reply(completion: list[Message]) -> str | None:
    """Returns what the assistant says last, after any tool calls, before the user speaks again."""
    text = ""
    for message in completion:
        if message["role"] == "user":
            break
        if message["role"] == "assistant":
            text = message["content"]
    return text.strip() or None
