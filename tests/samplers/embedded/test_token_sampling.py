import pytest
import torch
import transformers

from forkwise.samplers.embedded import token_sampling

VOCABULARY = 700


def sample_tokens(logits, distributions, uniforms):
    parameters = torch.cat([torch.tensor(distributions).expand(len(logits), 4), uniforms], dim=1)
    tokens, logprobs = token_sampling.sample_tokens(
        logits, parameters, token_sampling.SamplingFlags.of(parameters.numpy())
    )
    return tokens.long(), logprobs


def warped(logits, temperature, top_p, top_k, min_p):
    logits = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    logits = transformers.TopKLogitsWarper(top_k or VOCABULARY)(None, logits)
    logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    return transformers.MinPLogitsWarper(min_p)(None, logits).softmax(-1)


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [
        (1.0, 1.0, 0, 0),
        (0.6, 0.9, 0, 0),
        (3.0, 0.8, 0, 0),
        (1.0, 1.0, 5, 0),
        (0.7, 0.8, 20, 0),
        (1.0, 1e-6, 0, 0),
        (1.0, 0.5, 9999, 0),
        (1.5, 1.0, 0, 0.1),
        (1.0, 0.8, 50, 0.2),
        (1.0, 1.0, 0, 1.0),
    ],
)
def test_tokens_follow_transformers_warpers(temperature, top_p, top_k, min_p):
    random, count = torch.Generator().manual_seed(0), 5000
    logits = 2 * torch.randn(2, VOCABULARY, generator=random)
    rows = torch.arange(2).repeat_interleave(count)
    tokens, logprobs = sample_tokens(
        logits[rows], (temperature, top_p, top_k, min_p), torch.rand(2 * count, 2, generator=random)
    )

    counts = torch.stack([row.bincount(minlength=VOCABULARY) for row in tokens.view(2, count)])
    expected = count * warped(logits, temperature, top_p, top_k, min_p)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 2).all()
    torch.testing.assert_close(logprobs, (logits / temperature).log_softmax(-1)[rows, tokens])


def test_the_extreme_random_numbers_pick_allowed_tokens():
    logits = torch.full((2, VOCABULARY), -torch.inf)
    logits[:, [3, 300, 600]] = 0.0
    uniforms = torch.tensor([[0.0, 0.0], [1 - 2**-24, 1 - 2**-24]])
    assert sample_tokens(logits, (1.0, 1.0, 0, 0), uniforms)[0].tolist() == [600, 3]


def kept_by_sorting(probabilities, top_p, top_k):
    ranked = probabilities.double().sort(descending=True).values[: top_k or None]
    mass = top_p * (ranked.sum() if top_k else 1)
    return probabilities >= ranked[ranked.cumsum(0) - ranked < mass][-1]


@pytest.mark.parametrize("vocabulary", [5, VOCABULARY, 100_001])
@pytest.mark.parametrize("seed", range(3))
def test_the_kept_tokens_are_those_that_a_sort_keeps(vocabulary, seed):
    """The rows go from uniform to one-hot, and rounding gives most of them many ties."""
    random = torch.Generator().manual_seed(seed)
    logits = torch.tensor([0, 0.01, 1, 1, 3, 3, 10, 300])[:, None] * torch.randn(8, vocabulary, generator=random)
    logits[2], logits[4] = logits[2].round(), logits[4].bfloat16()
    probabilities = logits.softmax(-1)
    top_p = 1 - torch.rand(8, generator=random) ** 2
    for top_k in (torch.zeros(8), torch.tensor([0, 0, 1, 3, 40, 300.0]).repeat(2).roll(seed)[:8]):
        flags = token_sampling.SamplingFlags(False, int(top_k.max()), True, False)
        kept = probabilities >= token_sampling._cutoff(probabilities, top_p[:, None], top_k[:, None], flags)
        expected = map(kept_by_sorting, probabilities, top_p.tolist(), top_k.int().tolist())
        assert kept.equal(torch.stack(list(expected)))


@pytest.mark.parametrize(("top_p", "count"), [(0.5, 1), (0.5001, 2), (0.75, 2), (0.76, 4)])
def test_the_token_that_reaches_top_p_is_the_last_one_kept_but_for_ties(top_p, count):
    probabilities = torch.tensor([[0.125, 0.5, 0.0, 0.125, 0.25]])
    assert (probabilities >= token_sampling._nucleus_cutoff(probabilities, torch.tensor([[top_p]]))).sum() == count


def test_a_row_samples_the_same_in_a_mixed_batch_as_alone():
    kinds = [(0.0, 1.0, 0, 0), (1.0, 1.0, 0, 0), (0.3, 0.6, 0, 0), (1.0, 1.0, 300, 0), (0.7, 0.8, 20, 0.3)] * 40
    random = torch.Generator().manual_seed(0)
    logits, uniforms = 2 * torch.randn(200, VOCABULARY, generator=random), torch.rand(200, 2, generator=random)
    alone = [int(sample_tokens(logits[[row]], kind, uniforms[[row]])[0]) for row, kind in enumerate(kinds)]
    assert sample_tokens(logits, kinds, uniforms)[0].tolist() == alone
    assert alone[::5] == logits[::5].argmax(-1).tolist()
