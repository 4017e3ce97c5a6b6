import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tomli_w

import forkwise
from forkwise import UserError
from forkwise.analysis.comparison import summarize
from forkwise.jobs.compare import compare
from forkwise.jobs.compare.plan import CompareSettings, storable
from forkwise.jobs.compare.results import ComparisonFolder, curve_of
from forkwise.jobs.compare.runner import RunInputs
from forkwise.jobs.compare.workers import Stopping, open_workers, remove_weights, train_run
from forkwise.methods.registry import load_config
from forkwise.runs.folder import RunFolder
from forkwise.runs.merging import read_recipe
from forkwise.tasks.math.task import MathTask
from tests import command, quick

pytestmark = pytest.mark.slow

ARMS = ["--method", "grpo", "--arm", "method=dr-grpo rollout.group_size=4", "--seeds", 2, "--target", 0.8]
LRS = ["--lr", 1e-7, "--lr", 3e-2, "--set", "compare.tuning_seeds=1"]


def low_token(response, problem):
    return response.tokens[0] < 128


def write_job(model, folder):
    held_out = [{"prompt": f"What is {n} + 3?"} for n in range(32)]
    job = {
        "model": {"name": model, "dtype": "float32", "fast_paths": False},
        "data": {"train": quick.ROWS, "eval": str(quick.write_rows(folder / "test.jsonl", held_out))},
        "reward": f"{__file__}:low_token",
        "steps": 8,
        "sampling": {"max_tokens": 1},
        "eval": {"every": 2},
        "checkpoint": {"every": 2},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def results(folder):
    file = folder / "results.jsonl"
    return {each["run"]: each for each in map(json.loads, file.read_text().splitlines())} if file.exists() else {}


@pytest.fixture(scope="module")
def finished(one_layer_model, tmp_path_factory):
    """The arguments and the outcome of a comparison that was killed after its first runs, and then resumed."""
    folder = tmp_path_factory.mktemp("compare")
    arguments = ["compare", write_job(one_layer_model, folder), *ARMS, *LRS, "--out", folder / "out"]
    with psutil.Popen(
        [sys.executable, "-m", "forkwise", *map(str, arguments), "--workers", "2"], stderr=subprocess.DEVNULL
    ) as first:
        while len(before := results(folder / "out")) < 2:
            assert first.poll() is None
            time.sleep(0.02)
        workers = first.children()
        first.kill()
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers):
        time.sleep(0.02)
    assert len(results(folder / "out")) < 8
    resumed = command.apart(*arguments, "--workers", 1, "--json")
    assert resumed.status == 0, resumed.err
    assert before.items() <= results(folder / "out").items()
    return arguments, json.loads(resumed.out)


def test_each_arm_is_tuned_on_other_seeds_and_then_trained_as_train_would(finished, tmp_path):
    (_, job, *_, out), outcome = finished
    assert [(each["tuned"], each["reached"]) for each in outcome["arms"]] == [({"optim.lr": 3e-2}, 2)] * 2
    assert sorted(name.rpartition("-")[2] for name in results(out)) == ["0", "0", "1", "1", *["1000"] * 4]
    [compared] = [each for name, each in results(out).items() if name.startswith("method-dr") and name.endswith("-1")]
    alone = forkwise.train(job, method="dr-grpo", rollout={"group_size": 4}, optim={"lr": 3e-2}, seed=1, out=tmp_path)
    expected = curve_of(RunFolder(alone.folder).metrics())
    assert [each | {"seconds": 0} for each in compared["curve"]] == [each | {"seconds": 0} for each in expected]
    assert not list(out.glob("runs/*/model")) and json.loads((out / "comparison.json").read_text())["target"] == 0.8


def test_a_finished_comparison_is_shown_again_in_the_terminal_and_the_report(finished, capsys, visit):
    arguments, outcome = finished
    before, shown = results(arguments[-1]), command.in_process(capsys, *arguments).out
    verdict, ratio = outcome["differences"][0]["verdict"], outcome["differences"][0]["ratios"]["tokens_generated"]
    text = visit(arguments[-1] / "report.html").inner_text("main")
    for each in (shown, text):
        assert verdict in each and f"{ratio['value']:.2f} [{ratio['low']:.2f}, {ratio['high']:.2f}]" in each
    assert results(arguments[-1]) == before


