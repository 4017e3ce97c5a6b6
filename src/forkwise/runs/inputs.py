"""`inputs.json`: digests of the data, the user's code and the starting weights, which lie outside the run.

A function's digest covers its source, and the functions, classes and constants that it uses, in its own file and in
the user's files that it imports. So comments, layout and the rest of a script, such as its `steps`, may change.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import json
import linecache
import logging
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NotRequired

import numpy as np
import xxhash
from typing_extensions import TypedDict

from forkwise.core.errors import UserError
from forkwise.core.files import replace_file
from forkwise.core.references import name_of
from forkwise.core.settings import Settings
from forkwise.core.types import MAIN_POLICY, Problem
from forkwise.data.identity import data_digest
from forkwise.runs.config import Config
from forkwise.runs.migration import WITHOUT_INPUTS, upgrade_inputs
from forkwise.runs.records import DamagedFile, read_record, read_status
from forkwise.tasks.agents.program import ProgramTask

if TYPE_CHECKING:
    from forkwise.learner.learner import Learner
    from forkwise.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

_FORMAT = 2
_INSTALLED = (
    *(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()),
    str(Path(__file__).parents[1]),
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EVERY_NAME = "*"
_WHOLE_SCRIPT = "<script>"
_MAX_SERVED_GAP = 0.1
"""In nats per token. A server's rounding depends on its GPU and its batch, so its scores have no digest."""

Symbol = tuple[str, str]
"""A file, and a name in it."""


