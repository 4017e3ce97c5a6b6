"""A teacher's term is its log-probability minus the student's, whatever made the rollouts and wherever it runs."""

import contextlib
import shutil

import numpy as np
import pytest
import torch
import transformers

import forkwise
from forkwise.jobs.dry_run import dry_run
from forkwise.methods.registry import load_config
from forkwise.models.language_model import LanguageModel
from forkwise.rollouts.credit import GroupCredit, NoCredit, TreeCredit
from forkwise.runs.folder import RunFolder
from tests import plain, quick, tiny, vision
from tests.samplers.vllm.fake_server import FakeServer

FORKS = {"rollout": {"roots": 1, "continuations": [2], "signal": "random"}}
PROGRAM = {"task": {"kind": "program", "function": "tests.agents:delegating"}, "reward": "tests.agents:by_length"}
EPISODES = {"task": {"kind": "agent", "environment": "tests.episodic:Tally", "turn_tokens": 3}}


@pytest.fixture
def job(quick_job, random_model):
    """A job with no reward, and with prompts alone."""
    kept = {key: value for key, value in quick_job.items() if key not in ("reward", "rollout.group_size")}
    changes = {"data": [{"prompt": row["prompt"]} for row in quick.ROWS], "steps": 1, "sampling.max_tokens": 6}
    return kept | changes | {"method": "distill", "teacher.model": random_model()}


@pytest.fixture
def server(random_model):
    with contextlib.closing(FakeServer(random_model())) as started:
        yield started


def on(server, job):
    return job | {"teacher.model": None, "teacher.url": server.url}


class Batches(forkwise.Callback):
    def __init__(self):
        self.credited, self.lines = {}, []

    def on_step(self, run, metrics):
        self.credited |= run.batch.credited
        self.lines.append(metrics)


def trained(job):
    forkwise.train(**job, callbacks=[seen := Batches()])
    return seen


@torch.no_grad()
def assert_has_the_term(seen, teacher, credit, weight=1.0, temperature=1.0):
    network, log_ratios = transformers.AutoModelForCausalLM.from_pretrained(teacher), []
    for group, samples in seen.credited.items():
        for member, sample, bare in zip(group.members, samples, credit.assign([group])[0], strict=True):
            expected = np.zeros(len(member.tokens))
            for call in member.calls:
                expected[call.span] = plain.logprobs(network, call.context, member.tokens[call.span], temperature)
            expected -= member.logprobs
            at = np.flatnonzero(sample.weights)
            assert len(at) and at.tolist() == np.flatnonzero(bare.weights).tolist()
            np.testing.assert_allclose(sample.advantages[at], (bare.advantages + weight * expected)[at], atol=1e-4)
            log_ratios += list(-expected[member.own])
    assert seen.lines[0]["teacher_kl"] == pytest.approx(np.mean(log_ratios), abs=1e-4)


def test_with_no_reward_the_student_comes_closer_and_nothing_is_warned_of(job, random_model, caplog):
    lines = trained(job | {"steps": 8, "problems_per_step": 4, "checkpoint.every": 0}).lines
    assert lines[-1]["teacher_kl"] < 0.8 * lines[0]["teacher_kl"]
    assert all(line["reward"] is None and line["groups/no_signal"] == 0 for line in lines)
    assert not lines[0].keys() & {"accuracy", "grader_errors"}
    warnings = [record.message for record in caplog.records if record.name.startswith("forkwise")]
    assert [each for each in warnings if "cut off" not in each] == []


@pytest.mark.parametrize(
    ("changes", "credit"),
    [
        ({"sampling.temperature": 0.7}, NoCredit()),
        ({"method": "dapo", "length.buffer": 0, "reward": lambda response, problem: 0.0}, GroupCredit()),
        (FORKS | {"credit": "tree", "reward": "tests.scripted:every_other", "teacher.weight": 0.3}, TreeCredit()),
        (EPISODES | {"method": "grpo", "rollout.group_size": 2, "sampling.max_tokens": 120}, GroupCredit()),
        (PROGRAM | FORKS | {"method": "grpo"}, GroupCredit()),
    ],
    ids=["alone", "equal rewards", "forks", "episodes", "programs"],
)
def test_the_term_is_added_to_each_trained_token(job, changes, credit):
    weight, temperature = changes.get("teacher.weight", 1), changes.get("sampling.temperature", 1)
    assert_has_the_term(trained(job | changes), job["teacher.model"], credit, weight, temperature)


