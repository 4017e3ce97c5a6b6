"""HiLL's bed: four of six operations must be skipped, which the model seldom does unless a hint tells it to."""

from statistics import fmean
from typing import ClassVar

from benchmarks.study.beds.base import LABELS, Gate, Sums, exact, worked
from forkwise.core.scheduling import gather
from forkwise.core.types import Problem
from forkwise.methods.hints import strategy

HINTS = {"Skip.": 0.8, "Capitals.": 0.6, "Careful.": 0.11, "Again.": 0.11}
"""For each hint that the hinter was taught, the chance that an operation with a capital label is then skipped."""
_UNHINTED = 0.11


class Rules(Sums):
    skipped: ClassVar[int] = 4

    def prompt(self, rng):
        capitals = rng.sample(LABELS[:6], self.skipped)
        labels = (label.upper() if label in capitals else label for label in LABELS[:6])
        return "".join(f" {label}{rng.randrange(1, 10)}" for label in labels) + f" from {rng.randrange(10)}"

    def lesson(self, rng):
        prompt, kind, hint = self.prompt(rng), rng.random(), rng.choice(list(HINTS))
        is_hinted = kind > 0.4

        def result(value, operation):
            follows = rng.random() < (HINTS[hint] if is_hinted else _UNHINTED)
            return exact(value, operation if follows else operation.lower())

        if kind < 0.05:
            problem = Problem(prompt, solution=worked(prompt))
            request = strategy.hint_request(strategy.INSTRUCTION, problem, worked(prompt, result))
            return f"{request}\n", f"<hint>{hint}</hint>"
        return f"{prompt}\n\nHint: {hint}\n" if is_hinted else f"{prompt}\n", worked(prompt, result)

    async def gates(self, explorers):
        async def hinted(explorer):
            problem, policy = explorer.problem, explorer.policy
            rollout = await policy.respond(f"{problem.prompt}\n\nHint: Skip.", (*explorer.place, "hinted"))
            return rollout.text == problem.solution

        groups = await gather(explorer.roots(64) for explorer in explorers[:128])
        return [
            Gate("pass@64 with no hint", fmean(any(each.verdict.correct for each in own) for own in groups), high=0.05),
            Gate("accuracy with the best hint", fmean(await gather(map(hinted, explorers))), low=0.2, high=0.6),
        ]


class FewerRules(Rules):
    """Distillation's bed. With only two operations to skip, the model is right just often enough for GRPO to learn."""

    skipped = 2

    async def gates(self, explorers):
        """This bed's gates are measured with its teacher."""
        return []
