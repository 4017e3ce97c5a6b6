"""A selection on disk: one Parquet file, whose metadata records how it was made."""

import contextlib
import functools
import hashlib
import json
import logging
import mmap
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from forkwise.core import distributed, terminal
from forkwise.core.errors import UserError
from forkwise.core.files import replacing, writing
from forkwise.core.settings import stored
from forkwise.core.types import Problem, Sample
from forkwise.methods.offline.pools import POOL, Pool, Row, pool_row, problem_from_row, reading, without_format
from forkwise.methods.offline.rules import Candidates
from forkwise.methods.offline.selecting import Funnel, PoolStats, SelectedResponse, is_eligible, select_from
from forkwise.methods.offline.settings import OfflineConfig
from forkwise.methods.offline.solutions import likelihood_sample
from forkwise.runs.migration import upgrade_config, without_marks
from forkwise.runs.trust import record_as_own
from forkwise.samplers.policy import Policy

logger = logging.getLogger(__name__)

FORMAT = 2
"""Format 2 adds the job's config, the problems that were set aside, and the funnel's counts of correct tokens."""
_PAPERS_SHARE = 0.31
"""The share of a correct response's tokens that GIST supervises, in its paper's table 5."""
_ROWS_AT_ONCE = 1024
_SCHEMA = pa.schema([*POOL, ("mask", pa.list_(pa.bool_())), ("weight", pa.float64()), ("curvature", pa.float64())])
_TRAINED_COLUMNS = ["problem", "prompt_tokens", "tokens", "mask", "weight"]


@dataclass(frozen=True)
class Provenance:
    model: str
    tokenizer: str
    """The tokenizer's fingerprint."""
    rules: dict[str, Any]
    funnel: Funnel
    config: dict[str, Any] | None = None
    """The config of the job that selected, which says how to grade. Format 1 has none."""

    def warn_if_sparse(self) -> None:
        share = self.funnel.supervised_share
        if self.rules["tokens"]["kind"] == "gist" and share is not None and share < _PAPERS_SHARE / 2:
            logger.warning(
                f"GIST's rule supervises {share:.0%} of the tokens in correct responses, where its paper has "
                f"{_PAPERS_SHARE:.0%}. So few tokens may teach little, and leave the rest free to drift. "
                "Compare with a selection from the same pool that has offline.tokens=all."
            )


