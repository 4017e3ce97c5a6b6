from dataclasses import replace

import httpx
import numpy as np
import pytest
import transformers

from forkwise.core.scheduling import gather, run
from forkwise.core.types import Sample, Verdict
from forkwise.samplers.measures import Activations, Entropies, LogProbs, TopTokens
from forkwise.samplers.vllm.completions import exact_modes
from forkwise.samplers.vllm.sampler import Router
from tests import plain
from tests.learner.test_score_centering import assert_have_their_alternatives
from tests.samplers.vllm import jobs

COMPLETIONS = "/v1/completions"
EXACT = {"model.dtype": "float32"}


@pytest.mark.parametrize(("family", "lora"), [("llama", False), ("qwen3", False), ("qwen3", True)])
def test_after_an_update_the_server_has_the_new_weights(family, lora, start, random_model, tmp_path):
    server = start(random_model(family))
    settings = EXACT | {"model.lora": lora, "vllm.folder": str(tmp_path)}
    with jobs.opened(server.name, server.url, **settings) as (policy, model):
        old = jobs.respond(policy)
        jobs.perturb(model, 0.05)
        policy.sampler.refresh()
        new = jobs.respond(policy)
        assert abs(jobs.local_logprobs(model, old) - old.logprobs).max() > 0.1
        assert new.logprobs == pytest.approx(jobs.local_logprobs(model, new), abs=1e-4)
        assert len(list(tmp_path.glob("*/*/*/"))) == 1 + lora
    assert (len(server.bodies("/collective_rpc")), len(server.adapters)) == ((2, 1) if lora else (3, 0))
    assert not list(tmp_path.iterdir())


def test_a_job_never_samples_from_what_an_earlier_one_left(fake_server):
    with jobs.opened(fake_server.name, fake_server.url, **EXACT) as (policy, model):
        jobs.perturb(model, 0.05)
        policy.sampler.refresh()
    fake_server.respond("/sleep", {}, {})
    with jobs.opened(fake_server.name, fake_server.url, **EXACT, **{"model.lora": True}) as (policy, model):
        rollout = jobs.respond(policy)
    assert rollout.logprobs == pytest.approx(jobs.local_logprobs(model, rollout), abs=1e-4)


@pytest.mark.parametrize(("mode", "top_k"), [("processed_logprobs", 0), ("raw_logprobs", 5)])
def test_log_probabilities_include_the_temperature_but_not_top_k(mode, top_k, start):
    server = start(logprobs_mode=mode)
    settings = EXACT | {"sampling.temperature": 0.6, "sampling.top_k": top_k}
    with jobs.opened(server.name, server.url, **settings) as (policy, model):
        rollout = jobs.respond(policy)
    assert rollout.logprobs == pytest.approx(jobs.local_logprobs(model, rollout, 0.6), abs=1e-4)
    assert server.bodies(COMPLETIONS)[-1]["top_k"] == top_k


@pytest.mark.parametrize(
    ("measure", "on_the_server"),
    [
        (LogProbs(), True),
        (TopTokens(), True),
        (TopTokens(21), False),
        (LogProbs(0.6), False),
        (Entropies(), False),
        (Activations(), False),
    ],
    ids=repr,
)
def test_a_read_matches_the_embedded_sampler_wherever_it_runs(measure, on_the_server, fake_server):
    found, asked = [], []
    for changes in ({}, {"vllm": False}):
        with jobs.opened(fake_server.name, fake_server.url, **EXACT, **changes) as (policy, _):
            at_start = len(fake_server.bodies(COMPLETIONS))
            found.append(run(policy.read((5, 6, 7), (8, 9), measure)))
            asked.append(len(fake_server.bodies(COMPLETIONS)) > at_start)
    np.testing.assert_allclose(*found, atol=1e-4)
    assert asked == [on_the_server, False]


def test_a_stop_string_may_begin_in_the_tokens_that_a_fork_inherits(fake_server):
    with jobs.opened(fake_server.name, fake_server.url) as (policy, _):
        jobs.respond(policy)
        kept, new = policy.chat.tokenize("a</"), policy.chat.tokenize("b>cdef")
        scores = {"token_logprobs": [-1.0] * len(new), "top_logprobs": [{}] * len(new)}
        answer = {"choices": [{"token_ids": new, "finish_reason": "length", "logprobs": scores}]}
        fake_server.faults[COMPLETIONS] = [(200, answer)]
        sampling = policy.sampling.replace(stop=("</b>",), max_tokens=len(new))
        completion = run(policy.generate((5, *kept), ("test",), sampling, inherited=len(kept)))
    assert (policy.chat.decode(completion.tokens), completion.truncated, len(completion.logprobs)) == ("b>", False, 2)