def code_digests(config: Config, without: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns a digest for each table of the config that holds code of the user's."""
    tables = {key: value for key, value in config if key not in ("data", "model", *without)}
    sources = {key: _sources(list(_symbols(value))) for key, value in tables.items()}
    return {key: _digest(sorted(texts)) for key, texts in sources.items() if texts}


def grading_digest(config: Config) -> str:
    """Returns one digest of all the user's code that can change an evaluation's grades."""
    return _digest(list(code_digests(config, without=("rollout", "credit", "loss")).values()))


def _digest(texts: list[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(texts).encode(errors="surrogatepass"))


def _symbols(value: Any) -> Iterator[Symbol]:
    """Yields where each function, class and part in a setting is defined."""
    if isinstance(value, str):
        file, _, name = value.rpartition(":")
        if file.endswith(".py"):
            yield file, name
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _symbols(each)
    elif not isinstance(value, int | float | None):
        yield from _symbols(name_of(value))  # It may have been imported as file.py:name, where a call makes it.
        if isinstance(value, functools.partial):
            yield from _symbols([value.func, value.args, value.keywords])
        elif isinstance(value, Settings):
            yield from _symbols(dict(value))
        if isinstance(value, ProgramTask):
            yield from ((file, _WHOLE_SCRIPT) for file in _scripts_of(value.command))
        yield from _definition_of(getattr(value, "__self__", None) or value)


def _scripts_of(command: Sequence[str]) -> Iterator[str]:
    for before, argument in itertools.pairwise(["", *command]):
        if argument.endswith(".py"):
            yield argument
        elif before == "-m":  # Python looks for a module in the working directory, as if a file there imported it.
            yield from _files_of(f"{argument}.__main__", 0, "script.py") or _files_of(argument, 0, "script.py")


def _definition_of(value: Any) -> Iterator[Symbol]:
    if code := getattr(inspect.unwrap(value), "__code__", None):
        yield code.co_filename, f"<lambda>{code.co_firstlineno}" if code.co_name == "<lambda>" else code.co_name
        return
    kind = value if isinstance(value, type) else type(value)
    methods = filter(inspect.isfunction, vars(kind).values())  # A notebook's cell is known only to its functions.
    files = [
        getattr(sys.modules.get(kind.__module__), "__file__", ""),
        *(each.__code__.co_filename for each in methods),
    ]
    yield from ((file, kind.__name__) for file in files if file)


def _sources(pending: list[Symbol]) -> set[str]:
    """Returns the statements that define the symbols, and those that they depend on."""
    read = functools.cache(_statements_by_name)
    seen: set[Symbol] = set()
    texts = set()
    while pending:
        file, name = symbol = pending.pop()
        if symbol in seen:
            continue
        seen.add(symbol)
        statements = read(file)
        if name == _EVERY_NAME:
            pending += [(file, each) for each in statements if each != _WHOLE_SCRIPT]
        for statement in [*statements.get(name, ()), *statements.get(_EVERY_NAME, ())]:
            pending += [(file, each) for each in _free_names(statement)]
            pending += _imported(statement, file, name)
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                texts.add(ast.unparse(statement))
    return texts


def _statements_by_name(file: str) -> dict[str, list[ast.AST]]:
    """Returns what defines each name in a user's file, or in a notebook's cell. An installed file gives nothing."""
    if any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in _INSTALLED):
        return {}
    linecache.checkcache(file)
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # Running it would fail too, with a better message.
        return {}
    found: dict[str, list[ast.AST]] = {_WHOLE_SCRIPT: [module]}
    for node in ast.walk(module):
        if isinstance(node, (*_DEFINITIONS, ast.Lambda)):
            found.setdefault(getattr(node, "name", f"<lambda>{node.lineno}"), []).append(node)
    for statement in _outside_definitions(module):
        for name in _bound_names(statement):
            found.setdefault(name, []).append(statement)
    return found


def _outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    """Yields a module's assignments and imports, including those under `if`, `try` and the like."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Import | ast.ImportFrom):
            yield child
        elif not isinstance(child, _DEFINITIONS):
            yield from _outside_definitions(child)


def _bound_names(statement: Any) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set(map(_local_name, statement.names))
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _local_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _free_names(statement: ast.AST) -> set[str]:
    nodes = list(ast.walk(statement))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {node.id for node in names} - local


def _imported(statement: ast.AST, file: str, name: str) -> Iterator[Symbol]:
    """Yields what an import gives for `name`, or all that the imports inside a definition give."""
    for node in ast.walk(statement):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            if node is statement and _local_name(alias) not in (name, _EVERY_NAME):
                continue
            package, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
            yield from ((each, _EVERY_NAME) for each in _files_of(f"{package}.{alias.name}", level, file))
            if isinstance(node, ast.ImportFrom):
                wanted = name if alias.name == _EVERY_NAME else alias.name
                yield from ((each, wanted) for each in _files_of(package, level, file))


def _files_of(module: str, level: int, importer: str) -> list[str]:
    """Returns a module's file, as a list of one or none, without importing it."""
    folders = Path(importer).resolve().parents
    roots = folders[level - 1 : level] if level else [folders[0], *map(Path, sys.path)]
    places = [root.joinpath(*module.split(".")) for root in roots]
    for place in places:
        for file in (Path(f"{place}.py"), place / "__init__.py"):
            if file.is_file():
                return [str(file)]
    return []


class DataDigest(TypedDict):
    problems: int
    digest: str


class Inputs(TypedDict):
    format: int
    data: DataDigest | None
    """None if the run's problems don't come from `data.train`."""
    code: dict[str, str]
    """For each table of the config that holds code of the user's, a digest of that code."""
    dtype: Literal["bfloat16", "float32"]
    """The dtype that the main policy ran in, and was exported in."""
    frozen: dict[str, str]
    """For each policy, a digest of the weights that don't train, and so are in no checkpoint."""
    reference: dict[str, str]
    """For each policy whose loss has a reference policy, a digest of the other weights before the first step."""
    served: NotRequired[dict[str, list[float]]]
    """For each model on a server, by the name that it was loaded from, its log-probabilities of a fixed text."""


def read_inputs(run: Path) -> Inputs | None:
    """Returns None for a run from before this file existed."""
    file = run / "inputs.json"
    try:
        return read_record(file, Inputs, _FORMAT, upgrade_inputs) if file.exists() else None
    except DamagedFile as error:
        raise DamagedFile(f"{error} Delete it to go on without checking the run's data and weights.") from error


class InputCheck:
    """Refuses to resume a run whose inputs have changed, and records them for the next resume."""

    def __init__(self, run: Path, resumes: bool) -> None:
        self._run = run
        self._before = read_inputs(run) if resumes else None
        if resumes and not self._before:
            logger.warning(
                "%s has no inputs.json, so its data and starting model can't be checked. %s", run, WITHOUT_INPUTS
            )
        self._now = Inputs(format=_FORMAT, data=None, code={}, dtype="float32", frozen={}, reference={})

    def check_data(self, problems: Sequence[Problem] | None) -> None:
        now = self._now["data"] = DataDigest(problems=len(problems), digest=data_digest(problems)) if problems else None
        if self._before and (before := self._before["data"]) and before != now:
            count = len(problems or ())
            change = f"has {count:,} problems, and had {before['problems']:,}"
            change = "has other rows, or another order" if count == before["problems"] else change
            raise self._refusal(
                f"its training data has changed. It {change}. Give it the data that it began with, and "
                "evaluation sets that share the same problems with it"
            )

    def check_code(self, config: Config) -> None:
        """A run that failed may have edited code, since that is how a faulty reward is mended."""
        now = self._now["code"] = code_digests(config)
        before = self._before["code"] if self._before else {}
        if not (edited := [f"[{table}]" for table, digest in before.items() if now.get(table) != digest]):
            return
        change = f"your code in {' and '.join(edited)} has been edited"
        status = read_status(self._run)
        if not status or status["state"] != "failed":
            raise self._refusal(f"{change}. Undo that, or start a new run with --model {self._run}")
        logger.warning("Since the run failed, %s. Its later figures may not be comparable with the earlier.", change)

    def check_weights(
        self, models: Mapping[str, LanguageModel], learners: Mapping[str, Learner], *, is_users_model: bool
    ) -> None:
        """Takes each policy's model, and the learners of those that train. Call it on every rank, before a restore."""
        now = self._now
        now["dtype"] = "bfloat16" if models[MAIN_POLICY].dtype.itemsize == 2 else "float32"
        for name, model in models.items():
            learner = learners.get(name)
            now["frozen"][name] = weights_digest(model, trainable=False if learner else None)
            if learner and learner.uses_reference:
                now["reference"][name] = weights_digest(model, trainable=True)
        remedy = "Put back the model that it began with"
        if is_users_model:
            remedy = "A loaded model is trained in place, so load it again as it was when the run began, and pass that"
        before = self._before or now
        for what, then, current in (
            ("frozen weights", before["frozen"], now["frozen"]),
            ("reference weights for the KL term", before["reference"], now["reference"]),
        ):
            for name, _ in then.items() - current.items():
                owner = "model" if name == MAIN_POLICY else name
                raise self._refusal(f"the {owner}'s {what} have changed. {remedy}")

    def check_served(self, served: dict[str, list[float]]) -> None:
        self._now["served"] = (self._before or self._now).get("served", served)
        for name, then in self._now["served"].items():
            now = served.get(name, [])
            if len(now) != len(then) or np.abs(np.subtract(now, then)).mean() > _MAX_SERVED_GAP:
                raise self._refusal(f"the server no longer has the weights of {name!r} that the run began with")

    def save(self) -> None:
        replace_file(self._run / "inputs.json", json.dumps(self._now, indent=1).encode())

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"Can't resume {self._run}: {reason}. To go on despite the change, delete {self._run / 'inputs.json'}."
        )


def weights_digest(model: LanguageModel, trainable: bool | None = None) -> str:
    """Returns a digest of the model's weights, or of those that do or don't train. No device or dtype changes it."""
    import torch

    from forkwise.models.loading import fingerprint

    chosen = [
        weight
        for name, weight in model.network.named_parameters()
        # Quantised bytes depend on the device. A new adapter's A is random, and has no effect until B changes.
        if trainable in (None, weight.requires_grad) and weight.is_floating_point() and ".lora_A." not in name
    ]
    return fingerprint(map(model.whole, chosen), torch.bfloat16)
