import pytest
import torch
import transformers

from forkwise.samplers.drawing import draw

VOCABULARY = 700


def warped(logits, temperature, top_p, top_k):
    logits = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    logits = transformers.TopKLogitsWarper(top_k or VOCABULARY)(None, logits)
    return transformers.TopPLogitsWarper(top_p)(None, logits).softmax(-1)


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"),
    [(1.0, 1.0, 0), (0.6, 0.9, 0), (3.0, 0.8, 0), (1.0, 1.0, 5), (0.7, 0.8, 20), (1.0, 1e-6, 0), (1.0, 0.5, 9999)],
)
def test_tokens_follow_transformers_warpers(temperature, top_p, top_k):
    random, count = torch.Generator().manual_seed(0), 20_000
    logits = 2 * torch.randn(2, VOCABULARY, generator=random)
    rows = torch.arange(2).repeat_interleave(count)
    tokens, logprobs = draw(logits, rows, torch.rand(2 * count, 2, generator=random), temperature, top_p, top_k)

    counts = torch.stack([row.bincount(minlength=VOCABULARY) for row in tokens.view(2, count)])
    expected = count * warped(logits, temperature, top_p, top_k)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 2).all()
    torch.testing.assert_close(logprobs, (logits / temperature).log_softmax(-1)[rows, tokens])


def test_the_extreme_random_numbers_pick_allowed_tokens():
    logits = torch.full((1, VOCABULARY), -torch.inf)
    logits[0, [3, 300, 600]] = 0.0
    uniforms = torch.tensor([[0.0, 0.0], [1 - 2**-24, 1 - 2**-24]])
    assert draw(logits, torch.zeros(2, dtype=torch.long), uniforms, 1.0, 1.0, 0)[0].tolist() == [600, 3]
