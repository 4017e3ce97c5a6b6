"""A run's progress on standard error: a line for each step, over a live bar where there is a terminal."""

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeRemainingColumn

from forkwise import terminal
from forkwise.runs.folder import Line


class Display:
    def __init__(self, first_step: int, steps: int) -> None:
        columns = (
            SpinnerColumn(),
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
        )
        self._bar = Progress(
            *columns,
            console=terminal.console,
            transient=True,
            speed_estimate_period=3600,
            disable=not terminal.console.is_terminal,
        )
        self._task = self._bar.add_task("training", completed=first_step, total=steps)
        self._steps = steps
        self._bar.start()

    def log(self, line: Line) -> None:
        if "dataset" in line:
            terminal.say(f"step {line['step']}  {line['dataset']}: accuracy {line['eval_accuracy']:.1%}", "bold")
            return
        self._bar.update(self._task, completed=line["step"])
        outcome = f"reward {line['reward']:.3f}" if line["reward"] is not None else f"loss {line.get('loss', 0):.3f}"
        terminal.say(
            f"step {line['step']}/{self._steps}  {outcome}  generated {line['tokens_generated']:,}  "
            f"trained {line['tokens_trained']:,}  {line['seconds']:.1f} s{'  no signal' * line['no_signal']}"
        )

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
