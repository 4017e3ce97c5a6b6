"""GIST's bed: six sums, on one of which the model usually slips. Only when hot is it often right.

Each line ends in a word of the model's choice, so that about as many tokens are in doubt as in the paper's responses.
"""

import re
from dataclasses import replace

from benchmarks.study.beds.base import Sums, habit_lines


class Habits(Sums):
    train_size: int = 192

    depths = range(6, 7)
    slip_rate = 0.6

    def row(self, rng):
        while len(habit_lines((row := super().row(rng))["prompt"])) != 1:
            pass
        return row

    def lesson(self, rng):
        given, attempt = super().lesson(rng)
        return given, "".join(f"{line} w{rng.randrange(8)}\n" for line in attempt.splitlines())

    async def verify(self, problem, response):
        return await super().verify(problem, replace(response, text=re.sub(r" w\d\n", "\n", response.text)))
