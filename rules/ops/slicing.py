"""slice and strided_slice, and their gradients.

A dim that is taken entire keeps its sharding. One that is shifted or thinned keeps it too, and each rank
fetches what its block lacks. Where one element is picked, the rank that holds it gives it and the others give
zeros, which is a partial sum.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.mesh.spec import TensorSpec

from ..attributes import Attr, Ints
from ..block_context import BlockContext, Region
from ..declaration import sample
from ..patterns import axes_of, letters, require
from ..registry import op
from ..signature import Halo, Signature, Span, signature
from .adjoints import adjoint

END = 2**31 - 1
"""An end from here on takes all of an unknown dim."""


class Selection(NamedTuple):
    """The slice of each dim that is named, and the dims that the result drops."""

    slices: Mapping[int, slice]
    dropped: Ints


def selection_of(
    ndim: int, *, axes: Ints, starts: Ints, ends: Ints, decrease_axis: Ints, strides: Ints = (), **_: object
) -> Selection:
    steps = strides or (1,) * len(axes)
    require(ndim or not axes, "a scalar has no dim to slice; unsqueeze it first")
    require(
        len(axes) == len(starts) == len(ends) == len(steps),
        f"starts, ends and any strides must have one entry for each of axes {list(axes)}",
    )
    require(all(steps), f"strides {list(steps)} must not hold 0")
    slices = dict(zip(axes_of(axes, ndim, "axes"), map(slice, starts, ends, steps), strict=True))
    dropped = axes_of(decrease_axis, ndim, "decrease_axis")
    require(set(dropped) <= set(slices), f"decrease_axis {list(decrease_axis)} must be among the axes")
    return Selection(slices, dropped)


def _shifted(x: TensorSpec, selection: Selection) -> dict[int, range]:
    """The dims that get a halo, and the positions that are taken of them."""
    taken = {dim: range(x.shape[dim] or 0)[part] for dim, part in selection.slices.items()}
    return {dim: part for dim, part in taken.items() if len(part) > 1 and part != range(x.shape[dim] or 0)}


def _span(taken: range, start: int, stop: int) -> Span:
    """Where these of the taken elements lie."""
    ends = taken[start], taken[stop - 1]
    return min(ends), max(ends) + 1


def _among(taken: range, start: int, stop: int) -> Span:
    """Which of the taken elements lie in this span."""
    if taken.step > 0:
        return bisect_left(taken, start), bisect_left(taken, stop)
    return len(taken) - bisect_left(taken[::-1], stop), len(taken) - bisect_left(taken[::-1], start)


def _slice_rule(x: TensorSpec, **attrs: Any) -> Signature:
    selection = slices, dropped = selection_of(x.ndim, **attrs)
    names, shifted = letters(x.ndim), _shifted(x, selection)
    kept, shape = [], []
    for dim, (name, size) in enumerate(zip(names, x.shape, strict=True)):
        everything = range(END if size is None else size)
        taken = everything[slices.get(dim, slice(None))]
        if dim in dropped:
            require(
                size is None or len(taken) == 1,
                f"dim {dim} is in decrease_axis, so its slice must have 1 element, not {len(taken)}",
            )
        else:
            kept.append(name if taken == everything or dim in shifted else f"{name}'")
            shape.append(None if size is None else len(taken))
    return signature(
        [names],
        [kept],
        gathered=set(names) ^ set(kept) | {names[dim] for dim in shifted},
        halos=[Halo(names[dim], partial(_span, taken)) for dim, taken in shifted.items()],
        linear=[[0]],
        shapes=[shape],
    )


def _slice_grad_rule(x: TensorSpec, out_grad: TensorSpec, **attrs: Any) -> Signature:
    names, shifted = letters(x.ndim), _shifted(x, selection_of(x.ndim, **attrs))
    halos = tuple(Halo(names[dim], partial(_among, taken), 1) for dim, taken in shifted.items())
    return replace(adjoint(_slice_rule)(x, out_grad, **attrs), halos=halos)


Key: TypeAlias = tuple[slice | EllipsisType, ...]


def overlap(selection: Selection, source: Region, result: Region) -> tuple[list[int], Key, Key]:
    """The shape of the result's block before dims are dropped, and the keys of what the two blocks share."""
    spans = iter(zip(result.start, result.shape, strict=True))
    shape, theirs, ours = [], [], []
    for dim, (size, start, length) in enumerate(zip(*source, strict=True)):
        first, count = (0, 1) if dim in selection.dropped else next(spans)
        wanted = range(size)[selection.slices.get(dim, slice(None))][first : first + count]
        low, high = _among(wanted, start, start + length)
        held = wanted[low:high] or range(start, start)
        stop = held.stop - start
        shape.append(count)
        theirs.append(slice(held.start - start, None if stop < 0 else stop, held.step))
        ours.append(slice(low, high))
    return shape, (*theirs, ...), (*ours, ...)