def test_a_group_stays_on_one_server_with_its_forks_and_probes(start):
    servers = [start(), start()]

    async def grow(number):
        roots = await gather(policy.respond(f"What is {number}?", (number, index)) for index in range(2))
        await policy.fork(roots[0], 1, (number, "fork"))
        await policy.read(roots[1].prompt_tokens + roots[1].tokens[:1], (5,), TopTokens())
        return roots[0].prompt_tokens

    with jobs.opened(servers[0].name, [each.url for each in servers], **{"sampling.max_tokens": 2}) as (policy, _):
        prompts = run(gather(map(grow, range(4))))
    asked = [[tuple(body["prompt"]) for body in each.bodies(COMPLETIONS)] for each in servers]
    counts = [[sum(each[: len(prompt)] == prompt for each in own) for own in asked] for prompt in prompts]
    assert sorted(counts) == [[0, 4], [0, 4], [4, 0], [4, 0]]


def test_a_fork_goes_to_the_data_parallel_rank_of_its_root(start):
    server = start(parallel={"data_parallel_size": 2})
    with jobs.opened(server.name, server.url) as (policy, _):
        roots = [run(policy.respond(f"What is {number}?", (number,))) for number in range(2)]
        for root in reversed(roots):
            run(policy.fork(root, 1, ("fork",)))
    assert [body["replica"] for body in jobs.generations(server)] == [0, 1, 1, 0]


def test_min_p_is_sent_and_kept_out_of_the_log_probabilities(fake_server):
    with jobs.opened(fake_server.name, fake_server.url, **{"sampling.min_p": 0.1}) as (policy, _):
        jobs.respond(policy)
    assert jobs.generations(fake_server)[0]["min_p"] == 0.1
    assert exact_modes(policy.sampling) == ["raw_logprobs"]


def test_a_prompt_keeps_its_server_for_as_many_steps_as_its_requests_may_last():
    router = Router("abc")
    assert [router.route((1,)), router.route((2,))] == ["a", "b"]
    router.expire(1)
    assert router.route((2, 5)) == "b"
    router.expire(1)
    assert [router.route((2, 6)), router.route((1, 5))] == ["b", "c"]


def test_a_request_that_extends_a_prompt_goes_to_its_server():
    rng, router = np.random.default_rng(0), Router("abc")
    prompts = [(1, 2, *plain.words(rng, 5)) for _ in range(30)]
    first = [router.route((*prompt, 9, 9) if index % 2 else prompt) for index, prompt in enumerate(prompts)]
    assert first == list("abc" * 10)
    assert [router.route(prompt) for prompt in prompts] == first
    assert [router.route(prompt + plain.words(rng, 3)) for prompt in prompts] == first


def test_no_more_than_max_requests_are_open(fake_server, monkeypatch):
    open_now, most, send = [], [], httpx.AsyncClient.request

    async def counting(client, method, url, **arguments):
        open_now.append(url)
        most.append(sum(each.endswith(COMPLETIONS) for each in open_now))
        try:
            return await send(client, method, url, **arguments)
        finally:
            open_now.remove(url)

    monkeypatch.setattr(httpx.AsyncClient, "request", counting)
    with jobs.opened(fake_server.name, fake_server.url, **{"vllm.max_requests": 3}) as (policy, _):
        run(gather(policy.generate((5, 6), (index,)) for index in range(8)))
    assert max(most) == 3


def test_a_response_has_the_likeliest_tokens_for_score_centering(fake_server):
    with jobs.opened(fake_server.name, fake_server.url, **EXACT) as (policy, _):
        rollout = jobs.respond(replace(policy, with_alternatives=True))
    sample = Sample.of(replace(rollout, verdict=Verdict(True, 1.0)), 1.0, 1.0)
    assert sample.weights.all()
    assert_have_their_alternatives([sample], transformers.AutoModelForCausalLM.from_pretrained(fake_server.name))
