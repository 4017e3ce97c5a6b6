"""`forkwise train --dry-run`: what it prints, what it leaves alone, and that it refuses what the run would."""

import json
import shutil
import tomllib

import pytest

import forkwise
from forkwise.core.errors import UserError
from forkwise.jobs.dry_run import dry_run
from forkwise.runs.folder import locked
from tests import command, quick

SOLVED = [row | {"solution": "It is " + "very " * 20 + "clear."} for row in quick.ROWS]
ONLINE_ONLY = {"rollout.group_size": None}


@pytest.fixture
def job(quick_job, tmp_path):
    quick.write_rows(quick_job["data"], SOLVED)
    return quick_job | {"model.device": "cpu"}


@pytest.fixture
def ask(capsys):
    return lambda job, *flags: command.in_process(capsys, "train", "--dry-run", *flags, *command.flags(job))


def test_it_needs_no_weights_and_leaves_no_trace(job, ask, tmp_path, monkeypatch):
    job["model"] = shutil.copytree(job["model"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    job |= {"log.trackers": "tensorboard", "vllm": True}
    del job["out"]
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    status, out, _ = ask(job)
    assert status == 0 and sorted(tmp_path.rglob("*")) == before
    settings, _, summary = out.partition("\nmodel    ")
    assert tomllib.loads(settings)["sampling"]["max_tokens"] == 3
    for expected in ("runs/grpo: up to 2 steps", "Estimated memory", "optimiser state", "should fit", "vllm serve"):
        assert expected in summary


def test_a_gpu_need_not_be_here_and_ranks_come_from_the_flag_or_torchrun(job, ask, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    job |= {"model.device": "cuda", "model.dtype": "auto"}
    flagged = json.loads(ask(job, "--json", "--ranks", 4).out)
    assert (flagged["device"], flagged["ranks"]) == ("cuda (not on this machine)", 4)
    assert flagged["models"]["policy"]["dtype"] == "bfloat16"
    assert flagged["memory"]["fits"] is None
    assert flagged["memory"]["peak"] == max(sum(parts.values()) for parts in flagged["memory"]["phases"].values())
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert json.loads(ask(job, "--json").out) == flagged


def test_ranks_alone_is_refused(job, capsys):
    status, _, error = command.in_process(capsys, "train", "--ranks", 2, *command.flags(job))
    assert status == 2 and "torchrun" in error and not job["out"].exists()


def test_a_job_that_does_not_fit_is_refused_and_told_what_would_help(job, ask):
    job |= {"sampling.max_tokens": 1000, "memory.device_gb": 0.506, "memory.tokens": 4096}
    job["memory.gradient_checkpointing"] = False
    status, out, _ = ask(job)
    assert status == 0 and "will not fit" in out
    assert "--set memory." in out and " fits\n" in out
    with pytest.raises(UserError, match=r"(?s)estimated peak is .* 506.0 MB are available.*--set memory\..* fits"):
        forkwise.train(**job)
    assert not (job["out"] / "config.toml").exists()


def test_a_recipe_gives_its_settings(random_model, tmp_path):
    run = dry_run("quickstart", {"model": random_model(), "task.train_size": 8, "out": tmp_path / "run"})
    assert (run.settings["method"], run.steps, run.problems) == ("grpo", 12, 8)


def needs_a_column(completions, difficulty, **_):
    raise AssertionError("A dry run must not call a reward.")


def test_a_reward_is_not_called(job):
    rows = [row | {"difficulty": 1} for row in quick.ROWS]
    assert dry_run(None, job | {"reward": needs_a_column, "data": rows}).problems == 4


REFUSED = {
    "settings": ({"optim.learning": 1}, "unknown key"),
    "greedy": ({"sampling.temperature": 0}, "temperature above 0"),
    "data": ({"data": "absent.jsonl"}, "absent.jsonl"),
    "prompts": ({"prompt.max_tokens": 2}, "over the limit"),
    "no reward": ({"reward": None}, "Nothing can judge"),
    "column": ({"reward": needs_a_column}, "missing.*difficulty"),
    "targets": ({"model.lora.targets": ["absent"]}, "absent"),
    "device": ({"model.device": "gpu"}, "can't use 'gpu'"),
    "cache": ({"memory.cache_gb": 1e-5}, r"memory\.cache_gb"),
    "hinter": (ONLINE_ONLY | {"method": "hill", "hints.sampling.max_tokens": 5000}, "no room for a prompt"),
    "solution": (ONLINE_ONLY | {"method": "sft", "data": [{"prompt": "?", "solution": "1" * 3000}]}, "its solution"),
}


@pytest.mark.parametrize(("changes", "message"), REFUSED.values(), ids=REFUSED)
def test_it_refuses_what_the_run_refuses(changes, message, job):
    for start in (lambda job: dry_run(None, job), lambda job: forkwise.train(**job)):
        with pytest.raises(UserError, match=message):
            start(job | changes)


def test_it_refuses_a_folder_that_the_run_could_not_have(job):
    with locked(job["out"]), pytest.raises(UserError, match="Another process"):
        dry_run(None, job)
    with pytest.raises(UserError, match="is a file"):
        dry_run(None, job | {"out": job["data"] / "run"})


def test_resuming_checks_the_settings_the_data_and_the_checkpoint(job):
    folder = forkwise.train(**job).folder
    before = quick.contents(folder)

    def resume(**changes):
        return dry_run(None, {"out": folder, **changes}, resume=True)

    assert (resume(steps=5).steps, resume().steps_done) == (5, 2)
    assert resume().settings == tomllib.loads((folder / "config.toml").read_text())
    with pytest.raises(UserError, match="holds a run already"):
        dry_run(None, job)
    with pytest.raises(UserError, match="2 steps already"):
        resume(steps=1)
    with pytest.raises(UserError, match="seed = 1"):
        resume(seed=1)
    assert quick.contents(folder) == before
    next(folder.glob("checkpoints/step-000002/*.distcp")).write_bytes(b"")
    with pytest.raises(UserError, match="last good checkpoint"):
        resume()
    quick.write_rows(job["data"], SOLVED[1:])
    with pytest.raises(UserError, match="data has changed"):
        resume()


def test_a_hinter_and_a_judge_add_their_own_parts(job):
    job |= ONLINE_ONLY
    hinted = dry_run(None, job | {"method": "hill", "model.lora": True}).memory.phases["sampling"]
    assert hinted["hinter: optimiser state"] == hinted["optimiser state"] and "hinter: weights" not in hinted
    judged = dry_run(None, job | {"method": "hdl", "rollout.signal": {"kind": "judge", "model": job["model"]}})
    assert judged.models["judge"].trained == 0 and "judge: weights" in judged.memory.phases["update"]


def test_offline_jobs_are_sized_by_what_they_train_on(job, tokenizer):
    job |= ONLINE_ONLY
    sft = dry_run(None, job | {"method": "sft"})
    assert sft.longest_sequence > len(tokenizer.encode(SOLVED[0]["solution"]))
    assert "KV cache" not in sft.memory.phases["sampling"]

    job |= {"method": "gist", "offline": {"samples": 2, "correct": 1, "incorrect": 1, "validation": 0}}
    fresh = dry_run(None, job)
    selected = forkwise.select(**job | {"out": job["out"].with_name("selected")}).folder
    for key, samples in (("pool", True), ("selection", False)):
        stored = dry_run(None, job | {f"offline.{key}": str(selected), "data": None, "sampling.max_tokens": 500})
        assert (stored.problems, stored.longest_sequence) == (4, fresh.longest_sequence)
        assert ("KV cache" in stored.memory.phases["sampling"]) == samples
    validating = dry_run(None, job | {"offline": {"selection": str(selected)}, "data": None})
    assert "KV cache" in validating.memory.phases["sampling"]


@pytest.mark.parametrize("more", [{"method": "dapo"}, {"difficulty": True}, {"eval.samples": 16, "data.held_out": 0.5}])
def test_whatever_samples_more_fills_more_of_the_cache(more, job):
    job |= {"model.device": "cuda", "sampling.max_tokens": 100}
    assert dry_run(None, job | more).memory.cache.full > dry_run(None, job).memory.cache.full
