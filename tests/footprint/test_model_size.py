"""The sizes that come from a config alone, against those of the loaded model."""

import random

import pytest
import torch

from forkwise.footprint.activations import measure_activations
from forkwise.footprint.model_size import ModelSize
from forkwise.footprint.update import learner_state, micro_batches
from forkwise.footprint.workload import GroupShape, Training
from forkwise.learner.losses import Clipped
from forkwise.learner.settings import OptimSettings
from forkwise.learner.weights import Weights
from forkwise.models.tree import PrefixTree, count_nodes, pack
from forkwise.samplers.embedded.sampler import cache_bytes_per_token
from tests import architectures, tiny

LORA = {"lora": True}
MODELS = [
    ("qwen3", {}),
    ("llama", LORA | {"dtype": "bfloat16"}),
    ("gpt2", {}),
    ("gemma4_text", {}),
    ("qwen3_5_text", {}),
    ("qwen3_moe", {"lora": {"experts": True}}),
    ("gemma3", {}),
    ("qwen3_vl", LORA),
]


def sized(folder, **changes):
    settings = architectures.settings(folder, **changes)
    return ModelSize.of(settings, getattr(torch, settings.dtype))


def saved_bytes(model, length):
    """Returns the bytes that a real forward pass saves for the backward pass, besides the weights."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, id):
        model.hidden_states(PrefixTree([tuple(range(length))]))
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


@pytest.mark.parametrize(("family", "changes"), MODELS, ids=[family for family, _ in MODELS])
def test_sizes_are_those_of_the_loaded_model(family, changes, random_model, caplog):
    size, model = sized(random_model(family), **changes), architectures.load(random_model(family), **changes)
    assert "rough guess" not in caplog.text
    assert size.parameters == sum(each.numel() for each in model.parameters())
    assert size.trained == sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert size.skeleton.shares_prefixes == model.shares_prefixes
    assert cache_bytes_per_token(size.skeleton) == cache_bytes_per_token(model)
    traced = sum(each.at(256) for each in (*size.activations.layers, size.activations.outside))
    assert traced == pytest.approx(saved_bytes(model, 256), rel=0.01 if model.shares_prefixes else 0.15)


def test_a_recurrent_model_has_a_state_as_well_as_keys_and_values(random_model):
    cache = sized(random_model("qwen3_5_text")).activations.cache
    assert cache.per_token == 2 * 2 * 16 * 4  # One attention layer's keys and values: 2 heads of 16, in fp32.
    assert cache.fixed > 4 * 8 * 8 * 4  # The other layer's 4 matrices of 8 by 8, and its convolution's inputs.


def test_a_stored_adapter_is_sized_without_its_weights(random_model, tmp_path):
    model = architectures.load(random_model(), lora={"rank": 3, "targets": ["q_proj"]})
    folder = architectures.exported(model, random_model(), tmp_path)
    (folder / "adapter_model.safetensors").unlink()
    assert sized(folder).trained == 2 * 3 * (32 + 32)


def test_4bit_weights_and_8bit_moments_are_as_large_as_bitsandbytes_makes_them(tokenizer, tmp_path):
    folder = tiny.save(
        tiny.make_network("llama", tokenizer, hidden_size=128, intermediate_size=256), tokenizer, tmp_path
    )
    changes = {"quantize": "4bit", "lora": {"rank": 32}}
    size, model = sized(folder, **changes), architectures.load(folder, **changes)
    frozen = [each for each in model.parameters() if not each.requires_grad]
    scales = [each.quant_state.absmax for each in frozen if hasattr(each, "quant_state")]
    assert size.frozen_bytes == sum(each.nbytes for each in frozen + scales)

    optim = OptimSettings(adam_8bit=True)
    states = Weights(model, optim).state().values()
    moments = sum(state[key].nbytes for state in states for key in state if key.startswith(("state", "absmax")))
    assert learner_state(size, Training([], Clipped(), optim), ranks=1)["optimiser state"] == moments


def test_a_model_that_needs_values_gets_a_guess_and_a_warning(random_model, caplog):
    size = sized(random_model())
    size.skeleton.decoder.norm.register_forward_hook(lambda _, inputs, output: output.sum().item())
    guessed = measure_activations(size.skeleton)
    assert "LlamaForCausalLM can't run without weights" in caplog.text
    assert guessed.layers[0].per_token == pytest.approx(size.activations.layers[0].per_token, rel=0.5)


@pytest.mark.parametrize("seed", range(20))
def test_a_few_micro_batches_stand_for_all_of_a_step(seed):
    rng = random.Random(seed)
    group, budget = GroupShape(rng.randint(1, 200), rng.randint(1, 100), rng.randint(1, 12)), rng.randint(1, 400)
    groups = [group] * rng.randint(1, 6)
    sequences = [
        (number,) * group.prompt + (member,) * group.response
        for number in range(len(groups))
        for member in range(group.size)
    ]
    whole = pack(sequences, budget, prompts=[group.prompt] * len(sequences))
    few = micro_batches(groups, budget, shared=True)
    largest = max(count_nodes([sequences[index] for index in each]) for each in whole)
    assert largest - group.length <= max(each.length for each in few) <= largest
    assert (len(few) > 1) == (len(whole) > 1)
