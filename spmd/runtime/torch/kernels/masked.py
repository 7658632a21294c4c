"""masked_fill, masked_select, nonzero and dropout, with their gradients, and rand_like."""

import torch
from torch import Tensor

from spmd.mesh.dtypes import extremes
from spmd.rules.block_context import AllReduce, BlockContext, Stages
from spmd.rules.ops.draws import RANGE
from spmd.rules.ops.masked_fill import require_fitting
from spmd.rules.ops.masked_select import is_repeated, recut, require_selected, selected_spans

from ..draws import draws
from ..registry import kernel
from ..tensors import from_the_host, numpy_dtype, wide, wide_dtype
from .reductions import sum_to


@kernel("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    own = numpy_dtype(x.dtype)
    if own.kind in "iu" and value.dtype != x.dtype:
        low, high = map(float, extremes(own))
        require_fitting(bool(((value.double() >= low) & (value.double() <= high)).all()), own)
    return torch.where(mask, value.to(x.dtype), x)


@kernel("masked_fill_grad")
def masked_fill_grad(x: Tensor, mask: Tensor, value: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    value_dtype = value.dtype if value.is_floating_point() else x.dtype
    return (
        sum_to(out_grad.masked_fill(mask, 0), x.shape, x.dtype),
        sum_to(out_grad.masked_fill(~mask, 0), value.shape, value_dtype),
    )


@kernel("masked_fill_double_grad")
def masked_fill_double_grad(mask: Tensor, *grads: Tensor | None, dtype: torch.dtype) -> Tensor:
    x, value = (mask.new_zeros((), dtype=dtype) if g is None else g.to(dtype) for g in grads)
    return torch.where(mask, value, x)


@kernel("masked_select", takes="complex")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_select(mask)


@kernel("masked_select", takes="complex")
def masked_select_stages(x: Tensor, mask: Tensor, *, context: BlockContext) -> Stages[Tensor]:
    values = x.masked_select(mask)
    held = yield from from_the_host(selected_spans(len(values)), x.device)
    return (yield from recut(values, held, context.blocks(held[-1][1]), context.place, torch.cat))


@kernel("masked_select_grad")
def masked_select_grad(x: Tensor, mask: Tensor, out_grad: Tensor, *, context: BlockContext) -> Stages[Tensor]:
    chosen = torch.broadcast_tensors(mask, x)[0]
    wanted = yield from from_the_host(selected_spans(int(chosen.count_nonzero())), x.device)
    length = context.inputs[2].whole[0]
    require_selected(wanted[-1][1], length)
    own = yield from recut(out_grad, context.blocks(length), wanted, context.place, torch.cat)
    spread = out_grad.new_zeros(chosen.shape).masked_scatter_(chosen, own)
    if is_repeated(context.inputs[0].whole, context.inputs[1].whole):
        return (yield AllReduce(sum_to(spread, x.shape, wide_dtype(x.dtype))))
    return spread if spread.shape == x.shape else sum_to(spread, x.shape, wide_dtype(x.dtype))


@kernel("nonzero", takes="complex")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero()


def _dropped(x: Tensor, keep: Tensor, p: float, is_test: bool, mode: str) -> Tensor:
    upscale = mode == "upscale_in_train"
    if is_test:
        return x if upscale else wide(x) * (1 - p)
    kept = torch.where(keep, x, 0)
    return wide(kept) / (1 - p) if upscale and p < 1 else kept


@kernel("dropout", "fused_dropout_add")
def dropout(
    x: Tensor,
    y: Tensor | None = None,
    *,
    p: float,
    is_test: bool,
    mode: str,
    seed: int | None,
    context: BlockContext,
) -> tuple[Tensor, Tensor]:
    if is_test or p == 0:
        keep = x.new_ones(x.shape, dtype=torch.bool)
    else:
        keep = draws(seed, context.inputs[0], x.device) >= round(p * RANGE)
    out = _dropped(x, keep, p, is_test, mode).to(x.dtype)
    return out if y is None else out + y, keep.view(torch.uint8)


@kernel("rand_like")
def rand_like(x: Tensor, *, dtype: torch.dtype, seed: int | None, context: BlockContext) -> Tensor:
    levels, margin = (
        (draws(seed, context.outputs[0], x.device).double() + 0.5) / RANGE,
        torch.finfo(dtype).eps / 2,
    )
    return levels.clamp(margin, 1 - margin).to(dtype)


@kernel("dropout_grad")
def dropout_grad(mask: Tensor, out_grad: Tensor, *, p: float, is_test: bool, mode: str) -> Tensor:
    return _dropped(out_grad, mask.bool() & (p < 1), p, is_test, mode)