def test_a_local_teacher_runs_a_groups_prompt_once(job, monkeypatch):
    tokens, decode = [], LanguageModel.decode

    def counting(model, ids, *arguments, **options):
        tokens.append(ids.numel() * (model.config.num_hidden_layers == 2))  # The student has one layer.
        return decode(model, ids, *arguments, **options)

    class FromNowOn(forkwise.Callback):
        def on_start(self, run):
            monkeypatch.setattr(LanguageModel, "decode", counting)

    forkwise.train(**job | {"data": [{"prompt": "1" * 400}]}, callbacks=[FromNowOn()])
    assert 400 < sum(tokens) < 2 * 400  # The group has 8 rollouts.


@pytest.mark.slow
def test_a_run_resumes_exactly_but_not_with_another_teacher(job, tmp_path):
    job |= {"teacher.model": str(shutil.copytree(job["teacher.model"], tmp_path / "teacher"))}
    whole = forkwise.train(**job | {"steps": 2, "out": tmp_path / "whole"})
    forkwise.train(**job)
    resumed = forkwise.train(out=job["out"], data=job["data"], steps=2, resume=True)
    quick.assert_same_weights(whole.folder / "model", resumed.folder / "model")
    shutil.copytree(whole.folder / "model", job["teacher.model"], dirs_exist_ok=True)
    with pytest.raises(forkwise.UserError, match="the teacher's frozen weights have changed"):
        forkwise.train(**job | {"steps": 3}, resume=True)


def test_the_memory_estimate_counts_the_teacher(job):
    found = dry_run(None, job)
    teacher = found.models["teacher"]
    assert teacher.trained == 0
    assert found.memory.phases["update"]["teacher: weights"] == 4 * teacher.parameters
    assert found.memory.phases["sampling"]["teacher: KV cache"] > 0


@pytest.mark.parametrize("padded", ["model", "teacher.model"])
def test_padded_embeddings_may_differ(job, tokenizer, tmp_path, padded):
    network = tiny.make_network("llama", tokenizer, vocab_size=len(tokenizer) + 64)
    [(group, samples)] = trained(job | {padded: tiny.save(network, tokenizer, tmp_path / "padded")}).credited.items()
    unreadable = [np.maximum.accumulate(member.tokens) >= len(tokenizer) for member in group.members]
    assert np.concatenate(unreadable).any() == (padded == "model")
    assert all(((sample.advantages == 0) == own).all() for sample, own in zip(samples, unreadable, strict=True))


@pytest.fixture
def other_tokenizer(tokenizer, tmp_path):
    """The folder of a model whose tokenizer is as large as the student's, with another special token."""
    folder = tiny.save(tiny.make_network("llama", tokenizer), tokenizer, tmp_path / "other")
    file = tmp_path / "other/tokenizer.json"
    file.write_text(file.read_text().replace("<|im_start|>", "<|start|>"))
    return folder


def test_another_tokenizer_is_refused(job, other_tokenizer):
    with pytest.raises(forkwise.UserError, match=r"another tokenizer.*token 0 is '<\|im_start\|>'"):
        forkwise.train(**job | {"teacher.model": other_tokenizer})
    with (
        contextlib.closing(FakeServer(other_tokenizer)) as server,
        pytest.raises(forkwise.UserError, match="another tokenizer"),
    ):
        forkwise.train(**on(server, job))


def test_a_context_that_is_too_short_is_refused(job):
    with pytest.raises(forkwise.UserError, match="has a context of 16 tokens"):
        forkwise.train(**job | {"teacher.load_args": {"max_position_embeddings": 16}})


