"""Every migration of what earlier releases stored. Each runs when its file is read, and none rewrites the file.

The values and rules here are history, and never follow a change elsewhere. A new setting whose default is not None
needs an entry in `_GAPS`, with the value that behaves as forkwise did without it. A setting that was unset needs none:
see `StoredTable`.

An adapter's `base_model.json` is the one exception. `models/source.py` reads its formats, since `models` can't import
this package.
"""

import functools
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from forkwise.core.chat_text import templated_turn
from forkwise.core.references import AS_OBJECT
from forkwise.core.types import Problem, as_messages
from forkwise.data.identity import Sides, hold_out, questions
from forkwise.data.messages import as_prompt
from forkwise.data.problem_sets import ProblemSet
from forkwise.data.tables import LISTS, folded, unpacked, value_at
from forkwise.models.pieces import token_pieces, tree_pieces

logger = logging.getLogger(__name__)

Record = dict[str, Any]

WITHOUT_INPUTS = (
    "If forkwise 0.1.0 began it, note that rows that it misread are now read correctly, and that RoPE scaling in "
    "model.load_args now takes effect."
)
"""What to tell a user who resumes a run that has no `inputs.json`."""

_READINGS = ("prompt_column", "prompt_template", "choices_column", "choice_answer", "last_assistant")
"""The `[data]` settings that settle ambiguous rows. 0.2.0 and earlier guessed instead, so their runs may add them."""
_OPENING_MARKS = (":", ",", "{", "(", "=", "<answer>", "```python", " is")

_LORA = {"check_targets": False}
_PROMPT = {"end_of_turn": False}
_SAMPLING = {"min_p": 0.0}
_GROUP_CREDIT = {"std_epsilon": 1e-6}
_LOSS = {
    "router_aux": 0.0,
    "count_masked": False,
    "kl_bias_correction": False,
    "importance_mode": "token_truncate",
    "renormalize": False,
    "score_centering": False,
}
_OPTIM = {"warmup_ratio": 0.0, "min_lr_ratio": 0.0, "adam_8bit": False, "passes": 1}

_GAPS: dict[int, dict[str, dict[str, Any]]] = {
    3: {
        "": {"sample_ahead": False},
        "model": {"fast_paths": True},
        "model.lora": _LORA,
        "data": {
            "verbatim": False,
            "skip_images": True,
            "as_messages": False,
            "train_on_eval": True,
            "held_out_by": "question",
            "earlier_rows": True,
            "ignore_columns": [
                *("system", "system_prompt", "history", "tools", "chat_template_kwargs"),
                *("img", "picture", "photo", "image_url", "image_urls", "image_path", "image_paths", "image_1"),
            ],
        },
        "task=reasoning-gym": {"sandbox": "bubblewrap"},  # It had none, and a stored run gets the fixes to safety.
        "reward": {"parse_completions": False, "full_extra_info": False, "prompt_in_solution": False},
        "reward.functions": {"retries": 0, "backoff": 1.0, "threaded": False},
        "prompt": _PROMPT,
        "sampling": _SAMPLING,
        "filter": {"skip_solved": False},
        "credit=group": _GROUP_CREDIT,
        "credit=tree": {"subdivide": False},
        "loss": _LOSS,
        "optim": _OPTIM,
        "log": {"samples": 0},
        "vllm": {
            "start": False,
            "tensor_parallel": 1,
            "command": ["vllm", "serve"],
            "args": [],
            "max_staleness": 0,
            "transfer_timeout": 120.0,
            "check_digests": True,
        },
        "offline": {"validation": 0.0, "train_on": "last"},
        "hints.lora": _LORA,
        "hints.prompt": _PROMPT,
        "hints.sampling": _SAMPLING,
        "hints.credit=group": _GROUP_CREDIT,
        "hints.credit=tree": {"subdivide": False},
        "hints.loss": _LOSS,
        "hints.optim": _OPTIM,
    },
}
"""For each format, what earlier ones may lack, by table. `credit=group` is `[credit]` when its kind is `group`."""


# Configs


def upgrade_config(config: Mapping[str, Any]) -> Record:
    """Returns a stored config with its gaps filled. Its `format` still says which release wrote it."""
    upgraded = _copy_tables(dict(config))
    for version, gaps in _GAPS.items():
        if config.get("format", 1) >= version:
            continue
        for place, values in gaps.items():
            path, _, kind = place.partition("=")
            for table in _tables_at(upgraded, path.split(".") if path else []):
                if not kind or table.get("kind") == kind:
                    for key, value in values.items():
                        table.setdefault(key, _copy_tables(value))
    return upgraded


