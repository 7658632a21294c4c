"""The least that one block asks of one GPU, however its work is fused and overlapped."""

from collections.abc import Iterable
from math import prod, sqrt
from typing import NamedTuple

from spmd.cost.streams import JITTER

from ..architecture import Layer
from ..frameworks import framework_of
from ..job import MATERIALIZED, Job
from ..weights import Weight
from .rates import KERNELS, Rates

WIDTH = 2
"""Bytes of an activation."""


class Sizes(NamedTuple):
    """A block's parameters, by how they are spread over ranks."""

    cut: int
    whole: int
    experts: int

    @classmethod
    def of(cls, weights: Iterable[Weight]) -> "Sizes":
        sizes = dict.fromkeys(cls._fields, 0)
        for weight in weights:
            kind = "experts" if weight.expert else "whole" if weight.cut is None else "cut"
            sizes[kind] += prod(weight.shape)
        return cls(**sizes)


class Passes(NamedTuple):
    """One micro-batch through one block. The first three are bounds, in seconds and in bytes."""

    forward: float = 0.0
    backward: float = 0.0
    kept: float = 0.0
    attending: float = 0.0
    moving: float = 0.0
    exchanging: float = 0.0
    """Those three are parts of the forward pass: attention, memory-bound kernels, and collectives."""
    hidable: float = 0.0
    """No bound counts the rest. These seconds are of tp's collectives that may run beside compute,"""
    repeating: float = 0.0
    """of recomputation that goes op by op,"""
    circling: float = 0.0
    """of a ring that outlasts its attention,"""
    ramping: float = 0.0
    """of kernels that fill and drain,"""
    launching: float = 0.0
    """and of waiting for the host."""
    working: float = 0.0
    """The bytes that the backward pass works with."""


class _Tensors(NamedTuple):
    """The bytes of a layer's activations on one GPU."""

    stream: float
    """The residual stream, whole."""
    residual: float
    """The same, as it lies between layers."""
    heads: float
    """Queries, keys, values and results."""
    keys: float
    """Keys and values."""
    scores: float
    inner: float
    """One of an MLP's width."""
    routed: float

    @classmethod
    def of(cls, job: Job, layer: Layer) -> "_Tensors":
        model, token = job.architecture, _tokens(job) * WIDTH / job.tp
        experts = model.experts if layer.routed else None
        stream, head = token * model.hidden * job.tp, token * (model.head_size + model.value_size)
        return cls(
            stream,
            residual=stream / job.tp if job.sequence_parallel else stream,
            heads=head * (model.heads + model.kv_heads),
            keys=head * model.kv_heads,
            scores=token * model.heads * job.sequence * (job.attention in MATERIALIZED),
            inner=token
            * (experts.width * (experts.per_token + experts.shared) if experts else model.mlp_width),
            routed=token * model.hidden * experts.per_token if experts else 0.0,
        )


def layer_passes(job: Job, layer: Layer, sizes: Sizes, rates: Rates) -> Passes:
    model, framework, size = job.architecture, framework_of(job), _Tensors.of(job, layer)
    chosen = model.experts.per_token / model.experts.count if model.experts else 0.0
    multiplying = 2 * _tokens(job) / job.tp * (sizes.cut + chosen * sizes.experts) / rates.linear
    attending = _attention_seconds(job, layer, rates) + 2 * size.scores / rates.bandwidth
    moving = (7 * size.residual + (2 + model.gated) * size.inner + 2 * size.routed) / rates.bandwidth
    switching, ring = 2 * rates.collective("all_to_all", job.ep, 1, size.routed), 0.0
    if job.context == "all_to_all":
        switching += rates.collective("all_to_all", job.cp, job.tp, size.heads)
    else:
        ring = (job.cp - 1) * rates.send(job.cp, job.tp, size.keys)
    reducing = _reduction_seconds(job, size.stream, rates) * (1 if layer.routed or model.latent else 2)
    exchanging = switching + reducing * (not job.overlap_tp)

    forward = multiplying + attending + moving + exchanging
    backward = 2 * (multiplying + attending) + moving + switching
    kept = working = _saved_bytes(job, size) + size.scores
    repeating = 0.0
    if job.recompute == "full":
        backward, kept = backward + forward * (1 if framework.replays_whole_layers else 0.5), size.residual
    elif job.recompute == "selective" and framework.selective == "attention":
        backward, kept = backward + attending, kept - size.scores
    elif job.recompute == "selective":
        kept, repeating = size.residual + size.inner, (multiplying + exchanging) / 2 + moving
    both = forward + backward
    return Passes(
        *(forward, backward, kept, attending, moving, exchanging),
        hidable=reducing,
        repeating=repeating,
        circling=3 * max(ring - attending, ring / 10),
        ramping=sqrt(KERNELS * rates.floor * both),
        launching=(both**JITTER + rates.host**JITTER) ** (1 / JITTER) - both,
        working=working,
    )


def head_passes(job: Job, rates: Rates) -> Passes:
    framework, logits = framework_of(job), _tokens(job) * job.architecture.vocabulary / job.tp
    multiplying, moving = 2 * logits * job.architecture.hidden / rates.wide, WIDTH * logits / rates.bandwidth
    copies = (2 if framework.fused_loss else 6) * (job.tp if framework.gathers_logits else 1)
    working = copies * WIDTH * logits
    ramping = 2 * working / rates.bandwidth
    return Passes(multiplying + moving, 2 * multiplying + moving, ramping=ramping, working=working)


def _tokens(job: Job) -> float:
    return job.micro_batch * job.sequence / job.cp


def _saved_bytes(job: Job, size: _Tensors) -> float:
    """The inputs of the norms, the matmuls, the attention and the activation."""
    model, narrow = job.architecture, 0.5 if job.dtype == "fp8" else 1.0
    gathered = not (framework_of(job).regathers_sequence or size.routed or model.latent)
    normed = narrow * (size.stream if gathered else size.residual)
    return 2 * (size.residual + normed) + size.heads + (1 + model.gated + narrow) * size.inner + size.routed


def _attention_seconds(job: Job, layer: Layer, rates: Rates) -> float:
    model, window = job.architecture, min(layer.window or job.sequence, job.sequence)
    flops = 2 * _tokens(job) * model.heads * (model.head_size + model.value_size) / job.tp
    if job.attention in MATERIALIZED:
        return flops * job.sequence / rates.wide
    return flops * window * (1 - window / job.sequence / 2) / rates.attention


def _reduction_seconds(job: Job, size: float, rates: Rates) -> float:
    """Of the collectives around one pair of matmuls that tp cuts."""
    if not job.sequence_parallel:
        return rates.collective("all_reduce", job.tp, 1, size)
    gathering = rates.collective("all_gather", job.tp, 1, size / 2 if job.dtype == "fp8" else size)
    return gathering + rates.collective("reduce_scatter", job.tp, 1, size)
