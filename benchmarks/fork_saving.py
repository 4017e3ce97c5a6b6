"""What hdl saves over grpo in generated tokens and rollout time, at 16 rollouts to a problem. Nothing is trained.

    python benchmarks/fork_saving.py gsm8k.jsonl

The two take turns on the same batches, with an empty cache. hdl's figures include its reflections and their scoring.
"""

import argparse
import collections

from forkwise import metrics
from forkwise.rollouts import explorer_for
from forkwise.runs.bench import open_bench
from forkwise.runs.layers import load_config
from forkwise.scheduling import gather, run

METHODS = {"grpo": {"rollout.group_size": 16}, "hdl": {"method": "hdl"}}


def compare(options):
    job = {
        "model": options.model,
        "data": options.data,
        "data.limit": options.problems * options.batches,
        "task": {"kind": "math", "instruction": "Explain each step in detail, and then give the answer."},
        "sampling.max_tokens": options.new_tokens,
    }
    strategies = {name: load_config(None, job | method).rollout for name, method in METHODS.items()}
    totals = collections.defaultdict(collections.Counter)
    with open_bench(load_config(None, job), needs_train=True) as bench:
        explorers = [
            explorer_for(each, bench.policy, bench.grader, (at,)) for at, each in enumerate(bench.train.problems)
        ]
        for start in range(0, len(explorers), options.problems):
            for name, strategy in strategies.items():
                bench.policy.sampler.release()
                with metrics.collect() as tally, metrics.timed("seconds"):
                    grown = run(gather(map(strategy.grow, explorers[start : start + options.problems])))
                members = [member for [group] in grown for member in group.members]
                totals[name].update(tally.summary())
                totals[name].update(
                    length=sum(len(member.tokens) for member in members) / len(members),
                    own=sum(int(member.own.sum()) for member in members),
                )
    for name, total in totals.items():
        print(
            f"{name:4} responses of {total['length'] / options.batches:.0f} tokens: "
            f"{total['seconds']:.0f} s, of which {total['seconds/signal']:.0f} s reflect and score, and "
            f"{total['tokens_generated']:,} tokens, of which {total['tokens_generated'] - total['own']:,} reflect"
        )
    tokens, seconds = (totals["hdl"][cost] / totals["grpo"][cost] for cost in ("tokens_generated", "seconds"))
    position = totals["hdl"]["forks/position"] / options.batches
    print(f"hdl takes {tokens:.0%} of the tokens and {seconds:.0%} of the time. It forks {position:.0%} of the way in.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--problems", type=int, default=8, help="in a batch")
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--new-tokens", type=int, default=384)
    compare(parser.parse_args())
