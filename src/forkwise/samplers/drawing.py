"""From logits to tokens. Shapes: R rows, S responses (several may share a row), V vocabulary."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256


def draw(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, top_p: float, top_k: int
) -> tuple[Tensor, Tensor]:
    """A token [S] and its log-probability for each response, from its row of logits [R, V].

    Each response brings its own two uniform numbers [S, 2], so its tokens don't depend on the batch.
    """
    logits = logits.float()
    probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1)[rows]
    else:
        allowed = _truncate(probabilities, top_p, top_k) if top_k or top_p < 1 else probabilities
        if spare := -allowed.shape[-1] % _BLOCK:
            allowed = pad(allowed, (0, spare))
        # A block first and then a token in it: that needs no running sum over the vocabulary.
        blocks = allowed.unflatten(-1, (-1, _BLOCK))
        block = _invert(blocks.sum(-1)[rows], uniforms[:, 0])
        tokens = block * _BLOCK + _invert(blocks[rows, block], uniforms[:, 1])
    return tokens, probabilities[rows, tokens].log()


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The first index at which the running sum reaches a share in (0, 1] of the total."""
    sums = weights.cumsum(-1)
    return (sums < (1 - uniforms[:, None]) * sums[:, -1:]).sum(-1)


def _truncate(probabilities: Tensor, top_p: float, top_k: int) -> Tensor:
    top = probabilities.topk(min(top_k or _BLOCK, probabilities.shape[-1])).values
    if top_k:
        top_p_mass = top_p * top.sum(-1, keepdim=True)
    else:
        top_p_mass = torch.full_like(top[:, :1], top_p)
        if (top.sum(-1) < top_p).any():  # Sorting it all is slow, and seldom needed.
            top = probabilities.sort(descending=True).values
    kept = (top.cumsum(-1) - top < top_p_mass).sum(-1, keepdim=True)
    return probabilities * (probabilities >= top.gather(-1, (kept - 1).clamp(min=0)))  # NaNs keep none.
