"""Runs forkwise and TRL on the same job. Each trainer has its own process, and they take steps one at a time."""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""Allocator settings that the forkwise command applies. They also help TRL, so both trainers get them."""
RECIPES = {
    "grpo": {},
    "release": {},
    "less-momentum": {"optim.betas": [0.5, 0.999]},
    "forks": {
        "method": "hdl",
        "problems_per_step": 6,
        "rollout": {"continuations": [2], "signal": "surprisal", "candidates": "tokens"},
    },
}
"""What each of our trainers changes in the job. `forks` has 2 roots with 2 forks each."""
SHAPES = Path(__file__).parents[1] / "examples" / "shapes.py"
HYBRID = {
    "vocab_size": 32_000,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}
"""A Qwen3.5 of 100M parameters: half as wide as the 0.8B model, with heads of the same size."""


def job_parser(description):
    """Returns the parser of a job's flags. Their defaults define the reference job."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="JSON lines with a question and an answer; by default, sums")
    parser.add_argument("--images", action="store_true", help="count shapes, with a vision model's encoder frozen")
    parser.add_argument("--preamble", type=int, default=0, help="how many random numbers go before each sum")
    parser.add_argument("--steps", type=int, default=6, choices=range(2, 1000), metavar="N")
    parser.add_argument("--problems", type=int, default=8, help="problems per step")
    parser.add_argument("--rollouts", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--reward", choices=REWARDS, default="sum")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--release", type=Path, help="the `src` folder of an earlier forkwise, to time beside this one")
    parser.add_argument("--trl-weights", choices=("auto", "float32"), default="auto", help="float32 adds autocast")
    return parser


def sums(count, held_out=False):
    pairs = [(a, b) for a in range(10, 100) for b in range(10, 100) if (a * b % 7 == 1) == held_out]
    chosen = random.Random(0).sample(pairs, count)
    return [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in chosen]


def save_random_hybrid(folder):
    import torch
    import transformers

    from forkwise.jobs.doctor import save_random_qwen3

    save_random_qwen3(HYBRID | {"num_hidden_layers": 1}, folder)  # For its tokenizer.
    config = transformers.AutoConfig.for_model("qwen3_5_text", **HYBRID, tie_word_embeddings=True, eos_token_id=0)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def as_chats(rows):
    return [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in rows]


def last_number_is_right(completions, answer, **_):
    found = [re.findall(r"-?\d+", completion[0]["content"])[-1:] for completion in completions]
    return [float(last == [wanted]) for last, wanted in zip(found, answer, strict=True)]


def has_an_even_sum(completion_ids, **_):
    """A pseudo-random reward. It gives nearly every group a gradient, and doesn't push response lengths either way."""
    return [float(sum(ids) % 2 == 0) for ids in completion_ids]


REWARDS = {"sum": last_number_is_right, "even": has_an_even_sum}


