import json
import math
import re
import shutil
from collections import Counter
from dataclasses import asdict

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from forkwise import UserError
from forkwise.cli import app
from forkwise.core import metrics
from forkwise.jobs.select import select
from forkwise.methods.offline import selections
from forkwise.methods.offline.rules import RESPONSE_RULES, TOKEN_RULES
from forkwise.methods.offline.selecting import Funnel
from forkwise.methods.offline.selections import Provenance
from forkwise.tasks.math.arithmetic import ArithmeticTask
from tests import scripted


def rows_in(folder):
    return pq.read_table(folder / "train.parquet").to_pylist()


def test_the_selection_is_paired_and_weighted_on_the_whole_pool(selected, pool_rows):
    supply = Counter((row["problem"], row["side"], row["correct"]) for row in pool_rows)
    eligible = [index for index in range(12) if supply[index, "hot", True] and supply[index, "cold", False] >= 2]
    assert 0 < len(eligible) < 12
    rows = rows_in(selected.folder)
    assert [(row["problem"], row["temperature"], row["correct"]) for row in rows] == [
        (index, *kind) for index in eligible for kind in [(1.0, True), (0.3, False), (0.3, False)]
    ]
    for row in rows:
        rivals = [math.exp(10 * each["reward"]) for each in pool_rows if each["problem"] == row["problem"]]
        assert row["weight"] == pytest.approx(math.exp(10 * row["reward"]) / (sum(rivals) / 12))
    assert asdict(selected.funnel) == {
        "prompts": 12,
        "candidates": 144,
        "tokens_generated": sum(len(row["tokens"]) for row in pool_rows),
        "eligible_prompts": len(eligible),
        "responses": len(rows),
        "response_tokens": sum(len(row["tokens"]) for row in rows),
        "supervised_tokens": sum(sum(row["mask"]) for row in rows),
        "correct_tokens": sum(len(row["tokens"]) for row in rows if row["correct"]),
        "supervised_correct_tokens": sum(sum(row["mask"]) for row in rows if row["correct"]),
    }


def test_each_side_is_sampled_at_its_own_temperature(sampling_job, tmp_path, monkeypatch):
    requests = []
    scripted.script(monkeypatch, requests.append)
    select(**sampling_job | {"data.limit": 2}, out=tmp_path)
    assert {(each.place[2], each.sampling.temperature) for each in requests} == {("hot", 1.0), ("cold", 0.3)}


def test_the_datasets_library_opens_the_selection_and_the_pool(selected, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    opened = datasets.load_dataset(str(selected.folder), split="train", cache_dir=tmp_path)
    assert opened.to_list() == rows_in(selected.folder)
    assert len(datasets.load_dataset(str(selected.folder / "pool"), split="train", cache_dir=tmp_path)) == 144


def test_the_page_shows_selected_prompts(selected):
    assert rows_in(selected.folder)[0]["origin"].rpartition(", ")[2] in (selected.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("responses", "tokens"), list(zip(RESPONSE_RULES, [*reversed(TOKEN_RULES), "gist"], strict=True))
)
def test_other_rules_need_no_new_sampling(responses, tokens, reselect, selected, pool_rows):
    with metrics.collect() as tally:
        rows = reselect(responses=responses, tokens=tokens, weights="uniform")
    assert not tally.counts["tokens_generated"]
    assert {row["problem"] for row in rows} == {row["problem"] for row in rows_in(selected.folder)}
    assert all(row["weight"] == 1 and {key: row[key] for key in pool_rows[0]} in pool_rows for row in rows)


def test_the_difficulty_filter_reads_the_pools_hot_side(selected, pool_rows, tmp_path):
    select(method="bolt", offline={"pool": str(selected.folder)}, difficulty={"min_rate": 0.1}, out=tmp_path)
    successes = Counter(row["problem"] for row in pool_rows if row["side"] == "hot" and row["correct"])
    assert {row["problem"] for row in rows_in(tmp_path)} == {index for index in successes if successes[index] < 6}


def test_an_interrupted_job_samples_only_the_rest(sampling_job, selected, pool_rows, tmp_path, monkeypatch):
    verify, calls = ArithmeticTask.verify, iter(range(60))

    async def dying(self, problem, response):
        if next(calls, None) is None:
            raise UserError("killed")
        return await verify(self, problem, response)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="killed"):
        patch.setattr(ArithmeticTask, "verify", dying)
        select(**sampling_job, out=tmp_path)
    (tmp_path / "pool" / ".part-000001.parquet.partial").write_text("cut short")
    monkeypatch.setattr(selections, "_ROWS_AT_ONCE", 2)
    with metrics.collect() as tally:
        select(out=tmp_path, resume=True, offline={"chunk": 5})
    assert tally.counts["tokens_generated"] == sum(len(row["tokens"]) for row in pool_rows if row["problem"] >= 4)
    assert rows_in(tmp_path) == rows_in(selected.folder)


