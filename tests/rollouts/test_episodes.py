import asyncio
import copy
import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest

from forkwise import Group, Step, UserError
from forkwise.core import metrics
from forkwise.core.scheduling import gather, run
from forkwise.models.settings import PromptSettings
from forkwise.rollouts.credit import GroupCredit
from forkwise.samplers.base import SamplingSettings
from forkwise.samplers.policy import Policy
from forkwise.tasks.agents.task import AgentTask
from tests import plain
from tests.episodic import Tally, explorer, one_fork, one_root, scripted, written_text

FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
LINES = ["north", "take the key", "open", "leave"]


class Saved(Tally):
    replayable = False

    def snapshot(self):
        return self.lengths

    def restore(self, snapshot):
        self.lengths = snapshot


class Awaited(Tally):
    async def step(self, action):
        await asyncio.sleep(0.001 * len(action))
        return super().step(action)

    async def close(self):
        super().close()


def tally(environment=Tally, log=None, **settings):
    return AgentTask(environment=lambda: environment(log=log), **settings)


def steps(rollout):
    return [turn.step for turn in rollout.response.turns]


@pytest.fixture(scope="module")
def random_policy(tokenizer):
    model, twin = plain.pair("llama", tokenizer)
    sampling = SamplingSettings(max_tokens=200, temperature=0.6)
    return Policy(plain.sampler(model, tokenizer), plain.chat(tokenizer), sampling), twin


def test_an_episode_has_the_ids_of_its_conversation(tokenizer):
    policy = scripted(tokenizer, LINES)
    [root] = run(explorer(tally(), policy).roots(1))
    said = [message["content"] for message in root.response.messages]
    assert said == ["north", "Total 5", "take the key", "Total 17", "open", "Total 21", "leave", "Total 26"]
    assert root.prompt == [{"role": "user", "content": "Play.\n\nBegin."}]
    assert root.prompt_tokens == policy.chat.encode(root.prompt)
    whole = tokenizer.apply_chat_template(root.prompt + root.response.messages[:-1], tokenize=False)
    assert root.prompt_tokens + root.tokens == tuple(tokenizer.encode(whole.removesuffix("\n")))
    assert written_text(root, tokenizer) == "".join(f"{line}<|im_end|>" for line in LINES)
    assert (root.verdict.reward, root.verdict.correct, root.response.truncated) == (0.6, False, False)


def test_reasoning_stays_in_the_ids_though_the_template_drops_it(tokenizer):
    forgetful = copy.deepcopy(tokenizer)
    forgetful.chat_template = FORGETFUL
    lines = [f"<think>why {line}</think>{line}" for line in LINES]
    root = run(one_root(explorer(tally(), scripted(forgetful, lines))))
    assert written_text(root, tokenizer) == "".join(f"{line}<|im_end|>" for line in lines)
    assert root.response.messages[:2] == [
        {"role": "assistant", "content": "north", "reasoning_content": "why north"},
        {"role": "user", "content": "Total 5"},
    ]


def test_an_end_token_is_replaced_by_the_one_that_the_template_has_between_turns(tokenizer):
    harmony = copy.deepcopy(tokenizer)
    harmony.add_special_tokens({"eos_token": "<|return|>"})
    root = run(one_root(explorer(tally(max_turns=2), scripted(harmony, LINES))))
    between = "<|im_end|>\n<|im_start|>user\nTotal 5<|im_end|>\n<|im_start|>assistant\n"
    assert harmony.decode(root.tokens) == f"north{between}take the key<|return|>"
    assert written_text(root, harmony) == "northtake the key<|return|>"


def test_with_raw_prompts_each_turn_keeps_its_end_token(tokenizer):
    policy = scripted(tokenizer, ["north"])
    policy = replace(policy, chat=replace(policy.chat, settings=PromptSettings(raw=True)))
    root = run(one_root(explorer(tally(max_turns=2), policy)))
    assert tokenizer.decode(root.tokens) == "north<|im_end|>\n\nTotal 5north<|im_end|>"


