"""The `[loss]` table. A loss returns one term for each token, and the learner weights and averages them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from forkwise.core.errors import UserError
from forkwise.core.settings import Settings
from forkwise.core.user_code import blaming
from forkwise.samplers.base import SamplingSettings

if TYPE_CHECKING:
    from torch import Tensor

MAX_LOG_RATIO = 20.0
_LEAST_MASS, _LEAST_RATIO = 1e-30, 1e-6

ImportanceMode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


@dataclass(frozen=True)
class LossInputs:
    """The trained tokens of one micro-batch. Each tensor has one entry for each token."""

    logprobs: Tensor
    """Log-probabilities under the current weights. This is the only tensor here with a gradient."""
    old_logprobs: Tensor
    """Log-probabilities computed by the learner, under the weights from before this step's first update."""
    advantages: Tensor
    samples: Tensor
    """The index, within the micro-batch, of the sample that a token is in."""
    sampler_logprobs: Tensor | None = None
    """Log-probabilities as the sampler reported them, under its own weights. They are NaN in offline training."""
    reference_logprobs: Tensor | None = None
    """Log-probabilities under the initial weights. None unless the loss has `needs_reference` or a KL penalty."""
    logged: dict[str, Tensor] = field(default_factory=dict)
    """Values that a loss sets for logging. The learner sums them later, to avoid a sync in each micro-batch."""


class Loss(Settings, ABC):
    average: Literal["token", "response", "sum", "constant"] = "token"
    """How terms are averaged: "token" over all tokens; "response" within each response and then over responses;
    "sum" divides their sum by the number of responses, and "constant" by that times `sampling.max_tokens`.
    """
    count_masked: bool = False
    """Counts a response with no trained token, such as a masked truncated one, among the responses of `average`."""
    kl: NonNegativeFloat = 0.0
    """The coefficient of a KL penalty against the initial policy."""
    kl_bias_correction: bool = False
    """Multiplies each token's KL term by its importance ratio, which gives it the gradient of the reverse KL."""
    importance_cap: Annotated[float, Field(ge=1)] | Literal[False] = 2.0
    """Corrects for a sampler with other numerics or older weights: weights each token by the learner's probability
    over the sampler's, capped at this. `false` turns it off.
    """
    importance_floor: Annotated[float, Field(gt=0, le=1)] | None = None
    """A lower bound for that weight."""
    importance_mode: ImportanceMode = "token_truncate"
    """Whether that weight is each token's own or the product over its response, and whether one that is out of
    bounds is truncated to them or masked to 0.
    """
    score_centering: bool = False
    """Subtracts from each token's gradient its mean over the sampler's distribution. Bounded importance weights then
    don't pull the policy towards a sampler that differs from it.
    """
    renormalize: bool = True
    """With top-p, top-k or min-p, follows the gradient of the distribution that was sampled: the one over the tokens
    that they keep. With `false` it is the whole vocabulary's, as in verl, which is biased.
    """
    entropy_target: PositiveFloat | None = None
    """Adds an adaptive entropy bonus. Its weight rises while mean entropy is below this, and otherwise falls to 0."""
    entropy_step: PositiveFloat = 5e-4
    """How much the entropy bonus's weight changes in each step."""
    router_aux: NonNegativeFloat | None = None
    """The coefficient of the loss that balances a mixture's experts. Unset, it is the `router_aux_loss_coef` in the
    model's config, as in TRL. 0 turns it off, which saves a forward pass.
    """

    needs_reference: ClassVar[bool] = False
    """Whether `terms` reads `reference_logprobs`, which costs a copy of the weights and another forward pass."""
    skips_zero_advantages: ClassVar[bool] = False
    """Set it if a sample whose advantages are all 0 has no gradient. The learner then skips such samples."""

    @abstractmethod
    def terms(self, tokens: LossInputs) -> Tensor:
        """Returns each token's loss. The learner applies the weights, adds any KL penalty, and averages."""


def check_centering(loss: Loss, sampling: SamplingSettings) -> None:
    if not loss.score_centering:
        return
    if not loss.importance_cap or loss.importance_mode.startswith("sequence"):
        raise UserError("loss.score_centering needs an importance_cap, and an importance_mode that is by token.")
    if sampling.top_p < 1 or sampling.top_k or sampling.min_p:
        raise UserError("loss.score_centering needs sampling from the whole vocabulary, with no top_p, top_k or min_p.")


def checked_terms(loss: Loss, tokens: LossInputs) -> Tensor:
    """Calls a loss and checks its result, since it may be a user's."""
    with blaming(loss, "terms"):
        terms = loss.terms(tokens)
    if getattr(terms, "shape", None) != tokens.logprobs.shape or not getattr(terms, "requires_grad", False):
        raise UserError(
            f"{type(loss).__name__}.terms must return a tensor with a term for each token, computed from "
            f"tokens.logprobs, not {terms!r:.80}."
        )
    return terms


