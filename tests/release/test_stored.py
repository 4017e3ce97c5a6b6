"""What each release stored opens whole. `make_stored.py` says how each folder was made."""

import base64
import gzip
import hashlib
import json
import re
import shutil
import tomllib
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import forkwise
from forkwise.methods.registry import load_config
from forkwise.runs.folder import RunFolder
from forkwise.training.startup import load_problems
from tests import command
from tests.release.defaults import new_defaults
from tests.release.files import FROZEN, RELEASES, holds, kill_selection, make_unanswerable, move_pool_here, read_lines

RUNS = {"hdl": ["model"], "lora": ["model"], "hill": ["model", "hinter"], "gist": ["model"]}
"""Each stored run, and what it exports."""
JOB = {"model": "base", "model.dtype": "float32", "task": "math", "sampling.max_tokens": 24}

each_run = pytest.mark.parametrize("run", [Path("runs", name) for name in RUNS], ids=list(RUNS))


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def trusted(among_stored_files, cli):
    """The step of the upgrade for a run whose settings name code."""
    cli("trust runs/lora")


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(command.weights(actual), command.weights(expected), rtol=0, atol=tolerance)


def saved_groups(run):
    return [group for file in sorted(run.glob("rollouts/*")) for group in read_lines(file)]


def rows_of(*files):
    return [row for file in files for row in pq.read_table(file).to_pylist()]


def pool_rows(folder):
    return rows_of(*sorted(Path(folder).glob("pool/*.parquet")))


def without_ids(group):
    members = [{key: value for key, value in member.items() if key != "ids"} for member in group["members"]]
    return group | {"members": members, "replaces": group["replaces"] and without_ids(group["replaces"])}


def shown_in(page):
    """A run's accuracies and groups. How a page packs them is no promise, so this alone may change with the library."""
    data = json.loads(re.search(r'id="data">(.*?)</script>', Path(page).read_text())[1])
    entries = sorted(data["entries"], key=lambda entry: entry["step"])
    groups = [group for entry in entries for group in json.loads(gzip.decompress(base64.b64decode(entry["packed"])))]
    return [each["accuracy"] for each in data["runs"][0]["evaluations"]], groups


@each_run
def test_a_runs_report_has_its_accuracies_and_every_saved_group(cli, run):
    accuracies, groups = shown_in(cli(f"report {run}")["page"])
    assert accuracies == [line["eval_accuracy"] for line in read_lines(run / "metrics.jsonl") if "dataset" in line]
    assert holds(groups, [without_ids(group) for group in saved_groups(run)])


def test_the_saved_groups_have_forks_and_hints():
    assert any(member["fork"] for group in saved_groups(Path("runs/hdl")) for member in group["members"])
    assert any(group["replaces"] for group in saved_groups(Path("runs/hill")))


@each_run
def test_a_checkpoint_holds_the_weights_that_were_exported(run):
    for export in RUNS[run.name]:
        (run / export).rename(export)
    assert forkwise.train(out=run, resume=True).steps == 2
    for export in RUNS[run.name]:
        assert_same_weights(run / export, Path(export))


@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_run_whose_rows_are_now_ambiguous_resumes_with_the_setting_that_the_error_names():
    rows = [row | {"context": f"Ann has {row['answer']} pens."} for row in read_lines(Path("train.jsonl"))]
    Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(forkwise.UserError, match=r"data\.prompt_column=prompt"):
        forkwise.train(out="runs/hdl", resume=True, steps=3)
    assert forkwise.train(out="runs/hdl", resume=True, steps=3, **{"data.prompt_column": "prompt"}).steps == 3


def conversations():
    """0.2.0 read every third row's `developer` as a role of its own, and skipped the calls that have no text."""
    call = {"type": "function", "function": {"name": "add", "arguments": "{}"}}
    calls = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    openings = [[], [{"role": "developer", "content": "Add."}], [{"role": "user", "content": "Hi."}, *calls]]
    return [
        {"prompt": [*openings[n % 3], {"role": "user", "content": f"What is 1 + {n}?"}], "answer": str(1 + n)}
        for n in range(24)
    ]


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_run_on_conversations_resumes_unless_its_file_was_edited(caplog):
    run, rows = Path("runs/hdl"), conversations()
    # What 0.2.0 held out of these rows, and what it stored of the others.
    held_out, data = ["10", "11", "19", "23"], {"problems": 12, "digest": "215451e4109ec2ede3492f2d3e448ae7"}
    inputs, config = run / "inputs.json", run / "config.toml"
    inputs.write_text(json.dumps(json.loads(inputs.read_text()) | {"data": data}))
    config.write_text(config.read_text().replace("held_out = 0.0", "held_out = 0.25"))

    Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)).replace('"Add."', '"Sum."', 1))
    with pytest.raises(forkwise.UserError, match="its training data has changed"):
        forkwise.train(out=run, resume=True)

    Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for steps in (2, 3):  # The second finds what the first has stored.
        assert forkwise.train(out=run, resume=True, steps=steps).steps == steps
    assert "Skipped 8 rows of train" in caplog.text and "now reach the model in the form" in caplog.text
    _, [_, held] = load_problems(load_config(None, {}, base=RunFolder(run).stored_config()))
    assert [problem.answer for problem in held.problems] == held_out


