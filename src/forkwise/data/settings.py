"""The `[data]` table, and its `prompt_template`, which builds a prompt from a row's columns."""

import os
from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, Literal, Self

import jinja2
from jinja2 import meta, nodes, sandbox, visitor
from pydantic import BeforeValidator, Field, PlainSerializer, PositiveFloat, PositiveInt, model_validator

from forkwise.core.errors import UserError
from forkwise.core.settings import Settings
from forkwise.data.files import DataSource, describe
from forkwise.data.options import AnswerForm
from forkwise.data.tables import Values, folded, listed, value_at

MAX_PROMPT_CHARS = 2**22
"""About a million tokens. A longer prompt is refused without being tokenised."""


class PromptTemplate:
    """A variable is a column, in any case, and `row` has them all. The text of a cell is never itself rendered."""

    def __init__(self, text: str) -> None:
        """Raises a ValueError if the template is broken."""
        self._sandbox = _Sandbox(undefined=jinja2.StrictUndefined, finalize=_printable, keep_trailing_newline=True)
        try:
            self.variables = meta.find_undeclared_variables(self._sandbox.parse(text))
            self._template = self._sandbox.from_string(
                _Metering().visit(self._sandbox.parse(text)).set_environment(self._sandbox)
            )
        except (jinja2.TemplateError, RecursionError) as error:
            raise ValueError(f"prompt_template is not valid Jinja: {error}") from error
        if not self.variables:
            raise ValueError("prompt_template names no column. Write one as {{ question }}")

    def render(self, values: Values, origin: str) -> str:
        """Raises a ValueError if this row lacks a value, and a UserError if the template fails."""
        columns = set(map(folded, values))
        variables = {name: value_at(values, name) for name in self.variables if name.casefold() in columns}
        self._sandbox.repeats_left = sandbox.MAX_RANGE
        pieces, length = [], 0
        try:
            for piece in self._template.generate({"row": values} | variables):
                pieces.append(piece)
                _check_size(length := length + len(piece))
        except _NoValue:
            raise ValueError("data.prompt_template prints a cell that has no value") from None
        except Exception as error:  # The template is the user's code.
            hint = f" The columns are: {listed(values)}." if isinstance(error, jinja2.UndefinedError) else ""
            raise UserError(f"data.prompt_template failed on {origin}: {str(error).rstrip('.')}.{hint}") from error
        return "".join(pieces)


class _NoValue(Exception):
    pass


class _Metering(visitor.NodeTransformer):
    """Adds a call to `_Sandbox.metered` for each pass of a loop, and for each expression that can grow a value."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):  # Unlike the body, the test sees every item.
            node.test = _metered(node.test or nodes.Const(True), node.lineno)
        if isinstance(node, nodes.Add | nodes.Concat | nodes.Mod) or (isinstance(node, nodes.Filter) and node.node):
            return _metered(node, node.lineno)
        return node


def _metered(expression: nodes.Node, line: int) -> nodes.Call:
    return nodes.Call(nodes.EnvironmentAttribute("metered"), [expression], [], None, None, lineno=line)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Also stops loops and products that would take for ever, or all the memory."""

    intercepted_binops = frozenset({"*", "**"})
    repeats_left = sandbox.MAX_RANGE

    def metered(self, value: Any) -> Any:
        """Does nothing, so that `call` counts it and measures the value."""
        return value

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = super().call(context, function, *args, **kwargs)
        self.repeats_left -= 1 + (len(result) if isinstance(result, range) else 0)
        if self.repeats_left < 0:
            raise OverflowError(f"it repeats over {sandbox.MAX_RANGE:,} times")
        if isinstance(result, str | list | tuple):
            _check_size(len(result))
        return result

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(count, int):
                _check_size(len(repeated) * count)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_size(left.bit_length() * right)
        return super().call_binop(context, operator, left, right)


def _check_size(size: int) -> None:
    if size > MAX_PROMPT_CHARS:
        raise OverflowError(f"it makes over {MAX_PROMPT_CHARS:,} characters")


def _printable(value: Any) -> Any:
    if value is None:
        raise _NoValue
    return value