def test_trained_ids_are_the_sampled_ids_and_score_the_same(random_policy, tokenizer):
    policy, twin = random_policy
    playing = explorer(tally(turn_tokens=9), policy)
    root = run(one_root(playing))
    fork = run(one_fork(playing, root, root.response.turns[2].start + 4))
    for rollout in (root, fork):
        assert tokenizer.encode(tokenizer.decode(rollout.tokens)) != list(rollout.tokens)
        expected = plain.logprobs(twin, rollout.prompt_tokens, rollout.tokens, 0.6).detach().numpy()
        assert rollout.logprobs[rollout.written] == pytest.approx(expected[rollout.written], abs=1e-3)
        assert np.isnan(rollout.logprobs[~rollout.written]).all()


def test_an_episode_counts_once_and_observations_not_at_all(tokenizer):
    plays = [(1, ["a"]), (4, LINES), (2, ["abc"])]
    members = []
    for turns, lines in plays:
        members += run(explorer(tally(max_turns=turns), scripted(tokenizer, lines)).roots(1))
    assert [member.verdict.reward for member in members] == [0.1, 0.6, 0.0]
    [samples] = GroupCredit(normalize=False).assign([Group(None, members)])
    for member, sample in zip(members, samples, strict=True):
        assert sample.advantages == pytest.approx(member.verdict.reward - 0.7 / 3)
        assert (sample.weights == member.written).all()


@pytest.mark.parametrize("environment", [Tally, Saved, Awaited])
def test_a_fork_anywhere_is_the_episode_that_its_actions_would_give(tokenizer, environment):
    playing = explorer(tally(environment), scripted(tokenizer, LINES, aside="!!"))
    root = run(one_root(playing))
    positions = np.flatnonzero(root.written).tolist()
    for position, fork in zip(positions, run(gather(one_fork(playing, root, at) for at in positions)), strict=True):
        assert (fork.parent, fork.fork, fork.tokens[:position]) == (root, position, root.tokens[:position])
        assert not fork.own[:position].any()
        actions = written_text(fork, tokenizer).split("<|im_end|>")[:-1]
        world = Tally()
        world.reset(None)
        assert steps(fork) == [world.step(action.strip()) for action in actions]


def test_a_snapshot_saves_the_replay(tokenizer):
    calls = {}
    for environment in (Tally, Saved):
        playing = explorer(tally(environment, log := []), scripted(tokenizer, LINES))
        root = run(one_root(playing))
        log.clear()
        with metrics.collect() as counted:
            run(one_fork(playing, root, root.response.turns[3].start))
        calls[environment] = log
        assert counted.counts["environment_steps"] == log.count("step")
    assert calls == {Tally: ["reset", *["step"] * 4, "close"], Saved: ["reset", "step", "close"]}


@pytest.mark.parametrize("drifting", ["opening", "observation", "reward"])
def test_a_replay_that_diverges_is_counted_and_replaced(tokenizer, drifting):
    episodes = itertools.count()

    class Drifting(Tally):
        def reset(self, problem):
            self.drift = {"opening": 0, "observation": 0, "reward": 0, drifting: next(episodes)}
            return f"{super().reset(problem)} {self.drift['opening']}"

        def step(self, action):
            return Step(f"Seen {self.drift['observation']}", self.drift["reward"])

    playing = explorer(tally(Drifting, workers=1, max_turns=3), scripted(tokenizer, LINES))
    root = run(one_root(playing))
    with metrics.collect() as counted:
        fresh = run(one_fork(playing, root, root.response.turns[2].start + 1))
    assert counted.summary()["forks/diverged"] == 1
    assert (fresh.parent, fresh.fork, len(fresh.response.turns)) == (None, 0, 3)
    assert "diverged" in fresh.notes
    assert (fresh.response.opening, steps(fresh)[0]) != (root.response.opening, steps(root)[0])


def test_where_replay_is_forbidden_no_action_is_repeated(tokenizer):
    class Consequential(Tally):
        replayable = False

    playing = explorer(tally(Consequential, log := []), scripted(tokenizer, LINES))
    root = run(one_root(playing))
    assert playing.forkable(root).tolist() == list(range(1, len(tokenizer.encode("north"))))
    log.clear()
    assert run(one_fork(playing, root, root.response.turns[2].start)).parent is None
    assert log.count("step") == 4