def test_a_killed_run_goes_on_from_its_last_checkpoint_with_the_same_problems():
    run = Path("runs/hdl")
    lines, origins = read_lines(run / "metrics.jsonl"), [group["origin"] for group in saved_groups(run)]
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints/step-000002")

    result = forkwise.train(out=run, resume=True)

    now = read_lines(run / "metrics.jsonl")
    assert now[:2] == lines[:2] and [line["step"] for line in now] == [0, 1, 2, 2]
    assert result.accuracy_before == {"test": lines[0]["eval_accuracy"]}
    assert [group["origin"] for group in saved_groups(run)] == origins


@pytest.mark.parametrize(
    ("name", "export"), [("runs/hdl", "runs/hdl/model"), ("runs/lora", "runs/lora/model"), ("runs/hill/hinter",) * 2]
)
def test_a_new_run_starts_from_an_exported_model(name, export):
    make_unanswerable("train.jsonl")
    result = forkwise.train(**JOB | {"model": name}, data="train.jsonl", steps=1, problems_per_step=1)
    assert_same_weights(result.folder / "model", Path(export))


def test_a_selection_is_trained_on_with_its_masks_and_weights():
    result = forkwise.train("runs/gist/config.toml", steps=1, out="again")
    new, old = (read_lines(run / "metrics.jsonl")[1] for run in (result.folder, Path("runs/gist")))
    assert new["tokens_trained"] == sum(sum(row["mask"]) for row in rows_of("selected/train.parquet"))
    assert holds(new["loss"], old["loss"])


def test_a_pool_gives_the_same_selection_again():
    result = forkwise.select(offline={"pool": "selected"}, out="again")
    assert holds(rows_of(result.folder / "train.parquet"), rows_of("selected/train.parquet"))


def test_a_whole_pool_is_trained_on():
    result = forkwise.train(
        **JOB, method="sft", offline={"pool": "selected", "prompts": "all"}, steps=1, problems_per_step=10
    )
    [step] = read_lines(result.folder / "metrics.jsonl")
    assert step["tokens_trained"] == sum(len(row["tokens"]) for row in pool_rows("selected"))


def test_a_finished_selection_is_found_up_to_date():
    file = Path("selected/train.parquet")
    provenance = json.loads(pq.read_metadata(file).metadata[b"forkwise"])
    # The releases' digest of a pool with three parts.
    provenance["rules"]["pool"] = hashlib.sha256(json.dumps([move_pool_here(), 3]).encode()).hexdigest()
    pq.write_table(pq.read_table(file).replace_schema_metadata({"forkwise": json.dumps(provenance)}), file)
    before = file.read_bytes()
    assert forkwise.select(out="selected", resume=True).funnel.responses == provenance["funnel"]["responses"]
    assert file.read_bytes() == before


def test_an_evaluation_repeats_from_the_config_that_it_holds():
    stored = json.loads(Path("evaluation/results.json").read_text())
    result = forkwise.evaluate(**stored["config"], out="again")
    assert holds({"accuracy": result.accuracy, "sets": result.sets}, {key: stored[key] for key in ("accuracy", "sets")})
    assert holds(read_lines("again/responses.jsonl"), read_lines("evaluation/responses.jsonl"))


def test_an_evaluations_responses_are_graded_again(cli):
    stored = [row["correct"] for row in read_lines("evaluation/responses.jsonl")]
    cli("grade evaluation/responses.jsonl --task math --set data.answer_column=reference --out graded.jsonl")
    assert [row["correct"] for row in read_lines("graded.jsonl")] == stored and len(set(stored)) == 2


def test_a_direction_scores_greedy_chains_as_it_did(cli):
    job = "--model base --set model.dtype=float32 --task math --data train.jsonl --set sampling.max_tokens=24"
    [figures] = cli(f"forks --signal direction --set sampling.temperature=0 {job}")["figures"]
    [expected] = read_lines("expected/direction.jsonl")
    assert holds(figures, {key: expected[key] for key in ("forks/signal", "forks/position", "forks/valid")})


def test_a_direction_places_a_runs_forks():
    signal = {"kind": "direction", "path": "direction.json"}
    result = forkwise.train(
        **JOB, method="belief-shift", rollout={"signal": signal}, data="train.jsonl", steps=1, problems_per_step=2
    )
    [step] = read_lines(result.folder / "metrics.jsonl")
    assert step["forks/valid"] > 0 and step["forks/signal"]


