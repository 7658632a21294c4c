"""The decoder of every model family, in three blocks: the embedding, a layer, and the head.

`nn` has the modules of a job's software, and `w` the block's weights by the names in `weights.py`.
"""

from typing import NamedTuple

import numpy as np

from spmd.tensor.dispatch import ops

from .architecture import Architecture, Experts, Layer
from .autograd import Tensor, cast
from .linears import Weights
from .modules import Modules, capped, dropout

LATENT_EPSILON = 1e-6
"""That of the norms inside latent attention, whatever the config says of the others."""


class Tables(NamedTuple):
    """What a layer knows of positions. Rotary tables are [1, sequence, 1, size], and a mask is square."""

    cos: Tensor | None
    sin: Tensor | None
    mask: Tensor | None


def embedding(nn: Modules, model: Architecture, w: Weights, tokens: Tensor, positions: Tensor) -> Tensor:
    x = nn.embed(tokens, w["embedding"], cut=True)
    if model.embedding_scale != 1:
        x = x * model.embedding_scale
    if model.learned_positions:
        x = x + nn.embed(positions, w["positions"], cut=False)
    return dropout(x, model.dropout.embedding)


def decoder_layer(
    nn: Modules, model: Architecture, layer: Layer, w: Weights, x: Tensor, at: Tables
) -> Tensor:
    h = nn.norm(x, w, "attention_norm")
    q, k, v = latent_heads(nn, model, w, h, at) if model.latent else heads(nn, model, w, h, at)
    h = nn.row(nn.attend(q, k, v, layer.window, at.mask), w, "o")
    x = nn.add(x, nn.norm(h, w, "attention_post_norm") if model.post_norms else h)
    h = nn.norm(x, w, "mlp_norm")
    h = mixture(nn, model.experts, w, h) if layer.routed and model.experts else mlp(nn, w, h)
    return nn.add(x, nn.norm(h, w, "mlp_post_norm") if model.post_norms else h)


def head(nn: Modules, model: Architecture, w: Weights, x: Tensor) -> Tensor:
    """The logits."""
    (logits,) = nn.column(nn.norm(x, w, "final_norm"), w, "embedding" if model.tied_embeddings else "head")
    return capped(logits, model.logit_cap)


def heads(nn: Modules, model: Architecture, w: Weights, x: Tensor, at: Tables) -> list[Tensor]:
    q, k, v = nn.column(x, w, "q", "k", "v")
    if model.qk_norm:
        q, k = nn.norm(q, w, "q_norm"), nn.norm(k, w, "k_norm")
    if at.cos is not None:
        q, k = (rotated(nn, each, at, 0, model.rotary_size) for each in (q, k))
    return [q, k, v]


def latent_heads(nn: Modules, model: Architecture, w: Weights, x: Tensor, at: Tables) -> list[Tensor]:
    latent, shared = nn.replicated(x, w, "kv_down", "k_rotary")
    if "q_down" in w:
        x = nn.norm(nn.replicated(x, w, "q_down")[0], w, "q_norm", LATENT_EPSILON)
    (q,) = nn.column(x, w, "q")
    k, v = nn.column(nn.norm(latent, w, "kv_norm", LATENT_EPSILON), w, "k", "v")
    shared = nn.for_each_head(nn.rotate(shared[:, :, None], at.cos, at.sin), model.heads)
    q = rotated(nn, q, at, model.head_size - model.rotary_size, model.head_size)
    return [q, np.concatenate([k, shared], axis=-1), v]


def rotated(nn: Modules, x: Tensor, at: Tables, start: int, stop: int) -> Tensor:
    """With the features from `start` to `stop` rotated, which are the first or the last of each head."""
    if stop - start == x.shape[-1]:
        return nn.rotate(x, at.cos, at.sin)
    parts = list(np.split(x, [start or stop], axis=-1))
    parts[bool(start)] = nn.rotate(parts[bool(start)], at.cos, at.sin)
    return np.concatenate(parts, axis=-1)


def mlp(nn: Modules, w: Weights, x: Tensor) -> Tensor:
    names = ("gate", "up") if "gate" in w else ("up",)
    return nn.row(nn.activation(*nn.column(x, w, *names)), w, "down")


def mixture(nn: Modules, experts: Experts, w: Weights, x: Tensor) -> Tensor:
    logits = cast(nn.replicated(x, w, "router")[0], nn.precision.master)
    scores = ops.softmax(logits) if experts.scoring == "softmax" else ops.sigmoid(logits)
    shares, chosen = ops.topk(in_best_groups(experts, scores), k=experts.per_token)
    if experts.normalized:
        shares = shares / ops.sum(shares, axis=-1, keepdim=True)
    y = nn.experts(x, chosen, cast(shares * experts.scale, x.dtype), w, nn.activation)
    return y + mlp(nn, w, x) if experts.shared else y


def in_best_groups(experts: Experts, scores: Tensor) -> Tensor:
    """The scores, with 0 for the experts outside the groups whose two best scores add up highest."""
    if experts.groups_per_token >= experts.groups:
        return scores
    grouped = scores.reshape(*scores.shape[:2], experts.groups, -1)
    merit = ops.sum(ops.topk(grouped, k=min(2, grouped.shape[-1]))[0], axis=-1, keepdim=True)
    least = ops.min(ops.topk(merit, k=experts.groups_per_token, axis=2)[0], axis=2, keepdim=True)
    return np.where(merit >= least, grouped, 0).reshape(scores.shape)
