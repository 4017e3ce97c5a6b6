"""Environments as a user of verifiers writes them."""

import datasets
import verifiers as vf

ROWS = [{"question": "What is 1 + 2?", "answer": "3"}, {"question": "What is 0 + 3?", "answer": "3"}]


def data():
    return datasets.Dataset.from_list(ROWS)


def load_environment(weight=0.25):
    parser = vf.XMLParser(["think", "answer"])

    def right(completion, answer, parser):
        return parser.parse_answer(completion) == answer

    rubric = vf.Rubric(funcs=[right, parser.get_format_reward_func()], weights=[1, weight], parser=parser)
    held_out = datasets.Dataset.from_list([{"question": "What is 2 + 1?", "answer": "3"}])
    return vf.SingleTurnEnv(
        dataset=data(), eval_dataset=held_out, system_prompt="Use tags.", parser=parser, rubric=rubric
    )


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def with_tools():
    def used(completion, answer):
        return any(each["role"] == "tool" and each["content"] == answer for each in completion)

    return vf.ToolEnv(dataset=data(), tools=[add], rubric=vf.Rubric(funcs=[used]), max_turns=3)


class Guessing(vf.MultiTurnEnv):
    def __init__(self):
        super().__init__(dataset=data(), rubric=vf.Rubric(funcs=[self.score]), max_turns=4)
        self.open = 0

    def score(self, state):
        return state["won"] / len(state["trajectory"])

    async def setup_state(self, state):
        self.open += 1
        state["won"], state["prompt"] = False, [*state["prompt"], vf.UserMessage(content="Guess.")]

    async def env_response(self, messages, state, **kwargs):
        if (guess := messages[-1]["content"]) == "crash":
            raise vf.SandboxError("it is down")
        if guess == state["answer"]:
            state["won"], state["final_env_response"] = True, [vf.UserMessage(content="Yes.")]
        return [vf.UserMessage(content=f"Not {guess}.")]

    @vf.cleanup
    async def leave(self, state):
        self.open -= 1


class Forgetting(Guessing):
    async def get_prompt_messages(self, state):
        return state["prompt"]


def both():
    return vf.EnvGroup([with_tools(), load_environment()], env_names=["tools", "tags"])


def ranked():
    return vf.SingleTurnEnv(dataset=data(), rubric=vf.Rubric(funcs=[lambda completions: [0] * len(completions)]))
