"""Delivers the model's weights to the vLLM servers, and makes sure that they have arrived."""

import contextlib
import hashlib
import itertools
import logging
import re
import shutil
import tempfile
import uuid
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash

from forkwise.core import distributed, terminal
from forkwise.core.errors import UserError
from forkwise.core.scheduling import gather, run
from forkwise.core.types import Floats
from forkwise.models.chat import ChatFormat
from forkwise.models.language_model import LanguageModel
from forkwise.samplers.vllm.client import Checksums, Models, Server, WeightInfo
from forkwise.samplers.vllm.completions import CHECK_TEXT, Endpoint, prompt_logprobs
from forkwise.samplers.vllm.settings import VllmSettings
from forkwise.samplers.vllm.startup import Servers
from forkwise.samplers.vllm.transports import (
    MEMORY_TRANSPORTS,
    Chunk,
    DiskTransport,
    Transport,
    check_servable,
    loading,
    served_weights,
    writing,
)

logger = logging.getLogger(__name__)

_VERSION_PREFIX = "forkwise-"
"""The start of every version that forkwise gives to weights."""
_MAX_LOGPROB_GAP = 0.3
"""A server whose log-probabilities are further off, in nats per token, runs another model. Rounding stays far below."""
_TRANSPORT_ERRORS = (UserError, OSError, RuntimeError, AssertionError)
"""torch raises the last two for CUDA."""
_EMPTY_DIGEST = hashlib.sha256().hexdigest()
"""On a CPU, vLLM repacks each linear layer, and leaves an empty tensor in its place."""


