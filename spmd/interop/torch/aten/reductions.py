"""Converters for reductions, scans and sorts."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import TypeAlias

import numpy as np

from spmd.mesh.dtypes import accumulator, is_complex
from spmd.tensor.dispatch import apply, ops

from ..graph import Slot, Value
from .table import converts, sizes, sliced, typed

Dims: TypeAlias = int | Sequence[int] | None


def _axes(dim: Dims) -> Sequence[int]:
    """Empty for all."""
    return [dim] if isinstance(dim, int) else dim or ()


def _reduction(op: str, casts: bool = True) -> Callable[..., Value]:
    def convert(x: Value, /, out: Slot, dim: Dims = None, keepdim: bool = False) -> Value:
        if op in ("any", "all") and dim == []:
            return ops.not_equal(x, 0)
        return apply(op, [typed(x, out.dtype) if casts else x], {"axis": _axes(dim), "keepdim": keepdim})

    return convert


for _op in ("sum", "mean", "prod", "amax", "amin", "logsumexp"):
    converts(_op)(_reduction(_op))
for _op in ("any", "all"):
    converts(_op)(_reduction(_op, casts=False))
converts("prims.sum")(lambda x, /, dims, output_dtype: ops.sum(x, axis=dims) if dims else x)


def _position(op: str) -> Callable[..., Value]:
    def convert(x: Value, /, dim: int | None, keepdim: bool, out: Slot) -> Value:
        if dim is None:
            return ops.reshape(apply(op, [x], {"flatten": True}), shape=out.shape)
        return apply(op, [x], {"axis": dim, "keepdims": keepdim})

    return convert


def _extreme(op: str) -> Callable[..., Value]:
    def convert(
        x: Value, /, out: Slot, dim: int | None = None, keepdim: bool = False, other: Value = None
    ) -> Value:
        """Along a dim, the whole gradient goes to the first of equal elements."""
        if other is not None:
            return apply(f"{op}imum", [typed(x, out.dtype), typed(other, out.dtype)], {})
        if dim is None:
            return apply(op, [x], {})
        where = apply(f"arg{op}", [x], {"axis": dim, "keepdims": True})
        found = ops.take_along_axis(x, where, axis=dim), where
        return found if keepdim else [ops.squeeze(each, axis=dim) for each in found]

    return convert


for _op in ("max", "min"):
    converts(_op)(_extreme(_op))
    converts(f"arg{_op}")(_position(f"arg{_op}"))


@converts("var_mean")
def var_mean(
    x: Value,
    /,
    dim: Dims = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Value, Value]:
    axes, x = _axes(dim), typed(x, accumulator(x.dtype))
    count = prod(sizes(x)[axis] for axis in axes or range(x.ndim))
    centred = x - ops.mean(x, axis=axes, keepdim=True)
    squares = ops.square(ops.abs(centred) if is_complex(x.dtype) else centred)
    freedom = max(count - (unbiased if correction is None else correction), 0)
    return ops.sum(squares, axis=axes, keepdim=keepdim) / freedom, ops.mean(x, axis=axes, keepdim=keepdim)


def _root(x: Value) -> Value:
    """With the gradient 0 at 0."""
    return ops.where(x == 0, 0, ops.sqrt(ops.where(x == 0, 1, x)))


@converts("std_mean")
def std_mean(x: Value, /, **how: Value) -> tuple[Value, Value]:
    variance, mean = var_mean(x, **how)
    return _root(variance), mean


converts("var")(lambda x, /, **how: var_mean(x, **how)[0])
converts("std")(lambda x, /, **how: std_mean(x, **how)[0])


@converts("linalg_vector_norm norm")
def norm(x: Value, order: float | None, /, out: Slot, dim: Dims = None, keepdim: bool = False) -> Value:
    x = typed(ops.abs(x) if is_complex(x.dtype) else x, out.dtype)
    axes = _axes(dim) or range(x.ndim)
    if order in (inf, -inf):
        return apply("max" if order == inf else "min", [ops.abs(x)], {"axis": axes, "keepdim": keepdim})
    return ops.p_norm(x, porder=2 if order is None else order, axis=axes, keepdim=keepdim)


@converts("cdist _cdist_forward")
def cdist(x: Value, y: Value, /, p: float, compute_mode: int | None, out: Slot) -> Value:
    return norm(ops.subtract(ops.unsqueeze(x, axis=-2), ops.unsqueeze(y, axis=-3)), p, out, -1)


@converts("pdist _pdist_forward")
def pdist(x: Value, /, p: float, out: Slot) -> Value:
    first, second = np.triu_indices(sizes(x)[0], 1)
    return norm(ops.index_select(x, first) - ops.index_select(x, second), p, out, -1)


@converts("_safe_softmax")
def safe_softmax(x: Value, /, dim: int, out: Slot) -> Value:
    """A row of nothing but -inf gives zeros."""
    x = typed(x, out.dtype)
    hidden = ops.all(ops.equal(x, -inf), axis=dim, keepdim=True)
    return ops.where(hidden, 0, ops.softmax(ops.where(hidden, 0, x), axis=dim))


@converts("logcumsumexp")
def logcumsumexp(x: Value, /, dim: int) -> Value:
    """By doubling, so that nothing overflows."""
    length = sizes(x)[dim]
    for shift in (2**n for n in range((length - 1).bit_length())):
        sums = ops.logaddexp(sliced(x, dim, shift, length), sliced(x, dim, 0, length - shift))
        x = ops.concat(sliced(x, dim, 0, shift), sums, axis=dim)
    return x


converts("cumsum")(lambda x, /, dim, out: ops.cumsum(typed(x, out.dtype), axis=dim))
converts("cumprod")(lambda x, /, dim, out: ops.cumprod(typed(x, out.dtype), axis=dim))
converts("cummax")(lambda x, /, dim: ops.cummax(x, axis=dim))
converts("cummin")(lambda x, /, dim: ops.cummin(x, axis=dim))
converts("softmax _softmax")(lambda x, /, dim, out, **_: ops.softmax(typed(x, out.dtype), axis=dim))
converts("log_softmax _log_softmax")(
    lambda x, /, dim, out, **_: ops.log_softmax(typed(x, out.dtype), axis=dim)
)
converts("topk")(lambda x, /, k, dim, largest, sorted: ops.topk(x, k=k, axis=dim, largest=largest))
converts("sort")(lambda x, /, dim, descending, stable=True: ops.argsort(x, axis=dim, descending=descending))
converts("argsort")(
    lambda x, /, dim, descending, stable=True: ops.argsort(x, axis=dim, descending=descending)[1]
)


@converts("kthvalue")
def kthvalue(x: Value, /, k: int, dim: int, keepdim: bool) -> list[Value]:
    found = [sliced(each, dim, k - 1, k) for each in ops.argsort(x, axis=dim)]
    return found if keepdim else [ops.squeeze(each, axis=dim) for each in found]


@converts("median")
def median(x: Value, /, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    """The lower of two in the middle. A NaN wins, and sorts last."""
    if dim is None:
        x, dim = ops.reshape(x, shape=[-1]), 0
    length, spoilt = sizes(x)[dim], ops.any(ops.isnan(x), axis=dim, keepdim=keepdim)
    pairs = zip(kthvalue(x, length, dim, keepdim), kthvalue(x, (length + 1) // 2, dim, keepdim), strict=True)
    return [ops.where(spoilt, last, middle) for last, middle in pairs]


@converts("diff")
def diff(x: Value, /, n: int, dim: int, prepend: Value, append: Value, out: Slot) -> Value:
    parts = [typed(part, out.dtype) for part in (prepend, x, append) if part is not None]
    return np.diff(ops.concat(*parts, axis=dim) if len(parts) > 1 else x, n, dim) if n else x
