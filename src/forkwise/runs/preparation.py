"""What a run samples before its first step. It is kept in the run's folder, so a resumed run has the same data."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkwise import peers, terminal
from forkwise.errors import UserError
from forkwise.models.chat import ChatFormat
from forkwise.offline.demonstrations import demonstrations_of
from forkwise.offline.funnel import Diagnosis
from forkwise.offline.solutions import check_solutions, solutions_of
from forkwise.runs.config import Config
from forkwise.runs.folder import RunFolder, replace_file
from forkwise.runs.pools import Plan, Pool, check_tokenizer
from forkwise.runs.selections import Examples, Provenance, Selection, rules_of
from forkwise.tasks.agents.base import EpisodicTask
from forkwise.tasks.data import ProblemSet
from forkwise.trajectories import Problem, Sample

if TYPE_CHECKING:
    from forkwise.runs.bench import Bench

logger = logging.getLogger(__name__)

_ONLINE_TABLES = ("rollout", "filter", "length", "credit", "hints")
_ROLLOUTS_AT_ONCE = 512


def needs_data(config: Config) -> bool:
    return not config.offline or config.offline.uses_data


def check_settings(config: Config) -> None:
    """Refuses what an offline job would ignore, or can't find."""
    if not (offline := config.offline):
        return
    defaults = Config()
    for table in _ONLINE_TABLES:
        if getattr(config, table, None) != getattr(defaults, table, None):
            raise UserError(
                f"[{table}] acts only in online training, and this job is offline. "
                "Its responses are set by offline.samples and offline.responses."
            )
    for source in config.data.train:
        if isinstance(source, str) and Selection.named(source).pool.files():
            raise UserError(f"{source} is a selection, not a file of problems. Use --set offline.selection={source}.")
    if offline.selection and config.difficulty:
        raise UserError("[difficulty] can't change a selection that is made. Set offline.pool in its place.")
    if offline.selection and not Selection.named(offline.selection).provenance():
        raise UserError(f"{offline.selection} holds no finished selection. Make one with `forkwise select`.")
    if offline.pool and not ((pool := Selection.named(offline.pool).pool).plan() and pool.files()):
        raise UserError(f"{offline.pool} holds no pool. Name the folder in which `forkwise select` sampled.")


def check_inputs(config: Config, folder: Path, train: ProblemSet | None, chat: ChatFormat) -> None:
    """Runs before any weights are loaded."""
    if not (offline := config.offline):
        return
    if offline.uses_solutions:
        assert train
        if not config.task.finds_solutions:
            check_solutions(train)
    elif offline.selection:
        made = _provenance(selection := Selection.named(offline.selection))
        check_tokenizer(made.tokenizer, made.model, chat, selection.folder)
    elif not _is_under_way(folder):
        check_pool(config, Selection(folder / "selection"), train, chat)


def check_pool(config: Config, selection: Selection, train: ProblemSet | None, chat: ChatFormat) -> None:
    pool = pool_for(config, selection)
    if needs_data(config):
        pool.check_continues(_plan(config, train, chat))
    elif plan := pool.plan():
        check_tokenizer(plan.identity["tokenizer"], plan.config["model"]["name"], chat, pool.folder)


def pool_for(config: Config, selection: Selection) -> Pool:
    assert config.offline
    return (Selection.named(config.offline.pool) if config.offline.pool else selection).pool


def prepare_selection(bench: Bench, selection: Selection) -> Provenance:
    """Samples what the pool lacks, and selects from it unless that is done."""
    config, pool = bench.config, pool_for(bench.config, selection)
    if needs_data(config):
        assert bench.train
        pool.fill(_plan(config, bench.train, bench.policy.chat), bench.train.problems, bench.policy, bench.grader)
    elif (plan := pool.plan()) and (parts := len(pool.files())) < plan.parts:
        logger.warning("%s is unfinished: it has %d of its %d files.", pool.folder, parts, plan.parts)
    made = peers.on_leader(selection.provenance)
    return made if made and made.rules == rules_of(config, pool) else selection.make(pool, config, bench.policy)