class WeightSync:
    """Every rank makes the same calls. Each sends the weights to the servers that it owns, which may be none."""

    def __init__(self, servers: Servers, settings: VllmSettings, model: LanguageModel, chat: ChatFormat) -> None:
        check_servable(model)
        self._servers, self._settings, self._model = servers, settings, model
        self._receivers = [each.server for each in servers.owned]
        self._job = distributed.on_rank_zero(lambda: _VERSION_PREFIX + uuid.uuid4().hex[:12])
        self._versions = (f"{self._job}-{number}" for number in itertools.count())
        shared = distributed.on_every_rank(lambda: _shared_folder(settings))[distributed.rank()]
        self._folder = shared / f"{self._job}-rank{distributed.rank()}"
        self._transport: Transport = DiskTransport(self._receivers, self._folder / "model")
        self._digests: _DigestCheck | None = None
        self._has_adapter = model.network is not model.base
        self._adapters: list[str] = []
        """The versions of the adapter that the servers hold, oldest first."""
        self._check_tokens = chat.tokenize(CHECK_TEXT)[: min(each.info.context for each in servers.endpoints) - 1]

    def start(self) -> None:
        """Chooses a transport, and makes the first delivery."""
        with self._model.network.disable_adapter() if self._has_adapter else contextlib.nullcontext():
            expected = self._expected_logprobs()
        version, disk = next(self._versions), self._transport

        def first_try() -> bool:
            """Returns whether this rank must try again, through the disk."""
            if self._receivers:
                self._transport = self._memory_transport() or disk
            try:
                self._try_transport(version, expected, sends=bool(self._receivers))
            except _TRANSPORT_ERRORS as error:
                if self._transport is disk:
                    raise
                _warn_of_the_disk(self._transport, error)
                self._transport.close()
                self._transport = disk
                self._recover()
                return True
            return False

        if any(retries := distributed.on_every_rank(first_try)):
            distributed.on_every_rank(lambda: self._try_transport(version, expected, sends=retries[distributed.rank()]))
        if self._receivers:
            terminal.say(f"Weights reach vLLM through {self._transport.name}.")
        if not self._settings.check_digests:
            self._digests = None
        if self._has_adapter:
            self._try_adapter()
            self.deliver()

    def deliver(self) -> None:
        version = next(self._versions)
        distributed.on_every_rank(self._wake_and_check)
        if self._has_adapter:
            in_use = self._adapters[max(0, len(self._adapters) - self._settings.max_staleness) :]
            folder = self._folder / "adapters"
            distributed.on_every_rank(lambda: _send_adapter(self._model, self._receivers, folder, version, in_use))
            self._adapters = [*in_use, version]
        else:
            distributed.on_every_rank(lambda: self._send_all(version))

    def name_on(self, endpoint: Endpoint) -> str:
        """Returns the model name to put in requests to this server."""
        return self._adapters[-1] if self._adapters else endpoint.base_name

    async def check_job(self, server: Server) -> None:
        if not (await _version_on(server)).startswith(self._job):
            raise UserError(f"{server} no longer has this job's weights: it was restarted, or another job is using it.")

    def close(self) -> None:
        self._transport.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _memory_transport(self) -> Transport | None:
        """Returns the transport that the servers were started for, unless it is clear that it can't work."""
        backend, *others = {each.info.transfer_backend for each in self._servers.owned}
        if others or backend not in MEMORY_TRANSPORTS:
            if self._model.device.type == "cuda":
                logger.warning("The servers don't all have the same --weight-transfer-config, with nccl or ipc.")
            return None
        transport = MEMORY_TRANSPORTS[backend](self._receivers, self._model.device, self._settings.transfer_timeout)
        try:
            for each in self._servers.owned:
                transport.check(each.server, each.info)
        except _TRANSPORT_ERRORS as error:
            _warn_of_the_disk(transport, error)
            return None
        return transport

    def _try_transport(self, version: str, expected: Floats, *, sends: bool) -> None:
        """Delivers a model whose token ids are all shifted by one, and then the real one.

        A server may hold the real one already, so its arrival alone would prove nothing. With the shift, embeddings or
        an LM head that the server doesn't replace give nonsense, even where no digest covers them.
        """
        with self._chunks() as real, self._chunks(shifted=True) as shifted:  # The inner one is finished first.
            if sends:
                run(gather(server.wake() for server in self._receivers))
                self._transport.open()
                self._digests = _DigestCheck(self._servers.owned)
                self._send(shifted, f"{version}-trial")
                self._check_logprobs(expected, shift=1)
                self._send(real, version)
                self._check_logprobs(expected)

    def _try_adapter(self) -> None:
        """Delivers an adapter with a clear effect, since vLLM silently skips the layers whose names it doesn't know."""
        plain = self._expected_logprobs()
        for size in np.geomspace(1e-3, 1, 11):
            with _perturbed(self._model, size):
                expected = self._expected_logprobs()
            if all(distributed.all_gather(abs(expected - plain).mean() > 2 * _MAX_LOGPROB_GAP)):
                break
        with _perturbed(self._model, size):
            self.deliver()
        distributed.on_every_rank(lambda: self._check_logprobs(expected))

    def _recover(self) -> None:
        """Makes the servers usable after a failed transfer, which may leave their workers waiting for ever."""
        if self._servers.processes:
            self._servers.restart()
            return
        for server in self._receivers:
            impatient = replace(server, timeout=self._settings.transfer_timeout, retries=0)
            try:
                run(_version_on(impatient))
            except UserError:
                advice = "Start it again, without --weight-transfer-config."
                raise UserError(f"{server} has not answered since the transfer failed. {advice}") from None

    def _wake_and_check(self) -> None:
        if self._servers.shares_gpu:
            run(gather(server.wake() for server in self._receivers))
        run(gather(map(self.check_job, self._receivers)))

    def _send_all(self, version: str) -> None:
        with self._chunks() as chunks:
            if self._receivers:
                self._send(chunks, version)

    @contextlib.contextmanager
    def _chunks(self, *, shifted: bool = False) -> Iterator[Iterator[Chunk]]:
        """The ranks gather a sharded model's chunks together, so each goes through those that it doesn't send, too."""
        chunks = served_weights(self._model, shifted=shifted)
        try:
            yield chunks
        finally:
            if self._model.shards:
                deque(chunks, maxlen=0)

    def _send(self, chunks: Iterable[Chunk], version: str) -> None:
        self._transport.send(self._digests.recording(chunks) if self._digests else chunks, version)
        for server, held in zip(self._receivers, run(gather(map(_version_on, self._receivers))), strict=True):
            if held != version:
                raise UserError(f"{server} was sent the weights {version}, but it has {terminal.plain(held):.80}.")
        if self._digests:
            self._digests.check()

    @torch.no_grad()
    def _expected_logprobs(self) -> Floats:
        with self._model.gathering():
            return self._model([self._check_tokens], [np.arange(1, len(self._check_tokens))])[0].cpu().numpy()

    def _check_logprobs(self, expected: Floats, shift: int = 0) -> None:
        tokens = tuple((token + shift) % self._model.config.vocab_size for token in self._check_tokens)
        for endpoint in self._servers.owned:
            gap = abs(run(prompt_logprobs(endpoint.server, self.name_on(endpoint), tokens, 1)) - expected).mean()
            if not gap <= _MAX_LOGPROB_GAP:
                raise UserError(
                    f"{endpoint.server} accepted the weights, but its log-probabilities are {gap:.2f} nats per token "
                    "from the model's. It must load every weight, and run the same config with no quantisation."
                )