def test_a_file_of_cuts_gives_the_same_direction_again(cli):
    cli("fit-direction --model base --set model.dtype=float32 --continuations cuts.jsonl --out again.json")
    assert holds(*(json.loads(Path(name).read_text()) for name in ("again.json", "direction.json")))


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_runs_status_is_reported(cli):
    status = Path("runs/lora/status.json")
    assert cli("report runs/lora")["states"] == {"lora": "finished"}
    status.write_text(status.read_text().replace("finished", "failed"))
    assert cli("report runs/lora")["states"] == {"lora": "failed"}


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_runs_digests_notice_other_data_other_frozen_weights_and_a_changed_checkpoint():
    def refusal():
        with pytest.raises(forkwise.UserError) as refused:
            forkwise.train(out="runs/lora", resume=True, steps=3)
        return str(refused.value)

    tensors = Path("runs/lora/checkpoints/step-000002/__0_0.distcp")
    tensors.write_bytes(tensors.read_bytes()[::-1])
    assert tensors.name in refusal()
    shutil.copy("runs/hdl/model/model.safetensors", "base")
    assert "frozen weights" in refusal()
    shutil.copy("test.jsonl", "train.jsonl")
    assert "problems" in refusal()


@pytest.mark.parametrize("release", ["0.2.0"])
def test_an_adapter_is_merged_into_the_base_that_it_was_trained_on():
    make_unanswerable("train.jsonl")
    settings = JOB | {"model": "runs/lora/model", "model.merge_adapter": True}
    result = forkwise.train(**settings, data="train.jsonl", steps=1, problems_per_step=1)
    assert json.loads((result.folder / "model/config.json").read_text())["rope_parameters"]["factor"] == 1.02


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_finished_comparison_gives_its_outcome_again_and_trains_nothing(cli):
    outcome, results = Path("comparison/comparison.json"), Path("comparison/results.jsonl")
    stored, lines, runs = json.loads(outcome.read_text()), read_lines(results), set(Path("comparison/runs").iterdir())
    assert holds(cli(FROZEN["commands"]["compare"]["line"]), stored)
    assert read_lines(results) == lines and set(Path("comparison/runs").iterdir()) == runs


class TestUnderOtherDefaults:
    """A stored job takes nothing from a default, so what holds under other defaults holds under today's."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def other_defaults(cls):
        with new_defaults():
            yield

    @each_run
    def test_a_run_takes_the_step_that_the_release_would_have_taken_next(self, cli, run):
        """Online, that step has no gradient, so the weights move by the optimiser's stored moments alone."""
        lines, groups = read_lines(run / "metrics.jsonl"), saved_groups(run)
        settings = tomllib.loads((run / "config.toml").read_text())
        make_unanswerable("train.jsonl")
        for export in RUNS[run.name]:
            (run / export).rename(export)

        assert cli(f"train --out {run} --resume --steps 3 --set log.groups=6")["steps"] == 3

        resumed = tomllib.loads((run / "config.toml").read_text())
        assert holds(resumed, settings | {"steps": 3, "log": {}}, tolerance=0) and not resumed["prompt"]["end_of_turn"]
        if groups:  # The rows that 0.2.0 draws in this step. The order of an offline run shows in its weights.
            drawn = dict.fromkeys(group["origin"] for group in saved_groups(run)[len(groups) :])
            assert list(drawn) == [f"train.jsonl, row {row}" for row in (4, 9, 8, 7, 1, 5)]

        for export in RUNS[run.name]:
            assert_same_weights(run / export, Path("expected/step-3", run.name, export), tolerance=1e-5)
            before, after = command.weights(Path(export)), command.weights(run / export)
            assert max((after[name] - before[name]).abs().max() for name in before) > 1e-3
        now = read_lines(run / "metrics.jsonl")
        assert now[: len(lines)] == lines and [line["step"] for line in now[len(lines) :]] == [3, 3]
        assert saved_groups(run)[: len(groups)] == groups

    @each_run
    def test_a_run_is_evaluated_by_its_own_config_as_it_was_at_its_end(self, run):
        last = read_lines(run / "metrics.jsonl")[-1]
        figures = forkwise.evaluate(model=run).sets["test"]
        assert holds(
            [figures["accuracy"], figures["response_tokens"]], [last["eval_accuracy"], last["response_tokens"]]
        )

    def test_a_killed_selection_samples_only_what_its_pool_lacks(self):
        kill_selection()
        kept = pool_rows("selected")

        funnel = forkwise.select(out="selected", resume=True).funnel

        assert (funnel.prompts, funnel.candidates, len(kept)) == (10, 80, 64)
        assert holds(pool_rows("selected")[:64], kept)
