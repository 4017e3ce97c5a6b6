"""A data set's reference solutions, as Samples. An episodic task's are first played in its environment."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forkwise.core import distributed, terminal
from forkwise.core.errors import UserError
from forkwise.core.pictures import FIRST_TOKEN
from forkwise.core.types import Floats, Mask, Message, Problem, Prompt, Sample, Tokens, as_messages
from forkwise.data.problem_sets import ProblemSet
from forkwise.methods.offline.settings import TrainOn
from forkwise.models.chat import ChatFormat, cut_after
from forkwise.models.tree import shared_length
from forkwise.rewards.grader import Grader
from forkwise.rollouts.episodes import EpisodeExplorer
from forkwise.samplers.policy import Policy
from forkwise.tasks.agents.task import EpisodicTask
from forkwise.tasks.base import Task
from forkwise.tasks.mixture import Mixture, by_task
from forkwise.training.memory.workload import GroupShape

logger = logging.getLogger(__name__)


def likelihood_sample(prompt_tokens: Tokens, tokens: Tokens, mask: Floats | Mask, weight: float = 1.0) -> Sample:
    """Returns a Sample for the likelihood loss.

    It has no sampler log-probabilities, so no importance weight applies.
    """
    return Sample(prompt_tokens, tokens, np.full(len(tokens), np.nan), np.full(len(tokens), weight), mask.astype(float))


@dataclass(frozen=True)
class Solutions(Sequence[list[Sample]]):
    """Tokenises each solution on access, because token ids take many times the memory of text."""

    problems: Sequence[Problem]
    shapes: list[GroupShape]
    chat: ChatFormat
    train_on: TrainOn

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, index: Any) -> Any:
        return _samples(self.problems[index], self.chat, self.train_on)


def check_solutions(data: ProblemSet) -> None:
    for problem in data.problems:
        if problem.completion and problem.completion[0]["role"] != "assistant":
            raise UserError(
                f"{problem.origin}: the messages in '{_column(data)}' start with neither the row's prompt nor a reply. "
                f"If they are whole conversations, set data.prompt_column={_column(data)}."
            )
    if not any(_trained_turns(_split(problem)[1]) for problem in data.problems):
        raise UserError(
            f"sft trains on reference solutions, and {data.name} has no text under '{_column(data)}'. Name the "
            "column with data.solution_column, or train on the model's own responses with --method gist."
        )


def are_played(data: ProblemSet, task: Task) -> bool:
    """Whether the solutions are played in an environment. Rows with several turns or a call are episodes already."""
    if isinstance(task, Mixture):
        for name, own in by_task(data.problems, task).items():
            if are_played(replace(data, problems=own), task.by_name[name]):
                raise UserError(f"sft plays the solutions of '{name}' in its environment. Give it a job of its own.")
    rests = (_split(problem)[1] for problem in data.problems)
    return isinstance(task, EpisodicTask) and not any(rest[1:] or "tool_calls" in rest[0] for rest in rests if rest)


def solutions_of(data: ProblemSet, chat: ChatFormat, train_on: TrainOn) -> Solutions:
    """Returns the solutions as Samples. Rows with none are skipped with a warning. A solution is never truncated."""
    kept: list[Problem] = []
    shapes, missing, overlong = [], [], []
    with terminal.progress(lambda: f"Measuring solutions: {len(kept):,} of {len(data.problems):,}"):
        for problem in data.problems:
            try:
                samples = _samples(problem, chat, train_on)
            except UserError as error:
                raise UserError(f"{problem.origin}: {error}") from error
            longest = max((len(each.prompt_tokens) + len(each.tokens) for each in samples), default=0)
            if not samples:
                missing.append(problem.origin)
            elif longest > chat.context:
                overlong.append(f"{problem.origin} has more tokens than the model's context of {chat.context:,}")
            else:
                prompt = min(len(each.prompt_tokens) for each in samples)
                shapes.append(GroupShape(prompt, longest - prompt, len(samples)))
                kept.append(problem)
    if missing:
        logger.warning("Skipped %d rows with no text under '%s', first %s.", len(missing), _column(data), missing[0])
    if overlong and (chat.settings.overlong == "error" or not kept):
        raise UserError(f"With its solution, {overlong[0]}. To leave such rows out, set prompt.overlong=skip.")
    if overlong:
        logger.warning("Skipped %d overlong solutions. With its solution, %s.", len(overlong), overlong[0])
    return Solutions(kept, shapes, chat, train_on)


def _column(data: ProblemSet) -> str:
    return data.columns.get("solution", "solution")


def _split(problem: Problem) -> tuple[Prompt, list[Message]]:
    """Returns the prompt that is never trained on, and the messages that follow it."""
    rest = list(problem.completion)
    if problem.solution and not rest:
        rest = [{"role": "assistant", "content": problem.solution}]
    if not problem.is_transcript:
        return problem.prompt, rest
    messages = as_messages(problem.prompt)
    roles = [message["role"] for message in messages]
    question = roles.index("user") if "user" in roles else 0  # A greeting before it has no prompt to follow.
    start = next((at for at in range(question + 1, len(roles)) if roles[at] == "assistant"), len(roles))
    return messages[:start], messages[start:] + rest


def _trained_turns(messages: Sequence[Message]) -> list[int]:
    """Returns which of the assistant's turns are trained on. OpenAI's format gives the others a `weight` of 0."""
    turns = [message for message in messages if message["role"] == "assistant"]
    return [index for index, turn in enumerate(turns) if turn.get("weight") != 0]


def _samples(problem: Problem, chat: ChatFormat, train_on: TrainOn) -> list[Sample]:
    prompt, rest = _split(problem)
    if not (trained := _trained_turns(rest)):
        return []
    if problem.is_plain_text:
        return [_whole(_text_tokens(rest[0]["content"], chat), start=1)]
    if train_on == "all":
        turns = chat.turns(prompt, rest)
        tokens = turns[-1][0] + turns[-1][1]
        return [_whole(tokens, start=1 if problem.is_transcript else shared_length(turns[0][0], tokens))]
    return _as_one_rollout(chat.turns(prompt, rest, only=trained[-1:] if train_on == "last" else trained))


def _text_tokens(text: str, chat: ChatFormat) -> Tokens:
    if (end := chat.tokenizer.eos_token_id) is None:
        raise UserError(f"{chat.tokenizer.name_or_path} declares no EOS token, so no text can teach it to stop.")
    raw = replace(chat, settings=chat.settings.model_copy(update={"raw": True}))
    tokens = raw.encode(cut_after(chat.context, text, chat))  # A text that is cut is still too long to be used.
    return tokens if tokens[-1] == end else (*tokens, end)


def _whole(tokens: Tokens, start: int) -> Sample:
    return likelihood_sample(tokens[:start], tokens[start:], np.array(tokens[start:]) < FIRST_TOKEN)


def _as_one_rollout(turns: Sequence[tuple[Tokens, Tokens]]) -> list[Sample]:
    """Starts a new sequence only where the template rewrites the earlier turns, as when it drops their reasoning."""
    sequences: list[tuple[Tokens, list[bool]]] = []
    for context, turn in turns:
        is_continued = sequences and context[: len(sequences[-1][0])] == sequences[-1][0]
        mask = sequences.pop()[1] if is_continued else []
        sequences.append((context + turn, mask + [False] * (len(context) - len(mask)) + [True] * len(turn)))
    samples, rollout_id = [], object()
    for tokens, mask in sequences:
        start = mask.index(True)
        sample = likelihood_sample(tokens[:start], tokens[start:], np.array(mask[start:]))
        samples.append(replace(sample, rollout_id=rollout_id))
    return samples


def demonstrations_of(
    problems: Sequence[Problem], policy: Policy, grader: Grader, *, keep_failures: bool
) -> list[list[Sample]]:
    """Returns a Sample for each solution that succeeds within the episode's limits, trained on its actions only."""

    async def play(problem: Problem) -> tuple[Sample, bool] | None:
        rollout = await EpisodeExplorer(problem, policy, grader, ()).demonstrate()
        if rollout is None:
            return None
        if grader.task.has_verifier():
            solved = (await grader.task.verify(problem, rollout.response)).correct
        else:
            solved = not rollout.response.truncated
        return likelihood_sample(rollout.prompt_tokens, rollout.tokens, rollout.written), solved

    played = distributed.map_over_ranks(play, problems)
    kept = [each for each in played if each]
    if not kept:
        raise UserError("sft trains on reference solutions, and none of the problems has one.")
    if len(kept) < len(played):
        logger.warning("Skipped %d of %d problems, which have no solution.", len(played) - len(kept), len(played))
    examples = [[sample] for sample, solved in kept if solved or keep_failures]
    limits = "within task.max_turns and sampling.max_tokens"
    if not examples:
        raise UserError(
            f"None of the {len(kept)} solutions succeeds {limits}. Raise those, or check the solutions. "
            "To imitate them all the same, set offline.prompts=all."
        )
    if failed := len(kept) - len(examples):
        logger.warning("Skipped %d of %d solutions, which don't succeed %s.", failed, len(kept), limits)
    return examples
