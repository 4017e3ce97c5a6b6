"""What a run samples before its first step."""

from collections.abc import Sequence
from pathlib import Path

from forkwise.offline.solutions import solutions_of
from forkwise.runs.bench import Bench
from forkwise.runs.config import Config
from forkwise.trajectories import Problem, Sample


def needs_data(config: Config) -> bool:
    return True


def training_problems(bench: Bench, folder: Path) -> Sequence[Problem]:
    assert bench.train
    return bench.train.problems


def offline_examples(bench: Bench, folder: Path) -> Sequence[Sequence[Sample]]:
    assert bench.train
    return solutions_of(bench.train, bench.policy.chat)
