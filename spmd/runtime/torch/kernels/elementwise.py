"""Arithmetic, functions, comparisons and activations, with numpy's results at the edges."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from spmd.mesh.dtypes import DType
from spmd.rules.calls import Call
from spmd.rules.patterns import require

from ..registry import Takes, common_dtype, kernel, result_dtype
from ..tensors import wide

_ALIKE = """
    add subtract multiply divide negative square sqrt exp exp2 expm1 log log2 log10 log1p
    sin cos tan sinh cosh tanh
"""
_ALIKE_IF_REAL = """
    maximum minimum fmax fmin copysign asin acos atan asinh acosh atanh atan2 hypot logaddexp sigmoid
    erfinv lgamma digamma bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift
"""
_COMPARISONS = {"less_than": "lt", "less_equal": "le", "greater_than": "gt", "greater_equal": "ge"}
_TESTS = "isnan isinf isfinite signbit logical_not logical_and logical_or logical_xor"


def _same(
    name: str,
    function: Callable[..., Tensor],
    takes: Takes = "real",
    casts: Callable[[Call], DType] = result_dtype,
) -> None:
    kernel(name, takes=takes, casts=casts)(lambda *tensors: function(*tensors))


for _name in _ALIKE.split():
    _same(_name, getattr(torch, _name), "complex")
for _name in _ALIKE_IF_REAL.split():
    _same(_name, getattr(torch, _name))
for _name in _TESTS.split():
    _same(_name, getattr(torch, _name), casts=common_dtype)
for _name, _theirs in _COMPARISONS.items():
    _same(_name, getattr(torch, _theirs), casts=common_dtype)
_same("equal", torch.eq, "complex", common_dtype)
_same("not_equal", torch.ne, "complex", common_dtype)


def _unless_bool(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: x if x.dtype is torch.bool else function(x)


for _name in ("floor", "ceil", "trunc", "relu"):
    _same(_name, _unless_bool(getattr(torch, _name)))
_same("abs", _unless_bool(torch.abs), "complex", common_dtype)
_same("relu6", _unless_bool(lambda x: x.clamp(0, 6)))
_same("sign", lambda x: torch.where(x.isnan(), x, x.sign()))
_same("rsqrt", lambda x: wide(x).rsqrt())
_same("erf", lambda x: x.double().erf())  # in float32, torch's loses the digits of small values
_same("silu", F.silu)
_same("logsigmoid", F.logsigmoid)
_same("softsign", lambda x: F.softsign(wide(x)))
_same("hardswish", lambda x: wide(x) * (wide(x) + 3).clamp(0, 6) / 6)
_same("relu_grad", lambda out, out_grad: torch.where(out > 0, out_grad, 0))
kernel("reciprocal", takes="float", casts=result_dtype)(lambda x: x.reciprocal())


def _division(name: str, divide: Callable[[Tensor, Tensor], Tensor], by_minus_one: int) -> None:
    """Integers give 0 for a divisor of 0, where torch would raise. By -1, the lowest one would trap."""

    def function(x: Tensor, y: Tensor) -> Tensor:
        if x.is_floating_point():
            return divide(wide(x), wide(y))
        awkward = (y == 0) | ((y < 0) & (y == -1))
        return torch.where(awkward, x * (y != 0) * by_minus_one, divide(x, y.masked_fill(awkward, 1)))

    _same(name, function)


_division("floor_divide", torch.floor_divide, -1)
_division("trunc_divide", lambda x, y: torch.div(x, y, rounding_mode="trunc"), -1)
_division("remainder", torch.remainder, 0)
_division("fmod", torch.fmod, 0)


@kernel("elementwise_pow", casts=result_dtype)
def elementwise_pow(x: Tensor, y: Tensor) -> Tensor:
    negative = not y.is_floating_point() and x.numel() and bool((y < 0).any())
    require(not negative, "elementwise_pow: integers have no negative powers; cast x to a float dtype")
    return torch.pow(x, y)


@kernel("pow", casts=result_dtype)
def pow_(x: Tensor, *, y: float) -> Tensor:
    return x * x if y == 2 else wide(x) ** y


@kernel("scale", takes="complex", casts=result_dtype)
def scale(x: Tensor, *, scale: float, bias: float, bias_after_scale: bool) -> Tensor:
    if not bias:
        return x * scale
    return wide(x) * scale + bias if bias_after_scale else (wide(x) + bias) * scale


@kernel("clip", casts=result_dtype)
def clip(x: Tensor, *, min: float | None, max: float | None) -> Tensor:
    if min is None and max is None:
        return x
    if not x.is_floating_point():
        return x.clamp(min, max)
    # As tensors, since torch refuses a number that overflows the dtype.
    low, high = (None if end is None else _number(end, wide(x)) for end in (min, max))
    return wide(x).clamp(low, high)


def _number(value: float, like: Tensor) -> Tensor:
    return like.new_full((), float(value), dtype=torch.float64).to(like.dtype)


@kernel("add_n", takes="complex", casts=result_dtype)
def add_n(*inputs: Tensor) -> Tensor:
    return sum(inputs[1:], wide(inputs[0]))


@kernel("round", casts=result_dtype, when=lambda call: call.attrs["decimals"] == 0)
def round_(x: Tensor) -> Tensor:
    return x.round() if x.is_floating_point() else x


@kernel("leaky_relu", casts=result_dtype)
def leaky_relu(x: Tensor, *, negative_slope: float) -> Tensor:
    return F.leaky_relu(x, negative_slope)


@kernel("elu", "selu", casts=result_dtype)
def elu(x: Tensor, *, alpha: float, scale: float = 1.0) -> Tensor:
    return scale * torch.where(x > 0, wide(x), alpha * wide(x).expm1())


@kernel("silu_grad", casts=result_dtype)
def silu_grad(x: Tensor, out: Tensor, out_grad: Tensor) -> Tensor:
    gate = wide(x).sigmoid()
    return torch.addcmul(gate, out, 1 - gate) * out_grad


@kernel("swiglu", casts=result_dtype)
def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    gate, value = x.tensor_split(2, -1) if y is None else (x, y)
    return F.silu(wide(gate)) * value


@kernel("gelu", casts=result_dtype, rounds_inside=True)
def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    out = F.gelu(x, approximate="tanh" if approximate else "none")
    return out if x.is_cuda else torch.where(x > 10, x, out)  # oneDNN overflows on large values


@kernel("gelu_grad", casts=result_dtype, rounds_inside=True)
def gelu_grad(x: Tensor, out_grad: Tensor, *, approximate: bool) -> Tensor:
    incoming, x = torch.broadcast_tensors(out_grad, x)
    return torch.ops.aten.gelu_backward(incoming, x, approximate="tanh" if approximate else "none")


@kernel("softplus", casts=result_dtype)
def softplus(x: Tensor, *, beta: float = 1.0, threshold: float) -> Tensor:
    scaled = wide(x) * beta
    return torch.where(scaled > threshold, wide(x), -F.logsigmoid(-scaled) / beta)


@kernel("mish", casts=result_dtype)
def mish(x: Tensor, *, threshold: float) -> Tensor:
    return x * softplus(x, threshold=threshold).tanh()


@kernel("logit", casts=result_dtype)
def logit(x: Tensor, *, eps: float) -> Tensor:
    return wide(x).logit(eps or None)


@kernel("hardtanh", casts=result_dtype)
def hardtanh(x: Tensor, *, t_min: float, t_max: float) -> Tensor:
    return clip(x, min=t_min, max=t_max)


@kernel("hardsigmoid", casts=result_dtype)
def hardsigmoid(x: Tensor, *, slope: float, offset: float) -> Tensor:
    return (wide(x) * slope + offset).clamp(0, 1)


@kernel("assign", "stop_gradient", takes="any")
def unchanged(x: Tensor) -> Tensor:
    return x


@kernel("cast", takes="any")
def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    if dtype is torch.float8_e4m3fn:  # torch saturates where numpy overflows to NaN
        x = x.float().masked_fill(x.float().abs() > 464, torch.nan)
    return x.to(dtype)


@kernel("full_like", takes="complex")
def full_like(x: Tensor, *, value: float, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        return x.new_full(x.shape, value, dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype).copy_(x.new_full((), float(value), dtype=torch.float64))


@kernel("where", takes="complex")
def where(condition: Tensor, x: Tensor, y: Tensor, *, dtype: torch.dtype) -> Tensor:
    return torch.where(condition, x.to(dtype), y.to(dtype))


_same("real", lambda x: x.real, "complex", common_dtype)
_same("imag", lambda x: x.imag if x.is_complex() else torch.zeros_like(x), "complex", common_dtype)
_same("conj", torch.conj_physical, "complex")


@kernel("complex", takes="complex")
def complex_(x: Tensor, y: Tensor, *, dtype: torch.dtype) -> Tensor:
    return torch.complex(x.to(dtype.to_real()), y.to(dtype.to_real()))
