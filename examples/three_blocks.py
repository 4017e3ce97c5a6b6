"""Trains three objectives in one response: a rough estimate, the exact answer, and a check of that answer."""

import re

import forkwise
from forkwise import Block


def closeness(part, problem):
    estimate = float(re.findall(r"\d+", part.text)[0])
    return 1 / (1 + abs(estimate - float(problem.answer)) / 10)


def knows_itself(part, problem):
    return float(("yes" in part.text.lower()) == part.earlier["answer"].outcome)


BLOCKS = [
    Block(name="estimate", end="\n", pattern=r"\d", reward=closeness, outcome=lambda part, reward: reward > 0.5),
    Block(name="answer", end="\n"),  # With no function, the task's verifier judges it.
    Block(name="check", pattern=r"(?i)\b(yes|no)\b", reward=knows_itself, weight=0.5),
]

JOB = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "method": "bae",
    "task": {
        "kind": "arithmetic",
        "instruction": "Write three lines: a guess, the answer, and is it right, yes or no.",
    },
    "blocks": BLOCKS,
    "sampling": {"max_tokens": 48},
    "optim": {"lr": 2e-5},
    "steps": 20,
}

if __name__ == "__main__":
    print(forkwise.train(**JOB))