class TrainerProcess:
    """A trainer in a subprocess. `name` is one of RECIPES, or `trl-N` for TRL with micro-batches of N rows."""

    def __init__(self, name, options):
        from forkwise.core.allocator import allow_tuning

        allow_tuning()  # Sets environment variables that the subprocess inherits.
        command = [sys.executable, __file__, name, json.dumps(vars(options), default=str)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | MALLOC_ENVIRONMENT
        if name == "release":
            environment["PYTHONPATH"] = str(options.release)
        self.name, self._process = name, subprocess.Popen(command, env=environment, **pipes)
        self._read()

    def step(self):
        """Runs one step, and returns its measurements."""
        return self._ask("step")

    def save(self, folder):
        self._ask(folder)

    def close(self):
        self._process.communicate()

    def _ask(self, request):
        print(request, file=self._process.stdin, flush=True)
        return self._read()

    def _read(self):
        for line in self._process.stdout:
            if line.startswith("reply "):
                return json.loads(line.removeprefix("reply "))
        sys.exit(f"{self.name} ended early.")


def _wait_for_turn(figures, to_save):
    """Sends a step's measurements to the parent, and serves save requests. Returns the next step's start times."""
    figures["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    while True:
        print("\nreply", json.dumps(figures), flush=True)
        if not (request := sys.stdin.readline().strip()):
            raise GeneratorExit  # After an error or an interrupt, forkwise would write a checkpoint.
        if request == "step":
            return time.perf_counter(), time.process_time()
        for part in to_save:
            part.save_pretrained(request)


def _since(started):
    return {"seconds": time.perf_counter() - started[0], "cpu_seconds": time.process_time() - started[1]}


def _rows(options):
    count = options.problems * options.steps
    if options.images:
        rows = list(map(runpy.run_path(SHAPES)["make_row"], range(count)))
        chats = as_chats(row | {"answer": str(row["answer"])} for row in rows)
        return [chat | {"image": row["image"]} for chat, row in zip(chats, rows, strict=True)]
    if not options.data:
        rows, rng = sums(count), random.Random(0)
        for row in rows:
            row["question"] = " ".join([*(str(rng.randrange(1000)) for _ in range(options.preamble)), row["question"]])
        return as_chats(rows)
    return as_chats(map(json.loads, Path(options.data).read_text(encoding="utf-8").splitlines()[:count]))


def _count_operations(network):
    """Returns a live count of the linear layers' FLOPs in each phase. A backward pass counts as two forward passes."""
    import torch

    operations, head = collections.Counter(), network.get_output_embeddings()
    body = sum(each.weight.numel() for each in network.modules() if type(each) is torch.nn.Linear and each is not head)

    def count(weights, output):
        tokens = output[..., 0].numel()
        operations.update(
            {"update": 6 * weights * tokens} if output.requires_grad else {"rollout": 2 * weights * tokens}
        )

    network.get_input_embeddings().register_forward_hook(lambda _, __, output: count(body, output))
    head.register_forward_hook(lambda _, __, output: count(head.weight.numel(), output))
    return operations


def _run_forkwise(method, options, out):
    """Uses what every release has, so that it can time an earlier one too."""
    import forkwise

    class TakeTurns(forkwise.Callback):
        def on_start(self, run):
            self.operations = _count_operations(run._model.base)
            self.started = _wait_for_turn({}, [run._model.base, run.tokenizer])

        def on_step(self, run, line):
            figures = {
                **_since(self.started),
                "reward": line["reward"],
                "generated": line["tokens_generated"],
                "trained": line["tokens_trained"],
                **{f"{phase}_seconds": line[f"seconds/{phase}"] for phase in ("rollout", "update")},
                **{f"{phase}_gflop": self.operations[phase] / 1e9 for phase in ("rollout", "update")},
            }
            self.operations.clear()
            self.started = _wait_for_turn(figures, [run._model.base, run.tokenizer])

    settings = {
        "model": options.model,
        "data": _rows(options),
        "reward": forkwise.trl_reward(REWARDS[options.reward]),
        "steps": options.steps,
        "seed": options.seed,
        "problems_per_step": options.problems,
        "sampling.max_tokens": options.new_tokens,
        "optim.lr": options.lr,
    }
    settings |= {"rollout": {"group_size": options.rollouts}} | RECIPES[method]
    if options.images:
        settings["model.processor_args"] = runpy.run_path(SHAPES)["ONE_TILE"]
    forkwise.train(**settings, out=out, callbacks=[TakeTurns()])


def _run_trl(batch, options, out):
    import datasets
    import transformers
    import trl

    from forkwise.data.problem_sets import epochs
    from forkwise.data.settings import DataSettings
    from forkwise.models.devices import pick_device, pick_dtype

    figures = {}

    def reward(completions, completion_ids, answer, **_):
        rewards = REWARDS[options.reward](completions=completions, completion_ids=completion_ids, answer=answer)
        tokens = sum(map(len, completion_ids))
        figures.update(reward=fmean(rewards), generated=tokens, trained=tokens)
        return rewards

    class TakeTurns(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, processing_class, **__):
            self.started = _wait_for_turn({}, [model, processing_class])

        def on_step_end(self, *_, model, processing_class, **__):
            self.started = _wait_for_turn(_since(self.started) | figures, [model, processing_class])

    problems, device = _rows(options), pick_device("auto")
    weights = pick_dtype(options.trl_weights, device)
    config = trl.GRPOConfig(
        output_dir=str(out),
        model_init_kwargs=None if options.images else {"dtype": weights},
        use_cpu=device.type == "cpu",
        bf16=weights != pick_dtype("auto", device),  # This is autocast, which is slower than weights in bf16.
        gradient_checkpointing=False,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=options.problems * options.rollouts // batch,
        num_generations=options.rollouts,
        max_completion_length=options.new_tokens,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        max_steps=options.steps,
        seed=options.seed,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    order = epochs(len(problems), DataSettings(), options.seed)
    in_order = [problems[order(draw)] for draw in range(len(problems))]
    data = datasets.Dataset.from_list(in_order)
    model, processor = _frozen_vision(options.model, weights) if options.images else (options.model, None)
    trl.GRPOTrainer(
        model, reward, config, train_dataset=data, processing_class=processor, callbacks=[TakeTurns()]
    ).train()


def _frozen_vision(name, dtype):
    """Returns a vision model and its processor, as forkwise runs them: one tile, and a frozen encoder."""
    import transformers

    from forkwise.models.multimodal import freeze_other_modalities

    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    freeze_other_modalities(model)
    one_tile = runpy.run_path(SHAPES)["ONE_TILE"]
    return model, transformers.AutoProcessor.from_pretrained(name, padding_side="left", **one_tile)


if __name__ == "__main__":
    name, options = sys.argv[1], argparse.Namespace(**json.loads(sys.argv[2]))
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(GeneratorExit):
        if name.startswith("trl-"):
            _run_trl(int(name.removeprefix("trl-")), options, Path(folder))
        else:
            _run_forkwise(name, options, Path(folder))
