"""Rotary position embedding and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spmd.rules.block_context import BlockContext, Region
from spmd.rules.declaration import Attrs
from spmd.rules.ops.rotary import require_position

from ..registry import kernel
from ..tensors import indices, span, wide


def _tables(
    angles: Sequence[Tensor | None], block: Region, device: torch.device, attrs: Attrs
) -> list[Tensor]:
    """The sines and the cosines for a block, in a shape that broadcasts to it."""
    (sin, cos, positions), adjacent, time_major = angles, attrs["use_neox_rotary_style"], attrs["time_major"]
    if sin is None or cos is None:
        pairs = (
            indices(block, 3, device)[::2] // 2
            if adjacent
            else torch.arange(block.shape[3] // 2, device=device)
        )
        rows = indices(block, int(not time_major), device)[None] if positions is None else positions
        turns = rows[..., None] * attrs["rotary_emb_base"] ** (-2 * pairs.double() / block.whole[3])
        turns = turns.repeat_interleave(2, -1) if adjacent else turns.tile(2)
        tables = [turns.sin(), turns.cos()]
    else:
        tables = [table[0, :, 0] if table.ndim == 4 else table for table in (sin, cos)]
        for end in span(positions) if positions is not None and positions.numel() else ():
            require_position(end, len(tables[0]))
        tables = [table[None] if positions is None else table[positions.long()] for table in tables]
    return [(table.transpose(0, 1) if time_major else table).unsqueeze(2) for table in tables]


def _partners(x: Tensor, adjacent: bool) -> Tensor:
    if adjacent:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.tensor_split(2, -1)
    return torch.cat([-second, first], -1)


def _rotated(x: Tensor, tables: Sequence[Tensor], adjacent: bool, backwards: bool) -> Tensor:
    values = wide(x)
    sin, cos = (table.to(values.dtype) for table in tables)
    if backwards:
        return (values * cos).sub_(_partners(values * sin, adjacent))
    return (values * cos).addcmul_(_partners(values, adjacent), sin)


@kernel("fused_rotary_position_embedding")
def rotary(
    *tensors: Tensor | None, context: BlockContext, device: torch.device, **attrs: Any
) -> list[Tensor]:
    tables = _tables(tensors[3:], context.inputs[0], device, attrs)
    return [_rotated(x, tables, attrs["use_neox_rotary_style"], False) for x in tensors[:3] if x is not None]


@kernel("fused_rotary_position_embedding_grad")
def rotary_grad(
    *tensors: Tensor | None, context: BlockContext, device: torch.device, **attrs: Any
) -> list[Tensor]:
    tables = _tables(tensors[:3], context.inputs[3], device, attrs)
    return [_rotated(g, tables, attrs["use_neox_rotary_style"], True) for g in tensors[3:] if g is not None]
