"""Ops that copy, convert, choose or fill in values without arithmetic."""

import numpy as np

from spmd.mesh.dtypes import (
    Array,
    DType,
    as_dtype,
    can_hold,
    is_complex,
    is_float,
    promote,
    real_dtype,
)
from spmd.mesh.spec import TensorSpec

from ..attributes import DTypeName
from ..declaration import sample
from ..patterns import letters, require, require_kind
from ..protocols import Gradients, Ops, TensorLike
from ..registry import op
from ..signature import Signature, signature
from .elementwise import UNARY, broadcasting, flat


def _identity_rule(x: TensorSpec) -> Signature:
    return broadcasting([x], x.dtype, [[0]])


def _unchanged(ops: Ops, g: TensorLike, *_: TensorLike) -> Gradients:
    return [g]


@op(_identity_rule, samples=UNARY, grad=_unchanged)
def assign(x: Array, /) -> Array:
    """A copy of x."""
    return x.copy()


@op(_identity_rule, samples=UNARY, grad=flat, true_grad=False, priced_as="alias")
def stop_gradient(x: Array, /) -> Array:
    """x, as a constant: no gradient flows back through it."""
    return x


def _cast_rule(x: TensorSpec, *, dtype: DTypeName) -> Signature:
    """Only a cast that loses nothing is linear: rounded addends do not sum to the rounded sum."""
    target = as_dtype(dtype)
    require(
        not is_complex(x.dtype) or target.kind in "bc",
        f"a cast to {target} is not supported, as it would drop the imaginary parts; take np.real first",
    )
    own, new = real_dtype(x.dtype), real_dtype(target)
    exact = own == new or (is_float(own) and is_float(new) and new.itemsize > own.itemsize)
    return broadcasting([x], target, [[0]] if exact else [])


@op(
    _cast_rule,
    samples=[
        sample("bf16[4,6]", dtype="float64"),
        sample("f32[3,5]", dtype="int32"),
        sample("f32[5]", dtype="bfloat16"),
        sample("i32[5]", dtype="bool"),
    ],
    grad=_unchanged,
    takes_complex=True,
)
def cast(x: Array, /, *, dtype: DTypeName) -> Array:
    """x in another dtype."""
    return x.astype(as_dtype(dtype), copy=False)


def _fill_dtype(x: Array | TensorSpec, dtype: DTypeName | None) -> DType:
    return x.dtype if dtype is None else as_dtype(dtype)


def _full_like_rule(x: TensorSpec, *, value: float, dtype: DTypeName | None) -> Signature:
    target, dims = _fill_dtype(x, dtype), letters(x.ndim)
    fitting = target.kind == "b" or can_hold(target, value)
    require(fitting, f"the value {value} does not fit {target}; pass a wider dtype")
    return signature([dims], [dims], shape_only=[0], dtypes=[target])


@op(
    _full_like_rule,
    samples=[sample("f32[4,6]", value=1.5), sample("bf16[3,5]", value=2, dtype="int32"), sample("i64[]")],
    aliases=["fill"],
)
def full_like(x: Array, /, *, value: int | float = 0, dtype: DTypeName | None = None) -> Array:
    """A tensor of x's shape that holds one value."""
    target = _fill_dtype(x, dtype)
    return np.full(x.shape, float(value) if is_float(target) else value, target)


def _where_rule(condition: TensorSpec, x: TensorSpec, y: TensorSpec) -> Signature:
    require_kind(condition, "condition", "bool")
    return broadcasting([condition, x, y], promote(x.dtype, y.dtype), [[1, 2]])


@op(
    _where_rule,
    samples=[
        sample("bool[4,6]", "f32[4,6]", "f32[4,6]"),
        sample("bool[3,1]", "bf16[2,1,4]", "bf16[]"),
        sample("bool[5]", "i32[5]", "i32[3,1]"),
    ],
    grad=lambda ops, g, out, c, x, y: [None, lambda: ops.where(c, g, 0), lambda: ops.where(c, 0, g)],
    promotes=True,
)
def where(condition: Array, x: Array, y: Array, /) -> Array:
    """x where the condition holds, and y elsewhere."""
    dtype = promote(x.dtype, y.dtype)
    return np.where(condition, x.astype(dtype, copy=False), y.astype(dtype, copy=False))