class _DigestCheck:
    """Requires a weight's digest on a server to change whenever its digest here does, however small the update.

    The two can't simply be equal, since vLLM pads and shards weights. Those that it fuses, such as the query, key and
    value projections, have other names there, and aren't checked.
    """

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._endpoints = endpoints
        self._dtype = getattr(torch, endpoints[0].info.dtype.removeprefix("torch."))
        self._ours: dict[str, list[int]] = {}
        self._changed: set[str] = set()
        self._theirs: dict[tuple[str, str, str], list[str]] = {}
        """The digests of a weight's shards, by server, data-parallel rank and name."""

    def recording(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Passes the chunks on, and notes which weights differ from those of the previous delivery."""
        checked = {name for *_, name in self._theirs}
        digests = defaultdict(list)
        for chunk in chunks:
            for name, weight in chunk.items():
                if _short_name(name) in checked or not checked:
                    content = weight.to(self._dtype).cpu().flatten().view(torch.uint8).numpy()
                    digests[_short_name(name)].append(xxhash.xxh3_64_intdigest(content.data))
            yield chunk
        self._changed = {name for name in digests if digests[name] != self._ours.get(name)}
        self._ours = digests

    def check(self) -> None:
        """Call it after each delivery. The first has nothing to be compared with."""
        before, self._theirs = self._theirs, self._fetch()
        for (server, replica, name), digests in self._theirs.items():
            if name in self._changed and digests == before.get((server, replica, name)):
                raise UserError(f"{server} accepted the new weights, but its {name} is still the old one ({replica}).")

    def _fetch(self) -> dict[tuple[str, str, str], list[str]]:
        servers = [each.server for each in self._endpoints]
        replies = run(gather(each.post("/weight_checker", {"action": "checksum"}, Checksums) for each in servers))
        digests = defaultdict(list)
        for server, reply in zip(servers, replies, strict=True):
            for key, digest in sorted(reply.checksums.items()):
                if digest != _EMPTY_DIGEST:
                    digests[str(server), key.partition(":")[0], _short_name(key.rpartition(":")[2])].append(digest)
        return digests


def _short_name(name: str) -> str:
    """Drops the prefix, in which vLLM's names differ from a multimodal checkpoint's."""
    return re.sub(r"^.*model\.", "", name.replace(".base_layer.", "."))


def _send_adapter(
    model: LanguageModel, servers: Sequence[Server], folder: Path, name: str, keep: Sequence[str]
) -> None:
    """Loads the adapter under a new name, and unloads all others but `keep`, which open requests may be using.

    vLLM loads an adapter only from a folder. If the weights are sharded, every rank must call this.
    """
    weights = {key: model.whole(each) for key, each in model.network.state_dict().items() if ".lora_" in key}
    if not servers:
        return
    with writing(folder):
        model.network.save_pretrained(folder / name, state_dict=weights, save_embedding_layers=False)
    with loading(folder / name):
        run(gather(_swap(server, folder / name, keep) for server in servers))
    for older in folder.iterdir():  # A server reads an adapter again if it has evicted it.
        if older.name not in (name, *keep):
            shutil.rmtree(older, ignore_errors=True)


@contextlib.contextmanager
def _perturbed(model: LanguageModel, size: float) -> Iterator[None]:
    """Adds noise to the adapter for the length of the block. A new adapter has no effect until it trains."""
    originals = {each: each.detach().clone() for name, each in model.named_parameters() if ".lora_B." in name}
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in originals:
            weight.data.add_(torch.randn(weight.shape, generator=generator).to(weight), alpha=size)
        yield
    finally:
        for weight, original in originals.items():
            weight.data.copy_(original)


async def _swap(server: Server, adapter: Path, keep: Sequence[str]) -> None:
    for card in (await server.get("/v1/models", Models)).data[1:]:
        if card.id.startswith(_VERSION_PREFIX) and card.id not in keep:
            await server.command("/v1/unload_lora_adapter", lora_name=card.id)
    await server.command("/v1/load_lora_adapter", lora_name=adapter.name, lora_path=str(adapter))


def _warn_of_the_disk(transport: Transport, cause: Exception) -> None:
    message = "Weights can't go through %s, and will go through the disk, which is slower. The cause: %s"
    logger.warning(message, transport.name, cause, extra=terminal.EVERY_RANK)


def _shared_folder(settings: VllmSettings) -> Path:
    """Returns the folder for weights. Raises a UserError if it isn't writable."""
    folder = Path(settings.folder or tempfile.gettempdir()).expanduser().absolute()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    return folder


async def _version_on(server: Server) -> str:
    return (await server.get("/weight_info", WeightInfo)).weight_version or ""
