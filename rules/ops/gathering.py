"""Ops that read by index, and their gradients: index_select, gather, gather_nd and take_along_axis."""

import numpy as np

from spmd.mesh.dtypes import Array, Rng
from spmd.mesh.spec import TensorSpec

from ..block_context import BlockContext
from ..declaration import sample
from ..patterns import around, axis_of, letters, require, require_kind, write_shape
from ..registry import OpFields, op
from ..signature import Signature, signature
from .adjoints import adjoint
from .lookups import add_up, indices_into, locate, read, read_at, slots


def index_dims(ndim: int) -> list[str]:
    return ["i"] if ndim == 1 else [f"i{dim}" for dim in range(ndim)]


def _indexed_dim(x: TensorSpec, index: TensorSpec, axis: int) -> int:
    require_kind(index, "the index", "integer")
    require(x.ndim, "a scalar has no dim to index; unsqueeze it first")
    return axis_of(axis, x.ndim)


def index_select_rule(x: TensorSpec, index: TensorSpec, *, axis: int) -> Signature:
    """`a n b, i -> a i b`."""
    dim, dims, picks = _indexed_dim(x, index, axis), around(x.ndim, axis), index_dims(index.ndim)
    return signature(
        [dims, picks],
        [dims[:dim] + picks + dims[dim + 1 :]],
        gathered="n",
        linear=[[0]],
        shapes=[x.shape[:dim] + index.shape + x.shape[dim + 1 :]],
    )


def along_axis(rng: Rng, x: Array, index: Array, *rest: Array, axis: int = 0) -> list[Array]:
    """Random inputs, with an index that is in range on an axis of x."""
    return [x, indices_into(rng, index, x.shape[axis]), *rest]


_SELECTING: OpFields = {
    "samples": [
        sample("f32[5,3]", "i64[4]"),
        sample("bf16[2,5]", "i32[3,2]", axis=-1),
        sample("i32[4,2]", "u8[]"),
    ],
    "valid": along_axis,
    "position_free": True,
    "priced_as": "lookup",
    "grad": lambda ops, g, out, x, index, *, axis: [ops.index_select_grad(x, index, g, axis=axis)],
}


@op(index_select_rule, **_SELECTING)
def index_select(x: Array, index: Array, /, *, axis: int = 0, context: BlockContext) -> Array:
    """The slices of x that index names along an axis; the dims of index take that axis's place."""
    dim = axis % x.ndim
    positions, held = locate(index, context.inputs[0], dim)
    return read(x, (*[slice(None)] * dim, positions), held, x.ndim - dim - 1)


@op(index_select_rule, **_SELECTING)
def gather(x: Array, index: Array, /, *, axis: int = 0, context: BlockContext) -> Array:
    """The slices of x that index names along an axis, as index_select gives them."""
    return index_select(x, index, axis=axis, context=context)


@op(
    adjoint(index_select_rule),
    samples=[sample("f32[5,3]", "i64[4]", "f32[4,3]"), sample("f16[2,5]", "i32[3,2]", "f16[2,3,2]", axis=1)],
    valid=along_axis,
    grad=lambda ops, g, out, x, index, _, *, axis: [None, None, ops.index_select(g, index, axis=axis)],
    aliases=["gather_grad"],
    position_free=True,
)
def index_select_grad(
    x: Array, index: Array, out_grad: Array, /, *, axis: int = 0, context: BlockContext
) -> Array:
    """The gradient of index_select's x: each slice of out_grad is added where it came from."""
    return add_up(
        x, slots(x, lambda numbers: index_select(numbers, index, axis=axis, context=context)), out_grad
    )


def gather_nd_rule(x: TensorSpec, index: TensorSpec) -> Signature:
    """`n0 n1 a, i k -> i a`."""
    require_kind(index, "the index", "integer")
    depth = index.shape[-1] if index.ndim else None
    require(
        depth is not None and 0 < depth <= x.ndim,
        f"the last dim of index holds coordinates in x, so its size must be known, from 1 to {x.ndim}",
    )
    assert depth is not None
    rest, picks = letters(x.ndim - depth), index_dims(index.ndim - 1)
    return signature(
        [[f"n{dim}" for dim in range(depth)] + rest, [*picks, "k"]],
        [picks + rest],
        whole="k",
        linear=[[0]],
        shapes=[index.shape[:-1] + x.shape[depth:]],
    )


