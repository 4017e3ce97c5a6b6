"""A pool on disk: the initial policy's graded responses, in a Parquet file for each chunk of problems."""

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from forkwise.core import distributed, terminal
from forkwise.core.credentials import comparable
from forkwise.core.errors import UserError, check_format
from forkwise.core.files import replace_file
from forkwise.core.scheduling import gather
from forkwise.core.settings import stored
from forkwise.core.types import Problem, Rollout, Verdict, as_messages
from forkwise.methods.offline.rules import Candidates
from forkwise.models.chat import ChatFormat
from forkwise.rewards.grader import FAILING_PROBLEMS, Grader, without_call_policies
from forkwise.rewards.mixed import MixedGrader, what_grades
from forkwise.rollouts import explorer_for
from forkwise.runs.config import Config
from forkwise.runs.migration import upgrade_config, upgrade_pool_identity, without_marks
from forkwise.runs.trust import record_as_own
from forkwise.samplers.policy import Policy
from forkwise.tasks.math.references import as_written

FORMAT = 2
"""In format 1, token ids have 32 bits, which a picture's don't fit."""

Row = Mapping[str, Any]

POOL = pa.schema(
    {
        "problem": pa.int64(),
        "origin": pa.string(),
        "prompt": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "reference": pa.string(),
        "response": pa.string(),
        "answer": pa.string(),
        "correct": pa.bool_(),
        "reward": pa.float64(),
        "truncated": pa.bool_(),
        "side": pa.string(),
        "temperature": pa.float64(),
        "prompt_tokens": pa.list_(pa.int64()),
        "tokens": pa.list_(pa.int64()),
        "written": pa.list_(pa.bool_()),
    }
)

_LONGEST_ANSWER = 500


@dataclass(frozen=True)
class Plan:
    """Describes a complete pool. It is stored in `pool.json`."""

    identity: dict[str, Any]
    """Everything that the responses depend on. Sampling can only resume if this is unchanged."""
    problems: int
    chunk: int
    config: dict[str, Any]
    """The config of the job that last sampled the pool, which later jobs use for their defaults."""

    @classmethod
    def of(
        cls,
        config: Config,
        chat: ChatFormat,
        problems: Sequence[Problem],
        samples: int,
        temperatures: Sequence[float],
        chunk: int,
    ) -> "Plan":
        from forkwise.models.loading import fingerprint, load_source
        from forkwise.models.location import locate
        from forkwise.models.source import BASE_FILE

        assert config.model
        loaded = config.model.loaded
        source = load_source(config.model)
        changes = source.base_file().get(BASE_FILE)
        data = hashlib.sha256()
        for problem in problems:
            data.update(json.dumps([problem.prompt, as_written(problem.answer)], default=repr).encode())
        table = stored(config)
        table |= what_grades(table)
        # A loaded model keeps its name when it is trained.
        model = (
            list(locate(config.model)) if loaded is None else [loaded.name_or_path, fingerprint(loaded.parameters())]
        )
        identity = {
            "model": model,
            "model.revision": source.arguments.get("revision"),
            "model.quantize or model.load_args": changes and changes.decode(),
            "tokenizer": chat.fingerprint(),
            "task": table["task"],
            "set of problems": data.hexdigest(),
            "reward": table["reward"],
            "prompt format": table["prompt"],
            **{f"sampling.{key}": value for key, value in table["sampling"].items() if key != "temperature"},
            "number of samples": samples,
            "temperature": list(temperatures),
            "seed": config.seed,
        }
        return cls(identity, len(problems), chunk, table)

    @property
    def parts(self) -> int:
        return math.ceil(self.problems / self.chunk)


