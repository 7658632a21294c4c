"""Reductions whose blocks combine into a partial value: sum, mean, max, min, prod, all and any."""

from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from spmd.mesh.dtypes import (
    Array,
    DType,
    Rng,
    accumulator,
    as_dtype,
    extremes,
    is_inexact,
    promote,
    unpacked,
)
from spmd.mesh.spec import TensorSpec

from ..attributes import DTypeName, Ints
from ..block_context import BlockContext
from ..declaration import Rule, sample
from ..patterns import axes_of, fits, letters, require, write_shape
from ..protocols import Gradients, Ops, TensorLike
from ..registry import op
from ..signature import Signature, signature

Axis: TypeAlias = Ints | None
"""The dims to reduce. None and the empty list mean all."""


class Reduction(NamedTuple):
    """The dims of a reduction's input and output, and the factors that it drops and keeps."""

    dims: list[str]
    out: list[str]
    dropped: list[str]
    kept: list[str]


def reduced_axes(axis: Axis, ndim: int) -> Ints:
    return tuple(sorted(axes_of(axis, ndim))) if axis else tuple(range(ndim))


def reduction(x: TensorSpec, axis: Axis, keepdim: bool) -> Reduction:
    dims = letters(x.ndim)
    dropped = [dims[index] for index in reduced_axes(axis, x.ndim)]
    kept = [dim for dim in dims if dim not in dropped]
    return Reduction(dims, [dim if dim in kept else "1" for dim in dims] if keepdim else kept, dropped, kept)


def require_elements(x: TensorSpec, axis: Axis) -> None:
    for index in reduced_axes(axis, x.ndim):
        require(x.shape[index] != 0, f"dim {index} is empty, so it has no extreme; reduce other dims")


def restored(ops: Ops, y: TensorLike, x: TensorLike, axis: Axis, keepdim: bool) -> TensorLike:
    """A reduction `y` of `x`, shaped so that it broadcasts against `x`."""
    axes = reduced_axes(axis, x.ndim)
    return y if keepdim or axes == tuple(range(len(axes))) else ops.unsqueeze(y, axis=axes)


def total_dtype(given: DType, dtype: str | None = None) -> DType:
    """The dtype of a sum or a product: the one asked for, a float's own, or else an integer of 64 bits."""
    if dtype or is_inexact(given):
        return as_dtype(dtype or unpacked(given))
    return np.dtype("uint64" if given.kind == "u" and given.itemsize > 1 else "int64")


def running_dtype(dtype: DType, terms: int) -> DType:
    """The dtype in which to add values one after another. Over many, float32's roundings pile up."""
    return promote(dtype, np.dtype("float64")) if is_inexact(dtype) and terms > 256 else accumulator(dtype)


def fold(ufunc: np.ufunc, x: Array, axes: Ints, keepdim: bool, dtype: DType) -> Array:
    """Reduce `x` as values of `dtype`, in its accumulator. numpy adds pairwise only along the last dims."""
    wide = accumulator(dtype)
    values = x if wide == dtype else x.astype(dtype, copy=False)
    if ufunc is np.add:
        kept = max((dim for dim in range(x.ndim) if dim not in axes and x.shape[dim] > 1), default=0)
        wide = running_dtype(dtype, prod(x.shape[dim] for dim in axes if dim < kept))
    return np.asarray(ufunc.reduce(values, axes, wide, keepdims=keepdim)).astype(dtype, copy=False)


def _mean_dtype(given: DType) -> DType:
    return unpacked(given) if is_inexact(given) else np.dtype("float64")


def reduced_count(context: BlockContext, axis: Axis) -> int:
    """How many elements of the whole first input go into one result."""
    shape = context.inputs[0].whole
    return prod(shape[index] for index in reduced_axes(axis, len(shape)))


def _sum_rule(x: TensorSpec, *, axis: Axis, dtype: str | None, keepdim: bool) -> Signature:
    dims, out, _, _ = reduction(x, axis, keepdim)
    return signature([dims], [out], linear=[[0]], dtypes=[total_dtype(x.dtype, dtype)])


_SAMPLES = [
    sample("f32[4,6]", axis=[1]),
    sample("bf16[3,5,2]", axis=[0, -1], keepdim=True),
    sample("i32[5,3]"),
]


@op(
    _sum_rule,
    samples=[*_SAMPLES, sample("i64[3,4]", axis=[0], dtype="int64")],
    aliases=["reduce_sum"],
    grad=lambda ops, g, out, x, *, axis, keepdim: [ops.sum_grad(x, g, axis=axis, keepdim=keepdim)],
)
def sum_(x: Array, /, *, axis: Axis = (), dtype: DTypeName | None = None, keepdim: bool = False) -> Array:
    """The sum over some dims, or over all. Integers and bools add up in 64 bits unless `dtype` is given."""
    return fold(np.add, x, reduced_axes(axis, x.ndim), keepdim, total_dtype(x.dtype, dtype))