@pytest.mark.slow
def test_a_teacher_sees_the_pictures_or_is_refused(job, server, tokenizer, tmp_path):
    model = vision.save_model("qwen3_vl", tokenizer, tmp_path / "vision")
    rows = [{"prompt": vision.asking(vision.noise(40, 24), "What is it?")}]
    job |= {"model": model, "data": rows, "teacher.model": model}
    [samples] = trained(job).credited.values()
    np.testing.assert_allclose(np.concatenate([sample.advantages for sample in samples]), 0, atol=1e-4)

    job |= {"out": tmp_path / "refused"}
    blind = shutil.copytree(model, tmp_path / "blind")
    tiny.make_network("llama", transformers.AutoTokenizer.from_pretrained(model)).save_pretrained(blind)
    with pytest.raises(forkwise.UserError, match="blind can't see images"):
        forkwise.train(**job | {"teacher.model": str(blind)})
    with pytest.raises(forkwise.UserError, match="isn't shown images"):
        forkwise.train(**on(server, job))


def test_a_server_gives_the_same_term_and_its_key_is_not_stored(job, server, monkeypatch):
    server.key = "a-key-for-the-teachers-server"
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    assert_has_the_term(trained(on(server, job) | FORKS), job["teacher.model"], NoCredit())
    assert {path for path, _ in server.calls} == {"/v1/models", "/detokenize", "/v1/completions"}
    assert not any(server.key.encode() in content for content in quick.contents(job["out"]).values())

    theirs, server.calls = shutil.copytree(job["out"], job["out"].with_name("theirs")), []
    with pytest.raises(forkwise.UserError, match=r"won't run what that folder names:\n  teacher\.url"):
        forkwise.train(out=theirs, data=job["data"], steps=2, resume=True)
    assert not server.calls


@pytest.mark.slow
def test_a_resume_may_move_to_another_server_but_not_to_another_teacher(job, server, tmp_path):
    forkwise.train(**on(server, job))
    with contextlib.closing(FakeServer(server.name)) as other:
        other.network.to(torch.bfloat16).float()  # Another GPU would round differently.
        assert forkwise.train(**on(other, job) | {"steps": 2}, resume=True).steps == 2
        other.network.model.norm.weight.data.neg_()
        with pytest.raises(forkwise.UserError, match=r"no longer has the weights of '.*llama"):
            forkwise.train(**on(other, job) | {"steps": 3}, resume=True)
    server.name = str(shutil.copytree(server.name, tmp_path / "tuned"))
    with pytest.raises(forkwise.UserError, match=r"no longer has the weights of '.*llama"):
        forkwise.train(**on(server, job) | {"steps": 3}, resume=True)


def test_a_server_that_returns_logits_is_refused(job, server):
    scores = [None, *[{0: {"logprob": 3.5}}] * 100]
    logprobs = {"token_logprobs": [3.5], "top_logprobs": [{}]}
    choice = {"token_ids": [0], "finish_reason": "length", "logprobs": logprobs, "prompt_logprobs": scores}
    server.faults["/v1/completions"] = [(200, {"choices": [choice]})]
    with pytest.raises(forkwise.UserError, match="returns logits"):
        forkwise.train(**on(server, job))


def test_someone_elses_teacher_runs_no_code_of_its_own(tmp_path):
    teacher = {"model": "their/teacher", "load_args": {"trust_remote_code": True}}
    RunFolder(tmp_path).write_config(load_config(None, {"model": "m", "teacher": teacher}))
    assert load_config(None, {}, base=RunFolder(tmp_path).inheritable_config()).teacher.model == "their/teacher"
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("their/teacher", "another/teacher"))
    with pytest.raises(forkwise.UserError, match=r"teacher\.load_args\.trust_remote_code"):
        load_config(None, {}, base=RunFolder(tmp_path).inheritable_config())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "distill"}, "needs a teacher"),
        ({"credit": "none"}, "there is none"),
        ({"teacher": {"model": "t", "url": "http://127.0.0.1:1"}}, "either model"),
        ({"teacher.url": "http://me:password@127.0.0.1:1"}, "Put the server's key in VLLM_API_KEY"),
        ({"teacher.url": "http://127.0.0.1:1", "sampling.temperature": 0.7}, "only at temperature 1"),
        ({"teacher.url": "http://127.0.0.1:1/v1", "vllm.urls": "http://127.0.0.1:1"}, "whose weights the job replaces"),
        ({"method": "sft", "teacher.model": "t"}, "this method is offline"),
    ],
)
def test_settings_that_cant_work_are_refused(settings, message):
    with pytest.raises(forkwise.UserError, match=message):
        dry_run(None, settings)
