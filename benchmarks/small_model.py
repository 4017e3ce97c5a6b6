"""A Llama of 0.9M parameters, taught chains of sums from scratch. It can do each step, but often slips."""

import random
import shutil

import tokenizers
import torch
import transformers

import forkwise
from forkwise.tasks.math.arithmetic import ArithmeticTask

CHAINS = {"depth": [4, 6, 8], "digits": 1, "operators": "+-"}
_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def small_model(out):
    """Returns the settings that load it. Its problems come after the first 4,096, which are left for experiments."""
    rng, folder = random.Random(0), out / "small"
    if not (folder / "model").exists():
        rows = ArithmeticTask(**CHAINS, train_size=4096 + 40_000).generate("train")[4096:]
        rows = [_with_mistakes(row, rng) for row in rows]
        _save_random_model(out / "random", [f"{row['prompt']}\n{row['solution']}" for row in rows[:500]])
        forkwise.train(
            method="sft",
            model={"name": str(out / "random"), "dtype": "float32"},
            data=rows,
            steps=2500,
            problems_per_step=16,
            optim={"lr": 2e-3, "warmup_steps": 50, "betas": [0.9, 0.98], "schedule": "linear"},
            checkpoint={"every": 500, "keep": 1},
            out=folder,
            resume=True,
        )
        shutil.rmtree(folder / "checkpoints")
    return {"model.name": str(folder / "model"), "model.dtype": "float32"}


def _with_mistakes(row, rng):
    """Returns a row with mistakes that carry forward: 10% of minuses become pluses, and 5% of results are off by 1."""
    first, *terms = row["prompt"].removeprefix("What is ").removesuffix("?").split()
    value, steps = int(first), []
    for symbol, number in zip(terms[::2], terms[1::2], strict=True):
        symbol = "+" if rng.random() < 0.1 else symbol
        before, value = value, value + int(symbol + number) + (rng.random() < 0.05)
        steps.append(f"{before} {symbol} {number} = {value}")
    shown = steps[: rng.randrange(len(steps))] if rng.random() < 0.1 else steps
    return row | {"answer": str(value), "solution": "\n".join([*shown, f"The answer is {value}."])}


def _save_random_model(folder, texts):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([digits, bytewise])
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = {"special_tokens": ["<end>"], "initial_alphabet": bytewise.alphabet()}
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(**alphabet, show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=_TEMPLATE
    )
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, **ids)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
