"""Ops that put the same elements in another order: transpose, flip and roll."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.mesh.spec import TensorSpec

from ..attributes import Ints
from ..block_context import BlockContext, Region
from ..declaration import sample
from ..patterns import axes_of, axis_of, letters, require
from ..registry import op
from ..signature import Halo, Signature, signature
from .adjoints import adjoint


def _order(ndim: int, perm: Ints | None) -> Sequence[int]:
    if perm is None:
        return range(ndim)[::-1]
    require(len(perm) == ndim, f"perm {list(perm)} must list each of the {ndim} dims once")
    return axes_of(perm, ndim, "perm")


def _transpose_rule(x: TensorSpec, *, perm: Ints | None) -> Signature:
    dims = letters(x.ndim)
    return signature([dims], [[dims[dim] for dim in _order(x.ndim, perm)]], linear=[[0]])


@op(
    _transpose_rule,
    samples=[sample("f32[4,3]"), sample("i32[2,4,3]", perm=[1, -1, 0]), sample("f16[2,4,3]", perm=[2, 0, 1])],
    grad=lambda ops, g, out, x, *, perm: [ops.transpose(g, perm=np.argsort(_order(x.ndim, perm)).tolist())],
    aliases=["transpose2"],
    priced_as="view",
)
def transpose(x: Array, /, *, perm: Ints | None = None) -> Array:
    """x with its dims in the order of perm, by default reversed."""
    return x.transpose(perm)


def _along(x: TensorSpec, axes: Iterable[int], halo: Callable[[str, int], Halo] | None) -> Signature:
    """Elements move along `axes`. Without a `halo` for a factor and its dim, those stay whole."""
    dims, moving = letters(x.ndim), sorted(set(axes) & set(range(x.ndim)))
    halos = [halo(dims[dim], dim) for dim in moving if halo and x.shape[dim]]
    names = {dims[dim] for dim in moving}
    whole = names - {each.factor for each in halos}
    return signature(
        [dims], [dims], whole=whole, gathered=names - whole, halos=halos, linear=[[0]], shapes=[x.shape]
    )


def _flip_rule(x: TensorSpec, *, axis: Ints | None) -> Signature:
    def halo(factor: str, dim: int) -> Halo:
        size = x.shape[dim] or 0
        return Halo(factor, lambda start, stop: (size - stop, size - start))

    return _along(x, range(x.ndim) if axis is None else axes_of(axis, x.ndim), halo)


@op(
    _flip_rule,
    samples=[sample("f32[4,3]", axis=[-1]), sample("i8[2,3]")],
    grad=lambda ops, g, out, x, *, axis: [ops.flip(g, axis=axis)],
)
def flip(x: Array, /, *, axis: Ints | None = None) -> Array:
    """x in reverse order along the listed dims, by default all."""
    return np.flip(x, axis) if x.ndim else x


def _totals(ndim: int, shifts: Ints, axis: Ints) -> dict[int, int]:
    """How far each dim is rolled. A tensor of several dims that is rolled flat has no entry."""
    totals: dict[int, int] = {}
    for dim, shift in zip(axis or [0] * (ndim == 1), shifts if ndim else (), strict=False):
        totals[axis_of(dim, ndim)] = totals.get(axis_of(dim, ndim), 0) + shift
    return totals


def _roll_rule(x: TensorSpec, *, shifts: Ints, axis: Ints) -> Signature:
    require(
        len(shifts) == max(len(axis), 1),
        f"shifts {list(shifts)} must have one entry for each of axis {list(axis)}, or one if that is empty",
    )
    totals = _totals(x.ndim, shifts, axis)

    def halo(factor: str, dim: int) -> Halo:
        return Halo(factor, lambda start, stop: (start - totals[dim], stop - totals[dim]), wraps=True)

    return _along(x, [axis_of(dim, x.ndim) for dim in axis] or range(x.ndim), halo if totals else None)


def left_to_roll(held: Region, out: Region, shifts: Ints, axis: Ints) -> dict[int, int]:
    """For each dim. A block that was fetched already starts where the result does, and has nothing left."""
    totals = _totals(len(held.shape), shifts, axis).items()
    return {
        dim: (total + held.start[dim] - out.start[dim]) % max(held.whole[dim], 1) for dim, total in totals
    }


def _rolled(x: Array, held: Region, out: Region, shifts: Ints, axis: Ints) -> Array:
    if left := left_to_roll(held, out, shifts, axis):
        return np.roll(x, tuple(left.values()), tuple(left))
    return np.roll(x, shifts) if x.ndim else x


@op(
    _roll_rule,
    samples=[sample("f32[4,5]", shifts=[2], axis=[1]), sample("f64[3,2]", shifts=[-1])],
    grad=lambda ops, g, out, x, **attrs: [ops.roll_grad(x, g, **attrs)],
)
def roll(x: Array, /, *, shifts: Ints, axis: Ints = (), context: BlockContext) -> Array:
    """x shifted cyclically along the listed dims; an empty list rolls the flattened tensor."""
    return _rolled(x, context.inputs[0], context.outputs[0], shifts, axis)


def _roll_grad_rule(x: TensorSpec, out_grad: TensorSpec, *, shifts: Ints, axis: Ints) -> Signature:
    back = adjoint(_roll_rule)(x, out_grad, shifts=tuple(-shift for shift in shifts), axis=axis)
    return replace(back, halos=tuple(halo._replace(input=1) for halo in back.halos))


@op(
    _roll_grad_rule,
    samples=[sample("f32[4,5]", "f32[4,5]", shifts=[2, 1], axis=[1, -1])],
    grad=lambda ops, g, out, x, out_grad, **attrs: [None, ops.roll(g, **attrs)],
)
def roll_grad(x: Array, out_grad: Array, /, *, shifts: Ints, axis: Ints = (), context: BlockContext) -> Array:
    """The gradient of roll's input."""
    return _rolled(out_grad, context.inputs[1], context.outputs[0], tuple(-shift for shift in shifts), axis)
