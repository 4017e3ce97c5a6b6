"""The settings that every job has. Each part's table is defined beside the part, and methods add their own."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from forkwise.core.credentials import is_reference
from forkwise.core.errors import check_format, suggest
from forkwise.core.settings import OneOf, Settings, Switch, one_or_many
from forkwise.data.settings import DataSettings
from forkwise.learner.losses import LOSSES, Clipped, Loss, check_centering
from forkwise.learner.settings import OptimSettings
from forkwise.models.settings import MemorySettings, ModelSettings, PromptSettings
from forkwise.rewards.grader import GradingSettings
from forkwise.rollouts import StrategyChoice
from forkwise.rollouts.credit import CREDIT_RULES, Credit, GroupCredit, LengthSettings
from forkwise.rollouts.strategy import Independent
from forkwise.rollouts.voting import k_values
from forkwise.samplers.base import MinP, SamplingSettings, TopP
from forkwise.samplers.vllm.settings import VllmSettings
from forkwise.tasks import TASKS
from forkwise.tasks.base import CustomTask, Task

LOWER_IS_BETTER = (
    "ece",
    "brier",
    "brier_constant",
    "confidence_missing",
    "truncated",
    "grader_errors",
    "response_tokens",
)
_HIGHER_IS_BETTER = ("accuracy", "eval_accuracy", "accuracy/strict", "accuracy/flexible", "mean_reward", "auroc")
_AT_K = ("pass", "majority", "most_confident", "weighted_vote")


class EvalSettings(Settings):
    every: NonNegativeInt | Literal["epoch"] = 50
    """The number of steps between evaluations. A run is also evaluated before its first step and after its last."""
    metric: str | None = None
    """The figure that picks the best step, which is then exported. With `patience` alone, it is `accuracy`."""
    patience: PositiveInt | None = None
    """Stops a run after this many evaluations with no new best step, and exports the best."""
    limit: PositiveInt | None = None
    """Evaluates at most this many problems, from the start of each set."""
    samples: PositiveInt = 1
    """The number of responses to each problem."""
    max_tokens: PositiveInt | None = None
    """Overrides `sampling.max_tokens` during evaluation."""
    temperature: NonNegativeFloat | None = None
    """Overrides `sampling.temperature` during evaluation. 0 is greedy."""
    top_p: TopP | None = None
    """Overrides `sampling.top_p` during evaluation."""
    top_k: NonNegativeInt | None = None
    """Overrides `sampling.top_k` during evaluation."""
    min_p: MinP | None = None
    """Overrides `sampling.min_p` during evaluation."""
    ece_top_bin: Literal["shared", "own"] = "shared"
    """Whether a confidence of 1 shares ECE's tenth bin, as in RLCR, or has an eleventh, as in BAE."""

    @property
    def best_by(self) -> str | None:
        """The figure that picks the step to export, or None if that is the last step."""
        return self.metric or ("accuracy" if self.patience else None)

    def sampling(self, training: SamplingSettings) -> SamplingSettings:
        return training.replace(**self.model_dump(include=set(SamplingSettings.model_fields), exclude_none=True))

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        at_k = [f"{name}@{k}" for name in _AT_K for k in k_values(self.samples)]
        known = [*_HIGHER_IS_BETTER, *at_k, *LOWER_IS_BETTER]
        if self.metric is None or self.metric in known or re.fullmatch(r"accuracy/attempt_\d+", self.metric):
            return self
        name, _, k = self.metric.partition("@")
        if name in _AT_K and k.isdigit():
            remedy = "At k = 1, use accuracy" if k == "1" else f"Set eval.samples = {k}"
            raise ValueError(f"with eval.samples = {self.samples}, there is no metric '{self.metric}'. {remedy}.")
        raise ValueError(f"unknown metric '{self.metric}'. {suggest(self.metric, known)}")


FORMAT = 3
"""Format 3 holds every setting that is set. `runs/migration.py` fills the gaps of earlier ones."""
_MAIN_KEYS = {"model": "name", "data": "train", "reward": "functions", "task": "kind"}
"""The key that is set when a table is given a bare value: `model = "..."` sets `model.name`."""
_ALIASES = {"eval_data": "data.eval", "tokenizer": "model.tokenizer"}


def is_table(value: Any) -> bool:
    """Returns whether a value is a config table. A DatasetDict is a Mapping, but not a table."""
    return isinstance(value, Mapping) and not hasattr(value, "save_to_disk")


class FilterSettings(Settings):
    drop_uniform: bool = False
    """Drops each group whose rewards are all equal, and samples new problems in its place."""
    max_refills: NonNegativeInt = 3
    """The most rounds of resampling in a step. Each round samples up to `problems_per_step` problems."""
    skip_solved: bool = False
    """Draws a problem less and less often while all its responses are correct, but at least once in 16 epochs."""