def _mean_rule(x: TensorSpec, *, axis: Axis, keepdim: bool) -> Signature:
    dims, out, _, _ = reduction(x, axis, keepdim)
    return signature([dims], [out], linear=[[0]], dtypes=[_mean_dtype(x.dtype)])


def _share(x: Array, axis: Axis, keepdim: bool, count: float) -> Array:
    dtype = _mean_dtype(x.dtype)
    total = fold(np.add, x, reduced_axes(axis, x.ndim), keepdim, accumulator(dtype))
    return (total / count).astype(dtype, copy=False)


@op(
    _mean_rule,
    samples=_SAMPLES,
    aliases=["reduce_mean"],
    grad=lambda ops, g, out, x, *, axis, keepdim: [ops.mean_grad(x, g, axis=axis, keepdim=keepdim)],
    position_free=True,
)
def mean(x: Array, /, *, axis: Axis = (), keepdim: bool = False, context: BlockContext) -> Array:
    """The mean over some dims, or over all. Each block's sum is divided by the count of the whole."""
    return _share(x, axis, keepdim, reduced_count(context, axis))


@op(
    lambda x: signature([letters(x.ndim)], [[]], reduce="avg", linear=[[0]], dtypes=[_mean_dtype(x.dtype)]),
    samples=[sample("f32[4,6]"), sample("f64[5]"), sample("f16[]")],
    grad=lambda ops, g, out, x: [ops.mean_grad(x, g)],
)
def mean_all(x: Array, /, *, context: BlockContext) -> Array:
    """The mean of all elements. Blocks are weighted by their size, so that their average is the mean."""
    return _share(x, None, False, reduced_count(context, None) / context.addends)


def _spreading_rule(x: TensorSpec, out_grad: TensorSpec, *, axis: Axis, keepdim: bool) -> Signature:
    dims, out, _, _ = reduction(x, axis, keepdim)
    shape = tuple(1 if dim == "1" else x.shape[dims.index(dim)] for dim in out)
    require(fits(out_grad.shape, shape), f"out_grad must have the reduction's shape, {write_shape(shape)}")
    return signature([dims, out], [dims], linear=[[1]], shape_only=[0])


def _spread(x: Array, out_grad: Array, axis: Axis, keepdim: bool) -> Array:
    kept = out_grad if keepdim else np.expand_dims(out_grad, reduced_axes(axis, x.ndim))
    return np.broadcast_to(kept, x.shape).astype(x.dtype, order="C")


_BACKWARD = [
    sample("f32[4,6]", "f32[4]", axis=[1]),
    sample("f16[3,5,2]", "f16[1,5,1]", axis=[0, 2], keepdim=True),
]


@op(
    _spreading_rule,
    samples=_BACKWARD,
    grad=lambda ops, g, *_, axis, keepdim: [None, ops.sum(g, axis=axis, keepdim=keepdim)],
    priced_as="view",
)
def sum_grad(x: Array, out_grad: Array, /, *, axis: Axis = (), keepdim: bool = False) -> Array:
    """The gradient of sum's input: out_grad, repeated along the reduced dims."""
    return _spread(x, out_grad, axis, keepdim)


def _mean_grad_rule(x: TensorSpec, out_grad: TensorSpec, *, axis: Axis, keepdim: bool) -> Signature:
    require(is_inexact(x.dtype), f"only floats have gradients, but x holds {x.dtype}; cast it first")
    return _spreading_rule(x, out_grad, axis=axis, keepdim=keepdim)


@op(
    _mean_grad_rule,
    samples=_BACKWARD,
    grad=lambda ops, g, *_, axis, keepdim: [None, ops.mean(g, axis=axis, keepdim=keepdim)],
    position_free=True,
)
def mean_grad(
    x: Array, out_grad: Array, /, *, axis: Axis = (), keepdim: bool = False, context: BlockContext
) -> Array:
    """The gradient of mean's input: an equal share of out_grad for each element."""
    return _spread(x, out_grad.astype(accumulator(x.dtype)) / reduced_count(context, axis), axis, keepdim)


def _extreme_rule(kind: str) -> Rule:
    def rule(x: TensorSpec, *, axis: Axis, keepdim: bool) -> Signature:
        dims, out, _, _ = reduction(x, axis, keepdim)
        require_elements(x, axis)
        return signature([dims], [out], reduce=kind)

    return rule


def extreme_grad(
    ops: Ops, g: TensorLike, out: TensorLike, x: TensorLike, *, axis: Axis, keepdim: bool
) -> list[TensorLike]:
    """Elements that tie for the extreme share the gradient evenly."""
    hits = ops.cast(ops.equal(x, restored(ops, out, x, axis, keepdim)), dtype=x.dtype)
    return [hits * restored(ops, g / ops.sum(hits, axis=axis, keepdim=keepdim), x, axis, keepdim)]