@dataclass(frozen=True)
class Selection:
    folder: Path

    @classmethod
    def named(cls, name: str) -> "Selection":
        """Returns the selection in a `forkwise select` folder or its `train.parquet`, or in a run that made one."""
        path = Path(name).expanduser()
        if path.name == "train.parquet":
            return cls(path.parent)
        return cls(path / "selection" if (path / "selection").is_dir() else path)

    @property
    def file(self) -> Path:
        """The selection's file. With this name, `datasets.load_dataset` on the folder loads it and ignores the pool."""
        return self.folder / "train.parquet"

    @property
    def set_aside_file(self) -> Path:
        return self.folder / "set-aside.json"

    @property
    def pool(self) -> Pool:
        return Pool(self.folder / "pool")

    def provenance(self) -> Provenance | None:
        if not self.file.exists():
            return None
        with reading(self.file):
            metadata = (pq.read_metadata(self.file).metadata or {}).get(b"forkwise")
            if not metadata:
                raise UserError(f"{self.file} is not a selection that `forkwise select` wrote. Name another folder.")
            fields = without_format(json.loads(metadata), self.file, FORMAT)
            return Provenance(funnel=Funnel(**fields.pop("funnel")), **fields)

    def config(self) -> dict[str, Any] | None:
        """Returns the config of the job that made the selection, or else of the one that sampled its pool."""
        if (provenance := self.provenance()) and provenance.config:
            return upgrade_config(provenance.config)
        plan = self.pool.plan()
        return plan.config if plan else None

    def digest(self) -> str:
        with self.file.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        if self.set_aside_file.exists():
            digest.update(self.set_aside_file.read_bytes())
        return digest.hexdigest()

    def make(self, pool: Pool, config: OfflineConfig, policy: Policy) -> Provenance:
        """Selects from the pool a chunk at a time. The file only appears once it is complete, and never empty."""
        assert config.model and config.offline
        settings = stored(config)
        made = Provenance(config.model.name, policy.chat.fingerprint(), rules_of(config, pool), Funnel(), settings)
        stats = PoolStats()
        with contextlib.ExitStack() as stack:
            writer = _Writer(self.file, stack)
            for table in _selected(pool, config, policy, made.funnel, stats):
                distributed.on_rank_zero(functools.partial(writer.add, table))
            if not made.funnel.responses:
                terminal.say(made.funnel)
                raise UserError(stats.empty_selection_message(made.funnel, config.offline))
            distributed.on_rank_zero(lambda: record_as_own(self.folder, settings))
            distributed.on_rank_zero(lambda: writer.finish({"format": FORMAT, **asdict(made)}))
        if config.difficulty:
            terminal.say(stats.filter_summary())
        made.warn_if_sparse()
        return made

    def unsolved(self) -> set[int]:
        """Returns the indices of the problems that have no correct response here."""
        rows = pa.Table.from_batches(self.batches(["problem", "correct"]))
        return set(rows["problem"].to_pylist()) - set(rows.filter(rows["correct"])["problem"].to_pylist())

    def problems(self) -> dict[int, Problem]:
        """Returns as much of each problem as its rows hold, by its index."""
        batches = self.batches(["problem", "prompt", "reference", "origin"])
        return {row["problem"]: problem_from_row(row) for batch in batches for row in batch.to_pylist()}

    def batches(self, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        with reading(self.file), pq.ParquetFile(self.file) as parquet:
            yield from parquet.iter_batches(_ROWS_AT_ONCE, columns=columns)


def rules_of(config: OfflineConfig, pool: Pool) -> dict[str, Any]:
    """Returns everything that a selection depends on, to tell whether a stored one is up to date."""
    assert config.offline
    plan = pool.plan()
    return config.offline.rules() | {
        "difficulty": config.difficulty and config.difficulty.model_dump(exclude={"samples"}),
        "seed": config.seed,
        "pool": plan
        and hashlib.sha256(json.dumps([without_marks(plan.identity), len(pool.files())]).encode()).hexdigest(),
    }


def sample_from_row(row: Row, *, uniform: bool = False) -> Sample:
    weight = 1.0 if uniform else row["weight"]
    return likelihood_sample(tuple(row["prompt_tokens"]), tuple(row["tokens"]), np.array(row["mask"]), weight)


class Examples(Sequence[list[Sample]]):
    """A selection's Samples, for each problem. They are read from a memory-mapped copy, so they need not fit in RAM."""

    def __init__(
        self, selection: Selection, scratch: Path, *, uniform: bool, only_correct: bool, without: Collection[int]
    ) -> None:
        """`without` has the indices of the problems to leave out."""
        kept = ~pc.field("problem").isin(pa.array(list(without), pa.int64()))
        if only_correct:
            kept &= pc.field("correct")
        with writing(scratch), tempfile.TemporaryFile(dir=scratch) as copy:
            schema = pa.schema(map(_SCHEMA.field, _TRAINED_COLUMNS))
            with pa.ipc.new_stream(copy, schema) as stream:
                for batch in selection.batches([*_TRAINED_COLUMNS, "correct"]):
                    stream.write_table(pa.table(batch).filter(kept).select(_TRAINED_COLUMNS).cast(schema))
            copy.flush()
            mapped = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
        self._table, self._uniform = pa.ipc.open_stream(pa.py_buffer(mapped)).read_all(), uniform
        self._bounds = np.flatnonzero(np.diff(self._table["problem"].to_numpy(), prepend=-1, append=-1))

    def __len__(self) -> int:
        return max(0, len(self._bounds) - 1)

    def __getitem__(self, index: Any) -> Any:
        rows = self._table[self._bounds[:-1][index] : self._bounds[1:][index]].to_pylist()
        return [sample_from_row(row, uniform=self._uniform) for row in rows]


def _selected(
    pool: Pool, config: OfflineConfig, policy: Policy, funnel: Funnel, stats: PoolStats
) -> Iterator[pa.Table]:
    settings = config.offline
    assert settings
    for chunk in pool.chunks(policy.chat):
        eligible = []
        for candidates in chunk:
            drop_reason = config.difficulty.drop_reason(candidates.pass_rate) if config.difficulty else None
            funnel.add_sampled(candidates)
            stats.add(candidates, drop_reason)
            if not drop_reason and is_eligible(candidates, settings):
                eligible.append(candidates)
        selected = distributed.map_over_ranks(lambda candidates: select_from(candidates, settings, policy), eligible)
        policy.sampler.release()
        for kept in selected:
            funnel.add_selected(kept)
        terminal.say(f"selected {funnel.responses:,} responses from {funnel.prompts:,} problems")
        yield _selection_table(zip(eligible, selected, strict=True))


class _Writer:
    """Writes large row groups, because Parquet keeps each group's metadata in memory until the file is closed."""

    def __init__(self, file: Path, stack: contextlib.ExitStack) -> None:
        """An error that unwinds `stack` discards what was written."""
        self._file, self._stack = file, stack
        self._waiting: list[pa.Table] = []
        self._parquet: pq.ParquetWriter | None = None

    def add(self, table: pa.Table) -> None:
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE and len(table):
            self._flush()
        if len(table):
            self._waiting.append(table)

    def finish(self, provenance: dict[str, Any]) -> None:
        with writing(self._file), self._flush() as parquet:
            parquet.add_key_value_metadata({"forkwise": json.dumps(provenance)})
        self._stack.close()

    def _flush(self) -> pq.ParquetWriter:
        with writing(self._file):
            if not self._parquet:
                partial = self._stack.enter_context(replacing(self._file))
                self._parquet = pq.ParquetWriter(partial, _SCHEMA, compression="zstd")
            self._parquet.write_table(pa.concat_tables(self._waiting))
        self._waiting = []
        return self._parquet


def _selection_table(selected: Iterable[tuple[Candidates, list[SelectedResponse]]]) -> pa.Table:
    rows = [
        pool_row(candidates, each.rollout) | {"mask": each.mask, "weight": each.weight, "curvature": each.curvature}
        for candidates, kept in selected
        for each in kept
    ]
    return pa.Table.from_pylist(rows, _SCHEMA)