def upgrade_for_resume(before: Record, now: Record) -> tuple[Record, Record]:
    """Returns a run's settings and a resume's, both with dotted keys, made equal in what its release did not store."""
    if before.get("format") in (1, 2):
        before = {f"data.{name}": now.get(f"data.{name}") for name in _READINGS} | before
    if before.get("format") != 1:
        return before, now
    for key, kind in before.items():  # It has the name of a user's part, but not its arguments.
        part = key.removesuffix("kind")
        if key.endswith(".kind") and ":" in kind and sum(other.startswith(part) for other in before) == 1:
            kept = {other: value for other, value in now.items() if other == key or not other.startswith(part)}
            if kept == now and now.get(key) == kind:
                logger.warning("This run's config has no arguments for %s. If it was given any, pass them again.", kind)
            now = kept
    return before, now


def changed_prompts(
    config: Record, problems: Sequence[Problem], columns: str, last_assistant: str | None
) -> str | None:
    """Returns why it is unknown where a run's prompts end, if it is so. `columns` holds their names.

    0.2.0 and earlier told a prefill from a solution by its text. They also passed messages on as they were written,
    which was a fault, so a run goes on with today's form of them.
    """
    if config.get("format", 1) >= 3:
        return None
    endings, reformed = [], []
    for problem in problems:
        column, cell = _prompt_cell(problem, columns)
        if isinstance(messages := as_prompt(cell), str) or (earlier := _messages_of_0_2(cell)) is None:
            continue
        if _as_shown(messages) != _as_shown(earlier):
            reformed.append(problem.origin)
        if messages[-1]["role"] == "assistant" and (text := messages[-1]["content"]):
            endings.append((folded(column), text, as_messages(problem.prompt)[-1]["role"] == "assistant"))
    is_shared = len(endings) > 1 and len({text for _, text, _ in endings}) == 1
    for column, text, is_prefill in endings:
        is_open = text.count("<think>") > text.count("</think>") or text.rstrip().endswith(_OPENING_MARKS)
        is_sure = is_shared or is_open or column in ("messages", "conversations")
        if not last_assistant and (not is_sure or is_prefill != (is_shared or is_open)):
            return "its last assistant messages are now read by another rule. Set data.last_assistant as it read them"
    if reformed:
        logger.warning(
            "The roles, calls or parts in %d of this run's prompts, first %s, now reach the model in the form that its "
            "chat template expects. Its later figures may not be comparable with the earlier.",
            *(len(reformed), reformed[0]),
        )
    return None


def rows_of_0_2(data: ProblemSet) -> ProblemSet:
    """Leaves out the rows whose messages 0.2.0 couldn't read, since a run's order and its digest depend on its rows."""
    kept, skipped = [], []
    for problem in data.problems:
        if _messages_of_0_2(_prompt_cell(problem, data.columns.get("prompt", ""))[1]) is None:
            skipped.append(f"{problem.origin}: forkwise 0.2.0 couldn't read its messages")
        else:
            kept.append(problem)
    if not skipped or not kept:
        return data
    logger.warning("Skipped %d rows of %s, as this run did before. %s.", len(skipped), data.name, skipped[0])
    return replace(data, problems=kept, skipped=[*data.skipped, *skipped])


def hold_out_as_0_2(whole: ProblemSet, fraction: float) -> Sides:
    """0.2.0 and earlier chose among the rows that they could read, by their messages as they were written."""
    read, asked = [], []
    for problem in whole.problems:
        _, cell = _prompt_cell(problem, whole.columns.get("prompt", ""))
        if (earlier := _messages_of_0_2(cell)) is None:
            continue
        read.append(problem)
        if not earlier or _as_shown(earlier) == _as_shown(as_messages(as_prompt(cell))):
            asked.append(problem)
        else:
            has_solution = earlier[-1]["role"] == "assistant" != as_messages(problem.prompt)[-1]["role"]
            asked.append(Problem(earlier[:-1] if has_solution else earlier))
    _, held = hold_out(read, questions(asked), fraction)
    held_ids = set(map(id, held))
    return [problem for problem in whole.problems if id(problem) not in held_ids], held


def _prompt_cell(problem: Problem, columns: str) -> tuple[str, Any]:
    cells = ((name, value_at(problem.columns, name)) for name in columns.split(", "))
    return next(((name, cell) for name, cell in cells if isinstance(cell, (str, *LISTS))), ("", ""))


def _as_shown(messages: list[Record]) -> list[list[Any]]:
    keys = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name")
    return [[message.get(key) for key in keys] for message in messages]


