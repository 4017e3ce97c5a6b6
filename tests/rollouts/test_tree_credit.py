import math
from dataclasses import replace

import numpy as np
import pytest

from forkwise import Response
from forkwise.rollouts.credit import TreeCredit
from tests.plain import chat, group, rollout


def forked(*rewards, at=2):
    root = rollout(rewards[0])
    return [root, *(rollout(reward, parent=root, fork=at) for reward in rewards[1:])]


def advantages(members):
    return [sample.advantages for sample in TreeCredit().assign([group(*members)])[0]]


def test_advantages_match_a_worked_example():
    members = forked(1, 1, 0) + forked(0, 0, 0)
    prefixes, suffixes = [0.3849] * 3 + [-0.3849] * 3, [1, 1, -1] + [-1 / 3] * 3
    expected = [[prefix, prefix, suffix, suffix] for prefix, suffix in zip(prefixes, suffixes, strict=True)]
    np.testing.assert_allclose(advantages(members), expected, atol=1e-4)
    assert all(sample.weights.all() for sample in TreeCredit().assign([group(*members)])[0])


def test_segments_run_between_a_roots_forks():
    root = rollout(1)
    members = [root, rollout(0, parent=root, fork=1), rollout(1, parent=root, fork=3), rollout(0)]
    first, middle = (1 / 6 + 1 / 6) / math.sqrt(3), (1 / 2 + 1 / 3) / math.sqrt(2)
    late = [first, middle, middle, 1 / 2]
    np.testing.assert_allclose(advantages(members), [late, [first] + [-1 / 2 - 2 / 3] * 3, late, [-1] * 4])


def test_a_subdivided_segment_gives_each_line_its_share_by_length(tokenizer):
    [x], [newline] = tokenizer.encode("x"), tokenizer.encode("\n")

    def with_lines(member, *lengths):
        tokens = tuple(token for length in lengths for token in (*[x] * (length - 1), newline))
        return replace(member, response=Response("", tokens))

    root = with_lines(rollout(1, length=10), 2, 3, 5)
    fork = with_lines(rollout(0, length=12, parent=root, fork=5), 2, 3, 2, 2, 3)
    fork.written[7:9] = False  # An observation.
    members = [root, fork, with_lines(rollout(0), 4)]
    samples = TreeCredit(subdivide=True).with_chat(chat(tokenizer)).assign([group(*members)])[0]
    prefix = [2 / 5] * 2 + [3 / 5] * 3
    shares = [prefix + [1] * 5, prefix + [2 / 5] * 4 + [3 / 5] * 3, [1] * 4]
    for sample, whole, share in zip(samples, advantages(members), shares, strict=True):
        assert whole.all()
        np.testing.assert_allclose(sample.advantages, whole * share)


def test_equal_rewards_and_a_group_of_one_give_exactly_zero():
    assert not np.any(advantages(forked(0.35, 0.35, 0.35) + forked(0.35, 0.35, 0.35, at=1)))
    assert not np.any(advantages(forked(1)))


def test_an_ungraded_leaf_counts_nowhere_even_if_it_is_the_root():
    with_ungraded = forked(None, 1, 0) + forked(0, 0, None)
    samples = TreeCredit().assign([group(*with_ungraded)])[0]
    assert [sample.weights.any() for sample in samples] == [False, True, True, True, True, False]
    np.testing.assert_allclose(advantages(with_ungraded)[1:5], advantages(forked(1, 0) + forked(0, 0)))


def test_observations_are_not_trained():
    [[sample, _]] = TreeCredit().assign([group(rollout(1, written=np.array([1, 0, 0, 1], bool)), 0)])
    assert sample.weights.tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_random_trees_match_a_token_by_token_count(seed):
    rng, authors = np.random.default_rng(seed), {}
    for index in range(10):
        parent = rng.choice([None, *authors])
        fork = rng.integers(1, len(parent.tokens)) if parent else 0
        member = rollout(rng.random(), fork + rng.integers(2, 6), parent=parent, fork=fork)
        authors[member] = authors.get(parent, [])[:fork] + [index] * (len(member.tokens) - fork)

    def value(leaves):
        return np.mean([leaf.verdict.reward for leaf in leaves])

    for member, found in zip(authors, advantages(list(authors)), strict=True):
        above = here = None
        for position, author in enumerate(authors[member]):
            leaves = [other for other, own in authors.items() if own[position : position + 1] == [author]]
            if leaves != here:
                above, here = here or authors, leaves
            expected = (2 * value(leaves) - value(authors) - value(above)) / math.sqrt(len(leaves))
            assert found[position] == pytest.approx(expected)