def test_a_folder_of_another_job_is_refused(finished, capsys, tmp_path):
    arguments, _ = finished
    (other := tmp_path / "other.toml").write_text(arguments[1].read_text().replace("steps = 8", "steps = 9"))
    assert "with another steps" in command.in_process(capsys, "compare", other, *arguments[2:]).err
    (tmp_path / "job.toml").write_text("mine")
    (tmp_path / "runs").mkdir()
    assert "other than a comparison" in command.in_process(capsys, *arguments, "--out", tmp_path).err
    assert (tmp_path / "job.toml").read_text() == "mine"


@pytest.mark.parametrize("seeds", [2, 3])
def test_stored_runs_are_not_shown_or_joined_once_their_data_has_changed(seeds, finished, capsys):
    arguments, _ = finished
    held_out, before = arguments[1].with_name("test.jsonl"), results(arguments[-1])
    rows = held_out.read_text()
    held_out.write_text(rows.replace("+ 3", "+ 4"))
    refusal = command.in_process(capsys, *arguments, "--seeds", seeds).err
    held_out.write_text(rows)
    assert "the evaluation set test has changed since this comparison began" in " ".join(refusal.split())
    assert results(arguments[-1]) == before


@pytest.mark.parametrize(("edited", "named"), [("train.jsonl", "the training data"), ("score.py", r"\[reward\]")])
def test_a_run_does_not_begin_on_what_was_edited_during_the_comparison(edited, named, one_layer_model, tmp_path):
    (tmp_path / "score.py").write_text("def score(response, problem):\n    return 2\n")
    job = read_recipe(write_job(one_layer_model, tmp_path)) | {"reward": f"{tmp_path}/score.py:score"}
    job["data"]["train"] = str(quick.write_rows(tmp_path / "train.jsonl", quick.ROWS))
    inputs = RunInputs.of(load_config(job, {}))
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("2", "5"))
    with pytest.raises(UserError, match=f"{named} has changed"):
        train_run(job, {}, tmp_path / "run", inputs)


def test_the_verifiers_workers_start_before_any_step_is_timed(one_layer_model, tmp_path, monkeypatch):
    run, logged = RunFolder(tmp_path / "run"), []
    monkeypatch.setattr(MathTask, "warm_up", lambda _: logged.append(run.metrics()))
    job = read_recipe(write_job(one_layer_model, tmp_path)) | {"task": "math", "steps": 1, "data": quick.ROWS}
    train_run(job, {}, run.path)
    assert logged == [[]] and run.metrics()


def test_a_literal_secret_in_the_job_or_an_arm_is_not_stored(tmp_path):
    ComparisonFolder(tmp_path).hold({"task": {"kwargs": {"api_key": "opensesame1"}}})
    assert "opensesame1" not in (tmp_path / "job.toml").read_text()
    assert "opensesame1" not in str(storable({"task.kwargs.headers.X-Team": "opensesame1"}))


def test_a_run_stops_at_its_target(one_layer_model, tmp_path):
    run = read_recipe(write_job(one_layer_model, tmp_path)), {"optim.lr": 3e-2}, tmp_path / "run"
    with pytest.raises(UserError, match="the target must be higher"):
        train_run(*run, Stopping(0.01, at_target=True, on_collapse=False))
    outcome = train_run(*run, Stopping(0.7, at_target=True, on_collapse=False))
    *earlier, last = (point["accuracy"] for point in outcome.curve)
    assert max(earlier) < 0.7 <= last and len(earlier) < 4
    (tmp_path / "run/checkpoints/notes.txt").write_text("mine")
    remove_weights(tmp_path / "run")
    assert [path.name for path in tmp_path.glob("run/[cm]*/*")] == ["notes.txt"]


def test_a_worker_takes_no_more_threads_than_the_user_allows(monkeypatch):
    monkeypatch.setattr("forkwise.jobs.compare.workers.cores", lambda: 64)
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    with open_workers(1, gpus=0) as workers:
        assert workers.submit(os.getenv, "OMP_NUM_THREADS").result() == "3"


def test_an_interrupt_leaves_no_worker_that_the_pool_still_waits_for():
    with pytest.raises(KeyboardInterrupt), open_workers(1, gpus=0) as workers:
        pid = workers.submit(os.getpid).result()
        workers.submit(time.sleep, 600)
        raise KeyboardInterrupt
    assert pid not in [each.pid for each in multiprocessing.active_children()] and not psutil.pid_exists(pid)


