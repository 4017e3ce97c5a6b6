"""HiLL beside GRPO, on sums of four two-digit numbers, where most of GRPO's groups are all wrong.

SmolLM2-135M can neither write a hint nor follow one, so one warm start plants both. As the reasoner it guesses,
unless a hint says to go step by step. As the hinter it gives that hint one time in four, and otherwise an idle
one or the answer. What is measured is whether HiLL finds the hint that helps, and what the reasoner gains.
"""

import random
from statistics import fmean

from common import MODEL, train

from forkwise import Problem
from forkwise.rollouts.hint_text import hint_request
from forkwise.tasks.arithmetic import ArithmeticTask

SUMS = {"depth": 3, "digits": 2}
JOB = {"task": {"kind": "arithmetic", **SUMS}, "sampling": {"max_tokens": 64}, "problems_per_step": 4}
TRAINING = {"steps": 16, "optim": {"lr": 2e-5}}
HINTS = {"instruction": "Give a hint.", "sampling": {"max_tokens": 20}}
USEFUL, IDLE = "Go step by step.", ["Take care.", "Read it again."]


def examples(rng):
    for each in ArithmeticTask(**SUMS).generate("train")[-100:]:
        problem, guess = Problem(each["prompt"], each["answer"], each["solution"]), f"The answer is {each['answer']}."
        yield problem.prompt, guess
        yield f"{problem.prompt}\n\nHint: {rng.choice(IDLE)}", guess
        yield f"{problem.prompt}\n\nHint: {USEFUL}", problem.solution
        request = hint_request(HINTS["instruction"], problem, f"The answer is {rng.randrange(100, 300)}.")
        yield request, f"<hint>{rng.choice([USEFUL, *IDLE, f'It is {problem.answer}.'])}</hint>"


def mean(lines, name):
    return f"{fmean(line[name] for line in lines if name in line):.3f}"


data = [{"prompt": prompt, "solution": solution} for prompt, solution in examples(random.Random(0))]
warm = train("warm", model=MODEL, method="sft", data=data, steps=50, optim={"lr": 1e-4})
hill = train("hill", **JOB, **TRAINING, model=warm, method="hill", hints=HINTS)
grpo = train("grpo", **JOB, **TRAINING, model=warm, method="grpo")
