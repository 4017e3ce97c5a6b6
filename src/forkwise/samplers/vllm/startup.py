"""Starts a job's servers or finds the user's, and checks that they suit it."""

import argparse
import contextlib
import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import torch

from forkwise.core import distributed, terminal
from forkwise.core.errors import UserError
from forkwise.core.scheduling import gather, run
from forkwise.core.supervisor import supervised
from forkwise.models.loading import build_skeleton, load_source
from forkwise.models.multimodal import can_see
from forkwise.models.routing import has_experts
from forkwise.models.settings import ModelSettings
from forkwise.samplers.base import SamplingSettings
from forkwise.samplers.vllm.client import Models, RequestRejected, Server, ServerInfo, client_for, log_excerpt
from forkwise.samplers.vllm.completions import Endpoint, exact_modes
from forkwise.samplers.vllm.settings import SHARED_GPU_SHARE, VllmSettings, socket_of

logger = logging.getLogger(__name__)

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `--max-lora-rank` accepts."""
_DEFAULT_MAX_STOP_STRINGS = 4
_POLL_SECONDS = 0.2
_LONGEST_TEMP_FOLDER = 40
"""A socket's path may have about 100 bytes, and vLLM names its own by UUIDs."""
_TORCHRUN_VARIABLES = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
"""With these, a server's workers would try to join the job's own process group."""
_PRIVACY_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_CHECK_SECONDS = 120
"""A server is slow to answer its first `/server_info` request."""