def test_a_pool_is_paid_for_at_the_start_and_a_hinters_tokens_count():
    step = {"seconds": 1, "tokens_generated": 0, "tokens_trained": 5}
    lines = [{"step": 0, "eval_accuracy": 0.1}, {"step": 1, "pool_tokens": 900, **step}]
    lines += [{"step": 2, "hinter/tokens_trained": 3, **step}, {"step": 2, "eval_accuracy": 0.2}]
    assert [(each["tokens_generated"], each["tokens_trained"]) for each in curve_of(lines)] == [(900, 0), (900, 13)]
    lines[2] |= {"environment_steps": 7}
    assert "environment_steps" not in curve_of(lines)[-1]
    lines[1] |= {"environment_steps": 2}
    assert [each["environment_steps"] for each in curve_of(lines)] == [0, 9]


def test_a_point_has_only_bounds_if_one_of_its_sets_has():
    known = {"step": 0, "eval_accuracy": 0.2}
    [point] = curve_of([known, known | {"eval_accuracy": None, "accuracy_low": 0.4, "accuracy_high": 1.0}])
    assert (point["accuracy_low"], point["accuracy_high"]) == (0.3, 0.6) and "accuracy" not in point


def test_an_arm_of_another_method_keeps_the_flags_and_its_empty_tables():
    plan = CompareSettings(arms={"a": {}, "b": {"method": "hdl", "model": {"lora": {}}}})
    plan = plan.with_flags({"loss": {"clip_low": 0.1}})
    a, b = (load_config("quickstart", plan.changes(arm) | {"method": "dapo"}) for arm in "ab")
    assert (a.loss.clip_low, b.loss.clip_low) == (0.1, 0.1) and b.model.lora and not a.model.lora


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compare.arms": {"a": {"optim.lr": 1e-5}, "b": {}}, "compare.lrs": 1e-6}, "lrs would replace"),
        ({"compare.arms": {"a": {}}}, "at least two arms"),
        ({"compare.seeds": 1}, "compare.seeds"),
        ({"compare.stop": True}, "stop needs a target"),
        ({"compare.baselines": "c"}, "'c' is no arm"),
        ({"compare.arms": {"a": {}, "b": {"seed": 1}}}, "can't set seed"),
        ({"compare.arms": {"a": {"optim.rate": 1}, "b": {}}}, "In the arm 'a'.*unknown key 'rate'"),
        ({"compare.arms": {"a": {}, "b": {"eval.limit": 3}}}, "'a' and 'b' would be evaluated on different problems"),
        ({"data.eval": []}, "nothing to evaluate on"),
    ],
)
def test_a_mistake_is_named_before_any_run(settings, message, one_layer_model, tmp_path):
    arms = {} if "compare.arms" in settings else {"compare.arms": {"a": {}, "b": {"method": "dapo"}}}
    with pytest.raises(UserError, match=message):
        compare(write_job(one_layer_model, tmp_path), arms | settings, str(tmp_path / "out"))
    assert not Path(tmp_path, "out/runs").exists()


@pytest.mark.parametrize(
    ("chosen_by", "sets", "final"),
    [
        ({}, ["test", "set-aside"], 0.6),
        ({"eval.patience": 1}, ["test", "set-aside"], 0.6),
        ({"eval.patience": 1}, ["test"], 0.1),
        ({"eval.metric": "accuracy"}, ["test", "set-aside"], 0.1),
    ],
)
def test_an_arms_result_is_the_step_that_other_prompts_chose(tmp_path, chosen_by, sets, final):
    run = RunFolder(tmp_path)
    run.write_config(load_config(None, chosen_by))
    for step, accuracy in enumerate([0.3, 0.6, 0.1]):
        costs = [{"step": step, "seconds": 1, "tokens_generated": 0, "tokens_trained": 1}] if step else []
        run.append_metrics([*costs, *({"step": step, "dataset": name, "eval_accuracy": accuracy} for name in sets)])
    status = {"format": 1, "state": "finished", "step": 2, "steps": 2, "exported_step": 1, "stopped_early": False}
    (tmp_path / "status.json").write_text(json.dumps(status))
    curve = train_run({}, {}, tmp_path).curve
    flat = [curve[0], curve[0] | {"step": 2}]
    outcome = summarize({"old": [flat] * 2, "new": [curve] * 2}, {"old": {}, "new": {}}, ["old"], None, True)
    assert outcome.arms[1].final["accuracy"].value == final
    assert outcome.differences[0].final["accuracy"].value == pytest.approx(final - 0.3)
