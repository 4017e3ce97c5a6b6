"""Turns a sampler's requests into vLLM's, and checks its answers.

It generates and scores through `/v1/completions`, with token ids in both directions. A prompt with pictures goes to
`/inference/v1/generate`, which takes both. The schemas have only the fields that are used.
"""

import base64
import contextlib
import functools
import io
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, field_validator, model_validator

from forkwise.core.errors import UserError
from forkwise.core.pictures import has_pictures
from forkwise.core.types import Floats, Routes, Tokens
from forkwise.models.chat import ChatFormat
from forkwise.models.processor import Processor
from forkwise.models.routing import Routers
from forkwise.samplers.base import ALTERNATIVES, Completion, GenerationRequest, ReadRequest, SamplingSettings
from forkwise.samplers.measures import LogProbs, TopTokens
from forkwise.samplers.vllm.client import RetryableError, Server, ServerInfo, field_at

CHECK_TEXT = "Ann has 12 boxes of 8 pens and gives 5 pens away. So she keeps 12 * 8 - 5 = 91 pens."
"""A server's log-probabilities of this text show which weights it has."""
_NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,
}
"""Every request sets all of these, because the server fills in missing ones from its own generation config."""
_AS_IDS = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}

_TokenId = Annotated[int, Field(ge=0), BeforeValidator(lambda token: str(token).removeprefix("token_id:"))]


class _Logprob(BaseModel):
    logprob: FiniteFloat


class _Choice(BaseModel):
    token_ids: list[Annotated[int, Field(ge=0)]]
    finish_reason: Literal["stop", "length", "abort"]
    logprobs: list[FiniteFloat] = field_at("logprobs", "token_logprobs")
    top_logprobs: list[dict[_TokenId, FiniteFloat]] = field_at("logprobs", "top_logprobs")
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None
    routed_experts: str | None = None
    """A .npy file in base64. For each token that has run, and each layer, dense or not, it has the chosen experts."""

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if self.finish_reason == "abort":
            raise RetryableError("it dropped the request")
        if not 0 < len(self.token_ids) == len(self.logprobs) == len(self.top_logprobs):
            raise ValueError("each token must have a log-probability")
        return self


class _Completions(BaseModel):
    choice: _Choice = field_at("choices", 0)


class _Generation(BaseModel):
    prompt_token_ids: list[int]
    """The prompt, once the server's processor has filled the pictures' slots."""
    choice: _Choice = field_at("choices", 0)

    @field_validator("choice", mode="before")
    @classmethod
    def _as_completion(cls, choice: Any) -> Any:
        logprobs = [each.get("logprob") for each in (choice.get("logprobs") or {}).get("content") or ()]
        return choice | {"logprobs": {"token_logprobs": logprobs, "top_logprobs": [{}] * len(logprobs)}}


async def _complete(server: Server, name: str, prompt: Tokens, **parameters: Any) -> _Choice:
    body = {"model": name, "prompt": prompt, **_NEUTRAL_SAMPLING, **_AS_IDS, **parameters}
    return (await server.post("/v1/completions", body, _Completions)).choice


async def prompt_logprobs(server: Server, name: str, tokens: Tokens, start: int) -> Floats:
    """Returns the log-probabilities of `tokens[start:]`."""
    entries = (await _complete(server, name, tokens, max_tokens=1, prompt_logprobs=0)).prompt_logprobs or []
    try:
        return np.array([(entries[at] or {})[tokens[at]].logprob for at in range(start, len(tokens))])
    except LookupError:
        raise UserError(f"{server} returned no log-probabilities for part of a prompt.") from None


def exact_modes(sampling: SamplingSettings) -> list[str]:
    """Returns each `--logprobs-mode` that matches `Completion.logprobs`: after temperature, before any truncation."""
    modes = []
    if sampling.temperature in (0, 1):
        modes.append("raw_logprobs")
    is_truncated = sampling.top_p < 1 or sampling.top_k or sampling.min_p
    if sampling.temperature == 0 or not is_truncated:
        modes.append("processed_logprobs")
    return modes


