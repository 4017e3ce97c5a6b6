"""Everything that a run writes down as it goes. Only the first peer writes."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from forkwise import peers
from forkwise.models.chat import ChatFormat
from forkwise.runs.config import Config
from forkwise.runs.display import Display
from forkwise.runs.findings import STEPS_BEFORE_WARNING, findings
from forkwise.runs.folder import Line, RunFolder
from forkwise.runs.records import group_record, json_values
from forkwise.runs.sources import Batch
from forkwise.runs.trackers import TRACKERS, Tracker
from forkwise.settings import stored

logger = logging.getLogger(__name__)


class Journal:
    def __init__(
        self, folder: RunFolder, config: Config, chats: Mapping[str, ChatFormat], step: int, steps: int
    ) -> None:
        """Goes on from `step`."""
        self._folder, self._settings, self._chats = folder, config.log, chats
        self._stored = stored(config)
        self._warned: set[str] = set()
        self._trackers: list[Tracker] = []

        def begin() -> list[Line]:
            folder.write_config(config)
            folder.rewind(step)
            self._trackers += [TRACKERS[name](folder.path, config, step) for name in config.log.trackers]
            self._trackers.append(Display(step, steps))
            return folder.metrics()

        self.lines = peers.on_leader(begin)

    def record(self, lines: Sequence[Line]) -> None:
        lines = json_values(lines)
        self.lines += lines
        peers.on_leader(lambda: self._write(lines))

    def save_rollouts(self, step: int, batch: Batch) -> None:
        # Groups that were trained on come first, since a filter may have dropped most.
        chosen = sorted(batch.groups, key=lambda groups: groups[0] not in batch.credited)[: self._settings.groups]
        records = (
            {"problem": index, **group_record(group, self._chats[group.policy], batch.credited.get(group))}
            for index, groups in enumerate(chosen)
            for group in groups
        )
        if chosen:
            peers.on_leader(lambda: self._folder.save_rollouts(step, records, self._settings.rollouts_mb * 1e6))

    def accuracies(self) -> dict[int, float]:
        """For each evaluated step, the mean over the data sets."""
        by_step = defaultdict(list)
        for line in self.lines:
            if "eval_accuracy" in line:
                by_step[line["step"]].append(line["eval_accuracy"])
        return {step: fmean(values) for step, values in by_step.items()}

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

    def _write(self, lines: Sequence[Line]) -> None:
        self._folder.append_metrics(lines)
        for tracker in self._trackers:
            for line in lines:
                tracker.log(line)
        since = max(STEPS_BEFORE_WARNING, lines[-1]["step"])
        for metric, finding in findings(self.lines, self._stored, since=since).items():
            if metric not in self._warned:
                self._warned.add(metric)
                logger.warning("%s", finding)