@dataclass(frozen=True)
class Pool:
    folder: Path

    def plan(self) -> Plan | None:
        file = self.folder / "pool.json"
        if not file.exists():
            return None
        with reading(file):
            plan = Plan(**without_format(json.loads(file.read_text()), file, FORMAT))
            return replace(plan, config=upgrade_config(plan.config))

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("part-*.parquet"))

    def check_resumable(self, plan: Plan) -> None:
        """Raises a UserError if the folder holds responses that were sampled under a different plan."""
        stored = self.plan()  # It refuses a pool.json that forkwise didn't write.
        if not self.files():
            return
        if not stored:
            raise UserError(f"{self.folder} holds files that are not a forkwise pool. Choose another --out.")
        with reading(self.folder / "pool.json"):
            before = upgrade_pool_identity(stored.identity, plan.identity["model.revision"])
            before["reward"] = without_call_policies(before["reward"] or {})
        for key in plan.identity | before:
            then, now = (comparable({key: without_marks(each.get(key))}) for each in (before, plan.identity))
            if then != now:
                raise UserError(
                    f"The responses in {self.folder} were sampled with another {key}. "
                    "Choose another --out, or delete that folder to sample again."
                )

    def fill(self, plan: Plan, problems: Sequence[Problem], policy: Policy, grader: Grader) -> None:
        """Samples the missing chunks. Each depends only on the plan, so a resumed job produces the same pool."""
        plan, missing = distributed.on_rank_zero(functools.partial(self._begin, plan))
        samples, temperatures = plan.identity["number of samples"], plan.identity["temperature"]
        for part in missing:
            indices = range(plan.problems)[part * plan.chunk : (part + 1) * plan.chunk]
            sampled = distributed.map_over_ranks(
                lambda index: _sample_candidates(index, problems[index], policy, grader, samples, temperatures),
                indices,
                only_on_rank_zero=True,
            )
            # A short last chunk may fail by the fault of its rows, and the pool could then never be finished.
            if len(indices) >= min(FAILING_PROBLEMS, plan.chunk, plan.problems):
                verdicts = [rollout.verdict for each in sampled for rollout in each.hot + each.cold]
                failed = distributed.on_rank_zero(functools.partial(grader.missing.failed_share, verdicts))
                grader.missing.stop_if_failing(failed, f"problems {indices.start + 1:,} to {indices.stop:,}")
            if isinstance(grader, MixedGrader):
                shares = [grader.missing.failed_share([one.verdict for one in row.hot + row.cold]) for row in sampled]
                shares = distributed.on_rank_zero(shares.copy)  # The other ranks have no responses.
                grader.stop_if_a_task_fails(list(zip(problems[indices.start : indices.stop], shares, strict=True)))
            distributed.on_rank_zero(functools.partial(self._write, part, sampled))
            policy.sampler.release()
            if sampled:
                rate = sum(each.pass_rate for each in sampled) / len(sampled)
                terminal.say(f"sampled {indices.stop:,}/{plan.problems:,} problems  pass rate {rate:.1%}")

    def chunks(self, chat: ChatFormat) -> Iterator[list[Candidates]]:
        for file in distributed.on_rank_zero(self.files):
            yield candidates_from_table(distributed.on_rank_zero(functools.partial(_read, file)), chat)

    def _begin(self, plan: Plan) -> tuple[Plan, list[int]]:
        self.check_resumable(plan)
        if self.files() and (stored := self.plan()):
            # A selection holds a digest of the identity, so it stays as the release that began the pool wrote it.
            plan = replace(plan, identity=stored.identity, chunk=stored.chunk)
        record_as_own(self.folder.parent, plan.config)
        replace_file(self.folder / "pool.json", json.dumps({"format": FORMAT, **asdict(plan)}, indent=2).encode())
        return plan, [part for part in range(plan.parts) if not self._file(part).exists()]

    def _write(self, part: int, sampled: Sequence[Candidates]) -> None:
        content = pa.BufferOutputStream()
        pq.write_table(pool_table(sampled), content, compression="zstd")
        replace_file(self._file(part), content.getvalue().to_pybytes())

    def _file(self, part: int) -> Path:
        return self.folder / f"part-{part:06}.parquet"


def without_format(record: Mapping[str, Any], file: Path, latest: int) -> dict[str, Any]:
    """Checks a stored record's `format`, and returns its other fields."""
    check_format(file, record["format"], latest)
    return {key: value for key, value in record.items() if key != "format"}