def _extreme(ufunc: np.ufunc, x: Array, axis: Axis, keepdim: bool, initial: float) -> Array:
    wide = x.astype(accumulator(x.dtype), copy=False)
    found: Array = ufunc.reduce(wide, reduced_axes(axis, x.ndim), keepdims=keepdim, initial=initial)
    return found.astype(x.dtype)


@op(_extreme_rule("max"), samples=_SAMPLES, aliases=["amax", "reduce_max"], grad=extreme_grad)
def max_(x: Array, /, *, axis: Axis = (), keepdim: bool = False) -> Array:
    """The largest value over some dims, or over all. NaN wins, and ties share the gradient."""
    return _extreme(np.maximum, x, axis, keepdim, extremes(x.dtype)[0])


@op(_extreme_rule("min"), samples=_SAMPLES, aliases=["amin", "reduce_min"], grad=extreme_grad)
def min_(x: Array, /, *, axis: Axis = (), keepdim: bool = False) -> Array:
    """The smallest value over some dims, or over all. NaN wins, and ties share the gradient."""
    return _extreme(np.minimum, x, axis, keepdim, extremes(x.dtype)[1])


def _prod_rule(x: TensorSpec, *, axis: Axis, keepdim: bool, reduce_all: bool) -> Signature:
    dims, out, _, _ = reduction(x, None if reduce_all else axis, keepdim)
    return signature([dims], [out], reduce="prod", dtypes=[total_dtype(x.dtype)])


def _prod_grad(
    ops: Ops, g: TensorLike, _: TensorLike, x: TensorLike, *, axis: Axis, keepdim: bool, reduce_all: bool
) -> Gradients:
    """Each element gets the product of the others, which is found without dividing by a zero."""
    axis = None if reduce_all else axis
    zero = ops.equal(x, 0)
    nonzero = ops.where(zero, 1, x)
    others = ops.prod(nonzero, axis=axis, keepdim=True) / nonzero
    other_zeros = ops.sum(zero, axis=axis, keepdim=True) - ops.cast(zero, dtype="int64")
    # A lone zero among the others stays a factor, since the second derivative depends on it.
    zeros = ops.where(zero, x, 0)
    lone = ops.where(ops.equal(other_zeros, 1), others * (ops.sum(zeros, axis=axis, keepdim=True) - zeros), 0)
    return [restored(ops, g, x, axis, keepdim) * ops.where(ops.equal(other_zeros, 0), others, lone)]


def few_factors(rng: Rng, x: Array, *, axis: Axis, reduce_all: bool) -> list[Array]:
    """A long product of random values is 0 or infinite, and shows nothing. So all but a few become ±1."""
    count = prod(x.shape[dim] for dim in reduced_axes(None if reduce_all else axis, x.ndim))
    return [np.where(rng.random(x.shape) * count < 8, x, np.where(x.real < 0, -1, 1).astype(x.dtype))]


@op(
    _prod_rule,
    samples=_SAMPLES,
    aliases=["reduce_prod"],
    grad=_prod_grad,
    valid=few_factors,
    takes_complex=True,
)
def prod_(x: Array, /, *, axis: Axis = (), keepdim: bool = False, reduce_all: bool = False) -> Array:
    """The product over some dims, or over all. Integers and bools multiply in 64 bits."""
    axes = reduced_axes(None if reduce_all else axis, x.ndim)
    return fold(np.multiply, x, axes, keepdim, total_dtype(x.dtype))


def _truth_rule(kind: str) -> Rule:
    def rule(x: TensorSpec, *, axis: Axis, keepdim: bool) -> Signature:
        dims, out, _, _ = reduction(x, axis, keepdim)
        return signature([dims], [out], reduce=kind, dtypes=["bool"])

    return rule


_TRUTHS = [sample("bool[6,2]", axis=[1]), sample("bool[2,5,2]", axis=[0, -1], keepdim=True), sample("f32[3]")]


@op(_truth_rule("all"), samples=_TRUTHS, aliases=["reduce_all"], takes_complex=True)
def all_(x: Array, /, *, axis: Axis = (), keepdim: bool = False) -> Array:
    """Whether no element is zero, over some dims or over all."""
    return np.asarray(np.all(x.astype(bool, copy=False), reduced_axes(axis, x.ndim), keepdims=keepdim))


@op(_truth_rule("any"), samples=_TRUTHS, aliases=["reduce_any"], takes_complex=True)
def any_(x: Array, /, *, axis: Axis = (), keepdim: bool = False) -> Array:
    """Whether some element is not zero, over some dims or over all."""
    return np.asarray(np.any(x.astype(bool, copy=False), reduced_axes(axis, x.ndim), keepdims=keepdim))
