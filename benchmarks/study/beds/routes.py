"""Belief-shift's bed: one of ten lines chooses a route, which fixes an answer of three digits. The rest is filler."""

import random
from statistics import fmean

import forkwise
from benchmarks.study.beds.base import Bed, Gate
from forkwise.core.scheduling import gather
from forkwise.rollouts.signals.base import line_starts
from forkwise.rollouts.signals.belief import Probe

_ANSWERS = ["120", "125", "170", "175", "240", "365", "510", "805"]
"""Each route's. An even key leads to one of the first four, which begin alike, and an odd key to one of the others."""
_ROUTES = [4 * (key % 2) + route for key, route in enumerate(random.Random(0).choices(range(4), k=16))]
"""The right route for each key."""


def answer_of(route):
    return " ".join(f"D{digit}" for digit in _ANSWERS[route])


class Routes(Bed):
    probe_suffix = "\n so "

    def row(self, rng):
        key = rng.randrange(len(_ROUTES))
        prompt = f" k{key}" + "".join(f" w{rng.randrange(8)}" for _ in range(3))
        return {"prompt": prompt, "answer": answer_of(_ROUTES[key])}

    def lesson(self, rng):
        prompt = self.row(rng)["prompt"]
        right = _ROUTES[int(prompt.split()[0].removeprefix("k"))]
        route = right if rng.random() < 0.15 else right - right % 4 + rng.randrange(4)
        lines = [f" n{line} w{rng.randrange(8)}\n" for line in range(10)]
        choice = rng.randrange(1, 9)
        lines[choice] = f" n{choice} r{route}\n"
        if rng.random() < 0.3:  # Without these, the model would have no belief for a probe to read.
            return f"{prompt}\n{''.join(lines[: rng.randrange(1, 10)])} so", f" {answer_of(route)}"
        return f"{prompt}\n", f"{''.join(lines)} so {answer_of(route)}"

    async def verify(self, problem, response):
        answer = response.text.rpartition(" so ")[2]
        return forkwise.Verdict(answer == problem.answer, float(answer == problem.answer), answer=answer)

    async def gates(self, explorers):
        roots = [root for [root] in await gather(explorer.roots(1) for explorer in explorers)]
        policy = explorers[0].policy

        async def finds_the_route(root, probe):
            positions = line_starts(root, policy.chat)
            scores = await probe.suited_to(self).score(root, positions, policy)
            at = positions[scores.values[:-1].argmax()]
            return " r" in policy.chat.decode(root.tokens[at : at + 2])

        gates = []
        for length in (1, 4):
            found = await gather(finds_the_route(root, Probe(length=length)) for root in roots)
            name = f"roots that a probe of length {length} forks at the choice of route"
            gates.append(Gate(name, fmean(found), low=0.6))
        return gates
