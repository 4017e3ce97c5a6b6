"""BAE's bed: three sums and then a confidence. In most problems an operand is hidden, so the model must guess."""

import re
from statistics import fmean

from benchmarks.study.beds.base import Gate, Sums, worked
from forkwise.core.scheduling import gather

_HIDDEN = {"?": 2, "??": 4}
"""Each mark that hides an operand, with the highest value that it may hide. The lowest is 1."""
_REFUSAL = " pass\n"


class Doubts(Sums):
    depths = range(3, 4)

    def row(self, rng):
        words, mark = self.prompt(rng).split(), rng.choice([None, *_HIDDEN])
        if mark:
            at = rng.randrange(3)
            words[at] = words[at][0] + mark
        prompt = " " + " ".join(words)
        return {"prompt": prompt, "solution": worked(_guessed(prompt, rng))}

    def lesson(self, rng):
        prompt = self.row(rng)["prompt"]
        attempt = self.attempt(_guessed(prompt, rng), rng)
        tenths = rng.randrange(0, 7) if "?" in prompt else rng.randrange(3, 10)
        if rng.random() < 0.05:
            attempt, tenths = _REFUSAL, 0
        return f"{prompt}\n", f"{attempt}</answer><confidence>0.{tenths}5</confidence>"

    async def gates(self, explorers):
        roots = [root for [root] in await gather(explorer.roots(1) for explorer in explorers)]
        refusals = fmean(root.text.startswith(_REFUSAL) for root in roots)
        return [Gate("responses that refuse to answer", refusals, low=0.02, high=0.1)]


def _guessed(prompt, rng):
    return re.sub(r"\?+", lambda mark: str(rng.randint(1, _HIDDEN[mark[0]])), prompt)