def test_when_nothing_qualifies_the_advice_works(sampling_job, selected, tmp_path):
    shutil.copytree(selected.folder / "pool", tmp_path / "pool")
    with pytest.raises(UserError, match=r"None of the 12 prompts qualifies: \d+ have fewer than 6 correct") as refusal:
        select(**sampling_job | {"offline.correct": 6, "offline.incorrect": 6}, out=tmp_path)
    advice = re.search(r"offline.correct=(\d) and offline.incorrect=(\d), (\d+) would", str(refusal.value))
    correct, incorrect, count = map(int, advice.groups())
    with metrics.collect() as tally:
        result = select(**sampling_job | {"offline.correct": correct, "offline.incorrect": incorrect}, out=tmp_path)
    assert (result.funnel.eligible_prompts, tally.counts["tokens_generated"]) == (count, 0)


def test_responses_that_are_cut_off_are_named_as_a_cause(sampling_job, tmp_path):
    with pytest.raises(UserError, match=r"100% of responses are cut off: raise sampling.max_tokens"):
        select(**sampling_job | {"sampling.max_tokens": 1, "data.limit": 2}, out=tmp_path)
    assert not list(tmp_path.glob("*train.parquet*"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offline.tokens": "ets"}, "another setting of 'tokens'.*--pool"),
        ({"data.limit": 11}, "another set of problems"),
        ({"sampling.max_tokens": 30}, "another sampling.max_tokens"),
        ({"offline.correct": 7}, "no prompt can have 7 correct"),
        ({"offline.responses": "hess"}, "Did you mean 'hes'"),
        ({"offline.temperatures": [0.3, 1.0]}, "hot one first"),
        ({"offline.pool": "nowhere"}, "nowhere holds no pool"),
        ({"rollout.group_size": 4}, "only in online training"),
        ({"method": "sft"}, "Use --method gist or bolt"),
    ],
)
def test_a_refused_job_leaves_the_selection_alone(changes, message, sampling_job, selected):
    files = {path: path.read_bytes() for path in selected.folder.rglob("*.*")}
    with pytest.raises(UserError, match=message):
        select(**sampling_job | changes, out=selected.folder)
    assert files == {path: path.read_bytes() for path in selected.folder.rglob("*.*")}


@pytest.mark.parametrize(
    ("metadata", "message"), [(None, "not a selection"), ({"forkwise": '{"format": 3}'}, "has format 3")]
)
def test_a_file_that_is_not_ours_is_kept(metadata, message, sampling_job, tmp_path):
    pq.write_table(pa.table({"prompt": ["?"]}, metadata=metadata), tmp_path / "train.parquet")
    with pytest.raises(UserError, match=message):
        select(**sampling_job, out=tmp_path)


def test_a_damaged_part_is_named(selected, tmp_path):
    shutil.copytree(selected.folder / "pool", tmp_path / "pool")
    (tmp_path / "pool" / "part-000001.parquet").write_text("damaged")
    with pytest.raises(UserError, match=r"Can't read .*part-000001"):
        select(out=tmp_path, resume=True)


@pytest.mark.parametrize(("rule", "supervised", "warns"), [("gist", 15, True), ("gist", 16, False), ("ets", 5, False)])
def test_a_share_of_tokens_under_half_of_the_papers_is_warned_of(rule, supervised, warns, caplog):
    funnel = Funnel(correct_tokens=100, supervised_correct_tokens=supervised)
    Provenance("model", "tokenizer", {"tokens": {"kind": rule}}, funnel).warn_if_sparse()
    assert (f"supervises {supervised}% of the tokens" in caplog.text) == warns
    assert f"{supervised}% of their tokens" in str(funnel)


def test_the_command_prints_the_funnel(selected, tmp_path):
    arguments = ["select", "--pool", str(selected.folder), "--out", str(tmp_path)]
    assert re.search(
        rf"eligible prompts +{selected.funnel.eligible_prompts}\n", CliRunner().invoke(app, arguments).stdout
    )
    printed = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert printed == {"folder": str(tmp_path), **asdict(selected.funnel)}
