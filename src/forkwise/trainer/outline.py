"""Outlines a run before it starts, as `assembly.py` puts a real one together: its models, and their token counts."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from forkwise.config.schema import Config
from forkwise.footprint.workload import GroupShape, Training, Workload
from forkwise.models.chat import ChatFormat
from forkwise.models.loading import load_chat
from forkwise.models.settings import ModelSettings, PromptSettings
from forkwise.rollouts.branching import Branching
from forkwise.rollouts.independent import Independent
from forkwise.samplers.vllm.endpoint import exact_modes
from forkwise.signals.baselines import Entropy
from forkwise.signals.direction import Direction
from forkwise.signals.judge import Judge
from forkwise.signals.lens import Lens
from forkwise.trainer.folder import RunFolder
from forkwise.trainer.job_inputs import JobInputs, model_settings
from forkwise.trainer.method import methods_of
from forkwise.trainer.sampling import needs_whole_model
from forkwise.trajectories import MAIN_POLICY, Problem

_MEASURED_PROMPTS = 1024
"""Only the prompts with the most characters are tokenised, since a million would take minutes."""


@dataclass
class Outline:
    """The largest step that a run can have: it draws the longest prompts, and every response runs to its limit."""

    inputs: JobInputs
    folder: RunFolder
    prompts: list[int]
    """The lengths of the longest training prompts, longest first."""
    problems: int
    """The most problems in an epoch."""
    workloads: dict[str, Workload] = field(default_factory=dict)
    """By policy. A method may change any of them, or add one."""

    @property
    def main(self) -> Workload:
        return self.workloads[MAIN_POLICY]

    @property
    def step(self) -> list[GroupShape]:
        """The groups that the main policy samples in a step."""
        return self.main.rollouts["step"]

    def groups(self, count: int, size: int, response: int) -> list[GroupShape]:
        """Returns a group for each of the `count` longest prompts. They repeat if there are fewer."""
        drawn = sorted(itertools.islice(itertools.cycle(self.prompts), count), reverse=True)
        return [GroupShape(prompt, response, size) for prompt in drawn]


def outline_of(config: Config, inputs: JobInputs, folder: RunFolder) -> Outline:
    """Raises a UserError for whatever a method would refuse as it assembles the run, if that needs no weights."""
    chat, strategy = inputs.chat, config.rollout
    problems = inputs.train.problems if inputs.train else ()
    outline = Outline(inputs, folder, _lengths(problems, chat), len(problems))

    count, limit = config.problems_per_step, config.sampling.max_tokens
    size = getattr(strategy, "group_size", Independent().group_size)  # A user's strategy may not say.
    rounds = 1 + config.filter.max_refills * config.filter.drop_uniform
    rollouts = {"step": outline.groups(count * rounds, size, limit)}
    evaluated = _lengths([problem for each in inputs.evals for problem in each.problems[: config.eval.limit]], chat)
    eval_limit = config.eval.sampling(config.sampling).max_tokens
    rollouts["evaluation"] = [GroupShape(prompt, eval_limit, config.eval.samples) for prompt in evaluated]
    outline.workloads[MAIN_POLICY] = Workload(
        model_settings(config),
        chat.context,
        rollouts,
        scores=not isinstance(strategy, Independent),
        on_servers=bool(config.vllm),
        keeps_copy=needs_whole_model(config),
        training=Training(outline.groups(count, size, limit), config.loss, config.optim),
    )
    if isinstance(strategy, Branching) and isinstance(strategy.signal, Judge) and strategy.signal.model:
        judge = ModelSettings(name=strategy.signal.model)
        attempts = [GroupShape(each.length, 1, 1) for each in outline.step for _ in range(strategy.roots)]
        context = load_chat(judge, PromptSettings()).context
        outline.workloads["judge"] = Workload(judge, context, {"step": attempts}, loads_late=True)
    for method in methods_of(config):
        method.outline(outline)
    outline.main.keeps_copy |= _runs_model_locally(config, outline.main)
    return outline


def _runs_model_locally(config: Config, main: Workload) -> bool:
    """Returns whether a built-in part needs what vLLM can't compute. It scores given tokens only at temperature 1."""
    signal = config.rollout.signal if isinstance(config.rollout, Branching) else None
    is_tempered = config.sampling.scoring_temperature != 1
    needs_activations = isinstance(signal, Entropy | Lens | Direction)
    return needs_activations or (main.scores and is_tempered) or not exact_modes(config.sampling)


def _lengths(problems: Sequence[Problem], chat: ChatFormat) -> list[int]:
    longest = heapq.nlargest(_MEASURED_PROMPTS, (each.prompt for each in problems), key=lambda prompt: len(str(prompt)))
    return sorted((len(chat.encode(prompt)) for prompt in longest), reverse=True)
