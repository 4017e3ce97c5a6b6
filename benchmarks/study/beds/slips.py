"""The bed of benchmarks/staleness.py: ten sums, and a model that avoids a slip once it is told the line."""

from benchmarks.study.beds.base import LABELS, Sums, feedback, first_slip, worked
from forkwise.rollouts.signals import hindsight
from forkwise.rollouts.signals.hindsight import review_request


class Slips(Sums):
    depths = range(10, 11)

    def lesson(self, rng):
        prompt, kind = self.prompt(rng), rng.random()
        attempt = self.attempt(prompt, rng)
        line, said = first_slip(worked(prompt), attempt), feedback(worked(prompt), attempt)
        label = None if line is None else LABELS[line]
        reflection = f" FAILURE\nSUMMARY: Redo {label.upper()}" if label else " SUCCESS\nSUMMARY: Repeat it"
        if kind < 0.1:
            return f"{review_request(hindsight.INSTRUCTION, prompt, attempt, said)}\n{hindsight.OPENING}", reflection
        if kind < 0.6:
            return f"{prompt}\n\n{said}\n{hindsight.OPENING}{reflection}\n", self.attempt(prompt, rng, label)
        return f"{prompt}\n", attempt