@dataclass(frozen=True)
class ServerRequirements:
    """What a job needs of a server: the flags that start a suitable one, and the checks of a running one."""

    model: str
    """The base model's name or folder."""
    lora_rank: int
    """0 for full fine-tuning."""
    sampling: SamplingSettings
    length: int
    """The smallest `--max-model-len` that the job needs."""
    gpu: int | None = None
    """The learner's CUDA GPU, if it has one. Only then can weights go through memory."""
    shares_gpu: bool = False
    """Whether the server must sleep during updates."""
    max_staleness: int = 0
    dtype: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    config_changes: str = ""
    """The keys of the config that `model.load_args` changes, as JSON."""
    has_experts: bool = False
    processor_args: str | None = None
    """`model.processor_args` as JSON. None unless the model can see."""

    @classmethod
    def of(
        cls, model: ModelSettings, sampling: SamplingSettings, length: int, settings: VllmSettings, gpu: int | None
    ) -> "ServerRequirements":
        shares_gpu = settings.sleep or (settings.start is True and gpu is not None)
        if settings.max_staleness and shares_gpu:
            raise UserError(
                "vllm.max_staleness needs servers that sample during an update, and these share the learner's GPU. "
                "Give them their own, as in vllm.start=[1]."
            )
        if settings.max_staleness and not exact_modes(sampling):
            raise UserError(
                "vllm.max_staleness needs the server's own log-probabilities, and vLLM can't report the right ones "
                "for a temperature other than 1 together with top-p, top-k or min-p. Turn one of them off."
            )
        source = load_source(model)
        if source.quantization.stored or source.quantization.options:
            raise UserError(
                f"vLLM must serve the weights that train, and {model.name} is quantised. "
                "Use plain weights, or sample without vLLM."
            )
        if model.train_vision:
            raise UserError("model.train_vision needs the built-in sampler: vLLM would reuse images' old encodings.")
        return cls(
            model=source.base,
            lora_rank=_lora_rank(model, source.adapter),
            sampling=sampling,
            length=length,
            gpu=gpu,
            shares_gpu=shares_gpu,
            max_staleness=settings.max_staleness,
            dtype=model.dtype,
            revision=source.arguments.get("revision"),
            trust_remote_code=bool(source.arguments.get("trust_remote_code")),
            config_changes=json.dumps(source.config_changes, default=str) if source.config_changes else "",
            has_experts=any(map(has_experts, build_skeleton(model, source, torch.bfloat16)[0].layers)),
            processor_args=json.dumps(model.processor_args or {}) if can_see(source.config) else None,
        )

    def variables(self) -> dict[str, str]:
        variables = {"VLLM_SERVER_DEV_MODE": "1"}
        if len(self.sampling.stop) > _DEFAULT_MAX_STOP_STRINGS:
            variables["VLLM_MAX_STOP_STRINGS"] = str(len(self.sampling.stop))
        if self.lora_rank:
            variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if self.gpu is not None and self.shares_gpu:
            variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # vLLM takes CUDA IPC handles only as pickles.
        return variables

    def flags(self, url: str) -> list[str]:
        address = urlsplit(url)
        if socket := socket_of(url):
            flags = ["--uds", socket]
        else:
            flags = ["--host", str(address.hostname), "--port", str(address.port or 80)]
        flags += ["--generation-config", "vllm"]
        flags += ["--max-model-len", "auto"]  # By default, vLLM won't start unless the model's whole context fits.
        if exact_modes(self.sampling) == ["processed_logprobs"]:
            flags += ["--logprobs-mode", "processed_logprobs"]
        if self.lora_rank:
            flags += ["--enable-lora", "--max-lora-rank", str(min(r for r in _LORA_RANKS if r >= self.lora_rank))]
            flags += ["--max-loras", str(1 + self.max_staleness)]
        if self.gpu is not None:
            flags += ["--weight-transfer-config", json.dumps({"backend": "ipc" if self.shares_gpu else "nccl"})]
        if self.has_experts and self.gpu is not None:  # vLLM may refuse to start with it on a CPU.
            flags += ["--enable-return-routed-experts"]
        if self.shares_gpu:
            flags += ["--enable-sleep-mode", "--gpu-memory-utilization", str(SHARED_GPU_SHARE)]
        if self.dtype != "auto":
            flags += ["--dtype", self.dtype]
        if self.revision:
            flags += ["--revision", str(self.revision)]
        if self.trust_remote_code:
            flags += ["--trust-remote-code"]
        if self.config_changes:
            flags += ["--hf-overrides", self.config_changes]
        if self.processor_args:
            flags += ["--enable-scale-out", "--mm-processor-kwargs", self.processor_args]
        return flags

    def command(self, url: str) -> str:
        """Returns a shell command that starts a server at `url` that meets these requirements."""
        variables = (f"{name}={value}" for name, value in self.variables().items())
        return shlex.join([*variables, "vllm", "serve", self.model, *self.flags(url)])

    def mismatches(self, info: ServerInfo, models: Models) -> list[str]:
        """Returns a phrase for each requirement that a server doesn't meet."""
        base, rank, stops = models.data[0], self.lora_rank, len(self.sampling.stop)
        modes = exact_modes(self.sampling) or ["raw_logprobs", "processed_logprobs"]
        checks = [
            (any(_same(name, self.model) for name in (base.id, base.root)), f"serves {base.root}, not {self.model}"),
            (info.context >= self.length, f"has --max-model-len {info.context}, and needs at least {self.length}"),
            (info.logprobs_mode in modes, f"has --logprobs-mode {info.logprobs_mode}, and needs {modes[0]}"),
            (info.max_stop_strings >= stops, f"takes {info.max_stop_strings} stop strings, and needs {stops}"),
            (info.max_lora_rank >= rank, f"needs --enable-lora, with a --max-lora-rank of at least {rank}"),
            (info.loads_adapters or not rank, "needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
            (info.can_sleep or not self.shares_gpu, "needs --enable-sleep-mode"),
            (info.api_servers == 1, f"has {info.api_servers} API servers, and needs --api-server-count 1"),
        ]
        return [mismatch for passed, mismatch in checks if not passed]


def _lora_rank(model: ModelSettings, adapter: str | None) -> int:
    """Returns the highest rank in the adapter that trains, or 0 if there is none."""
    rank = model.lora.rank if model.lora else 0
    if adapter or hasattr(model.loaded, "peft_config"):
        import peft

        stored = peft.PeftConfig.from_pretrained(adapter) if adapter else model.loaded.active_peft_config
        rank = max([stored.r, *stored.rank_pattern.values()])
    if rank > _LORA_RANKS[-1]:
        raise UserError(f"vLLM serves adapters up to rank {_LORA_RANKS[-1]}, and this one has {rank}.")
    return rank


def _same(served: str, wanted: str) -> bool:
    return served == wanted or ("\0" not in served and Path(served).resolve() == Path(wanted).resolve())


class ServerProcess:
    """A server that forkwise starts and stops.

    It listens on a Unix socket, in a folder that only this user can enter. A port with an API key would not do: vLLM
    checks the key under `/v1` and a few other prefixes, and not on the routes that replace weights, call workers or
    take pickles.
    """

    def __init__(self, settings: VllmSettings, requirements: ServerRequirements, gpus: Sequence[int]) -> None:
        """`gpus` are indices among those that this process sees. It starts nothing yet."""
        program = _find(settings.command[0])
        arguments, credentials = _without_credentials(settings.args)
        is_short = len(tempfile.gettempdirb()) <= _LONGEST_TEMP_FOLDER
        self._socket = Path(tempfile.mkdtemp(prefix="forkwise-", dir=None if is_short else "/tmp")) / "http"
        self.url = f"unix:{self._socket}"
        flags = [*requirements.flags(self.url), "--disable-uvicorn-access-log"]
        if len(gpus) > 1:
            flags += ["--tensor-parallel-size", str(len(gpus))]
        self._command = [program, *settings.command[1:], requirements.model, *flags, *arguments]
        # The sockets between the server's own processes take pickles too.
        variables = requirements.variables() | credentials | {"VLLM_RPC_BASE_PATH": str(self._socket.parent)}
        self._environment = _environment(variables, gpus)
        self._timeout = settings.timeout
        self._supervisor: subprocess.Popen[bytes] | None = None
        self.log = Path(tempfile.mkdtemp(prefix="forkwise-vllm-")) / "server.log"

    def start(self) -> None:
        """Starts the server without waiting for it. If it is running, it is stopped first."""
        self.stop()
        self._socket.unlink(missing_ok=True)
        command = supervised(self._command, grace_seconds=10)
        with self.log.open("ab") as log:
            self._supervisor = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._environment, start_new_session=True
            )

    def wait_until_ready(self) -> None:
        assert self._supervisor
        deadline = time.monotonic() + self._timeout
        with terminal.progress(lambda: "Waiting for vLLM", every=15):
            while not self._is_up():
                if self._supervisor.poll() is not None:
                    raise UserError(f"The vLLM server stopped while it was starting. {log_excerpt(self.log)}")
                if time.monotonic() > deadline:
                    raise UserError(
                        f"The vLLM server has not started in {self._timeout:g} seconds. If it is only slow, raise "
                        f"vllm.timeout. {log_excerpt(self.log)}"
                    )
                time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        if self._supervisor:
            self._supervisor.terminate()
            self._supervisor.wait()

    def __enter__(self) -> "ServerProcess":
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._socket.parent, ignore_errors=True)
        if kind is None or issubclass(kind, KeyboardInterrupt):  # After an error, the log may be needed.
            shutil.rmtree(self.log.parent, ignore_errors=True)

    def _is_up(self) -> bool:
        try:
            with client_for(self.url) as client:
                return client.get("/health").is_success
        except httpx.TransportError:
            return False


