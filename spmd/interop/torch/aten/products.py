"""Converters for products, factorizations and Fourier transforms.

Operands take the result's dtype, which is also what autocast does to them.
"""

from collections.abc import Sequence

import numpy as np

from spmd.tensor.dispatch import ops

from ..graph import Slot, Value
from .elementwise import scaled
from .table import converts, sizes, sliced, supported, typed


@converts("matmul mm bmm mv dot")
def matmul(x: Value, y: Value, /, out: Slot) -> Value:
    return ops.matmul(typed(x, out.dtype), typed(y, out.dtype))


@converts("linear")
def linear(x: Value, weight: Value, bias: Value, /, out: Slot) -> Value:
    product = ops.matmul(typed(x, out.dtype), typed(weight, out.dtype), transpose_y=weight.ndim > 1)
    return product if bias is None else ops.add(product, typed(bias, out.dtype))


@converts("addmm baddbmm addmv")
def addmm(bias: Value, x: Value, y: Value, /, beta: float, alpha: float, out: Slot) -> Value:
    product = scaled(matmul(x, y, out), alpha)
    return ops.add(product, scaled(typed(bias, out.dtype), beta)) if beta else product


@converts("addbmm")
def addbmm(bias: Value, x: Value, y: Value, /, beta: float, alpha: float, out: Slot) -> Value:
    product = scaled(einsum("bij,bjk->ik", [x, y], None, out), alpha)
    return ops.add(product, scaled(typed(bias, out.dtype), beta)) if beta else product


@converts("einsum")
def einsum(equation: str, tensors: list[Value], /, path: list[int] | None, out: Slot) -> Value:
    return ops.einsum(*(typed(x, out.dtype) for x in tensors), equation=equation.replace(" ", ""))


@converts("_grouped_mm transformers.grouped_mm_fallback")
def grouped_mm(rows: Value, weights: Value, ends: Value, /, out: Slot, out_dtype: object = None) -> Value:
    if ends is None:
        return matmul(rows, weights, out)
    supported((rows.ndim, weights.ndim) == (2, 3), "any form but rows times a stack of matrices")
    counts = ends - ops.pad(ends, paddings=[1, 0])[:-1]
    return ops.grouped_matmul(typed(rows, out.dtype), typed(weights, out.dtype), counts)


def _succeeded(outs: Sequence[Slot]) -> Value:
    """The `info` of a factorization. Ours raise where they fail."""
    return np.zeros(sizes(outs[-1]), outs[-1].dtype)


converts("linalg_inv inverse")(lambda x, /: ops.inv(x))
converts("linalg_inv_ex")(lambda x, /, check_errors, outs: (ops.inv(x), _succeeded(outs)))
converts("linalg_det det")(lambda x, /: ops.det(x))
converts("linalg_slogdet slogdet")(lambda x, /: tuple(ops.slogdet(x)))
converts("linalg_cholesky cholesky")(lambda x, /, upper: ops.cholesky(x, upper=upper))
converts("linalg_eigh _linalg_eigh")(lambda x, /, UPLO, **_: tuple(ops.eigh(x, upper=UPLO == "U")))
converts("linalg_svdvals")(lambda x, /, driver: ops.svd(x)[1])


def _solve_right(a: Value, b: Value) -> Value:
    solution: Value = ops.solve(a.mT, b.mT)
    return solution.mT


@converts("linalg_solve")
def solve(a: Value, b: Value, /, left: bool, out: Slot) -> Value:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return ops.squeeze(ops.solve(a, ops.unsqueeze(b, axis=-1)), axis=-1)
    return ops.solve(a, b) if left else _solve_right(a, b)


@converts("linalg_solve_triangular")
def solve_triangular(a: Value, b: Value, /, upper: bool, left: bool, unitriangular: bool) -> Value:
    a = ops.triu(a, diagonal=int(unitriangular)) if upper else ops.tril(a, diagonal=-int(unitriangular))
    if unitriangular:
        a = a + np.eye(sizes(a)[-1], dtype=a.dtype)
    return ops.solve(a, b) if left else _solve_right(a, b)


_NORMS = ("backward", "ortho", "forward")
"""By ATen's number: what a forward transform calls no scaling, that by the root, and that by the length."""


@converts("_fft_c2c")
def fft(x: Value, /, dim: list[int], normalization: int, forward: bool) -> Value:
    for axis in dim:
        x = ops.fft(
            x, axis=axis, norm=_NORMS[normalization if forward else 2 - normalization], inverse=not forward
        )
    return x


@converts("_fft_r2c")
def rfft(x: Value, /, dim: list[int], normalization: int, onesided: bool) -> Value:
    if not onesided:
        return fft(x, dim, normalization, True)
    return fft(ops.rfft(x, axis=dim[-1], norm=_NORMS[normalization]), dim[:-1], normalization, True)


@converts("_fft_c2r")
def irfft(x: Value, /, dim: list[int], normalization: int, last_dim_size: int) -> Value:
    x = fft(sliced(x, dim[-1], 0, last_dim_size // 2 + 1), dim[:-1], normalization, False)
    return ops.irfft(x, axis=dim[-1], norm=_NORMS[2 - normalization], odd=bool(last_dim_size % 2))
