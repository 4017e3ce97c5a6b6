"""The sampler whose responses come from vLLM servers, and its choice of a server for each request."""

import asyncio
import bisect
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch

from forkwise.core import distributed, metrics
from forkwise.core.errors import UserError
from forkwise.core.pictures import has_pictures
from forkwise.core.scheduling import gather, run
from forkwise.core.terminal import EVERY_RANK
from forkwise.core.types import Floats, Tokens
from forkwise.models.chat import ChatFormat
from forkwise.models.language_model import LanguageModel
from forkwise.models.settings import MemorySettings
from forkwise.samplers.base import Completion, GenerationRequest, ReadRequest, Sampler
from forkwise.samplers.embedded.sampler import EmbeddedSampler
from forkwise.samplers.measures import LogProbs, TopTokens
from forkwise.samplers.vllm.completions import Endpoint, exact_modes, prompt_logprobs
from forkwise.samplers.vllm.settings import VllmSettings
from forkwise.samplers.vllm.startup import Servers
from forkwise.samplers.vllm.weight_sync import WeightSync

T = TypeVar("T")
logger = logging.getLogger(__name__)

_NO_ROUTES = (
    "%s doesn't report which experts it chooses, so training can't replay them, and is less stable. "
    "Start it with --enable-return-routed-experts."
)


@dataclass
class _Route(Generic[T]):
    prompt: Tokens
    server: T
    age: int = 0
    """How many steps have ended since a request used it."""


class Router(Generic[T]):
    """Assigns new prompts round-robin. A request that extends a known prompt goes to the server that has it cached."""

    def __init__(self, servers: Sequence[T], first: int = 0) -> None:
        self._round_robin = itertools.islice(itertools.cycle(servers), first, None)
        self._routes: list[_Route[T]] = []
        """Sorted by prompt, and none is a prefix of another. So a sequence's match is the one sorted just before it."""

    def route(self, tokens: Tokens) -> T:
        routes = self._routes
        start = end = bisect.bisect(routes, tokens, key=lambda route: route.prompt)
        if start and _begins(tokens, routes[start - 1].prompt):
            routes[start - 1].age = 0
            return routes[start - 1].server
        while end < len(routes) and _begins(routes[end].prompt, tokens):
            end += 1
        server = routes[start].server if end > start else next(self._round_robin)
        routes[start:end] = [_Route(tokens, server)]
        return server

    def expire(self, max_age: int = 0) -> None:
        """Ends a step, and forgets the prompts that no request has used in the last `max_age` steps."""
        self._routes = [replace(route, age=route.age + 1) for route in self._routes if route.age < max_age]


def _begins(tokens: Tokens, prefix: Tokens) -> bool:
    return tokens[: len(prefix)] == prefix


class _InFlight:
    """The requests in flight on one event loop, since the servers last slept."""

    def __init__(self, sleepers: Sequence[Endpoint], limit: int) -> None:
        self.awake = asyncio.create_task(gather(each.server.wake() for each in sleepers))
        self.slots = asyncio.Semaphore(limit)
        self.open: Counter[Endpoint] = Counter()


class VllmSampler(Sampler):
    """Sends each request as it arrives. Measures that vLLM can't compute run on the model in this process."""

    def __init__(
        self, servers: Servers, settings: VllmSettings, model: LanguageModel, chat: ChatFormat, memory: MemorySettings
    ) -> None:
        self._servers, self._settings, self._chat = servers, settings, chat
        self._local = EmbeddedSampler(model, chat, memory)
        replicas = [replica for each in servers.endpoints for replica in each.replicas()]
        self._router = Router(replicas, first=distributed.rank())
        self._routers, self._has_tried_pictures = model.routers, False
        for each in servers.endpoints:
            if self._routers and not each.info.reports_routes:
                logger.warning(_NO_ROUTES, each.server)
        self._in_flight: _InFlight | None = None
        self._weight_sync = WeightSync(servers, settings, model, chat)
        try:
            self._weight_sync.start()
        except BaseException:
            self.close()
            raise

    async def generate(self, request: GenerationRequest) -> Completion:
        prefix, sampling, version = request.prefix, request.sampling, self.version
        if not self._has_tried_pictures and has_pictures(prefix):
            # The learner will need the model's trial of pictures, and that needs the whole model in this process.
            await self._local.read(ReadRequest(prefix, len(prefix) - 1, LogProbs()))
            self._has_tried_pictures = True
        endpoint = self._router.route(prefix[: len(prefix) - request.inherited])
        async with self._request_slot(endpoint) as name:
            completion = await endpoint.generate(name, request, self._chat, self._routers)
        completion = replace(completion, versions=(version,) * len(completion.tokens))
        if endpoint.info.logprobs_mode in exact_modes(sampling):
            return completion
        if not request.scored:
            return replace(completion, logprobs=np.full(len(completion.tokens), np.nan))
        rescoring = ReadRequest(prefix + completion.tokens, len(prefix), LogProbs(sampling.scoring_temperature))
        return replace(completion, logprobs=await self.read(rescoring))

    async def read(self, request: ReadRequest) -> Floats:
        tokens, start, measure = request.tokens, request.start, request.measure
        if not all(each.can_read(request) for each in self._servers.endpoints):
            return await self._local.read(request)
        endpoint = self._router.route(tokens[:start])
        if isinstance(measure, TopTokens):
            rows = (self._top_tokens(endpoint, tokens[:at], measure.k) for at in range(start, len(tokens)))
            return np.stack(await gather(rows))
        async with self._request_slot(endpoint) as name:
            return await prompt_logprobs(endpoint.server, name, tokens, start)

    def refresh(self) -> None:
        self._release_local()
        self._router.expire(self._settings.max_staleness)
        with metrics.timed("seconds/weights"):
            self._weight_sync.deliver()

    def release(self) -> None:
        self._release_local()
        if self._servers.shares_gpu:
            self._in_flight = None
            try:
                run(gather(each.server.sleep() for each in self._servers.owned))
            except UserError as error:  # Let the update finish. The next delivery will end the run.
                logger.warning("%s", error, extra=EVERY_RANK)
            distributed.barrier()  # No rank may use the memory, or wake a server, before it sleeps.

    def close(self) -> None:
        self._local.close()
        self._weight_sync.close()

    def _release_local(self) -> None:
        self._local.release()
        if self._servers.shares_gpu:
            torch.cuda.empty_cache()  # The server needs the memory that torch has cached.
            distributed.barrier()

    async def _top_tokens(self, endpoint: Endpoint, prefix: Tokens, k: int) -> Floats:
        async with self._request_slot(endpoint) as name:
            return await endpoint.top_tokens(name, prefix, k)

    @contextlib.asynccontextmanager
    async def _request_slot(self, endpoint: Endpoint) -> AsyncIterator[str]:
        """Waits for the servers to wake and for a free request slot. Yields the model's name on that server."""
        if self._in_flight is None or self._in_flight.awake.get_loop() is not asyncio.get_running_loop():
            sleepers = self._servers.endpoints if self._servers.shares_gpu else ()
            self._in_flight = _InFlight(sleepers, self._settings.max_requests)
        in_flight = self._in_flight
        await asyncio.shield(in_flight.awake)
        in_flight.open[endpoint] += 1
        try:
            async with in_flight.slots:
                yield self._weight_sync.name_on(endpoint)
        finally:
            in_flight.open[endpoint] -= 1
        # A restarted server would have other weights. One check after the last open request covers them all.
        if not in_flight.open[endpoint]:
            await self._weight_sync.check_job(endpoint.server)
