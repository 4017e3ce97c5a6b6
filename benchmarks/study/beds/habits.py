"""GIST's bed: six sums, on one of which the model usually slips. Only when hot is it often right."""

from benchmarks.study.beds.base import Sums, habit_lines


class Habits(Sums):
    depths = range(6, 7)
    slip_rate = 0.6

    def row(self, rng):
        while len(habit_lines((row := super().row(rng))["prompt"])) != 1:
            pass
        return row

    async def gates(self, explorers):
        """This bed's gates are measured on its pool."""
        return []
