import json
from statistics import fmean

import pytest
from typer.testing import CliRunner

from forkwise import Scores, Signal, UserError
from forkwise.cli import app
from forkwise.jobs.evaluate import evaluate
from forkwise.jobs.train import train
from forkwise.runs.folder import RunFolder
from forkwise.tasks.math.arithmetic import ArithmeticTask
from forkwise.training import evaluation as evaluation
from tests import scripted


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sums(tmp_path):
    """Two files. The first has verl's `data_source`."""
    rows = ArithmeticTask(digits=1, depth=2, eval_size=9).generate("eval")
    sourced = [row | {"data_source": "odd" if index % 2 else "even"} for index, row in enumerate(rows[:6])]
    for name, part in (("mixed", sourced), ("plain", rows[6:])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    return ["mixed.jsonl", "plain.jsonl"]


@pytest.fixture
def asked(taught_model, sums):
    return {"model": taught_model, "model.dtype": "float32", "task": "math", "data": sums, "sampling.max_tokens": 40}


def responses(result):
    return [json.loads(line) for line in (result.folder / "responses.jsonl").read_text().splitlines()]


def test_every_response_is_saved_and_the_metrics_follow_from_them(asked, monkeypatch):
    monkeypatch.setattr(evaluation, "_RESPONSES_AT_ONCE", 16)
    scripted.sums(monkeypatch, is_right=lambda place: place[-1] < place[-2])  # Problem n gets n right responses.
    result = evaluate(**asked, samples=4)
    lines = responses(result)
    assert [(line["dataset"], line["problem"], line["sample"]) for line in lines] == [
        (name, problem, sample)
        for name, size in (("mixed", 6), ("plain", 3))
        for problem in range(size)
        for sample in range(4)
    ]
    assert all(line["correct"] == (line["answer"] == line["reference"]) for line in lines)
    mixed, found = lines[:24], result.sets["mixed"]
    assert 0 < found["accuracy"] == pytest.approx(fmean(line["correct"] for line in mixed))
    assert found["pass@4"] == pytest.approx(len({line["problem"] for line in mixed if line["correct"]}) / 6)
    assert found["accuracy/strict"] <= found["accuracy/flexible"] == found["accuracy"]
    odd = fmean(line["correct"] for line in mixed if line["problem"] % 2)
    assert found["sources"]["odd"]["accuracy"] == pytest.approx(odd)
    assert "sources" not in result.sets["plain"]
    assert result.accuracy == pytest.approx(fmean(each["accuracy"] for each in result.sets.values()))
    stored = json.loads((result.folder / "results.json").read_text())
    assert (stored["sets"], stored["config"]["eval"]["samples"]) == (result.sets, 4)


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_brings_its_settings_and_repeats_its_last_evaluation(job, lora):
    class Unimportable(Signal):
        async def score(self, root, positions, policy):
            return Scores(-positions)

    settings = {"model.lora": lora, "eval.samples": 2, "eval.temperature": 0.7, "task.instruction": "Add."}
    run = train(**job | settings | {"steps": 1, "rollout": {"signal": Unimportable(), "continuations": 1}}).folder
    last = RunFolder(run).metrics()[-1]
    result = evaluate(model=run)
    assert result.accuracy == pytest.approx(last["eval_accuracy"])
    for name in ("problems", "pass@2", "response_tokens", "accuracy_se"):
        assert result.sets["held-out"][name] == pytest.approx(last[name], rel=1e-5)
    assert all(line["prompt"].endswith("Add.") for line in responses(result))


def test_new_data_and_sampling_replace_a_runs_own(job, sums, monkeypatch):
    scripted.sums(monkeypatch)
    run = train(**job | {"steps": 1, "eval.max_tokens": 30}).folder
    result = evaluate(model=run, data=sums[0], sampling={"max_tokens": 3})
    found = result.sets["mixed"]
    assert (list(result.sets), found["problems"]) == (["mixed"], 6)
    assert (found["truncated"], found["response_tokens"]) == pytest.approx((1, 3))


def test_new_data_is_asked_as_the_run_asked_its_own(job, sums, monkeypatch):
    scripted.sums(monkeypatch)
    run = train(**job | {"steps": 1, "data.prompt_template": "Please: {{ prompt }}"}).folder
    assert all("Please: " in str(line["prompt"]) for line in responses(evaluate(model=run, data=sums[1])))
    by_column = evaluate(model=run, data={"eval": sums[1], "prompt_column": "prompt"})
    assert not any("Please: " in str(line["prompt"]) for line in responses(by_column))


def test_results_are_never_overwritten(asked):
    asked |= {"data.limit": 1}
    first, second = evaluate(**asked), evaluate(**asked)
    assert (str(first.folder), str(second.folder)) == ("runs/eval", "runs/eval-2")
    assert len(responses(first)) == 2
    assert responses(first) == responses(second)
    with pytest.raises(UserError, match="Choose another --out"):
        evaluate(**asked | {"model": "not/loaded"}, out=first.folder)


def test_a_job_with_no_problems_is_refused_before_a_model_loads():
    with pytest.raises(UserError, match="Name a file with --data"):
        evaluate(model="not/loaded", task="math")


def test_the_command_prints_a_table_or_json(taught_model, sums):
    command = ["eval", "--model", taught_model, "--task", "math", "--data", sums[0], "--samples", "2"]
    command += ["--set", "sampling.max_tokens=40"]
    result = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    table = " ".join(CliRunner().invoke(app, command).stdout.split())
    assert f"accuracy {result['accuracy']:.1%} ± {result['sets']['mixed']['accuracy_se']:.1%}" in table
    assert "mixed, data_source odd: 3 problems" in table
