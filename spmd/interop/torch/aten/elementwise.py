"""Converters for ops that work element by element. Operands are promoted as PyTorch does, not as numpy."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from spmd.mesh.dtypes import DType, accumulator, float_range, is_complex, is_float, promote
from spmd.rules.operands import is_number
from spmd.tensor.dispatch import apply, ops
from spmd.tensor.numpy.protocol import is_differentiated

from ..graph import Slot, Value
from .table import converts, expanded, reshaped, supported, typed

_BOOL = np.dtype("bool")
_UNARY = """acos acosh asin asinh atan atanh bitwise_not ceil cos cosh digamma erf erfinv exp exp2 expm1 floor
    hardswish lgamma log log10 log1p log2 reciprocal relu relu6 rsqrt sigmoid sign silu sin sinh sqrt square
    tan tanh trunc neg:negative negative log_sigmoid:logsigmoid selu mish"""
_BINARY = """atan2 bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift copysign fmax
    fmin fmod floor_divide heaviside hypot logaddexp maximum minimum remainder mul:multiply multiply
    true_divide:divide __and__:bitwise_and __or__:bitwise_or __xor__:bitwise_xor
    __lshift__:bitwise_left_shift __rshift__:bitwise_right_shift"""
_COMPARISONS = "eq:equal ne:not_equal lt:less_than le:less_equal gt:greater_than ge:greater_equal"


def _declare(names: str, converter_of: Callable[[str], Callable[..., Value]]) -> None:
    """Each word is ATen's name, and after a colon ours, if that differs."""
    for word in names.split():
        converts(word.partition(":")[0])(converter_of(word.rpartition(":")[2]))


def _kind(dtype: DType) -> int:
    return 3 if is_complex(dtype) else 2 if is_float(dtype) else int(dtype != _BOOL)


def common_dtype(*operands: Value) -> DType:
    """Of the highest kind, tensors with dims decide before those without, and these before numbers."""
    ranked = []
    for x in operands:
        dtype = (
            np.dtype({float: "float32", complex: "complex64"}.get(type(x), type(x)))
            if is_number(x)
            else x.dtype
        )
        ranked.append(((_kind(dtype), -1 if is_number(x) else min(x.ndim, 1)), dtype))
    highest = max(rank for rank, _ in ranked)
    return promote(*(dtype for rank, dtype in ranked if rank == highest))


def _compared(op: str) -> Callable[..., Value]:
    def convert(x: Value, y: Value, /) -> Value:
        dtype = common_dtype(x, y)
        return apply(op, [typed(x, dtype), typed(y, dtype)], {})

    return convert


_declare(_UNARY, lambda op: lambda x, /, out: apply(op, [typed(x, out.dtype)], {}))
_declare(_BINARY, lambda op: lambda x, y, /, out: apply(op, [typed(x, out.dtype), typed(y, out.dtype)], {}))
_declare(_COMPARISONS, _compared)
_declare("abs isfinite isinf isnan signbit logical_not real imag", lambda op: lambda x, /: apply(op, [x], {}))
_declare("logical_and logical_or logical_xor complex", lambda op: lambda x, y, /: apply(op, [x, y], {}))
converts("conj _conj conj_physical _conj_physical")(lambda x, /: ops.conj(x) if is_complex(x.dtype) else x)
converts("sgn")(lambda x, /: x / ops.where(x == 0, 1, ops.abs(x)) if is_complex(x.dtype) else ops.sign(x))
converts("angle")(lambda x, /: np.angle(x))
converts("polar")(lambda size, angle, /: ops.complex(size * ops.cos(angle), size * ops.sin(angle)))
converts("view_as_real")(lambda x, /: ops.stack(ops.real(x), ops.imag(x), axis=-1))
converts("view_as_complex")(lambda x, /: ops.complex(*ops.unbind(x, axis=-1)))
converts("polygamma")(lambda n, x, /, out: ops.polygamma(typed(x, out.dtype), n=n) if n else ops.digamma(x))
converts("erfc")(lambda x, /, out: 1 - ops.erf(typed(x, accumulator(out.dtype))))
converts("round")(lambda x, /, decimals=0: ops.round(x, decimals=decimals))
converts("gelu")(lambda x, /, approximate: ops.gelu(x, approximate=approximate == "tanh"))
converts("leaky_relu")(lambda x, /, negative_slope: ops.leaky_relu(x, negative_slope=negative_slope))
converts("softplus")(lambda x, /, beta, threshold: ops.softplus(x, beta=beta, threshold=threshold))
converts("hardtanh")(lambda x, /, min_val, max_val: ops.hardtanh(x, t_min=min_val, t_max=max_val))
converts("hardsigmoid")(lambda x, /: ops.hardsigmoid(x, slope=1 / 6, offset=0.5))
converts("celu")(lambda x, /, alpha: ops.celu(x, alpha=alpha))
converts("nan_to_num")(lambda x, /, nan, posinf, neginf: _finite(x, nan or 0.0, posinf, neginf))


