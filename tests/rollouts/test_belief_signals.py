import copy
import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon

from forkwise.core import metrics, scheduling
from forkwise.core.types import Problem, Verdict
from forkwise.rollouts.branching import Branching
from forkwise.rollouts.signals.base import line_starts
from forkwise.rollouts.signals.belief import Lens, Probe, jensen_shannon
from forkwise.samplers.base import Completion
from forkwise.tasks.code import CodeTask
from tests import forking, plain, tiny


def interrupted(root, policy):
    suffix = policy.chat.tokenize("The answer is ")
    return [root.prompt_tokens + root.tokens[:at] + suffix for at in line_starts(root, policy.chat)]


def top(network, tokens):
    probabilities, ids = plain.distributions(network, tokens)[-1].double().exp().topk(20)
    return dict(zip(ids.tolist(), probabilities.tolist(), strict=True))


def divergence(first, second):
    floored = ([side.get(token, min(side.values()) / 2) for token in first | second] for side in (first, second))
    return jensenshannon(*floored) ** 2


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_the_probe_matches_a_forward_pass_for_each_boundary(family, tokenizer):
    policy, twin = forking.twins(family, tokenizer, temperature=0.6)
    root = forking.chain(policy)
    beliefs = [top(twin, context) for context in interrupted(root, policy)]
    expected = [*itertools.starmap(divergence, itertools.pairwise(beliefs)), np.nan]
    assert len(expected) == 4
    np.testing.assert_allclose(forking.scores(Probe(), root, policy), expected, atol=1e-5)


def test_a_longer_probe_samples_an_answer_at_each_boundary(tokenizer):
    policy, twin = forking.twins("llama", tokenizer, temperature=0.6)
    root = forking.chain(policy)
    with metrics.collect() as tally:
        found = forking.scores(Probe(length=3), root, policy)
    requests = list(policy.sampler.generations)
    assert [request.prefix for request in requests] == interrupted(root, policy)
    assert {request.sampling.temperature for request in requests} == {1}
    assert len({request.seed for request in requests}) == 1
    answers = plain.together(policy.sampler.generate, requests)
    beliefs = [
        [top(twin, request.prefix + answer.tokens[:length]) for length in range(3)]
        for request, answer in zip(requests, answers, strict=True)
    ]
    expected = [np.mean(list(map(divergence, *pair))) for pair in itertools.pairwise(beliefs)]
    np.testing.assert_allclose(found[:-1], expected, atol=1e-5)
    assert tally.counts["tokens_generated"] == 4 * 3


def test_a_longer_probe_finds_no_shift_where_the_belief_is_the_same(tokenizer):
    policy, _ = forking.twins("llama", tokenizer)
    root = forking.chain(policy)
    at = line_starts(root, policy.chat)[0]
    scores = scheduling.run(Probe(length=4).score(root, np.array([at, at, at]), policy))
    np.testing.assert_allclose(scores.values[:-1], 0, atol=1e-6)


def test_the_probe_stops_where_the_answer_ends(tokenizer, monkeypatch):
    answer = (*tokenizer.encode("19."), tokenizer.eos_token_id)

    async def generate(request):
        return Completion(answer, np.zeros(len(answer)), truncated=False)

    policy, _ = forking.twins("llama", tokenizer)
    policy = replace(policy, chat=plain.chat(tokenizer, [tokenizer.eos_token_id]))
    monkeypatch.setattr(policy.sampler, "generate", generate)
    root = forking.chain(policy)
    with metrics.collect() as tally:
        found = forking.scores(Probe(length=50), root, policy)
    assert np.isfinite(found[:-1]).all()
    assert tally.counts["tokens_generated"] == 4 * len(answer)


