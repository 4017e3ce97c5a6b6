"""An HTTP client for one vLLM server. `Server` makes a call, with its timeout and retries, and explains a failure.

The schemas have only the fields that are used.
"""

import asyncio
import contextlib
import functools
import os
import re
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from forkwise.core import metrics
from forkwise.core.credentials import masked, remember
from forkwise.core.errors import UserError
from forkwise.core.terminal import plain
from forkwise.samplers.vllm.settings import socket_of

FIRST_RETRY_DELAY = 1.0
_CONNECT_SECONDS = 10
_LOG_LINES = 12
_SOCKET_URL = "http://localhost"
"""HTTP needs a host's name even on a Unix socket."""
_RETRYABLE_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_ssl_context = functools.cache(httpx.create_ssl_context)  # Cached, since it is far slower to create than a client.

Reply = TypeVar("Reply", bound=BaseModel)


class RequestRejected(UserError):
    """The server rejected the request or sent an invalid response. A retry wouldn't help."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class RetryableError(Exception):
    """A failure that may pass, such as a 429, a 5xx, or a request that a paused server has dropped."""


def field_at(*path: str | int, **default: Any) -> Any:
    return Field(validation_alias=AliasPath(*path), **default)  # type: ignore[arg-type]


class _IgnoredBody(BaseModel):
    pass


class _ErrorBody(BaseModel):
    message: str = Field(validation_alias=AliasChoices(AliasPath("error", "message"), "error", "detail"))


class Success(BaseModel):
    success: bool


class WeightInfo(BaseModel):
    weight_version: str | None


class Checksums(BaseModel):
    checksums: dict[str, str]
    """The SHA-256 of each parameter on each worker, by `dp0:pp0:pcp0:tp0:NAME`."""


class WorldSize(BaseModel):
    world_size: int
    """The number of workers."""


class _ModelCard(BaseModel):
    id: str
    root: str
    """The Hub name or folder that the model was loaded from."""


class Models(BaseModel):
    data: list[_ModelCard] = Field(min_length=1)
    """The base model, and then any adapters."""


class ServerInfo(BaseModel):
    context: int = field_at("vllm_config", "model_config", "max_model_len")
    logprobs_mode: str = field_at("vllm_config", "model_config", "logprobs_mode")
    max_logprobs: int = field_at("vllm_config", "model_config", "max_logprobs")
    dtype: str = field_at("vllm_config", "model_config", "dtype")
    """Such as "torch.bfloat16"."""
    can_sleep: bool = field_at("vllm_config", "model_config", "enable_sleep_mode")
    caches_prefixes: bool | None = field_at("vllm_config", "cache_config", "enable_prefix_caching")
    replicas: int = field_at("vllm_config", "parallel_config", "data_parallel_size", default=1)
    api_servers: int = field_at("vllm_config", "parallel_config", "_api_process_count", default=1)
    transfer_backend: str | None = field_at("vllm_config", "weight_transfer_config", "backend", default=None)
    max_lora_rank: int = field_at("vllm_config", "lora_config", "max_lora_rank", default=0)
    reports_routes: bool = field_at("vllm_config", "aux_output_config", "enable_return_routed_experts", default=False)
    loads_adapters: bool = field_at("vllm_env", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    max_stop_strings: int = field_at("vllm_env", "VLLM_MAX_STOP_STRINGS")
    nccl_library: str | None = field_at("vllm_env", "VLLM_NCCL_SO_PATH", default=None)
    """A NCCL that it was told to use instead of its torch's."""
    packages: str | None = field_at("system_env", "pip_packages", default=None)
    """Lines such as "torch==2.14.0", for the packages that matter to vLLM."""

    @property
    def nccl_version(self) -> str | None:
        """The version of its NCCL, if its packages tell. Those for two CUDA versions may overwrite each other."""
        versions = set(re.findall(r"^nvidia[-_]nccl[-_]cu\d+==(\d+\.\d+\.\d+)", self.packages or "", re.MULTILINE))
        return versions.pop() if len(versions) == 1 and not self.nccl_library else None


