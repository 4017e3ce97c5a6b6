"""Measures what `vllm.max_staleness` gains in time and costs in learning, on a real vLLM server on the CPU.

    python -m benchmarks.staleness speed
    python -m benchmarks.staleness learning --out runs/staleness
    python -m benchmarks.staleness ahead --out runs/staleness

The server runs on one core and the learner on another. `make test-vllm` installs the server in .venv-vllm.
`learning` trains a small model first, and resumes if it is interrupted. So does `ahead`, which measures what
`sample_ahead` costs in learning, and needs no server.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path
from statistics import fmean

import torch

import forkwise
from benchmarks import trainers
from benchmarks.small_model import CHAINS, small_model
from benchmarks.study import starts
from benchmarks.study.beds.slips import Slips
from forkwise.analysis.paired import Estimate
from forkwise.runs.folder import RunFolder
from forkwise.samplers.vllm.settings import VllmSettings
from forkwise.samplers.vllm.startup import ServerProcess, ServerRequirements

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENTRY = "vllm.entrypoints.launchers.api_server.entry"  # The CPU build's own `vllm serve` crashes.
_FLAGS = "--no-enable-chunked-prefill --enforce-eager --max-model-len=256"  # See docs/vllm.md.
_TIMES = ("seconds", "seconds/rollout", "seconds/update", "seconds/weights", "seconds/sampler_idle")


@contextlib.contextmanager
def serving(model, options, dtype="auto"):
    """Yields the URL of a server on the first core, and keeps this process on the second."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
    command = ["taskset", "--cpu-list", str(first), options.python, "-m", _ENTRY, "--model"]
    settings = VllmSettings(start=True, command=command, args=_FLAGS)
    needs = ServerRequirements(model, 0, forkwise.SamplingSettings(), 256, dtype=dtype)
    with ServerProcess(settings, needs, []) as process:
        os.sched_setaffinity(0, {second})
        torch.set_num_threads(1)
        process.wait_until_ready()
        yield process.url


def speed(options):
    """Times the steps in which the pipeline is full: all but the first two and the last."""
    steps = {0: [], 1: []}
    with serving(SMOL, options) as url:
        for staleness in (0, 1, 1, 0):  # A steady drift in the machine's speed then favours neither.
            with tempfile.TemporaryDirectory() as out:
                forkwise.train(
                    model=SMOL,
                    data=trainers.as_chats(trainers.sums(256)),
                    reward=forkwise.trl_reward(trainers.has_an_even_sum),
                    steps=options.steps,
                    problems_per_step=options.problems,
                    sampling={"max_tokens": options.new_tokens},
                    vllm={"urls": url, "max_staleness": staleness},
                    out=out,
                )
                steps[staleness] += RunFolder(Path(out)).metrics()[2:-1]
    print("| In a step | Staleness 0 | Staleness 1 |\n|---|---|---|")
    for key in ("tokens_generated", "tokens_trained", *_TIMES):
        print(f"| {key} | {' | '.join(f'{fmean(line[key] for line in own):.1f}' for own in steps.values())} |")
    waiting, overlapped = (fmean(line["seconds"] for line in own) for own in steps.values())
    print(f"A step is {waiting / overlapped:.2f} times as fast with a staleness of 1.")


def learning(options):
    start = small_model(options.out / "starts")
    accuracy = {0: [], 1: []}
    with serving(start["model.name"], options, dtype="float32") as url:
        for seed in range(1, 11):
            for staleness, own in accuracy.items():
                result = forkwise.train(
                    **start,
                    task={"kind": "arithmetic", **CHAINS, "eval_size": 256},
                    steps=options.steps,
                    problems_per_step=options.problems,
                    sampling={"max_tokens": 112},
                    optim={"lr": 1.6e-4},
                    eval={"every": 0},
                    vllm={"urls": url, "max_staleness": staleness},
                    seed=seed,
                    out=options.out / f"staleness-{staleness}-seed-{seed}",
                    resume=True,
                )
                own.append(_before_and_after(result))
    _compare("Staleness", accuracy)


def ahead(options):
    """Trains on chains of sums, at a rate that suits both methods, and stops well below full accuracy."""
    if not (start := options.out / "starts" / "slips").exists():
        starts.teach(Slips(), start)
    methods = {"grpo": {"rollout.group_size": 16}, "hdl": {"rollout.signal": {"kind": "hindsight", "max_tokens": 8}}}
    for method, settings in methods.items():
        accuracy, ages = {False: [], True: []}, []
        for seed in range(1, 21):
            for sample_ahead, own in accuracy.items():
                result = forkwise.train(
                    **settings,
                    method=method,
                    model={"name": str(start), "dtype": "float32"},
                    task="benchmarks.study.beds.slips:Slips",
                    steps=options.steps,
                    problems_per_step=options.problems,
                    sample_ahead=sample_ahead,
                    sampling={"max_tokens": 36},
                    optim={"lr": 1e-3},
                    eval={"every": 0, "limit": 256},
                    seed=seed,
                    out=options.out / f"{method}-ahead-{sample_ahead}-seed-{seed}",
                    resume=True,
                )
                own.append(_before_and_after(result))
                ages += [line["staleness"] for line in RunFolder(result.folder).metrics() if "staleness" in line]
        _compare(f"{method}, sample_ahead", accuracy)
        print(f"With it, {fmean(ages):.0%} of the rollouts began under older weights.", flush=True)


def _before_and_after(result):
    return [100 * fmean(each.values()) for each in (result.accuracy_before, result.accuracy_after)]


def _compare(setting, accuracy):
    for value, own in accuracy.items():
        before, after = zip(*own, strict=True)
        print(f"{setting} {value}: from {fmean(before):.1f}% to {_shown(after)}")
    differences = [stale - fresh for (_, fresh), (_, stale) in zip(*accuracy.values(), strict=True)]
    print(f"The second minus the first, paired by seed, with its 95% interval: {_shown(differences)}")


def _shown(values):
    mean = Estimate.of(values)
    return f"{mean.value:.1f} ± {mean.high - mean.value:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=".venv-vllm/bin/python", help="of the environment that has vLLM")
    commands = parser.add_subparsers(required=True)
    for function, steps, problems in ((speed, 7, 2), (learning, 20, 4), (ahead, 8, 4)):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        command.add_argument("--steps", type=int, default=steps)
        command.add_argument("--problems", type=int, default=problems, help="problems per step")
    commands.choices["speed"].add_argument("--new-tokens", type=int, default=48)
    for name in ("learning", "ahead"):
        commands.choices[name].add_argument("--out", type=Path, default=Path("runs/staleness"))
    options = parser.parse_args()
    options.function(options)
