"""Times a GRPO step beside TRL's GRPOTrainer: in alternation, from the same weights, on the same problems.

    pip install trl
    python benchmarks/trl_step.py

Each trainer runs in a process of its own, which waits while another takes its step. TRL runs once for each size of its
backward pass, and the fastest counts. The first step warms up, and is left out of the means.
"""

import argparse
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

PROBLEMS, ROLLOUTS, LEARNING_RATE = 8, 8, 2e-5
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""forkwise sets these itself. They suit TRL too, so both get them."""


def rows(steps):
    rng = random.Random(0)
    pairs = [(rng.randrange(10, 100), rng.randrange(10, 100)) for _ in range(PROBLEMS * steps)]
    return [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)} for a, b in pairs]


def last_number_is_right(completions, answer, **_):
    found = [re.findall(r"\d+", completion[0]["content"])[-1:] for completion in completions]
    return [float(last == [wanted]) for last, wanted in zip(found, answer, strict=True)]


def ends_on_an_even_id(completion_ids, **_):
    """Gives a random model's groups a gradient."""
    return [float(ids[-1] % 2 == 0) for ids in completion_ids]


REWARDS = {"sum": last_number_is_right, "even": ends_on_an_even_id}


def wait_for_turn():
    print("ready", flush=True)
    sys.stdin.readline()
    return time.perf_counter()


def report(started, **figures):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print("step", json.dumps({"seconds": time.perf_counter() - started, "peak_gb": peak, **figures}), flush=True)


def run_forkwise(options, out):
    from forkwise import trl_reward
    from forkwise.runs.assembly import assemble
    from forkwise.runs.bench import open_bench
    from forkwise.runs.folder import RunFolder
    from forkwise.runs.layers import load_config

    settings = {
        "model": options.model,
        "data": rows(options.steps),
        "reward": trl_reward(REWARDS[options.reward]),
        "steps": options.steps,
        "problems_per_step": PROBLEMS,
        "rollout.group_size": ROLLOUTS,
        "sampling.max_tokens": options.new_tokens,
        "optim.lr": LEARNING_RATE,
    }
    with open_bench(load_config(None, settings)) as bench:
        loop = assemble(bench, RunFolder(out))
        for _ in range(options.steps):
            started = wait_for_turn()
            loop.step()
            line = loop.journal.lines[-1]
            report(started, reward=line["reward"], generated=line["tokens_generated"], trained=line["tokens_trained"])


def run_trl(options, out, batch):
    import datasets
    import transformers
    import trl

    from forkwise.models.hardware import pick_device, pick_dtype
    from forkwise.runs.sources import shuffled_index

    step = {}

    def reward(completions, completion_ids, answer, **_):
        rewards = REWARDS[options.reward](completions=completions, completion_ids=completion_ids, answer=answer)
        tokens = sum(map(len, completion_ids))
        step.update(reward=fmean(rewards), generated=tokens, trained=tokens)
        return rewards

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = wait_for_turn()

        def on_step_end(self, *_, **__):
            report(self.started, **step)

    problems, device = rows(options.steps), pick_device("auto")
    config = trl.GRPOConfig(
        output_dir=str(out),
        model_init_kwargs={"dtype": pick_dtype("auto", device)},
        use_cpu=device.type == "cpu",
        bf16=False,  # This is autocast, which is slower than weights in bf16.
        gradient_checkpointing=False,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=PROBLEMS * ROLLOUTS // batch,
        num_generations=ROLLOUTS,
        max_completion_length=options.new_tokens,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=options.steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    in_order = [problems[shuffled_index(draw, len(problems), seed=0)] for draw in range(len(problems))]
    data = datasets.Dataset.from_list(in_order)
    trl.GRPOTrainer(options.model, reward, config, train_dataset=data, callbacks=[TakeTurns()]).train()


def read_until(process, word):
    for line in process.stdout:
        if line.startswith(word):
            return line.removeprefix(word)
    sys.exit("A trainer ended early.")


def compare(options):
    from forkwise.models.hardware import bound_kernel_caches

    bound_kernel_caches()  # Every trainer inherits it.
    command = [sys.executable, __file__, *sys.argv[1:], "--only"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | KEEP_HEAP}
    names = ["forkwise", *(f"trl-{batch}" for batch in options.trl_batch)]
    trainers = {name: subprocess.Popen([*command, name], **pipes) for name in names}
    steps = {name: [] for name in trainers}
    for process in trainers.values():
        read_until(process, "ready")
    for step in range(1, options.steps + 1):
        for name, process in trainers.items():
            print(file=process.stdin, flush=True)
            steps[name].append(figures := json.loads(read_until(process, "step")))
            print(f"step {step} {name:8}", *(f"{key} {value:.5g}" for key, value in figures.items()), sep="  ")
            if step < options.steps:
                read_until(process, "ready")
            else:
                process.communicate()
    seconds = {name: fmean(step["seconds"] for step in own[1:]) for name, own in steps.items()}
    for name, own in steps.items():
        generated, trained = (sum(step[key] for step in own[1:]) for key in ("generated", "trained"))
        print(
            f"{name:8} {seconds[name]:.1f} s a step, peak {own[-1]['peak_gb']:.2f} GB, "
            f"{generated:,} tokens generated and {trained:,} trained"
        )
    best = min(names[1:], key=seconds.get)
    print(f"forkwise is {seconds[best] / seconds['forkwise']:.2f} times as fast as {best}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 1000), metavar="N")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--reward", choices=REWARDS, default="sum")
    parser.add_argument("--trl-batch", type=int, nargs="+", default=[8, 16], help="the rows in a backward pass")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        with tempfile.TemporaryDirectory() as folder:
            if options.only == "forkwise":
                run_forkwise(options, Path(folder))
            else:
                run_trl(options, Path(folder), int(options.only.removeprefix("trl-")))
    else:
        compare(options)
