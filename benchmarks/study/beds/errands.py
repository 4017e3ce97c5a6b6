"""HDL's bed: an errand of six turns. The tool that is taken in the second or third decides whether a lock opens."""

import random
from statistics import fmean

import forkwise
from benchmarks.study.beds.base import Bed, Gate
from forkwise.core.scheduling import gather
from forkwise.rollouts.signals import hindsight
from forkwise.tasks.agents.task import EpisodicTask

TURNS = 6
_TOOLS = random.Random(0).choices(range(4), k=16)
"""The tool that opens each lock."""


def shelf_turn(prompt):
    return 1 + int(prompt.split()[0].removeprefix("lock")) % 2


def observation_before(turn, prompt):
    return " shelf" if turn == shelf_turn(prompt) else " room"


def feedback(tool, opened):
    return f"The lock {'took' if opened else 'needed'} {tool}"


class Errand(forkwise.Environment):
    """Only the last step says whether the tool was the right one."""

    async def reset(self, problem):
        self.problem, self.actions = problem, []

    async def step(self, action):
        self.actions.append(action.strip())
        prompt, tool = self.problem.question, self.problem.answer
        if len(self.actions) < TURNS:
            return forkwise.Step(observation_before(len(self.actions), prompt))
        opened = self.actions[shelf_turn(prompt)] == f"take {tool}"
        return forkwise.Step(reward=float(opened), done=True, feedback=feedback(tool, opened))

    async def snapshot(self):
        return self.actions

    async def restore(self, snapshot):
        self.actions = snapshot

    async def close(self):
        """It is `async`, like the others, so that no call needs a thread."""


class Errands(Bed, EpisodicTask):
    chat_template = (
        "{% for message in messages %}{{ message.content }}{{ '<end>' if message.role == 'assistant' else '\\n' }}"
        "{% endfor %}"
    )

    def new_environment(self):
        return Errand()

    def row(self, rng):
        lock = rng.randrange(len(_TOOLS))
        prompt = f" lock{lock}" + "".join(f" w{rng.randrange(8)}" for _ in range(3))
        return {"prompt": prompt, "answer": f"T{_TOOLS[lock]}"}

    def lesson(self, rng):
        row, kind = self.row(rng), rng.random()
        prompt, right = row["prompt"], row["answer"]

        def play(knows):
            tool = right if rng.random() < knows else f"T{rng.randrange(4)}"
            actions = [f" go w{rng.randrange(8)}" for _ in range(TURNS)]
            actions[shelf_turn(prompt)] = f" take {tool}"
            later = (f"<end>{observation_before(turn, prompt)}\n{actions[turn]}" for turn in range(1, TURNS))
            return actions[0] + "".join(later), tool == right

        attempt, opened = play(knows=0.15)
        said, reflection = feedback(right, opened), f" {'SUCCESS' if opened else 'FAILURE'}\nSUMMARY: Take {right}"
        if kind < 0.1:
            request = hindsight.review_request(hindsight.INSTRUCTION, prompt, attempt.replace("<end>", ""), said)
            return f"{request}\n{hindsight.OPENING}", reflection
        if kind < 0.4:
            return f"{prompt}\n\n{said}\n{hindsight.OPENING}{reflection}\n", play(knows=0.9)[0]
        return f"{prompt}\n", attempt

    async def gates(self, explorers):
        async def forks_at_the_tool(explorer):
            [root] = await explorer.roots(1)
            positions = explorer.forkable(root)
            scores = await hindsight.Hindsight().score(root, positions, explorer.policy)
            return explorer.policy.chat.decode([root.tokens[positions[scores.values.argmax()]]]).startswith(" T")

        found = await gather(map(forks_at_the_tool, explorers))
        return [Gate("roots whose top fork is at the choice of tool", fmean(found), low=0.6)]
