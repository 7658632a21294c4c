"""The weights of each block of a model. Matrices are [outputs, inputs], as in PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

from .architecture import Architecture, Layer


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    cut: int | None = None
    """The dim that tensor parallelism cuts."""
    expert: bool = False
    """Whether dim 0 counts experts."""


def embedding_weights(model: Architecture) -> Iterator[Weight]:
    yield Weight("embedding", (model.vocabulary, model.hidden), 0)
    if model.learned_positions:
        yield Weight("positions", (model.learned_positions, model.hidden))


def head_weights(model: Architecture) -> Iterator[Weight]:
    yield from _norm(model, "final_norm", model.hidden)
    yield Weight("embedding" if model.tied_embeddings else "head", (model.vocabulary, model.hidden), 0)


def layer_weights(model: Architecture, layer: Layer) -> Iterator[Weight]:
    for name in ("attention_norm", "mlp_norm", *["attention_post_norm", "mlp_post_norm"] * model.post_norms):
        yield from _norm(model, name, model.hidden)
    yield from _latent_attention(model) if model.latent else _attention(model)
    yield from _linear("o", (model.hidden,), (model.heads, model.value_size), 1, model.output_bias)
    if not (layer.routed and model.experts):
        yield from _mlp(model, model.mlp_width, model.mlp_bias)
        return
    experts = model.experts
    yield Weight("router", (experts.count, model.hidden))
    for name in ("experts_gate", "experts_up"):
        yield Weight(name, (experts.count, experts.width, model.hidden), 1, expert=True)
    yield Weight("experts_down", (experts.count, model.hidden, experts.width), 2, expert=True)
    if experts.shared:
        yield from _mlp(model, experts.shared * experts.width, bias=False)


def _attention(model: Architecture) -> Iterator[Weight]:
    hidden = (model.hidden,)
    yield from _linear("q", (model.heads, model.head_size), hidden, 0, model.qkv_bias)
    yield from _linear("k", (model.kv_heads, model.head_size), hidden, 0, model.qkv_bias)
    yield from _linear("v", (model.kv_heads, model.value_size), hidden, 0, model.qkv_bias)
    for name in ("q_norm", "k_norm") * model.qk_norm:
        yield from _norm(model, name, model.head_size)


def _latent_attention(model: Architecture) -> Iterator[Weight]:
    assert model.latent
    hidden, query_rank, kv_rank = (model.hidden,), model.latent.query_rank, model.latent.kv_rank
    if query_rank:
        yield from _linear("q_down", (query_rank,), hidden, None, model.qkv_bias)
        yield from _norm(model, "q_norm", query_rank)
    yield from _linear("kv_down", (kv_rank,), hidden, None, model.qkv_bias)
    yield from _linear("k_rotary", (model.rotary_size,), hidden, None, model.qkv_bias)
    yield from _norm(model, "kv_norm", kv_rank)
    yield Weight("q", (model.heads, model.head_size, query_rank or model.hidden), 0)
    yield Weight("k", (model.heads, model.head_size - model.rotary_size, kv_rank), 0)
    yield Weight("v", (model.heads, model.value_size, kv_rank), 0)


def _mlp(model: Architecture, width: int, bias: bool) -> Iterator[Weight]:
    for name in ("gate", "up") if model.gated else ("up",):
        yield from _linear(name, (width,), (model.hidden,), 0, bias)
    yield from _linear("down", (model.hidden,), (width,), 1, bias)


def _linear(
    name: str, outputs: tuple[int, ...], inputs: tuple[int, ...], cut: int | None, bias: bool
) -> Iterator[Weight]:
    yield Weight(name, outputs + inputs, cut)
    if bias:
        yield Weight(f"{name}_bias", outputs, 0 if cut == 0 else None)


def _norm(model: Architecture, name: str, size: int) -> Iterator[Weight]:
    yield Weight(name, (size,))
    if model.norm == "layer":
        yield Weight(f"{name}_bias", (size,))
