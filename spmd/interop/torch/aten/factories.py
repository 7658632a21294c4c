"""Converters for ops that make tensors: constant ones, and random ones."""

from math import sqrt

import numpy as np

from spmd.ir.tracing import traced_constant
from spmd.mesh.dtypes import accumulator, is_inexact
from spmd.tensor.dispatch import Operand, ops

from ..graph import Slot, Value
from .table import converts, expanded, sizes, supported, typed

LARGE = 2**20
"""In a plan, a constant of more elements is computed by ops, which may be sharded, and not beforehand."""


def filled(out: Slot, value: Value, like: Value = None) -> Value:
    value = typed(value, out.dtype)
    if None in out.shape:
        supported(getattr(like, "shape", None) == out.shape, "a size that depends on the data")
        return ops.expand_as(value, like)
    return expanded(traced_constant(value) if out.size > LARGE else value, out.shape)


converts("zeros empty empty_strided empty_permuted")(lambda out, **_: filled(out, 0))
converts("ones")(lambda out, **_: filled(out, 1))
converts("full")(lambda fill_value, out, **_: filled(out, fill_value))
converts("scalar_tensor")(lambda value, /: value)
converts("zero zeros_like empty_like new_zeros new_empty new_empty_strided")(
    lambda x, /, out, **_: filled(out, 0, x)
)
converts("ones_like new_ones")(lambda x, /, out, **_: filled(out, 1, x))
converts("full_like new_full")(lambda x, /, fill_value, out, **_: filled(out, fill_value, x))
converts("fill")(lambda x, value, /, out: filled(out, value, x))
converts("eye")(lambda out, **_: np.eye(*out.shape, dtype=out.dtype))


@converts("arange prims.iota")
def arange(out: Slot, start: Value = 0, step: Value = 1, **_: object) -> Value:
    return np.arange(sizes(out)[0], dtype="float64" if is_inexact(out.dtype) else "int64") * step + start


@converts("linspace")
def linspace(start: Value, end: Value, /, steps: int) -> Value:
    supported(not isinstance(start, Operand) and not isinstance(end, Operand), "a tensor as an end")
    return np.linspace(start, end, steps)


def _uniform(out: Slot, like: Value = None) -> Value:
    """Strictly between 0 and 1, in float32 or wider."""
    dtype = accumulator(out.dtype) if is_inexact(out.dtype) else np.dtype("float64")
    shaped: Value = (
        like if isinstance(like, Operand) else expanded(traced_constant(np.zeros((), dtype)), sizes(out))
    )
    return ops.rand_like(shaped, dtype=dtype)


@converts("rand uniform", draws=True)
def rand(out: Slot, to: float = 1, **rest: Value) -> Value:
    low = rest.get("from", 0)
    levels = _uniform(out, rest.get("self"))
    return levels if (low, to) == (0, 1) else levels * (to - low) + low


@converts("randn normal normal_functional", draws=True)
def randn(out: Slot, mean: Value = 0, std: Value = 1, **rest: Value) -> Value:
    return ops.erfinv(2 * _uniform(out, rest.get("self")) - 1) * (sqrt(2) * std) + mean


@converts("randint randint_like", draws=True)
def randint(out: Slot, high: int, low: int = 0, **rest: Value) -> Value:
    return ops.floor(_uniform(Slot(out.shape, np.dtype("float64")), rest.get("self")) * (high - low)) + low


converts("rand_like", draws=True)(lambda x, /, out: _uniform(out, x))
converts("randn_like", draws=True)(lambda x, /, out: randn(out, self=x))
converts("randperm", draws=True)(lambda n, /, out: ops.argsort(_uniform(out))[1])
converts("bernoulli", draws=True)(lambda x, /, out, p=None: _uniform(out, x) < (x if p is None else p))
converts("exponential", draws=True)(lambda x, /, lambd, out: -ops.log(_uniform(out, x)) / lambd)
converts("poisson", draws=True)(lambda x, /: ops.poisson(traced_constant(x)))


@converts("dropout", draws=True)
def dropout(x: Value, /, p: float, train: bool) -> Value:
    return ops.dropout(traced_constant(x), p=p)[0] if train and p else x


converts("native_dropout", draws=True)(
    lambda x, /, p, train: ops.dropout(traced_constant(x), p=p * (train is not False))
)