def _messages_of_0_2(cell: Any) -> list[Record] | None:
    """Returns no messages if it took the cell for text, and None if it skipped the row, as for a call with no text."""
    if isinstance(cell, str):
        is_saved = cell.startswith("[") and "role" in cell[:1000] and "}\n {" not in cell
        cell = unpacked(cell, parse_float=str) if is_saved else None
        if not isinstance(cell, list) or not all(isinstance(each, dict) and "role" in each for each in cell):
            return []
    messages = []
    for written in cell:
        message = dict(written)
        if "role" not in message:
            role = {"human": "user", "gpt": "assistant"}.get(message["from"], message["from"])
            message = {"role": role, "content": message.get("value")}
        if isinstance(parts := message.get("content"), LISTS):
            texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
            message["content"] = "".join(texts) if all(isinstance(each, str) for each in texts) else None
        if not isinstance(message["role"], str) or not isinstance(message.get("content"), str):
            return None
        if len(cell) > 1 and message["role"] == "user" and templated_turn(message["content"]):
            return None
        messages.append(message)
    return messages


def without_marks(value: Any) -> Any:
    """Strips `AS_OBJECT` from stored settings, so that they can be compared with format 1, which never has it."""
    if isinstance(value, dict):
        return {key: without_marks(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_marks(each) for each in value]
    return value.removesuffix(AS_OBJECT) if isinstance(value, str) else value


def _copy_tables(value: Any) -> Any:
    """Copies tables and lists, but not the objects in them, such as a loaded model."""
    if type(value) is dict:
        return {key: _copy_tables(each) for key, each in value.items()}
    return [_copy_tables(each) for each in value] if type(value) is list else value


def _tables_at(value: Any, path: list[str]) -> Iterator[Record]:
    """Yields the table at a path, or each table of a list there. A table that is absent was turned off."""
    if isinstance(value, list):
        for each in value:
            yield from _tables_at(each, path)
    elif isinstance(value, dict) and path:
        yield from _tables_at(value.get(path[0]), path[1:])
    elif isinstance(value, dict):
        yield value


# Pools and selections


def upgrade_pool_identity(identity: Mapping[str, Any], revision: str | None) -> Record:
    """Returns what a pool's responses depend on, with the same gaps filled as in a config.

    0.2.0 and earlier didn't record the model's revision, so it is taken to be the job's `revision`.
    """
    sampling = {key.removeprefix("sampling."): value for key, value in identity.items() if key.startswith("sampling.")}
    tables = {"task": identity.get("task"), "reward": identity.get("reward"), "prompt": identity.get("prompt format")}
    config = upgrade_config({**tables, "sampling": sampling})
    return {
        "model.revision": revision,
        **identity,
        "task": config["task"],
        "reward": config["reward"],
        "prompt format": config["prompt"],
        **{f"sampling.{key}": value for key, value in config["sampling"].items()},
    }


def find_pool_tokens(run: Path, offline: Mapping[str, Any]) -> int | None:
    """Returns the `pool_tokens` that 0.1.0 didn't log, from the run's selection. It is None if that is gone."""
    import pyarrow.parquet as pq  # Every command imports this module, and few need Parquet.

    name = offline.get("selection")
    if offline.get("source") == "solutions" and not name and not offline.get("pool"):
        return 0
    try:
        file = _find_selection(run, name) if name else run / "selection" / "train.parquet"
        return int(json.loads(pq.read_metadata(file).metadata[b"forkwise"])["funnel"]["tokens_generated"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _find_selection(run: Path, name: str) -> Path:
    """Finds a selection's file by its digest, since `name` is relative to a folder that was not recorded."""
    digest = (run / "selection.sha256").read_text().strip()
    for folder in (Path(), *run.resolve().parents):
        path = folder / Path(name).expanduser()
        for file in filter(Path.is_file, (path, path / "selection" / "train.parquet", path / "train.parquet")):
            with file.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() == digest:
                    return file
    raise FileNotFoundError(name)


# Checkpoints


def has_digests(checkpoint_format: int) -> bool:
    return checkpoint_format >= 2


def stored_weight_name(name: str, stored: Collection[str], checkpoint_format: int) -> str:
    """Returns a weight's name in a checkpoint that holds the weights `stored`.

    Formats 1 and 2 name the weights of a Qwen3.5-like wrapper as its text-only class does, which 0.1.0 loaded.
    """
    text_only = name.replace("model.language_model.", "model.", 1)
    return text_only if checkpoint_format < 3 and name not in stored and text_only in stored else name


def upgrade_weight_shapes(
    shapes: Record, names: Collection[str], other_modalities: tuple[str, ...], checkpoint_format: int
) -> Record:
    """Returns the shapes of a checkpoint's weights, by the `names` that the model has for them.

    Format 1 also holds the weights of a wrapper's other modalities, which have these prefixes and never changed.
    """
    renamed = {stored_weight_name(name, shapes, checkpoint_format): name for name in names}
    unused = other_modalities if checkpoint_format == 1 else ()
    return {renamed.get(name, name): shape for name, shape in shapes.items() if not name.startswith(unused)}


# A run's inputs, status and trackers


def upgrade_inputs(inputs: Record) -> Record:
    """Format 1 has no digests of the user's code."""
    return {"code": {}} | inputs if inputs["format"] == 1 else inputs


def chose_rows_as_today(inputs: Mapping[str, Any] | None) -> bool:
    """Returns whether a job would now train on the rows that a run did. 0.2.0 and earlier chose them differently."""
    return inputs is not None and inputs["format"] >= 2


def infer_exported_step(
    run: Path, config: Mapping[str, Any], last_step: int, evaluations: Sequence[Record]
) -> int | None:
    """Returns the step in `model/` of a run that has no `status.json`, or None if the run has not finished.

    0.1.0 evaluated and saved a run's last step, and then exported its best or its last.
    """
    accuracies = defaultdict(list)
    for line in evaluations:
        if line["step"]:
            accuracies[line["step"]].append(line["eval_accuracy"])
    patience = config.get("eval", {}).get("patience")
    best = max(accuracies, key=lambda step: fmean(accuracies[step])) if patience and accuracies else last_step
    is_out_of_patience = bool(patience) and sum(step > best for step in accuracies) >= patience
    saved = {path.name for path in run.glob("checkpoints/step-*")}
    has_finished = (
        (run / "model").exists()
        and (is_out_of_patience or last_step >= (config.get("steps") or 0))
        and (not evaluations or last_step in accuracies)
        and (not saved or f"step-{last_step:06}" in saved)
    )
    return best if has_finished else None


def find_wandb_id(run: Path) -> str | None:
    """Returns the id of a run that has no `wandb_run_id` file. wandb's own log is named after the id."""
    logs = sorted(run.glob("wandb/*run-*/run-*.wandb"))
    return logs[-1].stem.removeprefix("run-") if logs else None


# Evaluations in `metrics.jsonl`


def upgrade_evaluation(line: Record, most_ungraded: float) -> Record:
    """0.2.0 and earlier counted a response that the grader failed on as wrong, so their accuracy is a lower bound."""
    ungraded = line.get("grader_errors") or 0
    if "accuracy_low" in line or ungraded <= most_ungraded:
        return line
    low = line["eval_accuracy"]
    bounds = {"accuracy_low": low, "accuracy_high": min(low + ungraded, 1.0)}
    return line | bounds | {"eval_accuracy": None, "accuracy_se": None}


def evaluation_origin(config: Mapping[str, Any], dataset: str) -> str:
    """Returns the settings that chose a set's problems. They stand in for `data_digest`, which 0.2.0 didn't log."""
    data = config.get("data", {})
    sources = [each for each in data.get("eval", ()) if dataset == each or Path(each).name.startswith(f"{dataset}.")]
    if not sources:
        sources = [data.get("eval"), data.get("train") or config.get("task"), data.get("held_out")]
    return repr([dataset, sources, data.get("subset"), data.get("eval_split"), config.get("eval", {}).get("limit")])


# Saved rollouts


def upgrade_rollouts(group: Record, run: Path) -> Record:
    """Returns a saved group, with each branch's text decoded together with the tokens before its fork.

    Format 1 decoded a branch alone, so it may start with a broken character or without its space. If the run has
    exported no tokenizer, the group stays as it is.
    """
    members = group["members"]
    if group["format"] > 1 or all(member["parent"] is None for member in members):
        return group
    if not (decode := _decoder_of(run)):
        return group

    def whole(member: Record, key: str) -> list[Any]:
        parent = member["parent"]
        prefix = [] if parent is None else whole(members[parent], key)[: member["fork"]]
        return [*prefix, *member[key]]

    if any("".join(whole(member, "pieces")) != decode(whole(member, "ids")) for member in members):
        pieces = tree_pieces(
            [token_pieces(whole(member, "ids"), decode) for member in members],
            [member["parent"] for member in members],
            [member["fork"] for member in members],
        )
        members = [member | {"pieces": own} for member, own in zip(members, pieces, strict=True)]
    return group | {"members": members, "replaces": group["replaces"] and upgrade_rollouts(group["replaces"], run)}


def _decoder_of(run: Path) -> Callable[[list[int]], str] | None:
    file = run.resolve() / "model" / "tokenizer.json"
    return _load_decoder(file, file.stat().st_mtime_ns) if file.is_file() else None


@functools.lru_cache(maxsize=8)
def _load_decoder(file: Path, modified: int) -> Callable[[list[int]], str] | None:
    """A report asks once for each group, and a tokenizer is slow to load. `modified` keeps the cache fresh."""
    from tokenizers import Tokenizer

    try:
        return functools.partial(Tokenizer.from_file(str(file)).decode, skip_special_tokens=False)
    except Exception:  # The library raises nothing more specific for a damaged file.
        return None
