"""The processes that train a comparison's runs. Each has a GPU or a share of the cores, and takes one run at a time."""

import contextlib
import glob
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from forkwise.core import allocator
from forkwise.core.errors import UserError
from forkwise.core.files import remove_folder
from forkwise.jobs.compare.results import curve_of
from forkwise.jobs.train import train
from forkwise.runs.callbacks import Callback, Run
from forkwise.runs.folder import CHECKPOINT_FILES, RunFolder, step_name
from forkwise.runs.merging import Table
from forkwise.runs.records import read_status
from forkwise.training.early_stopping import SET_ASIDE


class Outcome(NamedTuple):
    curve: list[dict[str, float]]
    error: str | None = None
    """Why the run ended early, as one that diverges does."""


@dataclass(frozen=True)
class Stopping(Callback):
    target: float | None
    at_target: bool
    on_collapse: bool
    """Whether to give up once accuracy has halved, and fallen by ten points, as at a rate that is far too high."""

    def on_start(self, run: Run) -> None:
        if not (curve := curve_of(run.history)) or "accuracy" not in curve[-1]:
            return
        start = curve[0].get("accuracy", 0)
        now = curve[-1]["accuracy"]
        target = self.target or math.inf
        if start >= target:
            raise UserError(f"The model starts at {start:.1%}, so the target must be higher.")
        if (self.at_target and now >= target) or (self.on_collapse and now < min(start / 2, start - 0.1)):
            run.stop()

    def on_evaluation(self, run: Run, metrics: object) -> None:
        self.on_start(run)


def train_run(job: Table, settings: Table, folder: Path, *callbacks: Callback) -> Outcome:
    """Trains or resumes one run. What it prints goes to a log beside its folder."""
    status, error = read_status(folder), None
    if not status or status["state"] != "finished":
        folder.parent.mkdir(exist_ok=True)
        with (
            Path(f"{folder}.log").open("a", 1, "utf-8") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
        ):
            try:
                train(job, **settings, out=folder, resume=True, callbacks=callbacks)
            except UserError as failure:
                if not any(line["step"] for line in RunFolder(folder).metrics()):
                    raise UserError(f"The run {folder} failed: {failure}") from None
                error = str(failure)
            except KeyboardInterrupt:  # The run is saved. The pool would go on to its next one.
                os._exit(130)
    return Outcome(_curve_of_run(RunFolder(folder)), error)


def _curve_of_run(run: RunFolder) -> list[dict[str, float]]:
    """Marks an earlier step that was exported, unless the evaluation sets chose it: the best of many flatters."""
    lines, status = run.metrics(), run.status()
    curve = curve_of(lines)
    names_a_metric = (run.stored_config() or {}).get("eval", {}).get("metric")
    if status and not names_a_metric and any(line.get("dataset") == SET_ASIDE for line in lines):
        for point in curve[:-1]:
            if point["step"] == status["exported_step"]:
                point["exported"] = 1
    return curve


def remove_weights(folder: Path) -> None:
    """Deletes a finished run's checkpoints and models, but no file that the user has added."""
    for step in RunFolder(folder).checkpoint_steps():
        remove_folder(folder / "checkpoints" / step_name(step), CHECKPOINT_FILES)
    with contextlib.suppress(OSError):
        (folder / "checkpoints").rmdir()
    finished = (folder / "status.json").stat().st_mtime
    for model in (folder / "model", folder / "hinter"):
        if model.exists():
            exported = [glob.escape(file.name) for file in model.iterdir() if file.lstat().st_mtime <= finished]
            remove_folder(model, exported)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def open_workers(count: int, gpus: int) -> Iterator[ProcessPoolExecutor]:
    """If the block fails or is interrupted, each worker is asked to save its run and end."""
    import torch  # It takes seconds, and a worker must set its environment before it imports torch.

    context = multiprocessing.get_context("spawn")
    threads = min(torch.get_num_threads(), max(1, cores() // count))  # torch heeds a user's OMP_NUM_THREADS.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    shares = context.SimpleQueue()
    for index in range(count):
        shares.put({"CUDA_VISIBLE_DEVICES": visible[index % gpus]} if gpus else {})
    before = set(multiprocessing.active_children())
    with ProcessPoolExecutor(count, context, _start, (shares, threads)) as workers:
        try:
            yield workers
        except BaseException:
            workers.shutdown(wait=False, cancel_futures=True)
            for child in (children := set(multiprocessing.active_children()) - before):
                child.terminate()
            for child in children:  # Any other way of waiting hides a worker's end from the pool, which then hangs.
                child.join(60)
            raise


def _start(shares: Any, threads: int) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    if hasattr(os, "setpgid"):  # Ctrl-C would otherwise count as a second signal, which skips the checkpoint.
        os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(shares.get(), OMP_NUM_THREADS=str(threads))
    allocator.allow_tuning()
    threading.Thread(target=end_with_parent, daemon=True).start()
