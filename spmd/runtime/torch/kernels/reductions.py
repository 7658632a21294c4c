"""Reductions, reduce_as, the vector norms and counts, with their gradients."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from spmd.mesh.dtypes import extremes
from spmd.rules.block_context import AllReduce, BlockContext, Stages
from spmd.rules.ops.counting import require_bins
from spmd.rules.ops.reductions import Axis, reduced_axes, reduced_count

from ..registry import common_dtype, kernel, result_dtype
from ..tensors import extreme, numpy_dtype, span, summed, wide, wide_dtype


@kernel("sum", takes="complex", casts=result_dtype)
def sum_(x: Tensor, *, axis: Axis, keepdim: bool) -> Tensor:
    return x.sum(reduced_axes(axis, x.ndim), keepdim, dtype=x.dtype)


@kernel("mean", takes="complex", casts=result_dtype)
def mean(x: Tensor, *, axis: Axis, keepdim: bool, context: BlockContext) -> Tensor:
    return summed(x, reduced_axes(axis, x.ndim), keepdim) / reduced_count(context, axis)


@kernel("mean_all", takes="complex", casts=result_dtype)
def mean_all(x: Tensor, *, context: BlockContext) -> Tensor:
    return summed(x, tuple(range(x.ndim))) / (reduced_count(context, None) / context.addends)


@kernel("sum_grad", takes="complex")
def sum_grad(x: Tensor, out_grad: Tensor, *, axis: Axis, keepdim: bool) -> Tensor:
    """A view: whatever reads it next broadcasts it."""
    axes = reduced_axes(axis, x.ndim)
    kept = out_grad if keepdim else out_grad.reshape([1 if d in axes else n for d, n in enumerate(x.shape)])
    return kept.to(x.dtype).expand(x.shape)


@kernel("mean_grad")
def mean_grad(x: Tensor, out_grad: Tensor, *, axis: Axis, keepdim: bool, context: BlockContext) -> Tensor:
    share = out_grad.to(wide_dtype(x.dtype)) / reduced_count(context, axis)
    return sum_grad(x, share, axis=axis, keepdim=keepdim)


@kernel("max")
def max_(x: Tensor, *, axis: Axis, keepdim: bool) -> Tensor:
    return extreme("max", x, reduced_axes(axis, x.ndim), keepdim, extremes(numpy_dtype(x.dtype))[0])


@kernel("min")
def min_(x: Tensor, *, axis: Axis, keepdim: bool) -> Tensor:
    return extreme("min", x, reduced_axes(axis, x.ndim), keepdim, extremes(numpy_dtype(x.dtype))[1])


@kernel("prod", casts=result_dtype)
def prod_(x: Tensor, *, axis: Axis, keepdim: bool, reduce_all: bool) -> Tensor:
    out = wide(x)
    for dim in reversed(reduced_axes(None if reduce_all else axis, x.ndim)):
        out = out.prod(dim, keepdim)
    return out


@kernel("all", casts=result_dtype)
def all_(x: Tensor, *, axis: Axis, keepdim: bool) -> Tensor:
    return x.all(reduced_axes(axis, x.ndim), keepdim)


@kernel("any", casts=result_dtype)
def any_(x: Tensor, *, axis: Axis, keepdim: bool) -> Tensor:
    return x.any(reduced_axes(axis, x.ndim), keepdim)


def sum_to(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Sum `x`, as values of `dtype`, over the dims along which a tensor of `shape` broadcasts to it."""
    leading = x.ndim - len(shape)
    axes = [dim for dim, size in enumerate(x.shape) if dim < leading or size != shape[dim - leading]]
    return x.sum(axes, dtype=dtype).view(shape) if axes else x.to(dtype)


@kernel("reduce_as", takes="complex")
def reduce_as(x: Tensor, target: Tensor, *, dtype: torch.dtype) -> Tensor:
    return sum_to(x, target.shape, dtype)


@kernel("reduce_as_grad", takes="complex")
def reduce_as_grad(x: Tensor, target: Tensor, out_grad: Tensor) -> Tensor:
    return out_grad.to(x.dtype).expand(x.shape)


@kernel("logsumexp")
def logsumexp(x: Tensor, *, axis: Axis, keepdim: bool, reduce_all: bool) -> Stages[Tensor]:
    axes, values = reduced_axes(None if reduce_all else axis, x.ndim), wide(x)
    peak = yield AllReduce(extreme("max", values, axes, True, -inf), "max")
    shift = peak.nan_to_num(0, 0, 0)
    total = yield AllReduce(summed((values - shift).exp(), axes, True))
    out = total.log() + shift
    return out if keepdim else out.squeeze(axes)


@kernel("p_norm")
def p_norm(x: Tensor, *, porder: float, axis: Axis, keepdim: bool, asvector: bool) -> Stages[Tensor]:
    axes, sizes = reduced_axes(None if asvector else axis, x.ndim), wide(x).abs()
    if porder in (inf, -inf):
        return (
            extreme("max", sizes, axes, keepdim, 0)
            if porder > 0
            else extreme("min", sizes, axes, keepdim, inf)
        )
    if porder == 0:
        return summed((sizes != 0).to(sizes.dtype), axes, keepdim)
    return (yield AllReduce(summed(sizes**porder, axes, keepdim))) ** (1 / porder)


@kernel("frobenius_norm")
def frobenius_norm(x: Tensor, *, axis: Axis, keep_dim: bool, reduce_all: bool) -> Stages[Tensor]:
    return (yield from p_norm(x, porder=2, axis=axis, keepdim=keep_dim, asvector=reduce_all))


@kernel("squared_l2_norm")
def squared_l2_norm(x: Tensor) -> Tensor:
    return wide(x).square().sum().view(1)


@kernel("bincount")
def bincount(x: Tensor, weights: Tensor | None, *, length: int | None, dtype: torch.dtype) -> Tensor:
    bins = x.long()
    low, top = span(bins)
    if x.numel():
        require_bins(low, top, length)
    counts = x.new_zeros(top + bool(x.numel()) if length is None else length, dtype=dtype)
    return counts.index_add_(0, bins, torch.ones_like(bins) if weights is None else weights.to(dtype))


@kernel("searchsorted", casts=common_dtype)
def searchsorted(edges: Tensor, x: Tensor, *, right: bool) -> Tensor:
    """NaN comes last, where torch's search would lose its way."""
    edges, x = (each.int() if each.dtype is torch.bool else wide(each).contiguous() for each in (edges, x))
    numbers = (~edges.isnan()).sum()
    found = torch.searchsorted(edges.nan_to_num(inf, inf, -inf), x, right=right).minimum(numbers)
    return torch.where(x.isnan(), len(edges) if right else numbers, found)
