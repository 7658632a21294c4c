"""masked_fill, with its first and second gradients."""

import numpy as np

from spmd.mesh.dtypes import FLOAT32, Array, DType, is_inexact
from spmd.mesh.spec import TensorSpec

from ..declaration import sample
from ..patterns import broadcast, broadcast_shape, fits, require, require_kind, write_shape
from ..protocols import Gradients, Ops, OutGrads, TensorLike, Tensors
from ..registry import op
from ..signature import Signature, signature
from .reduce_as import sum_to


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def zero_unless(keep: Array, x: Array) -> Array:
    """`np.where(keep, x, 0)`. Multiplying the bits is as exact, and has no branch to mispredict."""
    if x.itemsize > 8:  # no integer is as wide
        return np.where(keep, x, 0)
    return np.asarray(_bits(x) * keep).view(x.dtype)


def _filled(x: Array, mask: Array, value: Array) -> Array:
    """`np.where(mask, value, x)` in x's dtype, without a branch."""
    if x.itemsize > 8:
        return np.where(mask, value.astype(x.dtype), x)
    bits, fill = _bits(x), _bits(value.astype(x.dtype, copy=False))
    out = np.empty(np.broadcast_shapes(x.shape, mask.shape, value.shape), bits.dtype)
    np.bitwise_xor(bits, fill, out=out)
    out *= mask
    out ^= bits
    return out.view(x.dtype)


def require_fitting(fitting: bool, dtype: DType) -> None:
    require(fitting, f"masked_fill: value does not fit x's {dtype}; cast x to a dtype that can hold it")


def _dims(x: TensorSpec, mask: TensorSpec, value: TensorSpec) -> tuple[list[list[str]], list[str]]:
    require_kind(mask, "mask", "bool")
    shape = broadcast_shape(x.shape, mask.shape)
    require(
        fits(broadcast_shape(shape, value.shape), shape),
        f"value {write_shape(value.shape)} is larger than the result {write_shape(shape)}; pass a scalar",
    )
    return broadcast(x.shape, mask.shape, value.shape)


def _rule(x: TensorSpec, mask: TensorSpec, value: TensorSpec) -> Signature:
    inputs, out = _dims(x, mask, value)
    return signature(inputs, [out], linear=[[0, 2]])


@op(
    _rule,
    samples=[
        sample("f32[4,6]", "bool[4,6]", "f32[]"),
        sample("f16[3,1,4]", "bool[5,1]", "f16[]"),
        sample("i32[5,3]", "bool[3]", "i32[]"),
    ],
    promotes=True,
    grad=lambda ops, g, out, x, mask, value: _around_mask(ops.masked_fill_grad(x, mask, value, g)),
)
def masked_fill(x: Array, mask: Array, value: Array, /) -> Array:
    """x, with value wherever the mask is true. The result has x's dtype."""
    if x.dtype.kind in "iu" and value.dtype != x.dtype:
        limits, wide = np.iinfo(x.dtype), value.astype(np.float64)
        require_fitting(bool(np.all((wide >= limits.min) & (wide <= limits.max))), x.dtype)
    return _filled(x, mask, value)


def _around_mask(grads: Tensors) -> Gradients:
    return [grads[0], None, grads[1]]


def _value_dtype(x: DType, value: DType) -> DType:
    """An integer that fills floats has a float gradient."""
    return value if is_inexact(value) else x


def _grad_rule(x: TensorSpec, mask: TensorSpec, value: TensorSpec, out_grad: TensorSpec) -> Signature:
    inputs, out = _dims(x, mask, value)
    shape = broadcast_shape(x.shape, mask.shape)
    require(fits(out_grad.shape, shape), f"out_grad must have the result's shape, {write_shape(shape)}")
    return signature(
        [*inputs, out],
        [inputs[0], inputs[2]],
        linear=[[3]],
        shape_only=[0, 2],
        dtypes=[x.dtype, _value_dtype(x.dtype, value.dtype)],
    )


def _grad_grad(
    ops: Ops,
    g: OutGrads,
    _: Tensors,
    x: TensorLike,
    mask: TensorLike,
    *rest: TensorLike,
) -> Gradients:
    # Without a gradient for x_grad, only x can say how far a smaller mask is broadcast.
    grad_x_grad = ops.full_like(x, value=0) if g[0] is None else g[0]
    return [None, None, None, ops.masked_fill_double_grad(mask, grad_x_grad, g[1])]


@op(
    _grad_rule,
    samples=[
        sample("f32[4,6]", "bool[4,6]", "f32[]", "f32[4,6]"),
        sample("f64[3,1,4]", "bool[5,1]", "f64[]", "f64[3,5,4]"),
    ],
    promotes=True,
    grad=_grad_grad,
)
def masked_fill_grad(x: Array, mask: Array, value: Array, out_grad: Array, /) -> tuple[Array, Array]:
    """The gradients of masked_fill's x and value: out_grad outside the mask, and its sum under the mask."""
    value_grad = sum_to(zero_unless(mask, out_grad), value.shape, _value_dtype(x.dtype, value.dtype))
    return sum_to(zero_unless(~mask, out_grad), x.shape, x.dtype), value_grad


def _double_grad_rule(mask: TensorSpec, *grads: TensorSpec | None) -> Signature:
    require_kind(mask, "mask", "bool")
    operands = [mask, *grads]
    dims, out = broadcast(*(spec.shape if spec else () for spec in operands))
    return signature(
        [names if spec else None for names, spec in zip(dims, operands, strict=True)],
        [out],
        linear=[[1, 2]],
        dtypes=[next((spec.dtype for spec in grads if spec), FLOAT32)],
    )


@op(
    _double_grad_rule,
    samples=[
        sample("bool[4,6]", "f32[4,6]", "f32[]"),
        sample("bool[5,1]", "f16[3,1,4]", None),
        sample("bool[4,3]", None, "f64[]"),
    ],
    promotes=True,
    grad=lambda ops, g, out, mask, _, value: [
        None,
        *ops.masked_fill_grad(g, mask, 0 if value is None else value, g),
    ],
)
def masked_fill_double_grad(
    mask: Array, grad_x_grad: Array | None = None, grad_value_grad: Array | None = None, /
) -> Array:
    """The gradient of masked_fill_grad's out_grad. A gradient that is None counts as zero."""
    grads = grad_x_grad, grad_value_grad
    zero = np.zeros((), next((g.dtype for g in grads if g is not None), FLOAT32))
    x, value = (zero if g is None else g for g in grads)
    return _filled(x, mask, value)
