"""Attention and its gradient: fused where PyTorch's kernels fit, and round a ring where keys are sharded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spmd.rules.block_context import BlockContext, Outputs, Stages
from spmd.rules.declaration import invoke
from spmd.rules.ops.attention_blocks import Scoring, given_spans
from spmd.rules.ops.attention_ring import Library, ring_backward, ring_forward

from ..attention_tiles import Tile, pull_of
from ..fused_attention import Fused
from ..registry import kernel
from ..tensors import wide_dtype


def _bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    """It copies, as a view would need its offset and its strides aligned."""
    width = x.shape[-1] * x.element_size() // dtype.itemsize
    return x.new_empty(x.numel()).copy_(x.reshape(-1)).view(dtype).view(*x.shape[:-1], width)


_TORCH = Library(
    Tile,
    pull_of,
    concat=torch.cat,
    packed=lambda x, dtype: x.to(dtype).contiguous(),
    zeros=lambda like, shape, dtype: like.new_zeros(shape, dtype=dtype),
    bits=_bits,
    accumulator=wide_dtype,
)


def _tile(masks: Sequence[Tensor], context: BlockContext, attrs: Any) -> Tile:
    return Tile(invoke(Scoring.of, [], attrs, context), *given_spans(context), masks)


@kernel("flash_attention", rounds_inside=True)
def attention(
    q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, context: BlockContext, **attrs: Any
) -> tuple[Tensor, Tensor]:
    tile = _tile(masks, context, attrs)
    fused = Fused.of(tile, q, k, v)
    return fused.forward(q, k, v) if fused else tile.attend(q, k, v).results(q)


@kernel("flash_attention")
def attention_ring(
    q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, context: BlockContext, **attrs: Any
) -> Stages[Outputs]:
    return (yield from ring_forward(q, k, v, masks, invoke(Scoring.of, [], attrs, context), context, _TORCH))


@kernel("flash_attention_grad", rounds_inside=True)
def attention_grad(*tensors: Tensor, context: BlockContext, **attrs: Any) -> Sequence[Tensor]:
    q, k, v, out, lse, out_grad, lse_grad, *masks = tensors
    tile = _tile(masks, context, attrs)
    if lse_grad is None and (fused := Fused.of(tile, q, k, v, out, out_grad)):
        return fused.backward(q, k, v, out, lse, out_grad)
    return tile.gradients(q, k, v, out_grad, lse, pull_of(out, out_grad, lse_grad))


@kernel("flash_attention_grad")
def attention_grad_ring(*tensors: Tensor, context: BlockContext, **attrs: Any) -> Stages[Outputs]:
    scoring = invoke(Scoring.of, [], attrs, context)
    return (yield from ring_backward(tensors[:6], tensors[6], tensors[7:], scoring, context, _TORCH))