def test_the_divergence_is_symmetric_and_bounded():
    rng = np.random.default_rng(0)
    for _ in range(50):
        first, second = (np.array([rng.choice(30, 20, replace=False), -rng.exponential(30, 20)]) for _ in range(2))
        assert jensen_shannon(first, second) == pytest.approx(jensen_shannon(second, first))
        assert 0 <= jensen_shannon(first, second) <= math.log(2) + 1e-12
        assert jensen_shannon(first, first) == pytest.approx(0, abs=1e-12)


def test_the_task_gives_the_suffix_and_the_length_unless_they_are_set():
    assert Probe().suited_to(CodeTask()) == Probe(suffix=CodeTask.probe_suffix, length=16)
    assert Probe(suffix="So:", length=4).suited_to(CodeTask()) == Probe(suffix="So:", length=4)


@pytest.mark.parametrize("cached", [True, False])
def test_probes_prefill_their_suffixes_and_the_root_at_most_once(tokenizer, cached):
    policy, _ = forking.twins("llama", tokenizer)
    root = forking.chain(policy, "1 + 2 = 3 + 4 = 5 + 6\n" * 16 + "3")
    if not cached:
        policy.sampler.refresh()
    with metrics.collect() as tally:
        assert len(forking.scores(Probe(), root, policy)) == 16
    prefix = len(root.prompt_tokens) + line_starts(root, policy.chat)[-1]
    suffixes = 16 * len(policy.chat.tokenize("The answer is "))
    assert tally.counts["tokens_prefilled"] == suffixes + (0 if cached else prefix)


@pytest.mark.parametrize("signal", [Probe(), Lens()])
def test_boundaries_with_no_room_for_the_suffix_are_ruled_out(signal, tokenizer):
    policy, _ = forking.twins("llama", tokenizer)
    root = forking.chain(policy)
    whole = forking.scores(signal, root, policy)
    tight = replace(policy, chat=replace(policy.chat, context=len(interrupted(root, policy)[-1])))
    np.testing.assert_allclose(forking.scores(signal, root, tight), [*whole[:2], np.nan, np.nan], rtol=1e-4)