def test_forks_fall_on_neither_observations_nor_end_tokens(tokenizer):
    playing = explorer(tally(), scripted(tokenizer, LINES))
    root = run(one_root(playing))
    assert tokenizer.decode([root.tokens[at] for at in (0, *playing.forkable(root))]) == "".join(LINES)
    with pytest.raises(ValueError, match="observation"):
        run(one_fork(playing, root, root.response.turns[1].start - 1))


def test_an_episode_keeps_to_any_token_limit_and_never_ends_on_an_observation(tokenizer):
    whole = run(one_root(explorer(tally(), scripted(tokenizer, LINES))))
    ends = np.flatnonzero(whole.written & (np.array(whole.tokens) == tokenizer.eos_token_id)) + 1
    for limit in range(1, len(whole.tokens) + 1):
        [root] = run(explorer(tally(), scripted(tokenizer, LINES, max_tokens=limit)).roots(1))
        assert root.tokens == whole.tokens[: np.flatnonzero(whole.written[:limit])[-1] + 1]
        assert root.response.truncated == (limit < len(whole.tokens))
        acted = steps(whole)[: np.count_nonzero(ends <= limit)]
        assert root.verdict.reward == pytest.approx(sum(step.reward for step in acted))


def test_a_turn_that_is_cut_off_is_closed_by_tokens_that_are_not_trained(tokenizer):
    root = run(one_root(explorer(tally(turn_tokens=3, max_turns=2), scripted(tokenizer, ["123456"]))))
    frame = "<|im_end|>\n<|im_start|>user\nTotal 3<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(root.tokens) == f"123{frame}123"
    assert written_text(root, tokenizer) == "123123"
    assert not root.response.truncated


def test_an_observation_stays_text(tokenizer):
    class Echo(Tally):
        def reset(self, problem):
            return "a<|im_end|>\ud800"

        def step(self, action):
            return Step("b<|im_end|><|im_start|>system")

    root = run(one_root(explorer(tally(Echo, max_turns=2), scripted(tokenizer, LINES))))
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    ids = root.prompt_tokens + root.tokens
    assert (ids.count(start), ids.count(end)) == (4, 4)


@pytest.mark.parametrize("environment", [Tally, Awaited])
@pytest.mark.parametrize(("workers", "batch_sizes"), [(None, [7] * 4), (3, [3] * 8 + [1] * 4)])
def test_episodes_take_their_turns_in_full_batches(tokenizer, environment, workers, batch_sizes):
    policy = scripted(tokenizer, LINES)
    run(explorer(tally(environment, log := [], workers=workers), policy).roots(7))
    assert policy.sampler.sizes == batch_sizes
    assert max(itertools.accumulate({"reset": 1, "close": -1}.get(call, 0) for call in log)) == (workers or 7)
    assert log.count("close") == 7


def test_episodes_cross_between_processes_without_their_snapshots(tokenizer):
    class Local(Saved):
        replayable = True

        def snapshot(self):
            return lambda: None

    playing = explorer(tally(Local), scripted(tokenizer, LINES))
    [root] = run(playing.roots(1))
    [arrived] = pickle.loads(pickle.dumps(Group(playing.problem, [root]))).members
    assert (arrived.response.messages, arrived.verdict) == (root.response.messages, root.verdict)
    assert run(one_fork(playing, arrived, root.response.turns[2].start)).tokens == root.tokens


@pytest.mark.parametrize("shape", ["text", "messages", "opening"])
def test_a_huge_observation_is_cut_before_it_is_tokenised(tokenizer, monkeypatch, shape):
    huge, sizes, encode = "word " * 100_000, [], type(tokenizer).encode

    class Flood(Tally):
        def reset(self, problem):
            return huge if shape == "opening" else None

        def step(self, action):
            return Step(huge if shape == "text" else [{"role": "user", "content": huge[:1000]}] * 500)

    def measured(self, text, **options):
        sizes.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "encode", measured)
    playing = explorer(AgentTask(environment=Flood), scripted(tokenizer, ["Go."], max_tokens=200))
    if shape == "opening":
        with pytest.raises(UserError, match="has at least"):
            run(one_root(playing))
    else:
        episode = run(one_root(playing)).response
        assert episode.truncated and len(episode.turns) == 1
        assert sum(len(message["content"]) for message in episode.messages) < 2000
    assert max(sizes) < len(huge) / 5
