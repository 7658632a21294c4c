"""Converters for ops that regroup, reorder, cut, join and pad."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.tensor.dispatch import ops
from spmd.tensor.numpy.sizes import Size, sizes_of

from ..graph import Slot, Value
from .table import along, converts, expanded, permuted, reshaped, sizes, sliced, supported, typed

RESHAPES = """view reshape _unsafe_view _reshape_alias view_as reshape_as flatten unflatten ravel squeeze
    unsqueeze prims.split_dim prims.collapse_view prims.squeeze"""


@converts(RESHAPES)
def reshape(x: Value, /, out: Slot, **_: object) -> Value:
    supported(x.dtype == out.dtype, "reading a tensor's bits as another dtype")
    return reshaped(x, out.shape)


converts("expand expand_as broadcast_to")(lambda x, /, out, **_: expanded(x, out.shape))
converts("copy")(lambda _, source, /, out: expanded(_fitted(typed(source, out.dtype), out.ndim), out.shape))


def _fitted(x: Value, ndim: int) -> Value:
    """Without the leading dims of size 1 that it has too many."""
    return reshaped(x, x.shape[max(x.ndim - ndim, 0) :])


@converts("prims.broadcast_in_dim")
def broadcast_in_dim(x: Value, /, shape: list[int], broadcast_dimensions: list[int], out: Slot) -> Value:
    own = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return expanded(reshaped(x, tuple(own.get(dim, 1) for dim in range(out.ndim))), out.shape)


def permutation(ndim: int, dims: Sequence[int] | None = None, dim0: int = 0, dim1: int = -1) -> list[int]:
    """That of `permute`, `transpose` or `t`."""
    if dims is not None:
        return [dim % ndim for dim in dims]
    perm = list(range(ndim))
    if perm:
        perm[dim0], perm[dim1] = perm[dim1], perm[dim0]
    return perm


converts("permute transpose t")(lambda x, /, **dims: permuted(x, permutation(x.ndim, **dims)))


@converts("slice")
def slice_(x: Value, /, dim: int, start: Value, end: Value, step: int) -> Value:
    if all(isinstance(bound, int | None) for bound in (start, end)):
        return sliced(x, dim, start, end, step)
    supported(step == 1, "a step between bounds that depend on the data")
    length = sizes(x)[dim]
    start, end = (
        bound + (bound < 0) * length
        for bound in (0 if start is None else start, length if end is None else end)
    )
    return _between(x, dim, start, end)


def _between(x: Value, dim: int, start: Value, stop: Value) -> Value:
    """A slice whose bounds depend on the data."""
    line = x[tuple(slice(None) if each == dim % x.ndim else 0 for each in range(x.ndim))]
    places = ops.cumsum(ops.full_like(line, value=1, dtype="int64"), exclusive=True)
    inside = ops.logical_and(ops.greater_equal(places, start), ops.less_than(places, stop))
    return ops.index_select(x, ops.flatten(ops.nonzero(inside)), axis=dim)


@converts("select")
def select(x: Value, /, dim: int, index: Value) -> Value:
    return (
        x[(*[slice(None)] * (dim % x.ndim), index)]
        if type(index) is int
        else ops.index_select(x, index, axis=dim)
    )


@converts("split split_with_sizes chunk unsafe_split unsafe_chunk unsafe_split_with_sizes")
def split(
    x: Value, /, dim: int, outs: Sequence[Slot], split_sizes: Sequence[Value] = (), **_: object
) -> Value:
    sections = [out.shape[dim] for out in outs]
    if None not in sections:
        return ops.split(x, sections=sections, axis=dim) if len(outs) > 1 else x
    supported(split_sizes, "equal pieces of a size that depends on the data")
    return [_between(x, dim, *bounds) for bounds in pairwise(accumulate(split_sizes, initial=0))]


converts("unbind")(lambda x, /, dim: ops.unbind(x, axis=dim))


@converts("cat concat concatenate prims.cat")
def cat(tensors: list[Value], /, dim: int, out: Slot) -> Value:
    parts = [typed(x, out.dtype) for x in tensors if 0 not in x.shape]
    return ops.concat(*parts, axis=dim) if len(parts) > 1 else parts[0]


converts("stack")(lambda tensors, /, dim, out: ops.stack(*(typed(x, out.dtype) for x in tensors), axis=dim))
converts("flip prims.rev")(lambda x, /, dims: ops.flip(x, axis=dims) if dims and x.ndim else x)
converts("roll")(lambda x, /, shifts, dims: ops.roll(x, shifts=shifts, axis=dims if x.ndim else ()))
converts("tril")(lambda x, /, diagonal: ops.tril(x, diagonal=diagonal))
converts("triu")(lambda x, /, diagonal: ops.triu(x, diagonal=diagonal))


@converts("repeat")
def repeat(x: Value, /, repeats: list[int], out: Slot) -> Value:
    shape = (1,) * (out.ndim - x.ndim) + x.shape
    if all(1 in pair for pair in zip(shape, repeats, strict=True)):
        return expanded(x, out.shape)
    return ops.tile(x, repeat_times=repeats)


@converts("repeat_interleave")
def repeat_interleave(
    x: Value, repeats: Value = None, /, dim: int | None = None, output_size: int | None = None, *, out: Slot
) -> Value:
    if dim is None:
        x, dim = reshaped(x, (None,)), 0
    if type(repeats) is int and x.shape[dim] is not None and out.shape[dim] == x.shape[dim] * repeats:
        return ops.repeat_interleave(x, repeats=repeats, axis=dim)
    supported(getattr(repeats, "shape", None) == (x.shape[dim],), "this form")
    sources = ops.searchsorted(ops.cumsum(repeats), np.arange(sizes(out)[dim]), right=True)
    return ops.index_select(x, sources, axis=dim)


@converts("pad constant_pad_nd")
def pad(x: Value, widths: list[int], /, mode: str = "constant", value: float | None = None) -> Value:
    """The widths start at the last dim. A negative one cuts."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    supported(mode != "circular" or min(widths, default=0) >= 0, "circular padding that cuts")
    paddings = [max(width, 0) for pair in pairs for width in pair]
    if any(paddings):
        how = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
        x = ops.pad(x, paddings=paddings, pad_value=typed(value or 0, x.dtype).item().real, mode=how)
    for dim, (before, after) in enumerate(pairs):
        if min(before, after) < 0:
            x = sliced(x, dim, max(-before, 0), sizes(x)[dim] + min(after, 0))
    return x


