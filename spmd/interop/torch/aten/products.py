"""Converters for products, factorizations and Fourier transforms.

Operands take the result's dtype, which is also what autocast does to them.
"""

from collections.abc import Sequence

import numpy as np

from spmd.tensor.dispatch import ops
from spmd.tensor.numpy.protocol import is_differentiated

from ..graph import Slot, Value
from .elementwise import scaled
from .factories import filled
from .table import converts, reshaped, sizes, sliced, supported, typed
from .writes import overwrite

GROUPED_PRODUCTS = "_grouped_mm transformers.grouped_mm_fallback"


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


@converts("bilinear")
def bilinear(x: Value, y: Value, weight: Value, bias: Value, /, out: Slot) -> Value:
    product = einsum("...i,oij,...j->...o", [x, weight, y], None, out)
    return product if bias is None else ops.add(product, typed(bias, out.dtype))


@converts(GROUPED_PRODUCTS)
def grouped_mm(rows: Value, weights: Value, ends: Value, /, out: Slot, out_dtype: object = None) -> Value:
    if ends is None:
        return matmul(rows, weights, out)
    supported((rows.ndim, weights.ndim) == (2, 3), "any form but rows times a stack of matrices")
    counts = ends - ops.pad(ends, paddings=[1, 0])[:-1]
    return ops.grouped_matmul(typed(rows, out.dtype), typed(weights, out.dtype), counts)


@converts("spmd.grouped_matmul")
def grouped_matmul(rows: Value, weights: Value, counts: Value, /, transposed: bool, out: Slot) -> Value:
    return ops.grouped_matmul(
        typed(rows, out.dtype), typed(weights, out.dtype), counts, transpose_y=transposed
    )


@converts("spmd.rows_of_experts")
def rows_of_experts(table: Value, counts: Value, /, out: Slot) -> Value:
    """For each row, its expert's row of the table, such as a bias."""
    ones = filled(Slot((*out.shape[:-1], 1), out.dtype), 1)
    return ops.grouped_matmul(ones, ops.unsqueeze(table, axis=1), counts)


@converts("spmd.dispatch")
def dispatch(x: Value, chosen: Value, /, experts: int, out: Slot) -> Value:
    x, chosen = (reshaped(each, (out.shape[0], None, each.shape[1])) for each in (x, chosen))
    return ops.dispatch_tokens(x, chosen, num_experts=experts)


@converts("spmd.combine")
def combine(rows: Value, chosen: Value, /, experts: int, out: Slot) -> Value:
    chosen = reshaped(chosen, (rows.shape[0], None, chosen.shape[1]))
    return reshaped(ops.combine_tokens(rows, chosen, num_experts=experts), out.shape)


def _succeeded(outs: Sequence[Slot]) -> Value:
    """The `info` of a factorization. Ours raise where they fail."""
    return np.zeros(sizes(outs[-1]), outs[-1].dtype)


def _symmetric(x: Value) -> Value:
    """x, of which one triangle is read. PyTorch shares the gradient between both."""
    return overwrite((x + x.mT) / 2, x) if is_differentiated(x) else x


converts("linalg_qr")(lambda x, /, mode, outs: _qr(x, mode == "complete", outs))
converts("qr")(lambda x, /, some, outs: _qr(x, not some, outs))
converts("linalg_inv inverse")(lambda x, /: ops.inv(x))
converts("linalg_inv_ex")(lambda x, /, check_errors, outs: (ops.inv(x), _succeeded(outs)))
converts("linalg_det det")(lambda x, /: ops.det(x))
converts("linalg_slogdet slogdet")(lambda x, /: tuple(ops.slogdet(x)))
converts("linalg_cholesky cholesky")(lambda x, /, upper: ops.cholesky(_symmetric(x), upper=upper))
converts("linalg_cholesky_ex")(
    lambda x, /, upper, check_errors, outs: (ops.cholesky(_symmetric(x), upper=upper), _succeeded(outs))
)
converts("logdet")(lambda x, /: ops.log(ops.slogdet(x)[0]) + ops.slogdet(x)[1])
converts("linalg_eigh _linalg_eigh")(
    lambda x, /, UPLO, **_: tuple(ops.eigh(_symmetric(x), upper=UPLO == "U"))
)
converts("linalg_svdvals")(lambda x, /, driver: ops.svd(x)[1])


def _qr(x: Value, full: bool, outs: Sequence[Slot]) -> list[Value]:
    q, r = ops.full_qr(x) if full else ops.qr(x)
    return [q if outs[0].size else filled(outs[0], 0), r]


@converts("_linalg_svd")
def svd(
    x: Value, /, full_matrices: bool, compute_uv: bool, driver: str | None, outs: Sequence[Slot]
) -> Value:
    u, s, vh = ops.full_svd(x) if full_matrices and compute_uv else ops.svd(x)
    return (u, s, vh) if compute_uv else (filled(outs[0], 0), s, filled(outs[2], 0))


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
