"""The decoding loop. Responses share a row for as long as they agree, and leave the batch when they end."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forkwise import metrics
from forkwise.errors import UserError
from forkwise.models.chat import ChatFormat
from forkwise.samplers.base import Completion, Generation
from forkwise.samplers.drawing import draw
from forkwise.samplers.rows import Rows


class _Stream:
    """A response as it is being written."""

    def __init__(self, request: Generation) -> None:
        self.request = request
        self.distribution = request.sampling.temperature, request.sampling.top_p, request.sampling.top_k
        self.random = np.random.default_rng(request.seed)
        self.tokens = list(request.prefix)
        self.logprobs: list[float] = []
        self.ended = False

    @property
    def running(self) -> bool:
        return not self.ended and len(self.logprobs) < self.request.sampling.max_tokens

    def append(self, token: int, logprob: float, chat: ChatFormat) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.ended = token in chat.end_tokens or self._completes_stop_string(chat)

    def completion(self) -> Completion:
        return Completion(tuple(self.tokens[len(self.request.prefix) :]), np.array(self.logprobs), not self.ended)

    def _completes_stop_string(self, chat: ChatFormat) -> bool:
        if not (stops := self.request.sampling.stop):
            return False
        reach = min(max(len(stop.encode()) for stop in stops) + 1, len(self.logprobs) + self.request.inherited)
        before, after = (chat.tokenizer.decode(tail) for tail in (self.tokens[-reach:-1], self.tokens[-reach:]))
        return any(after.count(stop) > before.count(stop) for stop in stops)


def decode(requests: Sequence[Generation], rows: Rows, chat: ChatFormat) -> list[Completion]:
    """Completes all requests. The result doesn't depend on their order."""
    streams = [_Stream(request) for request in requests]
    waiting = deque(sorted(streams, key=lambda stream: (_row_key(stream), stream.request.seed)))
    batch: list[list[_Stream]] = []
    while waiting or batch:
        if count := min(len(waiting), rows.room(running=sum(map(len, batch)))):
            starting = [waiting.popleft() for _ in range(count)]
            new_rows = [list(row) for _, row in itertools.groupby(starting, _row_key)]
            rows.add([row[0].request.prefix for row in new_rows])
            batch += new_rows
        metrics.count("tokens_decoded", len(batch))
        _append_tokens(batch, rows.step([row[0].tokens[-1] for row in batch]), chat)
        batch = _regroup(batch, rows)
    return [stream.completion() for stream in streams]


def _row_key(stream: _Stream) -> tuple[object, ...]:
    return stream.request.prefix, stream.distribution


def _append_tokens(batch: list[list[_Stream]], logits: Tensor, chat: ChatFormat) -> None:
    alike = defaultdict(list)
    for index, row in enumerate(batch):
        alike[row[0].distribution].append(index)
    for distribution, indices in alike.items():
        streams = [stream for index in indices for stream in batch[index]]
        rows = np.repeat(np.arange(len(indices)), [len(batch[index]) for index in indices])
        uniforms = np.stack([stream.random.random(2, dtype=np.float32) for stream in streams])
        tokens, logprobs = draw(
            logits if len(alike) == 1 else logits[indices],
            torch.as_tensor(rows, device=logits.device),
            torch.as_tensor(uniforms, device=logits.device),
            *distribution,
        )
        if logprobs.isnan().any():
            raise UserError("The model's logits are not finite. If it was being trained, lower optim.lr.")
        for stream, token, logprob in zip(streams, tokens.tolist(), logprobs.tolist(), strict=True):
            stream.append(token, logprob, chat)


def _regroup(batch: list[list[_Stream]], rows: Rows) -> list[list[_Stream]]:
    """Drops the responses that ended and splits the rows that disagree, moving as few rows as it can."""
    branches: defaultdict[tuple[int, int], list[_Stream]] = defaultdict(list)
    for index, row in enumerate(batch):
        if finished := [stream for stream in row if not stream.running]:
            rows.remember(index, tuple(finished[0].tokens[:-1]))
        for stream in row:
            if stream.running:
                branches[index, stream.tokens[-1]].append(stream)
    staying = {source: (source, token) for source, token in branches if source < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    order = [staying.get(index) or next(moving) for index in range(len(branches))]
    rows.rearrange([source for source, _ in order])
    return [branches[branch] for branch in order]
