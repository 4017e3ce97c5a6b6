"""The ways in which weights reach the servers: vLLM's transfer API, over NCCL or CUDA IPC, or a shared folder."""

import asyncio
import base64
import contextlib
import functools
import itertools
import pickle
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.multiprocessing.reductions import reduce_tensor

from forkwise.errors import UserError
from forkwise.samplers.vllm.nccl import Communicator, check_peer
from forkwise.samplers.vllm.protocol import ServerInfo, Success, WorldSize
from forkwise.samplers.vllm.served_weights import Chunk
from forkwise.samplers.vllm.server import Server
from forkwise.scheduling import gather, run
from forkwise.threads import start_thread

_DISCONNECT_SECONDS = 10


class Transport(ABC):
    name: str

    def __init__(self, servers: Sequence[Server]) -> None:
        self._servers = servers

    def check(self, server: Server, info: ServerInfo) -> None:  # noqa: B027
        """Raises if it is clear in advance that weights can't reach the server this way. It sends nothing."""

    def open(self) -> None:  # noqa: B027
        """Connects to the servers."""

    @abstractmethod
    def send(self, chunks: Iterable[Chunk], version: str) -> None:
        """Replaces the servers' weights, and labels them with `version`. Open requests go on under the new weights."""

    def close(self) -> None:  # noqa: B027
        """Leaves the servers free for another transport or another job."""

    def _command(self, path: str, **body: Any) -> None:
        run(gather(server.command(path, **body) for server in self._servers))

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._command("/pause?mode=keep")
        yield
        for server in self._servers:  # Open requests compute their keys and values again too.
            if not run(server.post("/reset_prefix_cache?reset_running_requests=true", {}, Success)).success:
                raise UserError(f"{server} could not empty its prefix cache. Is something else using it?")
        self._command("/resume")


class DiskTransport(Transport):
    name = "the disk"

    def __init__(self, servers: Sequence[Server], folder: Path) -> None:
        super().__init__(servers)
        self._folder = folder

    def send(self, chunks: Iterable[Chunk], version: str) -> None:
        folder = self._folder / version  # A new path, since a network file system may cache an old one's content.
        with writing(self._folder):
            shutil.rmtree(self._folder, ignore_errors=True)
            folder.mkdir(parents=True)
            for index, chunk in enumerate(chunks):
                save_file(chunk, folder / f"model-{index:05}.safetensors", {"format": "pt"})
        with self._paused():
            with loading(folder):
                self._command("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})
            self._command("/update_weight_version", new_version=version)


class MemoryTransport(Transport):
    """vLLM's own protocol. No call is retried, since a transfer that has failed can't be continued."""

    def __init__(self, servers: Sequence[Server], device: torch.device, timeout: float) -> None:
        limited = (replace(each, timeout=timeout, timeout_key="vllm.transfer_timeout", retries=0) for each in servers)
        super().__init__(list(limited))
        self._device, self._timeout = device, timeout

    def open(self) -> None:
        self._disconnect()  # An earlier job may have been killed in the middle of a transfer.
        self._connect()

    def send(self, chunks: Iterable[Chunk], version: str) -> None:
        with self._paused():
            self._command("/start_weight_update")
            for chunk in chunks:
                description = {
                    "names": list(chunk),
                    "dtype_names": [str(each.dtype).removeprefix("torch.") for each in chunk.values()],
                    "shapes": [list(each.shape) for each in chunk.values()],
                }
                self._send_chunk(chunk, description)
            self._command("/finish_weight_update", weight_version=version)

    def close(self) -> None:
        self._disconnect()

    @abstractmethod
    def _connect(self) -> None: ...

    @abstractmethod
    def _send_chunk(self, chunk: Chunk, description: dict[str, Any]) -> None: ...

    def _disconnect(self) -> None:
        """Has each server drop its connection, if it still answers. It refuses to while an update is open."""

        async def disconnect(server: Server) -> None:
            with contextlib.suppress(UserError):
                try:
                    await server.command("/shutdown_weight_transfer_engine")
                except UserError:
                    await server.command("/finish_weight_update")
                    await server.command("/shutdown_weight_transfer_engine")

        seconds = min(self._timeout, _DISCONNECT_SECONDS)
        run(gather(disconnect(replace(server, timeout=seconds)) for server in self._servers))


class NcclTransport(MemoryTransport):
    """Broadcasts each weight to every worker of every server at once. They must be on other GPUs than the sender."""

    name = "NCCL"
    _communicator: Communicator | None = None

    def check(self, server: Server, info: ServerInfo) -> None:
        check_peer(server, info.nccl_version)

    def _connect(self) -> None:
        communicator = self._communicator = Communicator(self._device)
        sizes = run(gather(server.get("/get_world_size", WorldSize) for server in self._servers))
        *offsets, size = itertools.accumulate((each.world_size for each in sizes), initial=1)
        group = {"nccl_unique_id_b64": base64.b64encode(communicator.unique_id).decode(), "world_size": size}
        bodies = [{"init_info": group | {"rank_offset": offset, "packed": False}} for offset in offsets]
        self._together(functools.partial(communicator.join, size), "/init_weight_transfer_engine", bodies)

    def _disconnect(self) -> None:
        self._abort()
        super()._disconnect()

    def _abort(self) -> None:
        if communicator := self._communicator:
            self._communicator = None
            communicator.abort()

    def _send_chunk(self, chunk: Chunk, description: dict[str, Any]) -> None:
        assert self._communicator
        broadcast = functools.partial(self._communicator.broadcast, list(chunk.values()))
        self._together(broadcast, "/update_weights", [{"update_info": description}] * len(self._servers))

    def _together(self, collective: Callable[[], None], path: str, bodies: Sequence[dict[str, Any]]) -> None:
        """Runs our side of a collective while the servers run theirs, since each waits for the other."""

        async def both() -> None:
            ours = asyncio.wrap_future(start_thread(collective, "forkwise-nccl"))
            theirs = (server.command(path, **body) for server, body in zip(self._servers, bodies, strict=True))
            await gather([*theirs, asyncio.wait_for(ours, self._timeout)])

        with contextlib.ExitStack() as on_error:
            on_error.callback(self._abort)  # At once: a kernel that is stuck could block the last checkpoint.
            try:
                run(both())
            except TimeoutError:
                limit = f"{self._timeout:g} seconds (vllm.transfer_timeout)"
                raise UserError(f"NCCL has not finished {path} in {limit}.") from None
            on_error.pop_all()


class IpcTransport(MemoryTransport):
    """Lets a server on the sender's own GPU read each weight where it is."""

    name = "CUDA IPC"

    def _connect(self) -> None:
        self._gpu = str(torch.cuda.get_device_properties(self._device).uuid)
        self._command("/init_weight_transfer_engine", init_info={"packed": False})

    def _send_chunk(self, chunk: Chunk, description: dict[str, Any]) -> None:
        handles = [{self._gpu: reduce_tensor(each)[1]} for each in chunk.values()]
        pickled = base64.b64encode(pickle.dumps(handles)).decode()
        self._command("/update_weights", update_info=description | {"ipc_handles_pickled": pickled})
        torch.cuda.ipc_collect()


MEMORY_TRANSPORTS: dict[str | None, type[MemoryTransport]] = {"nccl": NcclTransport, "ipc": IpcTransport}
"""By the `backend` of a server's `--weight-transfer-config`."""


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"Can't write weights for vLLM in {folder}: {error}. Set vllm.folder elsewhere.") from error


@contextlib.contextmanager
def loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} It was loading {folder}, which it must see: check vllm.folder.") from None