def _find(program: str) -> str:
    """Looks in this Python's environment too, which may not be activated."""
    if found := shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program):
        return found
    raise UserError(
        f"vllm.start can't find the program '{program}'. Run `pip install '.[vllm]'` in forkwise, or name a vLLM "
        "from another environment, as in vllm.command='other/.venv/bin/vllm serve'."
    )


def _without_credentials(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the flags, and variables for those that hold a secret, since every user can read a command line."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--hf-token", "--hf_token", nargs="?")
    parser.add_argument("--api-key", "--api_key", nargs="*")  # Dropped: the socket's folder keeps others out.
    secrets, others = parser.parse_known_args(arguments)
    return others, {"HF_TOKEN": secrets.hf_token} if secrets.hf_token else {}


def _environment(variables: Mapping[str, str], gpus: Sequence[int]) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not _TORCHRUN_VARIABLES.fullmatch(name)}
    if gpus:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        names = (visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in gpus)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    return environment | _PRIVACY_VARIABLES | dict(variables)


@dataclass(frozen=True)
class Servers:
    endpoints: Sequence[Endpoint]
    """The servers that this rank samples from."""
    owned: Sequence[Endpoint]
    """Those that this rank sends weights to, and puts to sleep. Each server has one such rank."""
    processes: Sequence[ServerProcess]
    """Those that this rank started."""
    shares_gpu: bool

    def restart(self) -> None:
        for process in self.processes:
            process.start()
        for process in self.processes:
            process.wait_until_ready()


