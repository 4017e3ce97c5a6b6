"""Where metrics go besides `metrics.jsonl`."""

import hashlib
import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

from forkwise.errors import UserError
from forkwise.runs.config import Config
from forkwise.runs.folder import Line
from forkwise.settings import stored


class Tracker(Protocol):
    def log(self, line: Line) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, config: Config, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=resumed_step + 1 if resumed_step else 0)

    def log(self, line: Line) -> None:
        for name, value in _scalars(line).items():
            self._writer.add_scalar(name, value, line["step"])

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """It takes its project, entity and mode from its own environment variables."""

    def __init__(self, folder: Path, config: Config, resumed_step: int) -> None:
        import wandb

        settings = stored(config)
        key = hashlib.sha256(f"{folder.resolve()} {(folder / '.lock').stat().st_ino}".encode()).hexdigest()[:16]
        try:
            self._run = wandb.init(dir=folder, name=folder.name, id=key, resume="allow", config=settings)
        except wandb.Error as error:
            raise UserError(f"Can't start Weights & Biases: {error}") from error
        self._run.define_metric("*", step_metric="step")

    def log(self, line: Line) -> None:
        self._run.log({"step": line["step"], **_scalars(line)})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[..., Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def check_installed(names: Iterable[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise UserError(f"log.trackers names {name}, which is not installed. Run: pip install {name}")


def _scalars(line: Line) -> dict[str, float]:
    prefix = f"{line['dataset']}/" if "dataset" in line else ""
    return {prefix + name: value for name, value in line.items() if name != "step" and isinstance(value, int | float)}
