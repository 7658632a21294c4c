"""The topk base: the rules of ops that pick or scan along one axis, and of their gradients.

Merging replicates that axis and keeps all others. An axis of None stands for the flattened tensor.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from spmd.mesh.blocks import Shape, Sizes, volume
from spmd.mesh.dtypes import Array, DType, accumulator, as_dtype
from spmd.mesh.spec import TensorSpec

from ..block_context import Region
from ..patterns import around, axis_of, fits, require, require_kind, write_shape
from ..protocols import Ops, TensorLike
from ..signature import Collective, Pattern, Signature, signature


class Lanes(NamedTuple):
    """The factors of an op along `n`: of x, of its results, of the other dims, and those kept whole."""

    dims: list[str]
    out: Pattern
    rows: list[str]
    whole: list[str]

    @classmethod
    def of(cls, x: TensorSpec, axis: int | None, length: str) -> "Lanes":
        """`length` names the results' factor on the axis."""
        dims = around(x.ndim, axis or 0)
        if axis is None:
            return cls(dims, [tuple(dims)], [], dims)
        rows = [dim for dim in dims if dim != "n"]
        return cls(dims, around(x.ndim, axis, length), rows, ["n", length])

    def gathers(self, shared: Mapping[str, DType], width: int = 1) -> list[Collective]:
        return [Collective("all_gather", self.rows, dtype, width, why) for why, dtype in shared.items()]


def forward_rule(
    x: TensorSpec,
    axis: int | None,
    dtypes: Sequence[DType],
    *,
    k: int | None = None,
    shared: Mapping[str, DType] | None = None,
    linear: bool = False,
) -> Signature:
    """`a n b -> a n b, ...`, or `a n b -> a k b, ...` if `k` is given.

    `shared` is what a distributed kernel gathers for each row, one value or `k`, by purpose.
    """
    lanes = Lanes.of(x, axis, "n" if k is None else "k")
    return signature(
        [lanes.dims],
        [lanes.out] * len(dtypes),
        whole=lanes.whole,
        linear=[[0]] if linear else [],
        spread="n" if shared else "",
        collectives=lanes.gathers(shared or {}, k or 1),
        sizes={} if k is None else {"k": k},
        dtypes=dtypes,
    )


def backward_rule(
    x: TensorSpec,
    indices: TensorSpec,
    out_grad: TensorSpec,
    axis: int | None,
    shape: Shape,
    *,
    shared: Mapping[str, DType] | None = None,
    indices_first: bool = False,
) -> Signature:
    """`a n b, a k b, a k b -> a n b`, in which `indices` and `out_grad` have `shape`.

    A rank that sees all of these two can fill its own block of `n`. With `shared` they are cut like x.
    """
    require_kind(indices, "indices", "integer")
    require(
        fits(indices.shape, shape) and fits(out_grad.shape, shape) and fits(indices.shape, out_grad.shape),
        f"indices and out_grad must both have the shape of the forward result, {write_shape(shape)}",
    )
    lanes = Lanes.of(x, axis, "n" if shared else "k")
    return signature(
        [lanes.out, lanes.dims, lanes.out] if indices_first else [lanes.dims, lanes.out, lanes.out],
        [lanes.dims],
        whole=lanes.whole,
        spread="n",
        collectives=lanes.gathers(shared or {}),
        dtypes=[x.dtype],
    )


def length_of(shape: Shape, axis: int | None) -> int | None:
    """How many elements lie along the axis."""
    if axis is None or not shape:
        return None if None in shape else volume(shape)
    return shape[axis_of(axis, len(shape))]


def index_dtype(name: str, length: int | None) -> DType:
    """The dtype that the user chose for positions below `length`."""
    require(name in ("int32", "int64"), f"dtype is that of the indices, so it is int32 or int64, not {name}")
    require(name == "int64" or wire_dtype(length) == name, f"int32 cannot count to {length}; use int64")
    return as_dtype(name)


def wire_dtype(length: int | None) -> DType:
    """The dtype in which ranks send each other positions below `length`."""
    return np.dtype("int32" if length is None or length < 2**31 else "int64")


def to_last(x: Array, axis: int | None) -> Array:
    """`x` with the axis last, which is how the kernels see it. A scalar becomes one element."""
    return x.reshape(x.size) if axis is None or not x.ndim else np.moveaxis(x, axis, -1)


def from_last(x: Array, axis: int | None, shape: Sizes) -> Array:
    """Undo `to_last`, for a result of `shape`."""
    return x.reshape(shape) if axis is None or not shape else np.moveaxis(x, -1, axis)


def span_of(block: Region, axis: int | None) -> tuple[int, int]:
    """Where on the axis a block of x starts, and the axis's whole length."""
    if axis is None or not block.whole:
        return sum(block.start[:1]) * prod(block.whole[1:]), prod(block.whole)
    return block.start[axis], block.whole[axis]


def require_indices(indices: Array, length: int) -> None:
    if indices.size:
        require_within(int(indices.min()), int(indices.max()), length)


def require_within(low: int, high: int, length: int) -> None:
    require(
        low >= 0 and high < length,
        f"indices holds {low if low < 0 else high}, but the axis has {length} elements; "
        "pass the indices that the forward op gave",
    )


def scatter_add(positions: Array, values: Array, length: int, dtype: DType) -> Array:
    """Rows of `length` zeros with `values` added at `positions`. Positions outside a row are left out."""
    rows = positions.shape[:-1]
    totals = np.zeros(prod(rows) * length, accumulator(dtype))
    flat = positions + np.arange(prod(rows)).reshape(*rows, 1) * length
    inside = (positions >= 0) & (positions < length)
    if not inside.all():
        flat, values = flat[inside], values[inside]
    np.add.at(totals, flat.ravel(), values.astype(totals.dtype, copy=False).ravel())
    return totals.reshape(*rows, length)


def picked(ops: Ops, g: TensorLike, indices: TensorLike, axis: int | None) -> TensorLike:
    """The gradient of a gradient op's `out_grad`: `g` at `indices`."""
    if axis is None:
        return ops.take_along_axis(ops.reshape(g, shape=[-1]), indices, axis=0)
    return ops.take_along_axis(g, indices, axis=axis) if g.ndim else g
