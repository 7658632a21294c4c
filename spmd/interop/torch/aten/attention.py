"""Converters for attention, which stays one op."""

from collections.abc import Sequence
from math import prod

import numpy as np

from spmd.ir.tracing import traced_constant
from spmd.tensor.dispatch import ops

from ..graph import Slot, Value
from .table import converts, expanded, permuted, reshaped, sizes, typed

SWAPPED = [0, 2, 1, 3]
"""PyTorch has the heads before the sequence, and we have them after it."""


@converts("spmd.attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value],
    /,
    dropout: float,
    causal: bool,
    window: int | None,
    scale: float | None,
    out: Slot,
) -> Value:
    """On tensors of (batch, sequence, heads, head size)."""
    q, k, v = (typed(x, out.dtype) for x in (q, k, v))
    q = traced_constant(q) if dropout else q
    return ops.flash_attention(q, k, v, *masks, dropout=dropout, causal=causal, window=window, scale=scale)[0]


@converts("scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value,
    /,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    out: Slot,
) -> Value:
    """Any number of leading dims, which broadcast. PyTorch's first query stands at the first key."""
    *batch, heads, queries, _ = (1, 1, *sizes(out))[-max(out.ndim, 4) :]

    def batched(x: Value, own_heads: int | None = None) -> Value:
        shape = (1, 1, 1, *x.shape)[-3:]
        shape = (own_heads or shape[0], *shape[1:])
        return reshaped(expanded(x, (*batch, *shape)), (prod(batch), *shape))

    shared = max((1, *x.shape)[-3] for x in (k, v))
    keys = k.shape[-2]
    q, k, v = (permuted(x, SWAPPED) for x in (batched(q, heads), batched(k, shared), batched(v, shared)))
    masks = [] if mask is None else [batched(mask) if len(batch) > 1 else mask]
    if is_causal and queries != keys:
        masks, is_causal = [*masks, np.tri(queries, keys, dtype=bool)], False
    found = attention(q, k, v, masks, dropout_p, is_causal, None, scale, out)
    return reshaped(permuted(found, SWAPPED), out.shape)
