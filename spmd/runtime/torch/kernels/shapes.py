"""Ops that only move elements. Where they can, they give views."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spmd.rules.attributes import Ints
from spmd.rules.block_context import BlockContext, Region
from spmd.rules.ops.permuting import left_to_roll
from spmd.rules.ops.repeating import copies_of
from spmd.rules.ops.slicing import overlap, selection_of

from ..registry import kernel, result_dtype
from ..tensors import summed


@kernel("reshape", "flatten", "squeeze", "unsqueeze", takes="any")
def reshape(x: Tensor, *, context: BlockContext) -> Tensor:
    return x.reshape(context.outputs[0].shape)


@kernel("reshape_grad", "flatten_grad", takes="any")
def reshape_grad(x: Tensor, out_grad: Tensor) -> Tensor:
    return out_grad.reshape(x.shape)


@kernel("transpose", takes="any")
def transpose(x: Tensor, *, perm: Ints | None) -> Tensor:
    return x.permute(tuple(range(x.ndim))[::-1] if perm is None else perm)


@kernel("expand", "expand_as", takes="any")
def expand(x: Tensor, *_: Tensor | None, context: BlockContext) -> Tensor:
    return x.expand(context.outputs[0].shape)


@kernel("concat", takes="complex", casts=result_dtype)
def concat(*x: Tensor, axis: int) -> Tensor:
    return torch.cat(x, axis)


@kernel("concat_grad", takes="any")
def concat_grad(*tensors: Tensor, axis: int) -> Sequence[Tensor]:
    return tuple(tensors[-1].split([part.shape[axis] for part in tensors[:-1]], axis))


@kernel("stack", takes="complex", casts=result_dtype)
def stack(*x: Tensor, axis: int) -> Tensor:
    return torch.stack(x, axis)


@kernel("unbind", takes="any")
def unbind(x: Tensor, *, axis: int) -> Sequence[Tensor]:
    return tuple(x.unbind(axis))


@kernel("split", "split_with_num", takes="any")
def split(x: Tensor, *, axis: int, context: BlockContext) -> Sequence[Tensor]:
    return tuple(x.split([piece.shape[axis] for piece in context.outputs], axis))


class _Slice(NamedTuple):
    """`slicing.overlap` for torch, whose slices cannot run backwards."""

    shape: tuple[int, ...]
    theirs: tuple[slice, ...]
    flipped: list[int]
    ours: tuple[Any, ...]


@lru_cache(maxsize=4096)
def _slice(source: Region, result: Region, attrs: tuple[tuple[str, Any], ...]) -> _Slice:
    shape, theirs, ours = overlap(selection_of(len(source.shape), **dict(attrs)), source, result)
    taken = [range(n)[part] for n, part in zip(source.shape, theirs, strict=False) if isinstance(part, slice)]
    rising = [part if part.step > 0 else part[::-1] for part in taken]
    forwards = tuple(slice(part[0], part[-1] + 1, part.step) if part else slice(0) for part in rising)
    return _Slice(tuple(shape), forwards, [dim for dim, part in enumerate(taken) if part.step < 0], ours)


@kernel("slice", "strided_slice", takes="complex")
def slice_(x: Tensor, *, context: BlockContext, **attrs: Any) -> Tensor:
    shape, theirs, flipped, ours = _slice(context.inputs[0], context.outputs[0], tuple(attrs.items()))
    out = held = x[theirs].flip(flipped) if flipped else x[theirs]
    if held.shape != shape:
        out = x.new_zeros(shape)
        out[ours] = held
    return out.reshape(context.outputs[0].shape)


@kernel("slice_grad", "strided_slice_grad", takes="complex")
def slice_grad(x: Tensor, out_grad: Tensor, *, context: BlockContext, **attrs: Any) -> Tensor:
    shape, theirs, flipped, ours = _slice(*context.inputs, tuple(attrs.items()))
    x_grad, held = out_grad.new_zeros(x.shape), out_grad.reshape(shape)[ours]
    x_grad[theirs] = held.flip(flipped) if flipped else held
    return x_grad


@kernel("flip", takes="complex")
def flip(x: Tensor, *, axis: Ints | None) -> Tensor:
    return x.flip(tuple(range(x.ndim)) if axis is None else axis)


def _rolled(x: Tensor, held: Region, out: Region, shifts: Ints, axis: Ints) -> Tensor:
    if left := left_to_roll(held, out, shifts, axis):
        return x.roll(tuple(left.values()), tuple(left))
    return x.roll(shifts[0] % x.numel()) if x.ndim and x.numel() else x


@kernel("roll", takes="complex")
def roll(x: Tensor, *, shifts: Ints, axis: Ints, context: BlockContext) -> Tensor:
    return _rolled(x, context.inputs[0], context.outputs[0], shifts, axis)


@kernel("roll_grad", takes="complex")
def roll_grad(x: Tensor, out_grad: Tensor, *, shifts: Ints, axis: Ints, context: BlockContext) -> Tensor:
    return _rolled(out_grad, context.inputs[1], context.outputs[0], tuple(-shift for shift in shifts), axis)


@kernel("tril_triu", "triu", takes="complex")
def triu(x: Tensor, *, diagonal: int, lower: bool = False, context: BlockContext) -> Tensor:
    *_, top, left = context.inputs[0].start
    own = max(min(diagonal + top - left, x.shape[-1]), -x.shape[-2])
    return x.tril(own) if lower else x.triu(own)


@kernel("tril", takes="complex")
def tril(x: Tensor, *, diagonal: int, context: BlockContext) -> Tensor:
    return triu(x, diagonal=diagonal, lower=True, context=context)


@kernel("tile", takes="complex")
def tile(x: Tensor, *, context: BlockContext) -> Tensor:
    return x.repeat([count for count, _ in copies_of(tuple(x.shape), context.outputs[0].shape)])


@kernel("tile_grad", takes="complex")
def tile_grad(x: Tensor, out_grad: Tensor) -> Tensor:
    pairs = out_grad.reshape(tuple(chain(*copies_of(tuple(x.shape), tuple(out_grad.shape)))))
    return summed(pairs, tuple(range(0, pairs.ndim, 2))).reshape(x.shape)


@kernel("repeat_interleave", takes="complex")
def repeat_interleave(x: Tensor, *, axis: int, context: BlockContext) -> Tensor:
    return x.repeat_interleave(context.outputs[0].shape[axis] // max(x.shape[axis], 1), axis)


@kernel("repeat_interleave_grad", takes="complex")
def repeat_interleave_grad(x: Tensor, out_grad: Tensor, *, axis: int) -> Tensor:
    dim, size = axis % x.ndim, x.shape[axis]
    return summed(out_grad.unflatten(dim, (size, out_grad.shape[dim] // max(size, 1))), [dim + 1])