@dataclass(frozen=True)
class Server:
    url: str
    timeout: float
    retries: int
    log: Path | None = None
    """Its log, if this job started it."""
    replica: int | None = None
    """Which of its data-parallel ranks gets the requests. By default the server chooses."""
    timeout_key: str = "vllm.timeout"

    def __str__(self) -> str:
        return f"The vLLM server at {self.url}"

    async def get(self, path: str, reply: type[Reply]) -> Reply:
        return await self._call("GET", path, None, reply)

    async def post(self, path: str, body: dict[str, Any], reply: type[Reply]) -> Reply:
        return await self._call("POST", path, body, reply)

    async def command(self, path: str, **body: Any) -> None:
        """Sends a POST request, and checks only the response's status."""
        await self._call("POST", path, body, _IgnoredBody)

    async def sleep(self) -> None:
        """Frees the GPU: the weights move to the host's memory, and the KV cache is dropped."""
        await self.command("/sleep?level=1")

    async def wake(self) -> None:
        await self.command("/wake_up")

    async def _call(self, method: str, path: str, body: dict[str, Any] | None, reply: type[Reply]) -> Reply:
        try:
            async with asyncio.timeout(self.timeout):
                for attempt in range(1 + self.retries):
                    if attempt:
                        metrics.count("vllm/retries")
                        await asyncio.sleep(FIRST_RETRY_DELAY * 2 ** (attempt - 1))
                    try:
                        return self._read(path, await self._send(method, path, body), reply)
                    except (httpx.RequestError, RetryableError) as error:
                        cause = _excerpt(str(error) or type(error).__name__)
        except TimeoutError:
            raise UserError(
                f"{self} has not answered {path} in {self.timeout:g} seconds. "
                f"If it is only slow, raise {self.timeout_key}."
            ) from None
        tries = f" {1 + self.retries} times" if self.retries else ""
        log = f" {log_excerpt(self.log)}" if self.log else ""
        raise UserError(f"{self} is down or failing: {path} failed{tries} ({cause}).{log}")

    async def _send(self, method: str, path: str, body: dict[str, Any] | None) -> httpx.Response:
        headers = {}
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            remember(key)
            headers["Authorization"] = f"Bearer {key}"
        if self.replica is not None:
            headers["X-data-parallel-rank"] = str(self.replica)
        limits = httpx.Timeout(None, connect=_CONNECT_SECONDS)
        # A client for each request, since httpx's pool takes time quadratic in its connections.
        # Servers are on a private network, so the environment's proxies are not meant for them.
        socket = socket_of(self.url)
        transport = httpx.AsyncHTTPTransport(verify=_ssl_context(), uds=socket)
        async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=limits) as client:
            url = _SOCKET_URL if socket else self.url
            return await client.request(method, url + path, json=body, headers=headers)

    def _read(self, path: str, response: httpx.Response, reply: type[Reply]) -> Reply:
        status = response.status_code
        if not response.is_success:
            message = response.text
            with contextlib.suppress(ValidationError):
                message = _ErrorBody.model_validate_json(response.content).message
            if response.is_server_error or status in _RETRYABLE_STATUSES:
                raise RetryableError(f"status {status}: {message}")
            advice = " Put its key in VLLM_API_KEY." if status == HTTPStatus.UNAUTHORIZED else ""
            raise RequestRejected(f"{self} refused {path} (status {status}: {_excerpt(message)}).{advice}", status)
        try:
            return reply.model_validate_json(b"{}" if reply is _IgnoredBody else response.content)
        except ValidationError:
            raise RequestRejected(
                f"{self} gave an answer to {path} that can't be read: {_excerpt(response.text)}"
            ) from None


def client_for(url: str) -> httpx.Client:
    """Returns a plain client of a server, with no key and no retries."""
    socket = socket_of(url)
    transport = httpx.HTTPTransport(verify=_ssl_context(), uds=socket)
    return httpx.Client(base_url=_SOCKET_URL if socket else url, transport=transport, trust_env=False)


def log_excerpt(log: Path) -> str:
    """Returns the end of a server's log, after its first error, which is often the cause of the others."""
    lines = log.read_text(errors="replace").splitlines()
    earlier, shown = lines[:-_LOG_LINES], lines[-_LOG_LINES:]
    if earlier:
        errors = [line for line in earlier if re.search(r"\w+Error: ", line)]
        shown = [*errors[:1], "...", *shown]
    return f"From its log, {log}:" + "".join(f"\n  {plain(line)[:400]}" for line in shown)


def _excerpt(text: str) -> str:
    return plain(" ".join(masked(text)[:400].split()))
