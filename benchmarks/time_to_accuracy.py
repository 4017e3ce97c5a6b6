"""How long TRL's GRPO, our grpo and our best recipe take to reach a held-out accuracy, on sums with several steps.

    pip install trl
    python benchmarks/time_to_accuracy.py runs/race

For each seed they alternate steps. One evaluator, whose time isn't counted, measures all of them on the same problems,
and a trainer stops at the target. After a kill, the same command goes on with the next seed.
"""

import argparse
import json
import tempfile
from pathlib import Path

from trainers import TrainerProcess, as_chats, job_parser, last_number_is_right

import forkwise
from forkwise import terminal
from forkwise.analysis.comparison import summarize
from forkwise.cli.common import show_table
from forkwise.files import replace_file
from forkwise.report.comparison import comparison_tables
from forkwise.tasks.math.arithmetic import ArithmeticTask

CHAINS = ArithmeticTask(depth=3, digits=1, train_size=1024, eval_size=128)
FIRST_SEED = 10
"""Earlier seeds are for choosing the settings."""


def questions(rows):
    return [{"question": row["prompt"], "answer": row["answer"]} for row in rows]


def prepare(options):
    """Teaches the model to write a line for each sum, in a few steps that leave it often wrong. Writes the problems."""
    rows, start = CHAINS.generate("train"), options.out / "start"
    if not (start / "model").exists():
        optim = {"lr": 3e-5}  # At 1e-4, its samples are so alike that most groups have no gradient.
        forkwise.train(method="sft", model=options.model, data=rows[-32:], steps=4, optim=optim, out=start, resume=True)
    options.model, options.data = start / "model", options.out / "train.jsonl"
    replace_file(options.data, "".join(json.dumps(row) + "\n" for row in questions(rows[:-32])).encode())


def accuracy_of(trainer, options):
    with tempfile.TemporaryDirectory() as folder:
        trainer.save(f"{folder}/model")
        asked = {"data": as_chats(questions(CHAINS.generate("eval"))), "sampling": {"max_tokens": options.new_tokens}}
        return forkwise.evaluate(
            model=f"{folder}/model", reward=last_number_is_right, **asked, seed=options.seed, out=f"{folder}/out"
        ).accuracy


def race(options):
    """Returns each trainer's curve for one seed."""
    running = [TrainerProcess(name, options) for name in (f"trl-{options.trl_batch}", "grpo", "best")]
    spent = {trainer.name: {"seconds": 0, "tokens_generated": 0, "tokens_trained": 0} for trainer in running}
    start = accuracy_of(running[0], options)
    curves = {name: [{"step": 0, "accuracy": start, **costs}] for name, costs in spent.items()}
    for step in range(1, options.steps + 1):
        for trainer in list(running):
            figures, costs = trainer.step(), spent[trainer.name]
            for cost in costs:
                costs[cost] += figures[cost.removeprefix("tokens_")]
            if step % options.eval_every == 0:
                curves[trainer.name].append(point := {"step": step, "accuracy": accuracy_of(trainer, options), **costs})
                print(f"seed {options.seed}, {trainer.name}: {point}", flush=True)
                if point["accuracy"] >= options.target:
                    running.remove(trainer)
                    trainer.close()
    for trainer in running:
        trainer.close()
    return curves


def main(options):
    prepare(options)
    races = []
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        if not (file := options.out / f"seed-{seed}.json").exists():
            replace_file(file, json.dumps(race(argparse.Namespace(**vars(options) | {"seed": seed}))).encode())
        races.append(json.loads(file.read_text()))
    curves = {name: [each[name] for each in races] for name in races[0]}
    comparison = summarize(curves, {name: {} for name in curves}, list(curves)[:2], options.target, has_finals=False)
    for title, rows in comparison_tables(comparison).items():
        print(f"\n{title}")
        show_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    parser = job_parser(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--target", type=float, default=0.6)
    parser.add_argument("--eval-every", type=int, default=4)
    parser.add_argument("--trl-batch", type=int, default=16, help="TRL's per_device_train_batch_size")
    parser.set_defaults(steps=24, problems=4, new_tokens=48)
    parser.set_defaults(trl_weights="float32")  # Weights in bf16 are faster, but round most of each update away.
    terminal.console.quiet = True
    main(parser.parse_args())