@contextlib.contextmanager
def open_servers(settings: VllmSettings, requirements: ServerRequirements) -> Iterator[Servers]:
    """Yields the job's servers, unchanged. Raises a UserError if one is down or unsuitable."""
    rank = distributed.rank()
    processes: list[ServerProcess] = []
    if settings.start is True:
        owner = rank
    elif settings.start:
        owner = rank - distributed.local_rank()  # The first rank on this machine.
    else:
        owner = 0

    def start_own() -> list[Server]:
        if not settings.start:
            return [Server(url, settings.timeout, settings.retries) for url in settings.urls]
        for gpus in _gpus_of_servers(settings, requirements) if rank == owner else ():
            processes.append(process := stack.enter_context(ServerProcess(settings, requirements, gpus)))
            terminal.say(f"Starting vLLM. Its log is {process.log}.")
        for process in processes:
            process.wait_until_ready()
        return [Server(each.url, settings.timeout, settings.retries, each.log) for each in processes]

    with contextlib.ExitStack() as stack:
        servers = distributed.on_every_rank(start_own)[owner]
        endpoints = distributed.on_every_rank(lambda: run(gather(_connect(s, requirements) for s in servers)))[rank]
        yield Servers(endpoints, endpoints if rank == owner else [], processes, requirements.shares_gpu)


def _gpus_of_servers(settings: VllmSettings, requirements: ServerRequirements) -> list[Sequence[int]]:
    """Returns the GPUs of each server that one rank starts."""
    own = [requirements.gpu] if requirements.gpu is not None else []
    if not isinstance(named := settings.start, tuple):
        return [own]
    if max(named) >= (count := torch.cuda.device_count()):
        raise UserError(f"vllm.start names GPU {max(named)}, and torch sees {count} GPUs, which are numbered from 0.")
    learners = range(distributed.local_world_size()) if own and distributed.world_size() > 1 else own
    if taken := sorted(set(named) & set(learners)):
        raise UserError(
            f"vllm.start names GPU {taken[0]}, where the learner runs. Name others, or set vllm.start=true to share it."
        )
    size = settings.tensor_parallel
    return [named[first : first + size] for first in range(0, len(named), size)]


async def _connect(server: Server, requirements: ServerRequirements) -> Endpoint:
    once = replace(server, timeout=min(server.timeout, _CHECK_SECONDS), retries=0)
    try:
        models = await once.get("/v1/models", Models)
        info = await _describe(once)
        if mismatches := requirements.mismatches(info, models):
            raise UserError(f"{server} {terminal.plain('. It also '.join(mismatches))}.")
    except UserError as error:
        if server.log:
            raise
        advice = "Set vllm.start=true, or start one for this job with:"
        raise UserError(f"{error} {advice}\n  {requirements.command(server.url)}") from None
    if not info.caches_prefixes:
        logger.warning("%s has no prefix cache, so each fork computes its prefix again.", server)
    return Endpoint(server, info, models.data[0].id)


async def _describe(server: Server) -> ServerInfo:
    try:
        return await server.get("/server_info?config_format=json", ServerInfo)
    except RequestRejected as error:
        if error.status == HTTPStatus.NOT_FOUND:
            raise UserError(f"{server} can't take new weights: it needs VLLM_SERVER_DEV_MODE=1.") from None
        if not error.status:
            raise UserError(f"{server} has a /server_info unlike vLLM 0.32's. Is it an older one?") from None
        raise