def _take(x: Array, context: BlockContext, **attrs: Any) -> Array:
    shape, theirs, ours = overlap(selection_of(x.ndim, **attrs), context.inputs[0], context.outputs[0])
    out = x[theirs]
    if list(out.shape) != shape:
        out = np.zeros(shape, x.dtype)
        out[ours] = x[theirs]
    return out.reshape(context.outputs[0].shape)


def _put_back(out_grad: Array, context: BlockContext, **attrs: Any) -> Array:
    source, result = context.inputs
    shape, theirs, ours = overlap(selection_of(len(source.shape), **attrs), source, result)
    x_grad = np.zeros(source.shape, out_grad.dtype)
    x_grad[theirs] = out_grad.reshape(shape)[ours]
    return x_grad


_PLAIN: dict[str, Attr] = {"axes": [1], "starts": [1], "ends": [-1]}
_DROPPING: dict[str, Attr] = {"axes": [0, -1], "starts": [-1, 0], "ends": [END, END], "decrease_axis": [0]}
_BACKWARDS: dict[str, Attr] = {"axes": [1], "starts": [-1], "ends": [-END], "strides": [-2]}
_SKIPPING: dict[str, Attr] = {"axes": [0], "starts": [1], "ends": [END], "strides": [2]}


@op(
    _slice_rule,
    samples=[sample("f32[4,6]", **_PLAIN), sample("i32[3,4]", **_DROPPING)],
    grad=lambda ops, g, out, x, **attrs: [ops.slice_grad(x, g, **attrs)],
    position_free=True,
    priced_as="view",
)
def slice_(
    x: Array,
    /,
    *,
    axes: Ints,
    starts: Ints,
    ends: Ints,
    infer_flags: Ints = (),
    decrease_axis: Ints = (),
    context: BlockContext,
) -> Array:
    """`x[start:end]` on each of the axes, without the dims in decrease_axis."""
    return _take(x, context, axes=axes, starts=starts, ends=ends, decrease_axis=decrease_axis)


@op(
    _slice_grad_rule,
    samples=[sample("f32[4,6]", "f32[4,4]", **_PLAIN), sample("f16[3,4]", "f16[4]", **_DROPPING)],
    grad=lambda ops, g, out, x, out_grad, **attrs: [None, ops.slice(g, **attrs)],
    position_free=True,
)
def slice_grad(
    x: Array,
    out_grad: Array,
    /,
    *,
    axes: Ints,
    starts: Ints,
    ends: Ints,
    infer_flags: Ints = (),
    decrease_axis: Ints = (),
    context: BlockContext,
) -> Array:
    """The gradient of slice's input."""
    return _put_back(out_grad, context, axes=axes, starts=starts, ends=ends, decrease_axis=decrease_axis)


@op(
    _slice_rule,
    samples=[sample("f32[4,5]", **_BACKWARDS), sample("bool[6,2]", **_SKIPPING)],
    grad=lambda ops, g, out, x, **attrs: [ops.strided_slice_grad(x, g, **attrs)],
    priced_as="view",
)
def strided_slice(
    x: Array,
    /,
    *,
    axes: Ints,
    starts: Ints,
    ends: Ints,
    strides: Ints,
    decrease_axis: Ints = (),
    context: BlockContext,
) -> Array:
    """`x[start:end:stride]` on each of the axes, without the dims in decrease_axis."""
    return _take(
        x, context, axes=axes, starts=starts, ends=ends, strides=strides, decrease_axis=decrease_axis
    )


@op(
    _slice_grad_rule,
    samples=[sample("f32[4,5]", "f32[4,3]", **_BACKWARDS), sample("f64[6,2]", "f64[3,2]", **_SKIPPING)],
    grad=lambda ops, g, out, x, out_grad, **attrs: [None, ops.strided_slice(g, **attrs)],
)
def strided_slice_grad(
    x: Array,
    out_grad: Array,
    /,
    *,
    axes: Ints,
    starts: Ints,
    ends: Ints,
    strides: Ints,
    decrease_axis: Ints = (),
    context: BlockContext,
) -> Array:
    """The gradient of strided_slice's input."""
    return _put_back(
        out_grad, context, axes=axes, starts=starts, ends=ends, strides=strides, decrease_axis=decrease_axis
    )