def coordinates(rng: Rng, x: Array, index: Array, *rest: Array) -> list[Array]:
    """Random inputs, with an index whose rows are coordinates in x."""
    return [x, indices_into(rng, index, x.shape[: index.shape[-1]]), *rest]


@op(
    gather_nd_rule,
    samples=[sample("f32[4,3,2]", "i64[5,2]"), sample("i32[4,3]", "i32[2,3,1]"), sample("f16[4]", "i64[1]")],
    valid=coordinates,
    grad=lambda ops, g, out, x, index: [ops.gather_nd_grad(x, index, g)],
    priced_as="lookup",
)
def gather_nd(x: Array, index: Array, /, *, context: BlockContext) -> Array:
    """The parts of x whose leading coordinates lie along the last dim of index."""
    return read_at(x, list(np.moveaxis(index, -1, 0)), context.inputs[0])


@op(
    adjoint(gather_nd_rule),
    samples=[sample("f32[4,3,2]", "i64[5,2]", "f32[5,2]")],
    valid=coordinates,
    grad=lambda ops, g, out, x, index, _: [None, None, ops.gather_nd(g, index)],
)
def gather_nd_grad(x: Array, index: Array, out_grad: Array, /, *, context: BlockContext) -> Array:
    """The gradient of gather_nd's x."""
    return add_up(x, slots(x, lambda numbers: gather_nd(numbers, index, context=context)), out_grad)


def take_along_axis_rule(arr: TensorSpec, indices: TensorSpec, *, axis: int) -> Signature:
    """`a n b, a i b -> a i b`. Picking one element a row, as a loss does, keeps `n` sharded under merge."""
    along, dims = _indexed_dim(arr, indices, axis), around(arr.ndim, axis)
    misfit = f"indices {write_shape(indices.shape)} do not fit arr {write_shape(arr.shape)}"
    require(indices.ndim == arr.ndim, f"{misfit}; both must have the same number of dims")
    cropped = []
    for name, size, taken in zip(dims, arr.shape, indices.shape, strict=True):
        if name != "n" and size is not None and taken is not None and taken != size:
            require(taken < size, f"{misfit}; except on axis {axis} they must not be larger")
            cropped.append(name)
    picks = around(arr.ndim, axis, "i")
    return signature(
        [dims, picks],
        [picks],
        whole=cropped,
        gathered=() if indices.shape[along] == 1 else "n",
        linear=[[0]],
        shapes=[indices.shape],
    )


@op(
    take_along_axis_rule,
    samples=[sample("f32[4,5]", "i64[4,1]", axis=-1), sample("i32[4,3,2]", "i32[5,2,2]")],
    valid=along_axis,
    grad=lambda ops, g, out, arr, indices, *, axis: [ops.take_along_axis_grad(arr, indices, g, axis=axis)],
    position_free=True,
    priced_as="lookup",
)
def take_along_axis(arr: Array, indices: Array, /, *, axis: int = 0, context: BlockContext) -> Array:
    """For each element of indices, the element of arr that it names along an axis."""
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[axis], held = locate(indices, context.inputs[0], axis % arr.ndim)
    return read(arr, tuple(key), held, 0)


@op(
    adjoint(take_along_axis_rule),
    samples=[
        sample("f32[4,5]", "i64[4,1]", "f32[4,1]", axis=-1),
        sample("f64[4,3,2]", "i32[5,2,2]", "f64[5,2,2]"),
    ],
    valid=along_axis,
    grad=lambda ops, g, out, arr, indices, _, *, axis: [
        None,
        None,
        ops.take_along_axis(g, indices, axis=axis),
    ],
    position_free=True,
)
def take_along_axis_grad(
    arr: Array, indices: Array, out_grad: Array, /, *, axis: int = 0, context: BlockContext
) -> Array:
    """The gradient of take_along_axis's arr."""
    return add_up(arr, slots_along(arr, indices, axis, context), out_grad)


def slots_along(arr: Array, indices: Array, axis: int, context: BlockContext) -> Array:
    return slots(arr, lambda numbers: take_along_axis(numbers, indices, axis=axis, context=context))
