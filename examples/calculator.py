"""A model learns to use a tool for long products: `python examples/calculator.py MODEL`."""

import random
import sys

import forkwise


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return a * b


def reports_the_product(response, problem):
    reply = response.messages[-1]
    return reply["role"] == "assistant" and str(problem.answer) in reply["content"].replace(",", "")


def tool_calls(response, problem):
    return sum(message["role"] == "tool" for message in response.messages)


draw = random.Random(0).randrange
FACTORS = [(draw(100, 10_000), draw(100, 10_000)) for _ in range(256)]
JOB = {
    "task": {"kind": "tools", "functions": [multiply], "max_turns": 3},
    "data": [{"prompt": f"What is {a} times {b}?", "answer": a * b} for a, b in FACTORS],
    "reward": {
        "functions": [reports_the_product, {"function": tool_calls, "weight": -0.05}],
        "correct": "reports_the_product",
    },
    "out": "runs/calculator",
}

if __name__ == "__main__":
    forkwise.train(model=sys.argv[1], **JOB)