class CheckpointSettings(Settings):
    every: NonNegativeInt | Literal["epoch"] = 50
    """The steps between checkpoints, or `epoch`. One is also saved at the end, and when a run is interrupted."""
    keep: PositiveInt | Literal["all"] = 2
    """How many of the latest checkpoints to keep, or `all`."""


class LogSettings(Settings):
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], one_or_many()] = ()
    """Where to send the metrics, besides `metrics.jsonl`."""
    project: str | None = None
    """The wandb project, or the MLflow experiment. Unset, the tracker's own environment variables choose it."""
    name: str | None = None
    """The run's name in wandb and MLflow. Unset, it is the name of the run's folder."""
    samples: NonNegativeInt = 0
    """How many of each step's rollouts are shown, in the terminal and in the trackers."""
    groups: NonNegativeInt = 8
    """How many of a step's problems have their rollouts saved."""
    rollouts_mb: PositiveFloat = 200
    """The size limit of `rollouts/`. Above it, saved steps are deleted at even intervals."""


class Config(Settings):
    format: int = FORMAT
    """The version of this file's format."""
    method: str = "grpo"
    """The preset that the other settings build on."""
    out: str | None = None
    """The folder for the job's results."""
    seed: NonNegativeInt = 0
    """Seeds the order of problems, all sampling and a new adapter."""
    repeatable: bool | None = None
    """Makes the embedded sampler wait for verifiers, so timing can't change a batch. On by default, except on CUDA."""
    sample_ahead: bool = False
    """Has the built-in sampler start the next step's rollouts when its batch has room. They are at most a step old."""
    steps: PositiveInt | None = None
    """The number of training steps."""
    epochs: PositiveFloat | None = None
    """The number of passes over the data, in place of `steps`. With neither set, a run is one epoch."""
    problems_per_step: PositiveInt = 8
    """The number of problems in each step. Each problem gets one group of rollouts."""

    model: ModelSettings | None = None
    data: DataSettings = DataSettings()
    task: Annotated[Task, OneOf(Task, TASKS)] = CustomTask()
    reward: GradingSettings = GradingSettings()
    prompt: PromptSettings = PromptSettings()
    sampling: SamplingSettings = SamplingSettings()

    rollout: StrategyChoice = Independent()
    filter: FilterSettings = FilterSettings()
    length: LengthSettings = LengthSettings()
    credit: Annotated[Credit, OneOf(Credit, CREDIT_RULES)] = GroupCredit()
    loss: Annotated[Loss, OneOf(Loss, LOSSES)] = Clipped()

    optim: OptimSettings = OptimSettings()
    memory: MemorySettings = MemorySettings()
    vllm: Annotated[VllmSettings | None, Switch] = None
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()

    methods: ClassVar[tuple[Any, ...]] = ()
    """The registered `Method` classes. A subclass lists those whose tables it adds."""

    @property
    def has_eval_sets(self) -> bool:
        """Whether the settings name evaluation data, or a task that may make its own."""
        data = self.data
        return bool(data.eval or data.eval_split or data.held_out or (self.task.makes_problems() and not data.train))

    @property
    def max_staleness(self) -> int:
        """How many steps ahead of the learner the sampler may work."""
        return self.vllm.max_staleness if self.vllm else int(self.sample_ahead)

    def with_default_rates(self) -> Self:
        """Returns the config with each trained model's own default rate. It may ask the Hub what the model is."""
        return self.model_copy(update={"optim": self.optim.for_model(self.model)}) if self.model else self

    @classmethod
    def expand_shorthand(cls, key: str, value: Any) -> tuple[str, Any]:
        """Returns the full dotted key and value for a shorthand. Any other setting is returned unchanged."""
        if key in ("model", "model.name") and hasattr(value, "save_pretrained"):
            return "model", ModelSettings.table_for(value)
        if key == "model" and is_table(value) and hasattr(value.get("name"), "save_pretrained"):
            return key, {**value, **ModelSettings.table_for(value["name"])}
        if key in _MAIN_KEYS and (is_reference(value) or not is_table(value)):
            return f"{key}.{_MAIN_KEYS[key]}", value
        return _ALIASES.get(key, key), value

    @field_validator("format")
    @classmethod
    def _refuse_later_formats(cls, version: int) -> int:
        check_format("The config", version, FORMAT)
        return FORMAT

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set either steps or epochs, not both")
        if self.optim.mini_batches > self.problems_per_step:
            raise ValueError("optim.mini_batches can't be more than problems_per_step: each takes whole groups")
        check_centering(self.loss, self.sampling)
        if self.sample_ahead and self.vllm:
            raise ValueError("sample_ahead is for the built-in sampler. With vLLM, set vllm.max_staleness")
        if self.max_staleness and not self.loss.importance_cap:
            setting = "vllm.max_staleness" if self.vllm else "sample_ahead"
            raise ValueError(f"{setting} needs loss.importance_cap, which corrects for the older weights")
        return self
