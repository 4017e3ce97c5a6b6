"""What every bed has, and the sums that most of them share."""

import random
from abc import abstractmethod
from typing import ClassVar, NamedTuple

import forkwise

LABELS = "abcdefghij"
_SUMS = [(value, operand) for value in range(10) for operand in range(1, 10)]
HABITS = frozenset(random.Random(0).sample(_SUMS, 18))
"""The sums that a starting model was taught to get wrong at times, by one."""


class Gate(NamedTuple):
    name: str
    value: float
    low: float | None = None
    high: float | None = None

    @property
    def passed(self):
        return (self.low is None or self.value >= self.low) and (self.high is None or self.value <= self.high)


class Bed(forkwise.Task):
    train_size: int = 2048
    eval_size: int = 256

    needs_answer: ClassVar[bool] = False
    chat_template: ClassVar[str] = "{% for message in messages %}{{ message.content }}\n{% endfor %}"

    @abstractmethod
    def row(self, rng):
        """Returns a random problem's `prompt` and `solution`."""

    @abstractmethod
    def lesson(self, rng):
        """Returns an example for the starting model: the text that it is given, and the text that it learns."""

    async def gates(self, explorers):
        """Measures the starting model, with an explorer for each held-out problem."""
        return []

    def generate(self, split):
        rng, rows = random.Random(0), {}
        while len(rows) < self.eval_size + self.train_size * (split == "train"):
            row = self.row(rng)
            rows[row["prompt"]] = row
        return list(rows.values())[self.eval_size * (split == "train") :]


class Sums(Bed):
    """Adds labelled digits modulo 10. To " a3 b9 from 8", the only right response is " a3 1\\n b9 0\\n"."""

    depths: ClassVar[range]
    slip_rate: ClassVar[float] = 0.45

    def prompt(self, rng):
        operations = (f" {label}{rng.randrange(1, 10)}" for label in LABELS[: rng.choice(self.depths)])
        return f"{''.join(operations)} from {rng.randrange(10)}"

    def row(self, rng):
        return {"prompt": (prompt := self.prompt(rng)), "solution": worked(prompt)}

    def attempt(self, prompt, rng, careful_at=None):
        """Returns a response with the starting model's slips, but none on the line with the label `careful_at`."""

        def result(value, operation):
            is_habit = (value, int(operation[1])) in HABITS and operation[0] != careful_at
            return exact(value, operation) + (is_habit and rng.random() < self.slip_rate)

        return worked(prompt, result)

    def lesson(self, rng):
        return f"{(prompt := self.prompt(rng))}\n", self.attempt(prompt, rng)

    async def verify(self, problem, response):
        correct = response.text.partition("</answer>")[0] == problem.solution
        return forkwise.Verdict(correct, float(correct), feedback(problem.solution, response.text))


def exact(value, operation):
    """An operation with a capital label is skipped."""
    return value + int(operation[1]) * operation[0].islower()


def worked(prompt, result=exact):
    *operations, _, value = prompt.split()
    lines = []
    for operation in operations:
        value = result(int(value), operation) % 10
        lines.append(f" {operation} {value}\n")
    return "".join(lines)


def habit_lines(prompt):
    """Returns the indices of the solution's lines on which the starting model may slip."""
    values = [prompt.split()[-1], *worked(prompt).split()[1::2]]
    pairs = enumerate(zip(values, prompt.split()[:-2], strict=False))
    return [line for line, (value, operation) in pairs if (int(value), int(operation[1])) in HABITS]


def first_slip(solution, text):
    """Returns the index of the first wrong line, or None."""
    pairs = enumerate(zip(solution.splitlines(), [*text.splitlines(), *LABELS], strict=False))
    return next((line for line, (right, written) in pairs if right != written), None)


def feedback(solution, text):
    line = first_slip(solution, text)
    return "No line is wrong." if line is None else f"Line {LABELS[line].upper()} is wrong."
