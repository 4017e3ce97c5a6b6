"""The fused update. Inductor takes a minute for a model, so only the log-probabilities run its real kernels here."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from forkwise.learner.losses import Clipped
from forkwise.models import compiling
from forkwise.models.fusion import fusion_pays, try_fusion
from forkwise.models.language_model import LanguageModel
from forkwise.models.scoring import score
from forkwise.models.sharing import share_prefixes
from tests import architectures, plain, tiny

SAMPLES = plain.flat(plain.sample_groups())


@pytest.fixture
def compiler(monkeypatch):
    """Compiles to graphs that run eagerly, which takes a fraction of the time, and counts them."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    compiled = functools.cache(lambda function: torch.compile(function, dynamic=True, backend=counter))
    monkeypatch.setattr(compiling, "_compiled", compiled)
    yield counter
    torch.compiler.reset()


def gradient(model, **memory):
    learner = plain.learner(model, Clipped(kl=0.1), memory=memory)
    learner.accumulate(learner.plan(SAMPLES))
    return learner.weights.gradients()


@pytest.mark.parametrize(("family", "layer"), [("qwen3", "sliding_attention"), ("qwen3_5_text", "linear_attention")])
def test_it_gives_the_same_gradient_and_compiles_only_in_its_trial(family, layer, compiler, tokenizer):
    network = tiny.make_network(family, tokenizer, num_hidden_layers=1, layer_types=[layer])
    share_prefixes(model := architectures.nudged(LanguageModel(network)))
    expected = gradient(model.copy())
    try_fusion(model)
    assert model.fuses and (compiled := compiler.frame_count) > 0
    for memory in ({"tokens": 21}, {"tokens": 32, "gradient_checkpointing": True}, {}):
        assert plain.relative_error(gradient(model.copy(), **memory), expected) < 1e-5
    assert compiler.frame_count == compiled


def test_a_layer_that_compiles_for_each_length_fails_the_trial(compiler, tokenizer, caplog):
    model, twin = plain.pair("llama", tokenizer, num_hidden_layers=1)
    model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: torch.stack(list(output[0]))[None])
    try_fusion(model)
    assert not model.fuses and "Running without the fused update" in caplog.text
    plain.assert_matches_plain_passes(model, twin)


def test_inductors_kernels_give_the_unfused_scores_and_gradients():
    torch.manual_seed(0)
    logits, grad_output = (3 * torch.randn(20, 300)).requires_grad_(), torch.randn(2, 40)
    arguments = torch.randint(20, (40,)), torch.randint(3, (40,)), 0.7, True
    fused, unfused = score(logits.clone(), *arguments, fuses=True), score(logits.clone(), *arguments)
    torch.testing.assert_close(fused, unfused)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, grad_output) for each in (fused, unfused)))


def test_only_large_steps_are_worth_compiling(tokenizer):
    model, _ = plain.pair("llama", tokenizer)
    assert fusion_pays(model, 10**9) and not fusion_pays(model, 10**5)
    model.trials.fast_paths = False
    assert not fusion_pays(model, 10**9)