def _finite(x: Value, nan: float, posinf: float | None, neginf: float | None) -> Value:
    if not is_float(x.dtype):
        return x
    largest = float_range(x.dtype)[1]
    x = ops.where(ops.equal(x, np.inf), largest if posinf is None else posinf, x)
    x = ops.where(ops.equal(x, -np.inf), -largest if neginf is None else neginf, x)
    return ops.where(ops.isnan(x), nan, x)


@converts("elu")
def elu(x: Value, /, alpha: float, scale: float, input_scale: float) -> Value:
    supported(input_scale == 1, "an input_scale")
    return scaled(ops.elu(x, alpha=alpha), scale)


def scaled(x: Value, factor: complex) -> Value:
    return x if is_number(factor) and factor == 1 else ops.multiply(x, typed(factor, x.dtype))


@converts("add")
def add(x: Value, y: Value, /, out: Slot, alpha: float = 1) -> Value:
    return ops.add(typed(x, out.dtype), scaled(typed(y, out.dtype), alpha))


@converts("sub")
def sub(x: Value, y: Value, /, out: Slot, alpha: float = 1) -> Value:
    return ops.subtract(typed(x, out.dtype), scaled(typed(y, out.dtype), alpha))


converts("rsub")(lambda x, y, /, out, alpha=1: sub(y, x, out, alpha))


@converts("div")
def div(x: Value, y: Value, /, out: Slot, rounding_mode: str | None = None) -> Value:
    op = {None: "divide", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode]
    return apply(op, [typed(x, out.dtype), typed(y, out.dtype)], {})


@converts("pow")
def power(x: Value, y: Value, /, out: Slot) -> Value:
    if type(y) in (int, float):
        return ops.square(typed(x, out.dtype)) if y == 2 else ops.pow(typed(x, out.dtype), y=y)
    return ops.elementwise_pow(typed(x, out.dtype), typed(y, out.dtype))


@converts("clamp clip clamp_min clamp_max")
def clamp(x: Value, /, out: Slot, min: Value = None, max: Value = None) -> Value:
    """At a bound, the whole gradient goes to x."""
    x = typed(x, out.dtype)
    if all(bound is None or (is_number(bound) and bound == bound) for bound in (min, max)):
        return ops.clip(x, min=min, max=max)
    for bound, beyond in ((min, ops.less_than), (max, ops.greater_than)):
        if bound is not None:
            bound = typed(bound, out.dtype)
            x = ops.where(ops.logical_or(beyond(x, bound), ops.isnan(bound)), bound, x)
    return x


@converts("where")
def where(condition: Value, x: Value = None, y: Value = None, /, *, out: Slot) -> Value:
    if x is None:
        return ops.unbind(ops.nonzero(condition), axis=1)
    return ops.where(typed(condition, _BOOL), typed(x, out.dtype), typed(y, out.dtype))


@converts("masked_fill")
def masked_fill(x: Value, mask: Value, value: Value, /, out: Slot) -> Value:
    return ops.masked_fill(expanded(x, out.shape), typed(mask, _BOOL), typed(value, out.dtype))


@converts("to _to_copy type_as prims.convert_element_type")
def to(x: Value, /, out: Slot, **_: object) -> Value:
    return ops.real(x) if is_complex(x.dtype) and _kind(out.dtype) in (1, 2) else x


@converts(
    "alias clone contiguous lift_fresh lift_fresh_copy resolve_conj resolve_neg requires_grad_ positive"
)
@converts("item _local_scalar_dense prims.view_of")
def unchanged(x: Value, /, **_: object) -> Value:
    return x


@converts("detach")
def detach(x: Value, /) -> Value:
    return ops.stop_gradient(x) if is_differentiated(x) else x


@converts("spmd.gate")
def gate(x: Value, /, condition: Value, taken: bool) -> Value:
    """x for one branch. Unless that is the one taken, no gradient comes back from it, not even a NaN."""
    return ops.where(ops.equal(reshaped(condition, ()), taken), x, detach(x)) if is_differentiated(x) else x


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[..., Value]:
    return lambda x, y, /: function(x, y)


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "and_",
    "or_",
]:
    converts(f"operator.{_name}")(_on_numbers(getattr(operator, _name)))
converts("operator.neg")(lambda x, /: -x)
converts("torch.sym_max")(lambda x, y, /: ops.maximum(x, y))
converts("torch.sym_min")(lambda x, y, /: ops.minimum(x, y))
converts("torch.sym_not")(lambda x, /: ops.logical_not(x))
converts("torch.sym_float torch.sym_int math.trunc")(lambda x, /: x)
converts("special_ndtri")(lambda x, /, out: ops.erfinv(2 * typed(x, out.dtype) - 1) * 2**0.5)