def as_sources(given: Any) -> tuple[DataSource, ...]:
    if given is None:
        return ()
    if isinstance(given, str | os.PathLike):
        return (os.fspath(given),)
    if hasattr(given, "num_rows") and hasattr(given, "save_to_disk"):  # A Dataset or a DatasetDict.
        return (given,)
    if not isinstance(given, list | tuple):
        raise ValueError(f"expected a path, a Hub name, a list of dicts or a Dataset, not {given!r:.60}")
    if given and isinstance(given[0], Mapping) and not hasattr(given[0], "save_to_disk"):
        return (given,)
    return tuple(chain.from_iterable(map(as_sources, given)))


Sources = Annotated[
    Any,
    BeforeValidator(as_sources),
    PlainSerializer(lambda sources: list(map(describe, sources)), when_used="json"),
]
"""One source or a list of them, kept as a tuple."""


class DataSettings(Settings):
    """Where the problems come from, which columns hold them, and the order in which they are trained on."""

    train: Sources = ()
    """A file, a glob, a Hub name (`owner/name` or `owner/name:subset`), or a list of these to concatenate."""
    eval: Sources = ()
    """Like `train`, but each source is evaluated as a set of its own."""
    weights: list[PositiveFloat] | None = None
    """Each `train` source's share of the problems drawn, such as `[3, 1]`. By default, its share of the rows."""
    shuffle: bool | None = None
    """Shuffles the problems in each epoch, by default. `false` keeps the order of the rows, for a curriculum."""
    subset: str | None = None
    """The subset (configuration) to load for each Hub data set that doesn't name its own."""
    split: str | None = None
    """The split to train on. By default a data set's only split, or else `train`."""
    eval_split: str | None = None
    """The split to evaluate on: by default the only one, or `test`. If `eval` is unset, it is read from `train`."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of the distinct training problems that is set aside for evaluation."""
    held_out_by: Literal["problem", "question"] = "problem"
    """With `question`, problems that differ only in system prompt or environment are held out together."""
    train_on_eval: bool = False
    """Also trains on the problems that are in an evaluation set. By default, they are left out."""
    limit: PositiveInt | None = None
    """Reads only this many training rows, from the start. With `weights`, it reads this many of each source."""
    prompt_column: str | None = None
    """The column with the prompt, as text or messages. `a.b` names a nested field."""
    prompt_template: str | None = None
    """Builds the prompt from a row's columns, in sandboxed Jinja: `"{{ body }} {{ question }}"`."""
    text_column: str | None = None
    """A column of plain text that `sft` trains on whole, with no prompt and no chat template."""
    ignore_columns: list[str] | None = None
    """Columns that are not recognised by their names, such as a `context` that isn't for the model."""
    verbatim: bool = False
    """Joins no other column to the prompt's, such as a story or `system`."""
    earlier_rows: bool = False
    """Keeps to the rows that 0.2.0 could read, and holds out those that it did. Its stored runs need this."""
    skip_images: bool = False
    """Skips each row that has an image, or reads its text alone if you name the prompt. Earlier releases did so."""
    fetch_images: bool | None = None
    """Downloads the images that rows give as web addresses. By default, such a row is skipped."""
    as_messages: bool = False
    """Makes a text prompt a user's message, so that TRL's reward functions get each completion as messages too."""
    answer_column: str | None = None
    """The column with the reference answer that the verifier checks responses against."""
    solution_column: str | None = None
    """The column with a worked solution, as text or messages."""
    choices_column: str | list[str] | Literal[False] | None = None
    """The column with a question's options, or a list with a column for each option. `false` reads none."""
    choice_answer: AnswerForm | None = None
    """How an answer names its option: by its `letter`, its `text`, or its index from 0 or 1. By default, detected."""
    last_assistant: Literal["prefill", "solution"] | None = None
    """What a prompt's last assistant message is. By default, a prefill in the column `prompt`, and else a solution."""

    @property
    def names_the_prompt(self) -> bool:
        """Whether the user has said what the prompt is, so that it is never second-guessed."""
        return bool(self.prompt_column or self.prompt_template or self.verbatim)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.train):
            raise ValueError(f"weights needs a number for each of the {len(self.train)} sources in data.train")
        if self.prompt_template is not None:
            if self.prompt_column:
                raise ValueError("set either prompt_column or prompt_template, not both")
            PromptTemplate(self.prompt_template)
        return self