def training_problems(bench: Bench, folder: Path) -> Sequence[Problem]:
    """The training set, less what the initial policy finds too easy or too hard."""
    assert bench.train
    config, problems = bench.config, bench.train.problems
    if not (settings := config.difficulty):
        return problems
    _claim(folder, config)
    pool, diagnosis, kept = Pool(folder / "difficulty"), Diagnosis(), []
    chunk = max(1, _ROLLOUTS_AT_ONCE // settings.samples)
    plan = Plan.of(config, bench.policy.chat, problems, settings.samples, [config.sampling.temperature], chunk)
    pool.fill(plan, problems, bench.policy, bench.grader)
    for candidates in (each for chunk in pool.chunks() for each in chunk):
        diagnosis.add(candidates, objection := settings.objection(candidates.pass_rate))
        if not objection:
            kept.append(problems[candidates.index])
    if not kept:
        raise UserError(diagnosis.of_empty_filter())
    terminal.say(diagnosis.of_filter())
    return kept


def offline_examples(bench: Bench, folder: Path) -> Sequence[Sequence[Sample]]:
    config, offline, chat = bench.config, bench.config.offline, bench.policy.chat
    assert offline
    if offline.uses_solutions:
        assert bench.train
        problems = training_problems(bench, folder)
        if isinstance(config.task, EpisodicTask):
            return demonstrations_of(problems, bench.policy, bench.grader)
        return solutions_of(replace(bench.train, problems=problems), chat)
    if offline.selection:
        made = _provenance(selection := Selection.named(offline.selection))
        _say_what_is_trained(selection, made.rules, offline.rules())
    elif _is_under_way(folder):
        made = _provenance(selection := Selection(folder / "selection"))
    else:
        _claim(folder, config)
        made = prepare_selection(bench, selection := Selection(folder / "selection"))
    terminal.say(made.funnel)
    peers.on_leader(lambda: _pin(selection, folder))
    examples = Examples(selection, folder, uniform=offline.weights == "uniform")
    if not offline.uses_data:  # Else the overlap was looked for when the data was read.
        _warn_of_overlap(examples, bench.evals, chat)
    return examples


def _plan(config: Config, train: ProblemSet | None, chat: ChatFormat) -> Plan:
    assert config.offline and train
    offline = config.offline
    return Plan.of(config, chat, train.problems, offline.samples, offline.temperatures, offline.chunk)


def _provenance(selection: Selection) -> Provenance:
    made = selection.provenance()
    assert made
    return made


def _is_under_way(folder: Path) -> bool:
    """Whether a run has trained on a selection of its own, which then stands whatever became of its inputs."""
    return RunFolder(folder).has_checkpoint and Selection(folder / "selection").file.exists()


def _claim(folder: Path, config: Config) -> None:
    """Sampling may take hours, and `--resume` needs the config of a run that is killed in them."""
    run = RunFolder(folder)
    peers.on_leader(lambda: None if run.has_checkpoint or run.stored_config() else run.write_config(config))


def _pin(selection: Selection, folder: Path) -> None:
    file, digest = folder / "selection.sha256", selection.digest()
    if RunFolder(folder).has_checkpoint and file.exists() and file.read_text().strip() != digest:
        raise UserError(
            f"{selection.file} has changed since {folder} began to train on it. "
            f"Put it back, or start a new run with --model {folder}."
        )
    replace_file(file, f"{digest}\n".encode())


def _say_what_is_trained(selection: Selection, stored: dict[str, Any], own: dict[str, Any]) -> None:
    weights = "uniform" if own["weights"] == "uniform" else stored["weights"]
    rules = f"responses {stored['responses']['kind']}, tokens {stored['tokens']['kind']}, weights {weights}"
    terminal.say(f"Training on {selection.folder} as it was selected: {rules}.")
    if any(stored[key] != own[key] for key in own if key != "weights") or weights != own["weights"]:
        terminal.say("To choose from its pool by this job's own rules, set offline.pool in place of offline.selection.")


def _warn_of_overlap(examples: Examples, evals: Sequence[ProblemSet], chat: ChatFormat) -> None:
    for each in evals:
        prompts = {chat.encode(problem.prompt) for problem in each.problems}
        if count := len(prompts.intersection(examples.prompts())):
            logger.warning("%d of %d prompts of %s are also trained on.", count, len(each.problems), each.name)