converts("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, widths, /: pad(x, widths, "reflect"))
converts("replication_pad1d replication_pad2d replication_pad3d")(lambda x, widths, /: pad(x, widths, "edge"))


@converts("diagonal")
def diagonal(x: Value, /, offset: int, dim1: int, dim2: int) -> Value:
    return np.diagonal(x, offset, dim1, dim2)


@converts("unfold")
def unfold(x: Value, /, dimension: int, size: int, step: int, out: Slot) -> Value:
    if not x.ndim:
        return reshaped(x, out.shape)
    dim = dimension % x.ndim
    windows = ops.index_select(x, np.arange(sizes(out)[dim])[:, None] * step + np.arange(size), axis=dim)
    return permuted(windows, [*range(dim + 1), *range(dim + 2, out.ndim), dim + 1])


def offsets(shape: Sequence[int], strides: Sequence[int], start: int) -> Array:
    """Where each element of a strided view lies in memory."""
    steps = [along(np.arange(size) * strides[dim], dim, len(shape)) for dim, size in enumerate(shape)]
    return np.asarray(sum(steps, np.int64(start)))


@converts("as_strided")
def as_strided(x: Value, /, size: list[int], stride: list[int], storage_offset: int | None) -> Value:
    """The reader lets only a contiguous x get here, and counts the offset from its start."""
    return ops.index_select(reshaped(x, (prod(sizes(x)),)), offsets(size, stride, storage_offset or 0))


@converts("sym_size")
def sym_size(x: Value, /, dim: int) -> Value:
    size = sizes_of(x)[dim]
    return size.tensor() if isinstance(size, Size) else size


converts("sym_numel")(lambda x, /: prod(sym_size(x, dim) for dim in range(x.ndim)))