@dataclass(frozen=True, eq=False)
class Endpoint:
    """A server that has been checked. Its methods take `name`, the server's name for the model or its adapter."""

    server: Server
    info: ServerInfo
    base_name: str

    def replicas(self) -> list["Endpoint"]:
        """Returns an Endpoint for each data-parallel rank, since each has a prefix cache of its own."""
        if self.info.replicas == 1:
            return [self]
        return [replace(self, server=replace(self.server, replica=rank)) for rank in range(self.info.replicas)]

    def can_read(self, request: ReadRequest) -> bool:
        """Returns whether the server can compute this exact measure. It scores given tokens at temperature 1 only."""
        measure, limit = request.measure, self.info.max_logprobs
        known = measure == LogProbs(1.0) or (type(measure) is TopTokens and (limit < 0 or measure.k <= limit))
        return known and len(request.tokens) < self.info.context and not has_pictures(request.tokens)

    async def generate(self, name: str, request: GenerationRequest, chat: ChatFormat, routers: Routers) -> Completion:
        """Returns a completion whose log-probabilities follow the server's `--logprobs-mode`."""
        sampling = request.sampling
        if (length := len(request.prefix) + sampling.max_tokens) > self.info.context:
            raise UserError(
                f"{self.server} has a context of {self.info.context:,} tokens, and a prompt plus its response may need "
                f"{length:,}. Start it with a higher --max-model-len, or lower sampling.max_tokens."
            )
        wants_routes = bool(routers) and self.info.reports_routes and request.scored
        complete: Callable[..., Awaitable[_Choice]] = functools.partial(_complete, self.server)
        if chat.processor and has_pictures(request.prefix):
            if request.with_alternatives:
                raise UserError("With vLLM, loss.score_centering is only for prompts that have no images.")
            complete = functools.partial(self._complete_with_pictures, chat.processor)
        choice = await complete(
            name,
            request.prefix,
            **sampling.model_dump(include={"max_tokens", "temperature", "top_p", "top_k", "min_p", "stop"}),
            seed=request.seed,
            logprobs=ALTERNATIVES if request.with_alternatives else 0,
            stop_token_ids=sorted(chat.end_tokens),
            skip_special_tokens=False,  # A stop string may contain a special token.
            spaces_between_special_tokens=False,
            routed_experts_prompt_start=len(request.routes) if wants_routes else len(request.prefix) - 1,
        )
        tokens, truncated = tuple(choice.token_ids), choice.finish_reason == "length"
        if len(tokens) > sampling.max_tokens or (truncated and len(tokens) < sampling.max_tokens):
            raise UserError(
                f"{self.server} cut a response at {len(tokens):,} tokens, where the limit was {sampling.max_tokens:,}. "
                "Start it with --generation-config vllm, and no --override-generation-config."
            )
        if end := _early_stop(request, tokens, chat):
            tokens, truncated = tokens[:end], False
        completion = Completion(tokens, np.array(choice.logprobs[: len(tokens)]), truncated)
        if request.with_alternatives:
            alternatives = [self._likeliest(top, ALTERNATIVES) for top in choice.top_logprobs[: len(tokens)]]
            completion = replace(completion, alternatives=np.array(alternatives))
        if not wants_routes:
            return completion
        count = len(request.prefix) + len(tokens) - 1 - len(request.routes)
        return replace(completion, routes=request.routes + self._routes(choice, count, routers))

    async def top_tokens(self, name: str, prefix: Tokens, k: int) -> Floats:
        """Returns the top k next tokens' ids and log-probabilities [2, k].

        It generates one token, because a request for `prompt_logprobs` would bypass the prefix cache.
        """
        top = (await _complete(self.server, name, prefix, max_tokens=1, logprobs=k, temperature=0.0)).top_logprobs[0]
        return self._likeliest(top, k)

    def _likeliest(self, top: dict[int, float], k: int) -> Floats:
        if len(top) < k:
            raise UserError(f"{self.server} returned only {len(top)} of the {k} likeliest tokens.")
        return np.array(sorted(top.items(), key=lambda entry: -entry[1])[:k]).T

    def _routes(self, choice: _Choice, count: int, routers: Routers) -> Routes:
        """Returns the routes of the first `count` tokens that the server reports."""
        with contextlib.suppress(ValueError, EOFError, IndexError):
            ids = np.load(io.BytesIO(base64.b64decode(choice.routed_experts or "")))
            ids = np.sort(ids[:count, list(routers.layers.values())])
            # A layer that the server doesn't record has only zeros.
            are_distinct = (ids[..., 1:] > ids[..., :-1]).all()
            if (
                ids.shape == (count, len(routers), routers.top_k)
                and are_distinct
                and np.isin(ids, range(routers.experts)).all()
            ):
                return routers.pack(ids)
        raise UserError(
            f"{self.server} reports experts that don't fit the model's routers. "
            "To train without replaying them, start it with --no-enable-return-routed-experts."
        )

    async def _complete_with_pictures(
        self, processor: Processor, name: str, prompt: Tokens, **parameters: Any
    ) -> _Choice:
        ids, pictures = processor.as_slots(prompt)
        body = {
            "model": name,
            "token_ids": ids,
            "content_parts": [{"type": "image_url", "url": picture.url()} for picture in pictures],
            "sampling_params": _NEUTRAL_SAMPLING | {"logprobs": 0} | parameters,
            "return_token_ids": True,
        }
        reply = await self.server.post("/inference/v1/generate", body, _Generation)
        if reply.prompt_token_ids != processor.as_placeholders(prompt):
            raise UserError(
                f"{self.server} turns an image into other tokens than the model's processor does here. "
                "Start it with the same settings in --mm-processor-kwargs as in model.processor_args."
            )
        return reply.choice


def _early_stop(request: GenerationRequest, tokens: Tokens, chat: ChatFormat) -> int | None:
    """Returns how many tokens to keep if a stop string started in the inherited tokens, which vLLM doesn't check."""
    stops = request.sampling.stop
    if not stops or not request.inherited:
        return None
    reach = max(len(stop.encode()) for stop in stops)
    tail = request.prefix[-min(reach, request.inherited) :]
    texts = [chat.tokenizer.decode(list(tail + tokens[:end])) for end in range(min(reach, len(tokens)) + 1)]
    ends = (end for end, text in enumerate(texts) if any(text.count(stop) > texts[0].count(stop) for stop in stops))
    return next(ends, None)
