"""Ops that join tensors along one dim or take them apart: concat, stack, split and unbind."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from spmd.mesh.blocks import Shape
from spmd.mesh.dtypes import Array, promote
from spmd.mesh.spec import TensorSpec

from ..attributes import Ints
from ..block_context import BlockContext
from ..declaration import sample
from ..patterns import around, axis_of, letters, require
from ..protocols import Gradients, Ops, OutGrads, TensorLike, Tensors
from ..registry import op
from ..signature import Signature, signature
from .adjoints import adjoint, filled


def _dim(x: TensorSpec, axis: int) -> int:
    require(x.ndim, "a scalar has no dim to work along; unsqueeze it first")
    return axis_of(axis, x.ndim)


def _resized(shape: Shape, dim: int, size: int | None) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _concat_rule(*x: TensorSpec, axis: int) -> Signature:
    require(x, "it takes the tensors that were joined, then out_grad")
    along, dims = _dim(x[0], axis), around(x[0].ndim, axis)
    require(all(part.ndim == len(dims) for part in x), "all tensors must have the same number of dims")
    columns = list(zip(*(part.shape for part in x), strict=True))
    shape = tuple(next((size for size in sizes if size is not None), None) for sizes in columns)
    return signature(
        [dims] * len(x),
        [dims],
        whole="n" if len(x) > 1 else (),
        linear=[range(len(x))],
        shapes=[_resized(shape, along, None if None in columns[along] else sum(columns[along]))],
        dtypes=[promote(*(part.dtype for part in x))],
    )


def _cut(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    return np.split(x, list(accumulate(sizes[:-1])), axis)


def _common(x: Sequence[Array]) -> list[Array]:
    dtype = promote(*(part.dtype for part in x))
    return [part.astype(dtype, copy=False) for part in x]


@op(
    _concat_rule,
    samples=[sample("f32[4,2]", "f32[4,3]", axis=1), sample("i32[2,3]", "i64[1,3]", "i32[3,3]")],
    grad=lambda ops, g, out, *x, axis: ops.concat_grad(*x, g, axis=axis),
)
def concat(*x: Array, axis: int = 0) -> Array:
    """The tensors end to end along an axis."""
    return np.concatenate(_common(x), axis)


def _concat_grad_grad(ops: Ops, g: OutGrads, out: Tensors, *_: TensorLike, axis: int) -> Gradients:
    return [*[None] * len(out), ops.concat(filled(ops, g, out), axis=axis)]


@op(
    adjoint(_concat_rule),
    samples=[sample("f32[4,2]", "f32[4,3]", "f32[4,5]", axis=1)],
    grad=_concat_grad_grad,
    listed=True,
    priced_as="view",
)
def concat_grad(*tensors: Array, axis: int = 0) -> list[Array]:
    """The gradients of concat's inputs, from those inputs followed by out_grad."""
    *x, out_grad = tensors
    return _cut(out_grad, [part.shape[axis] for part in x], axis)


def _stack_rule(*x: TensorSpec, axis: int) -> Signature:
    return signature(
        [letters(x[0].ndim)] * len(x),
        [around(x[0].ndim + 1, axis)],
        whole="n",
        linear=[range(len(x))],
        sizes={"n": len(x)},
        dtypes=[promote(*(part.dtype for part in x))],
    )


@op(
    _stack_rule,
    samples=[sample("f32[4,3]", "f32[4,3]", axis=-1), sample("f16[]", "f32[]", "f32[]")],
    grad=lambda ops, g, out, *x, axis: ops.unbind(g, axis=axis),
)
def stack(*x: Array, axis: int = 0) -> Array:
    """Tensors of one shape, joined along a new dim."""
    return np.stack(_common(x), axis)


def _unbind_rule(x: TensorSpec, *, axis: int) -> Signature:
    count = x.shape[_dim(x, axis)]
    require(count, f"axis {axis} must have a known size of 1 or more, which is the number of outputs")
    return signature([around(x.ndim, axis)], [letters(x.ndim - 1)] * (count or 0), whole="n", linear=[[0]])


@op(
    _unbind_rule,
    samples=[sample("f32[4,2,3]", axis=1), sample("i64[3]")],
    grad=lambda ops, g, out, x, *, axis: [ops.stack(filled(ops, g, out), axis=axis)],
    aliases=["unstack"],
    listed=True,
    priced_as="view",
)
def unbind(x: Array, /, *, axis: int = 0) -> list[Array]:
    """The slices of x along an axis, each without that dim."""
    return list(np.moveaxis(x, axis, 0))


def _pieces(x: TensorSpec, axis: int, sizes: Sequence[int | None]) -> Signature:
    dims = around(x.ndim, axis)
    return signature(
        [dims],
        [dims] * len(sizes),
        whole="n" if len(sizes) > 1 else (),
        linear=[[0]],
        shapes=[_resized(x.shape, _dim(x, axis), size) for size in sizes],
    )


def _split_rule(x: TensorSpec, *, sections: Ints, axis: int) -> Signature:
    require(
        sections and min(sections) >= -1 and sections.count(-1) <= 1,
        f"sections {list(sections)} must list the pieces' sizes, with at most one -1 for what is left",
    )
    size, taken = x.shape[_dim(x, axis)], sum(sections) + sections.count(-1)
    require(
        size is None or (taken <= size if -1 in sections else taken == size),
        f"sections {list(sections)} must add up to {size}, the size of axis {axis}",
    )
    rest = None if size is None else size - taken
    return _pieces(x, axis, [rest if section == -1 else section for section in sections])


def _split_with_num_rule(x: TensorSpec, *, num: int, axis: int) -> Signature:
    size = x.shape[_dim(x, axis)]
    require(num > 0, f"num must be 1 or more, not {num}")
    require(not size or size % num == 0, f"{num} does not divide {size}, the size of axis {axis}; use split")
    return _pieces(x, axis, [size and size // num] * num)


def _rejoin(ops: Ops, g: OutGrads, out: Tensors, _: TensorLike, *, axis: int) -> Gradients:
    return [ops.concat(filled(ops, g, out), axis=axis)]


@op(
    _split_rule,
    samples=[sample("f32[4,6]", sections=[1, -1, 2], axis=1), sample("u8[4,2]", sections=[4])],
    grad=_rejoin,
    listed=True,
    position_free=True,
    priced_as="view",
)
def split(x: Array, /, *, sections: Ints, axis: int = 0, context: BlockContext) -> list[Array]:
    """Pieces of x of the given sizes along an axis, where one -1 stands for what is left."""
    return _cut(x, [piece.shape[axis] for piece in context.outputs], axis)


@op(
    _split_with_num_rule,
    samples=[sample("f32[4,6]", num=3, axis=-1)],
    grad=_rejoin,
    listed=True,
    priced_as="view",
)
def split_with_num(x: Array, /, *, num: int, axis: int = 0) -> list[Array]:
    """Equal pieces of x along an axis."""
    return np.split(x, num, axis)