def check_tokenizer(fingerprint: str, model: str, chat: ChatFormat, path: Path) -> None:
    if fingerprint != chat.fingerprint():
        raise UserError(
            f"{path} was made with the tokenizer of {model}, and its token ids have other meanings in "
            f"{chat.tokenizer.name_or_path}. Run `forkwise select` again with this model."
        )


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Can't read {file}: it is damaged, or forkwise didn't write it ({error}).") from error


def _read(file: Path) -> pa.Table:
    with reading(file), pq.ParquetFile(file) as parquet:
        return parquet.read(use_threads=False)


async def _sample_candidates(
    index: int, problem: Problem, policy: Policy, grader: Grader, samples: int, temperatures: Sequence[float]
) -> Candidates:
    """Samples and grades `samples` responses at each of `temperatures`: the higher one, then optionally the lower."""

    async def sample(side: str, temperature: float) -> list[Rollout]:
        tempered = replace(policy, sampling=policy.sampling.replace(temperature=temperature))
        return await explorer_for(problem, tempered, grader, ("pool", index, side)).roots(samples)

    hot, *cold = await gather(map(sample, ("hot", "cold"), temperatures))
    return Candidates(index, problem, hot, cold[0] if cold else [], temperatures)


def pool_table(sampled: Iterable[Candidates]) -> pa.Table:
    return pa.Table.from_pylist([pool_row(each, rollout) for each in sampled for rollout in each.hot + each.cold], POOL)


def candidates_from_table(table: pa.Table, chat: ChatFormat) -> list[Candidates]:
    found = []
    for index, rows in _by_problem(table).items():
        hot, cold = ([rollout_from_row(row, chat) for row in rows if row["side"] == side] for side in ("hot", "cold"))
        temperatures = {row["side"]: row["temperature"] for row in rows}
        found.append(Candidates(index, problem_from_row(rows[0]), hot, cold, list(temperatures.values())))
    return found


def _by_problem(table: pa.Table) -> dict[int, list[Row]]:
    return {index: list(rows) for index, rows in groupby(table.to_pylist(), key=lambda row: row["problem"])}


def problem_from_row(row: Row) -> Problem:
    return Problem(row["prompt"], row["reference"], origin=row["origin"])


def rollout_from_row(row: Row, chat: ChatFormat) -> Rollout:
    prompt_tokens = tuple(row["prompt_tokens"])
    return Rollout(
        row["prompt"],
        prompt_tokens,
        chat.response(prompt_tokens, tuple(row["tokens"]), row["truncated"]),
        logprobs=np.full(len(row["tokens"]), np.nan),
        written=np.array(row["written"], dtype=bool),
        verdict=Verdict(row["correct"], row["reward"], answer=row["answer"]),
        notes={"side": row["side"], "temperature": row["temperature"]},
    )


def pool_row(candidates: Candidates, rollout: Rollout) -> dict[str, Any]:
    verdict, is_hot = rollout.verdict, rollout in candidates.hot
    return {
        "problem": candidates.index,
        "origin": _display_text(candidates.problem.origin),
        "prompt": as_messages(rollout.prompt),
        "reference": _display_text(candidates.problem.answer),
        "response": rollout.text,
        "answer": _display_text(verdict.answer),
        "correct": bool(verdict.correct),
        "reward": verdict.reward if verdict.graded else None,
        "truncated": rollout.response.truncated,
        "side": "hot" if is_hot else "cold",
        "temperature": candidates.temperatures[0 if is_hot else 1],
        "prompt_tokens": rollout.prompt_tokens,
        "tokens": rollout.tokens,
        "written": rollout.written,
    }


def _display_text(value: object) -> str | None:
    """Returns a short, valid string for display. A reference may be megabytes of tests, or not encodable as UTF-8."""
    return None if value is None else str(value)[:_LONGEST_ANSWER].encode(errors="replace").decode()
