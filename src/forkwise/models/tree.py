"""The prefix tree: token sequences packed so that each shared token appears once."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forkwise.trajectories import Indices, Tokens


class TreeMask(NamedTuple):
    """A compact attention mask for a tree: query q sees key k exactly when k <= queries[q] < ends[k]."""

    queries: Indices
    """Each query's index among the keys, in increasing order. The remaining keys come from the KV cache."""
    ends: Indices
    """For each key, the exclusive end of its subtree."""
    positions: Indices
    """Each key's position along its branch, for sliding windows."""


class PrefixTree:
    """A trie whose nodes are numbered depth first.

    A subtree is then a range, so node k is node q or one of its ancestors exactly when k <= q < ends[k].
    """

    tokens: Indices
    positions: Indices
    """Each node's depth: its position along its own branch."""
    ends: Indices
    paths: list[Indices]
    """For each sequence, the node of each of its tokens."""

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        max_nodes = sum(map(len, sequences))
        tokens, positions, ends = np.empty((3, max_nodes), dtype=np.int64)
        path = np.empty(0, dtype=np.int64)
        self.paths = [path] * len(sequences)
        size = 0
        previous: Tokens = ()
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            new = np.arange(size, size + len(sequence) - shared)
            tokens[new], positions[new] = sequence[shared:], range(shared, len(sequence))
            size += len(new)
            self.paths[index] = path = np.concatenate([path[:shared], new])
            ends[path] = size
            previous = sequence
        self.tokens, self.positions, self.ends = tokens[:size], positions[:size], ends[:size]

    def __len__(self) -> int:
        return len(self.tokens)

    def ancestors(self, nodes: Indices) -> Indices:
        """Returns the nodes together with all their ancestors, in increasing order. `nodes` must be sorted."""
        earlier = np.flatnonzero(self.ends[: nodes[-1] + 1] > nodes[0])
        return earlier[nodes[np.searchsorted(nodes, earlier)] < self.ends[earlier]]

    def mask(self, nodes: Indices | None = None) -> TreeMask:
        """Returns the mask for a forward pass over `nodes`, by default all. Its keys are `ancestors(nodes)`."""
        nodes = np.arange(len(self)) if nodes is None else nodes
        keys = self.ancestors(nodes)
        return TreeMask(keys.searchsorted(nodes), keys.searchsorted(self.ends[keys]), self.positions[keys])


def shared_length(first: Tokens, second: Tokens) -> int:
    """Returns the length of the longest common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


def count_nodes(sequences: Sequence[Tokens]) -> int:
    """Returns the number of nodes in the sequences' prefix tree, without building it."""
    pairs = itertools.pairwise([(), *sorted(sequences)])
    return sum(len(sequence) - shared_length(previous, sequence) for previous, sequence in pairs)