def importance_weights(loss: Loss, log_ratios: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Given log(old / sampler's probability) of each token, returns its weight, and whether that was out of bounds."""
    if loss.importance_mode.startswith("sequence"):
        log_ratios = _response_sums(log_ratios, samples)
    return _bounded(loss, _ratios(log_ratios))


def mean_score(loss: Loss, logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Returns a term [T] whose gradient is the sampler's mean of a token's importance weight times ∇ log p.

    Both arguments are [k, T], for the sampler's k likeliest tokens. Over the rest, the two distributions are taken to
    be proportional. Since p ∇ log p sums to 0 over all tokens, the rest's sum is minus that of these k
    (arXiv 2609.20807).
    """
    sampler = sampler_logprobs.exp()
    learner = logprobs.detach().exp().where(sampler > 0, 0)
    weights, _ = _bounded(loss, learner / sampler.clamp(min=_LEAST_MASS))
    rest_ratio = ((1 - learner.sum(0)) / (1 - sampler.sum(0)).clamp(min=_LEAST_MASS)).clamp(min=_LEAST_RATIO)
    rest_weight, _ = _bounded(loss, rest_ratio)
    return ((sampler * weights - rest_weight / rest_ratio * learner) * logprobs).sum(0)


def _bounded(loss: Loss, ratios: Tensor) -> tuple[Tensor, Tensor]:
    truncated = ratios.clamp(loss.importance_floor, loss.importance_cap)
    is_outside = truncated != ratios
    return truncated.masked_fill(is_outside, 0) if loss.importance_mode.endswith("mask") else truncated, is_outside


def _ratios(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _response_sums(values: Tensor, samples: Tensor) -> Tensor:
    """Returns, for each token, the sum of the values in its response."""
    # The token count bounds the sample count. `bincount` would sync with the host to get the exact size.
    return values.new_zeros(len(values)).index_add_(0, samples, values)[samples]


class Clipped(Loss):
    """PPO's clipped objective, with an importance ratio for each token."""

    clip_low: NonNegativeFloat = 0.2
    """A token's importance ratio is clipped below at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """A token's importance ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Dual-clip PPO: a token with a negative advantage gets no gradient once its ratio is above this."""

    skips_zero_advantages: ClassVar[bool] = True

    def terms(self, tokens: LossInputs) -> Tensor:
        ratios = _ratios(self._log_ratios(tokens))
        plain = ratios * tokens.advantages
        clipped = ratios.clamp(1 - self.clip_low, 1 + self.clip_high) * tokens.advantages
        gains = plain.where(plain <= clipped, clipped)
        if self.dual_clip:
            gains = gains.maximum((self.dual_clip * tokens.advantages).clamp(max=0))
        tokens.logged["clipped"] = gains != plain
        return -gains

    def _log_ratios(self, tokens: LossInputs) -> Tensor:
        return tokens.logprobs - tokens.old_logprobs


class SequenceClipped(Clipped):
    """GSPO: all tokens of a response share one importance ratio, the geometric mean of their own ratios."""

    clip_low: NonNegativeFloat = 3e-4
    """A response's importance ratio is clipped below at 1 minus this."""
    clip_high: NonNegativeFloat = 4e-4
    """A response's importance ratio is clipped above at 1 plus this."""

    def _log_ratios(self, tokens: LossInputs) -> Tensor:
        own = (tokens.logprobs - tokens.old_logprobs).detach()
        means = _response_sums(own, tokens.samples) / _response_sums(own.new_ones(len(own)), tokens.samples)
        # The value is per response but the gradient is per token, so that advantages may vary within a response.
        return means + (tokens.logprobs - tokens.logprobs.detach())


class ResponseClipped(Clipped):
    """RLOO's: all tokens of a response share its importance ratio, the product of their own ratios."""

    clip_low: NonNegativeFloat = 0.2
    """A response's importance ratio is clipped below at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """A response's importance ratio is clipped above at 1 plus this."""

    def _log_ratios(self, tokens: LossInputs) -> Tensor:
        sums = _response_sums((tokens.logprobs - tokens.old_logprobs).detach(), tokens.samples)
        return sums + (tokens.logprobs - tokens.logprobs.detach())


class Cispo(Loss):
    """CISPO: a token keeps its gradient where PPO would clip it, weighted by its capped importance ratio."""

    max_ratio: PositiveFloat = 5.0
    """The cap on a token's importance ratio."""

    skips_zero_advantages: ClassVar[bool] = True

    def terms(self, tokens: LossInputs) -> Tensor:
        ratios = _ratios(tokens.logprobs.detach() - tokens.old_logprobs)
        tokens.logged["clipped"] = ratios > self.max_ratio
        return -ratios.clamp(max=self.max_ratio) * tokens.advantages * tokens.logprobs


class Sapo(Loss):
    """SAPO: in place of a clip, a token's gradient fades smoothly as its importance ratio moves away from 1."""

    tau_positive: PositiveFloat = 1.0
    """How fast it fades, for a token with a positive advantage."""
    tau_negative: PositiveFloat = 1.05
    """How fast it fades, for a token with a negative advantage."""

    skips_zero_advantages: ClassVar[bool] = True

    def terms(self, tokens: LossInputs) -> Tensor:
        advantages = tokens.advantages
        taus = advantages.new_full(advantages.shape, self.tau_negative).masked_fill(advantages > 0, self.tau_positive)
        gates = (taus * (_ratios(tokens.logprobs - tokens.old_logprobs) - 1)).sigmoid()
        return -4 / taus * gates * advantages


class Likelihood(Loss):
    """The negative log-likelihood times the advantage. With advantages of 1, this is supervised fine-tuning."""

    skips_zero_advantages: ClassVar[bool] = True

    def terms(self, tokens: LossInputs) -> Tensor:
        return -tokens.advantages * tokens.logprobs


LOSSES: dict[str, type[Settings]] = {
    "clipped": Clipped,
    "sequence": SequenceClipped,
    "response": ResponseClipped,
    "cispo": Cispo,
    "sapo": Sapo,
    "likelihood": Likelihood,
}
