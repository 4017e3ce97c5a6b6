"""Schemas for the fields of vLLM's responses that forkwise uses."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, FiniteFloat, model_validator

TokenId = Annotated[int, Field(ge=0), BeforeValidator(lambda token: str(token).removeprefix("token_id:"))]


def _at(*path: str | int, **default: Any) -> Any:
    return Field(validation_alias=AliasPath(*path), **default)  # type: ignore[arg-type]


class Aborted(Exception):
    """The server has dropped a request, as it does when it is paused."""


class IgnoredBody(BaseModel):
    pass


class ErrorBody(BaseModel):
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


class ModelCard(BaseModel):
    id: str
    root: str
    """The Hub name or folder that the model was loaded from."""


class Models(BaseModel):
    data: list[ModelCard] = Field(min_length=1)
    """The base model, and then any adapters."""


class ServerInfo(BaseModel):
    context: int = _at("vllm_config", "model_config", "max_model_len")
    logprobs_mode: str = _at("vllm_config", "model_config", "logprobs_mode")
    max_logprobs: int = _at("vllm_config", "model_config", "max_logprobs")
    dtype: str = _at("vllm_config", "model_config", "dtype")
    """Such as "torch.bfloat16"."""
    can_sleep: bool = _at("vllm_config", "model_config", "enable_sleep_mode")
    caches_prefixes: bool | None = _at("vllm_config", "cache_config", "enable_prefix_caching")
    replicas: int = _at("vllm_config", "parallel_config", "data_parallel_size", default=1)
    api_servers: int = _at("vllm_config", "parallel_config", "_api_process_count", default=1)
    transfer_backend: str | None = _at("vllm_config", "weight_transfer_config", "backend", default=None)
    max_lora_rank: int = _at("vllm_config", "lora_config", "max_lora_rank", default=0)
    loads_adapters: bool = _at("vllm_env", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    max_stop_strings: int = _at("vllm_env", "VLLM_MAX_STOP_STRINGS")
    nccl_library: str | None = _at("vllm_env", "VLLM_NCCL_SO_PATH", default=None)
    """A NCCL that it was told to use instead of its torch's."""
    packages: str | None = _at("system_env", "pip_packages", default=None)
    """Lines such as "torch==2.14.0", for the packages that matter to vLLM."""

    @property
    def nccl_version(self) -> str | None:
        """The version of its NCCL, if its packages tell. Those for two CUDA versions may overwrite each other."""
        versions = set(re.findall(r"^nvidia[-_]nccl[-_]cu\d+==(\d+\.\d+\.\d+)", self.packages or "", re.MULTILINE))
        return versions.pop() if len(versions) == 1 and not self.nccl_library else None


class Logprob(BaseModel):
    logprob: FiniteFloat


class Choice(BaseModel):
    token_ids: list[Annotated[int, Field(ge=0)]]
    finish_reason: Literal["stop", "length", "abort"]
    logprobs: list[FiniteFloat] = _at("logprobs", "token_logprobs")
    top_logprobs: list[dict[TokenId, FiniteFloat]] = _at("logprobs", "top_logprobs")
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if self.finish_reason == "abort":
            raise Aborted("it dropped the request")
        if not 0 < len(self.token_ids) == len(self.logprobs) == len(self.top_logprobs):
            raise ValueError("each token must have a log-probability")
        return self


class Completions(BaseModel):
    choice: Choice = _at("choices", 0)
