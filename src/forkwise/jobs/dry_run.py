"""`forkwise train --dry-run`: makes every check of a run that needs no weights, and estimates its memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forkwise import distributed
from forkwise.config.merging import Recipe
from forkwise.config.schema import Config
from forkwise.footprint.advice import Advice, advise
from forkwise.footprint.estimate import Estimate, Estimator
from forkwise.jobs.outputs import would_claim
from forkwise.jobs.train import configure, folder_choice, input_checks
from forkwise.rewards.signatures import check_signature
from forkwise.rollouts.episode_format import EpisodeFormat
from forkwise.samplers.vllm.served_weights import check_servable
from forkwise.settings import stored
from forkwise.tasks.agents.base import EpisodicTask
from forkwise.trainer.checkpoints import Checkpoints
from forkwise.trainer.folder import RunFolder
from forkwise.trainer.inputs import InputCheck
from forkwise.trainer.job_inputs import JobInputs, open_inputs
from forkwise.trainer.loop import total_steps
from forkwise.trainer.outline import Outline, outline_of
from forkwise.trainer.planning import describe_plan, job_of
from forkwise.trainer.sampling import server_requirements
from forkwise.trajectories import as_messages


@dataclass(frozen=True)
class ModelSummary:
    name: str
    parameters: int
    trained: int
    dtype: str


@dataclass(frozen=True)
class DryRun:
    settings: dict[str, Any]
    """As the run would store them in `config.toml`."""
    folder: Path
    steps: int
    """An upper bound, if the run filters its problems by sampling them."""
    steps_done: int
    problems: int
    longest_sequence: int
    models: dict[str, ModelSummary]
    """By policy."""
    device: str
    ranks: int
    choices: str
    memory: Estimate
    advice: list[Advice]
    """Empty unless the job doesn't fit."""
    vllm_command: str | None


def dry_run(recipe: Recipe, settings: Mapping[str, Any], *, resume: bool = False, ranks: int | None = None) -> DryRun:
    """Raises the UserError that the run would. It writes nothing, and by default counts torchrun's ranks."""
    ranks = ranks or distributed.world_size()
    with distributed.alone():
        folder = RunFolder(would_claim(*folder_choice(recipe, settings, resume)))
        config = configure(recipe, settings, folder, resume)
        checks = input_checks(config, folder, InputCheck(folder.path, resumes=folder.has_checkpoint))
        with open_inputs(config, **checks) as inputs:
            if checks["grades"]:
                _check_first_calls(config, inputs)
            return _summarize(config, outline_of(config, inputs, folder), ranks)


def _summarize(config: Config, outline: Outline, ranks: int) -> DryRun:
    folder, main, workloads = outline.folder, outline.main, outline.workloads
    done = _steps_done(folder)
    steps = total_steps(config, outline.problems, folder, done)
    job, estimator = job_of(config, outline, ranks, local_ranks=ranks), Estimator()
    device, limit = job.device, config.memory.device_bytes
    if limit and device.type != "cpu" and limit > (device.total or 0):  # It asks about a card that isn't here.
        job = replace(job, device=replace(device, available=limit, total=limit))
    models = {}
    for name, each in workloads.items():
        size = estimator.size_of(each.model, device)
        dtype = str(size.skeleton.dtype).removeprefix("torch.") + " on 4-bit weights" * bool(size.quantized)
        models[name] = ModelSummary(each.model.name, size.parameters, size.trained if each.training else 0, dtype)
    vllm_command = None
    if config.vllm:
        check_servable(estimator.size_of(main.model, device).skeleton)
        vllm_command = server_requirements(config, main.model, outline.inputs.chat).command(config.vllm.urls[0])
    estimate = estimator.estimate(job)
    return DryRun(
        settings=stored(config),
        folder=folder.path,
        steps=steps,
        steps_done=done,
        problems=outline.problems,
        longest_sequence=main.longest_sequence,
        models=models,
        device=device.name,
        ranks=ranks,
        choices=describe_plan(estimate.plan, device.type),
        memory=estimate,
        advice=advise(estimator, job),
        vllm_command=vllm_command,
    )


def _check_first_calls(config: Config, inputs: JobInputs) -> None:
    """Makes the checks that a run leaves until its first rollout."""
    for problem in (each.problems[0] for each in (inputs.train, *inputs.evals) if each):
        for reward in config.reward.as_rewards():
            check_signature(reward, problem, config.task)
        if isinstance(config.task, EpisodicTask):
            EpisodeFormat(inputs.chat, as_messages(problem.prompt), config.task).check_calls_can_be_read()


def _steps_done(folder: RunFolder) -> int:
    """Returns the step that the run would resume from, after checking the files that it would read."""
    if not folder.has_checkpoint:
        return 0
    folder.metrics()
    return Checkpoints(folder.path / "checkpoints").check(max(folder.checkpoint_steps())).step
