"""Decides, by trying it, whether a model can run over prefix trees."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from forkwise.errors import UserError
from forkwise.models.attention import IMPLEMENTATION, Layer, TreeAttention, Unshareable
from forkwise.models.language_model import LanguageModel
from forkwise.models.tree import PrefixTree

logger = logging.getLogger(__name__)


@torch.no_grad()
def share_prefixes(model: LanguageModel) -> None:
    """Switches a model to attention over trees if that gives its own logits, and otherwise says why not."""
    trunk, *branches = np.random.default_rng(0).integers(model.config.vocab_size, size=(3, 6)).tolist()
    sequences = [(*trunk, *branch) for branch in branches]
    tree = PrefixTree(sequences)
    expected = model.base(model.tensor(sequences), use_cache=False).logits

    def gives_expected(hidden: Tensor) -> bool:
        found = model.logits(hidden[model.tensor(np.stack(tree.paths))]).float().log_softmax(-1)
        wanted = expected.float().log_softmax(-1)
        tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
        return bool((found - wanted).norm() <= tolerance * (wanted - wanted.mean(-1, keepdim=True)).norm())

    name = type(model.base).__name__
    if not gives_expected(model.hidden_states(tree)):
        raise UserError(f"{name} is not supported: its logits are not its output layer's, scaled or capped.")

    shapes: dict[nn.Module, tuple[torch.Size, torch.Size]] = {}
    windows: list[int | None] = []
    attention = TreeAttention(tree, np.arange(len(tree)), model.device)

    def record_shapes(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shapes[layer.module] = key[0, :, 0].shape, value[0, :, 0].shape
        windows.append(layer.window)
        return attention(layer, query, key, value)

    own_implementation = model.config._attn_implementation
    try:
        _check_config(model)
        model.base.set_attn_implementation(IMPLEMENTATION)
        tokens, positions = model.tensor(tree.tokens)[None], model.tensor(tree.positions)[None]
        if not gives_expected(model.decode(tokens, positions, record_shapes)[0]):
            raise Unshareable("a trial pass over a tree gave other logits")
        if windows != _declared_windows(model.config):
            raise Unshareable("its layers don't attend as its config says")
        model.cache_shapes = shapes
    except Unshareable as reason:
        model.base.set_attn_implementation(own_implementation)
        logger.warning("%s can't share prefixes, so it runs unshared, which is slower: %s.", name, reason)


def _check_config(model: LanguageModel) -> None:
    """Rules out what a short trial could miss."""
    if others := set(getattr(model.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise Unshareable(f"it has {' and '.join(sorted(others))} layers")
    if not model.base.is_backend_compatible():
        raise Unshareable("its attention can't be replaced")
    rope = getattr(model.config, "rope_parameters", None) or {}
    tables = [rope, *(table for table in rope.values() if isinstance(table, dict))]  # One for each layer type.
    if any(table.get("rope_type") in ("dynamic", "longrope") for table in tables):
        raise Unshareable("its position encoding depends on the longest sequence in a pass")


def _declared_windows(config: Any) -> list[int | None]:
    """Some models apply a window only through their own mask, which a tree replaces."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