def profile(network, context, answer):
    norm = getattr(network.base_model, "norm", None) or network.base_model.ln_f
    logits = network.lm_head(norm(forking.residuals(network, context + answer)))
    if cap := getattr(network.config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    kinds = getattr(network.config, "layer_types", None) or ["full_attention"] * len(logits)
    return [
        sum(float(layer[len(context) - 1 + index].log_softmax(-1)[token]) for index, token in enumerate(answer))
        for layer, kind in zip(logits, kinds, strict=True)
        if kind == "full_attention"
    ]


def settles(profile):
    reach = 0.1 * (max(profile) - min(profile))
    return next(layer for layer, value in enumerate(profile) if abs(value - profile[-1]) <= reach)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"num_hidden_layers": 6}), ("gpt2", {}), ("gemma4_text", {}), ("qwen3_5_text", {})],
)
def test_the_lens_matches_hooks_on_a_forward_pass_for_each_boundary(family, changes, tokenizer):
    policy, twin = forking.twins(family, tokenizer, **changes)
    root = forking.chain(policy)
    profiles = [profile(twin, context, policy.chat.tokenize("19")) for context in interrupted(root, policy)]
    distances = {
        "shape": math.dist,
        "height": lambda *pair: abs(np.subtract(*(np.mean(each[len(each) // 2 :]) for each in pair))),
        "depth": lambda before, after: abs(settles(before) - settles(after)),
    }
    for readout, distance in distances.items():
        expected = [*itertools.starmap(distance, itertools.pairwise(profiles)), np.nan]
        assert any(expected[:-1]) or (readout == "depth" and family != "llama")
        np.testing.assert_allclose(forking.scores(Lens(readout=readout), root, policy), expected, atol=1e-3)


def test_the_lens_falls_back_to_the_probe_if_there_is_no_answer(tokenizer):
    policy, _ = forking.twins("llama", tokenizer)
    root = forking.chain(policy, verdict=Verdict(False, 0.0))
    np.testing.assert_allclose(forking.scores(Lens(), root, policy), forking.scores(Probe(), root, policy), atol=1e-6)


@pytest.fixture(scope="module")
def merging(tokenizer):
    """Like most real tokenizers, it has a token for " -", and none for a space and a digit."""
    merging = copy.deepcopy(tokenizer)
    merging.add_tokens([" -"])
    return merging


@pytest.mark.parametrize("answer", ["-5", "5"])
def test_the_lens_reads_an_answer_as_the_model_would_write_it(answer, merging):
    policy, twin = forking.twins("llama", merging)
    root = forking.chain(policy, verdict=Verdict(True, 1.0, answer=answer))
    whole = policy.chat.tokenize(f"The answer is {answer}")
    assert policy.chat.pieces(whole)[-2:] == [" -" if answer == "-5" else " ", "5"]
    starts = [root.prompt_tokens + root.tokens[:at] for at in line_starts(root, policy.chat)]
    profiles = [profile(twin, start + whole[: -len(answer)], whole[-len(answer) :]) for start in starts]
    expected = [*itertools.starmap(math.dist, itertools.pairwise(profiles)), np.nan]
    np.testing.assert_allclose(forking.scores(Lens(), root, policy), expected, atol=1e-3)


def test_the_probe_sees_both_the_sign_and_the_digit_of_an_answer_change(merging, tmp_path):
    """The model answers with the last line's number, which changes from 1 to -1, stays, and changes to -2."""
    rng, numbers = random.Random(0), ["1", "2", "-1", "-2"]
    lines = [rng.choices(numbers, k=rng.randint(1, 5)) for _ in range(200)]
    answers = ["".join(f"= {each}\n" for each in own) + f"The answer is {own[-1]}." for own in lines]
    chats = [[{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}] for answer in answers]
    network = tiny.make_network("llama", merging, initializer_range=0.05)
    tiny.teach(network, merging, merging.apply_chat_template(chats, tokenize=False), steps=300)
    policy = forking.taught(tiny.save(network, merging, tmp_path)).policy
    root = forking.chain(policy, "= 1\n= -1\n= -1\n= -2\nThe answer is -2.", Verdict(True, 1.0, answer="-2"), "?")
    sign, same, digit, _ = forking.scores(Probe(), root, policy)
    assert min(sign, digit) > 0.3 and same < 0.1


def planted(lines, pivot, digit):
    """The answer is 0 until one line names a digit."""
    body = [f"{digit} = {digit}\n" if line == pivot else "What is\n" for line in range(lines)]
    return "".join(body) + f"The answer is {digit if pivot < lines else 0}."


@pytest.fixture(scope="module")
def pivot_model(tmp_path_factory, tokenizer):
    rng = random.Random(0)
    answers = [planted(rng.randint(1, 6), rng.randrange(6), rng.randint(1, 3)) for _ in range(200)]
    chats = [[{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}] for answer in answers]
    network = tiny.make_network("llama", tokenizer, initializer_range=0.05)
    tiny.teach(network, tokenizer, tokenizer.apply_chat_template(chats, tokenize=False), steps=150)
    return tiny.save(network, tokenizer, tmp_path_factory.mktemp("pivot"))


@pytest.mark.parametrize("signal", ["probe", "lens"])
@pytest.mark.parametrize("pivot", [1, 2, 3, 4])
def test_the_fork_lands_just_before_a_planted_pivot(pivot_model, signal, pivot):
    explorer = replace(forking.taught(pivot_model), problem=Problem("?", "2"))
    root = forking.chain(
        explorer.policy, planted(6, pivot, 2), Verdict(True, 1.0, answer="2", components={"task": 1}), "?"
    )
    [group] = scheduling.run(Branching(roots=1, continuations=2, signal=signal).sample(explorer.starting_from([root])))
    kept = [explorer.policy.chat.decode(fork.tokens[: fork.fork]) for fork in group.members[1:]]
    assert kept == ["What is\n" * pivot] * 2
