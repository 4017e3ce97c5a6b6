"""The models that the experiments start from. Each is made once, by `forkwise.train`, and shared by all seeds."""

import random
import shutil

import tokenizers
import torch
import transformers

import forkwise
from forkwise.rollouts.hint_text import hint_request
from forkwise.tasks.arithmetic import ArithmeticTask

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_CHAINS = {"depth": [4, 6, 8], "digits": 1, "operators": "+-"}
EASY_CHAINS, HARD_CHAINS = {"depth": 5, "digits": 1}, {"depth": 3, "digits": 2}
HINT_INSTRUCTION, USEFUL_HINT, IDLE_HINTS = "Give a hint.", "Go step by step.", ["Take care.", "Read it again."]
_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def small(out):
    """0.9M parameters, from scratch, stopped while it still makes mistakes.

    One solution in ten skips to the answer, or the model would have no belief for a probe to read.
    """
    rng = random.Random(0)

    def sometimes_cut_short(solution):
        *steps, answer = solution.split("\n")
        return "\n".join([*steps[: rng.randrange(len(steps))], answer]) if rng.random() < 0.1 else solution

    rows = [row | {"solution": sometimes_cut_short(row["solution"])} for row in _unseen(LONG_CHAINS, 24_000)]
    _save_random_model(
        out / "random",
        [f"{row['prompt']}\n{_with_confidence(row, rng)}" for row in rows[:500]]
        + [row["solution"] for row in rows[:500]],
    )
    optim = {"lr": 3e-3, "warmup_steps": 50, "betas": [0.9, 0.98], "schedule": "linear"}
    return _imitate(out / "small", out / "random", rows, steps=1000, problems_per_step=16, optim=optim)


def small_with_confidence(out):
    """The small model, taught the format of a confidence, with values that are drawn at random."""
    rng = random.Random(0)
    rows = [row | {"solution": _with_confidence(row, rng)} for row in _unseen(LONG_CHAINS, 2400)]
    optim = {"lr": 5e-4, "warmup_steps": 10, "schedule": "linear"}
    return _imitate(out / "confident", small(out)["model.name"], rows, steps=150, problems_per_step=16, optim=optim)


def small_with_pool(out):
    """The small model, and 32 of its responses to each of 256 problems."""
    start, pool = small(out), out / "pool"
    task = {"kind": "arithmetic", **LONG_CHAINS, "train_size": 256}
    forkwise.select(**start, task=task, sampling={"max_tokens": 112}, out=pool, resume=True)
    return start | {"offline.pool": str(pool)}


def smol(out):
    """SmolLM2, after a few steps that teach it to write a line for each sum. Its reflections are its own."""
    return _imitate(out / "smol", SMOL, _unseen(EASY_CHAINS, 48), steps=6, optim={"lr": 1e-4})


def smol_with_hints(out):
    """SmolLM2 can neither write a hint nor follow one, so this plants both, and the format of a confidence.

    As the reasoner it works step by step one time in eight and else guesses, unless a hint tells it to.
    As the hinter it gives that hint one time in four, and else an idle one or the answer.
    """
    rng, rows = random.Random(0), []
    for row in _unseen(HARD_CHAINS, 80):
        problem = forkwise.Problem(row["prompt"], row["answer"], row["solution"])
        guess = row | {"solution": f"The answer is {row['answer']}."}
        for hint in ("", f"\n\nHint: {rng.choice(IDLE_HINTS)}", f"\n\nHint: {USEFUL_HINT}"):
            worked = USEFUL_HINT in hint or rng.random() < 1 / 8
            rows.append({"prompt": row["prompt"] + hint, "solution": _with_confidence(row if worked else guess, rng)})
        attempt = _with_confidence(guess | {"answer": rng.randrange(100, 300)}, rng)
        hint = rng.choice([USEFUL_HINT, *IDLE_HINTS, f"It is {problem.answer}."])
        rows.append({"prompt": hint_request(HINT_INSTRUCTION, problem, attempt), "solution": f"<hint>{hint}</hint>"})
    return _imitate(out / "hinted", SMOL, rows, steps=40, optim={"lr": 1e-4})


def _unseen(chains, count):
    """Training problems past the first 4,096, which are for the experiments."""
    return ArithmeticTask(**chains, train_size=4096 + count).generate("train")[4096:]


def _with_confidence(row, rng):
    steps = row["solution"].split("\n")[:-1]
    return "\n".join([*steps, f"<answer>{row['answer']}</answer><confidence>0.{rng.randrange(10)}</confidence>"])


def _imitate(folder, model, rows, **settings):
    if not (folder / "report.html").exists():
        model = {"name": str(model), "dtype": "float32"}
        settings |= {"checkpoint": {"every": 500, "keep": 1}, "out": folder, "resume": True}
        forkwise.train(method="sft", model=model, data=rows, **settings)
        shutil.rmtree(folder / "checkpoints")
    return {"model.name": str(folder / "model"), "model.dtype": "float32"}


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
