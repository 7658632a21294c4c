"""Ops along one axis: topk, argsort, cummax, cummin, cumsum, cumprod, argmax and argmin, with gradients."""

from collections.abc import Callable, Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from spmd.mesh.dtypes import extremes
from spmd.rules.block_context import AllGather, AllReduce, BlockContext, Region, Stages
from spmd.rules.ops.scans import require_running
from spmd.rules.ops.topk_base import require_within, span_of, wire_dtype

from ..registry import kernel, result_dtype
from ..tensors import numpy_dtype, span, torch_dtype, wide, wide_dtype


def _to_last(x: Tensor, axis: int | None) -> Tensor:
    return x.reshape(-1) if axis is None or not x.ndim else x.movedim(axis, -1)


def _from_last(x: Tensor, axis: int | None, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape) if axis is None or not shape else x.movedim(-1, axis)


def _for_the_wire(positions: Tensor, length: int) -> Tensor:
    return positions.to(torch_dtype(wire_dtype(length)))


def _best(x: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Each row's k best and their positions. torch's topk breaks ties anyhow, so rows with one are sorted."""
    if k + 1 >= x.shape[-1] or x.dtype is torch.bool:
        values, positions = x.sort(stable=True, descending=largest)
        return values[..., :k], positions[..., :k]
    values, positions = x.topk(k + 1, largest=largest)
    tied = ~(values[..., :-1] > values[..., 1:] if largest else values[..., :-1] < values[..., 1:]).all(-1)
    if tied.any():
        again = x[tied].sort(stable=True, descending=largest)
        values[tied], positions[tied] = again.values[..., : k + 1], again.indices[..., : k + 1]
    return values[..., :k], positions[..., :k]


@kernel("topk")
def topk(x: Tensor, *, k: int, axis: int, largest: bool) -> list[Tensor]:
    return [_from_last(out, axis, x.shape) for out in _best(_to_last(x, axis), k, largest)]


@kernel("topk")
def topk_stages(
    x: Tensor, *, k: int, axis: int, largest: bool, context: BlockContext
) -> Stages[list[Tensor]]:
    start, length = span_of(context.inputs[0], axis)
    values, positions = _best(_to_last(x, axis), k, largest)
    counts, pools = [min(stop - first, k) for first, stop in context.blocks(length)], []
    for own in values, _for_the_wire(positions + start, length):
        gathered = yield AllGather(F.pad(own, (0, k - own.shape[-1])))
        pools.append(torch.cat([part[..., :n] for part, n in zip(gathered, counts, strict=True)], -1))
    values, order = _best(pools[0], k, largest)
    return [_from_last(out, axis, x.shape) for out in (values, pools[1].gather(-1, order))]


@kernel("argsort")
def argsort(x: Tensor, *, axis: int, descending: bool) -> tuple[Tensor, ...]:
    return tuple(x.sort(stable=True, dim=axis, descending=descending))


def _scatter_add(positions: Tensor, values: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """Rows of `length` zeros with `values` added at `positions`. Positions outside a row are left out."""
    totals = values.new_zeros((*positions.shape[:-1], length + 1), dtype=wide_dtype(dtype))
    inside = torch.where(positions < 0, length, positions.clamp(max=length))
    return totals.scatter_add_(-1, inside, values.to(totals.dtype))[..., :length]


def _positions(indices: Tensor, axis: int | None, block: Region) -> Tensor:
    """Global indices as positions in a block, along the last dim."""
    start, length = span_of(block, axis)
    if indices.numel():
        require_within(*span(indices), length)
    return _to_last(indices, axis).long() - start


@kernel("topk_grad")
def topk_grad(
    x: Tensor, indices: Tensor, out_grad: Tensor, *, axis: int, context: BlockContext
) -> Stages[Tensor]:
    yield from ()
    positions, length = _positions(indices, axis, context.outputs[0]), _to_last(x, axis).shape[-1]
    return _from_last(_scatter_add(positions, _to_last(out_grad, axis), length, x.dtype), axis, x.shape)


@kernel("argsort_grad")
def argsort_grad(
    indices: Tensor, x: Tensor, out_grad: Tensor, *, axis: int, context: BlockContext
) -> Stages[Tensor]:
    return (yield from topk_grad(x, indices, out_grad, axis=axis, context=context))


def _last(x: Tensor) -> Tensor:
    return x[..., -1] if x.shape[-1] else x.new_zeros(x.shape[:-1])


def _declare_running(
    name: str, scan: Callable[..., tuple[Tensor, Tensor]], stands: Callable[..., Tensor]
) -> None:
    """`stands(value, earlier)` says whether a value takes the lead from an earlier extreme."""

    @kernel(name)
    def running(x: Tensor, *, axis: int | None, context: BlockContext) -> Stages[list[Tensor]]:
        start, length = span_of(context.inputs[0], axis)
        values, indices = scan(_to_last(x, axis), -1)
        indices = indices + start if start else indices
        ends = yield AllGather(_last(values))
        where = yield AllGather(_for_the_wire(_last(indices), length))
        if start and values.numel():
            blocks = context.blocks(context.inputs[0].whole[axis or 0])[: context.place]
            peers = [peer for peer, (first, stop) in enumerate(blocks) if first < stop]
            ends, where = (torch.stack([each[peer] for peer in peers], -1) for each in (ends, where))
            carry, peer = (out[..., -1:] for out in scan(ends, -1))
            own = stands(values, carry) | values.isnan()
            values, indices = (
                torch.where(own, values, carry),
                torch.where(own, indices, where.gather(-1, peer)),
            )
        return [_from_last(out, axis, context.outputs[0].shape) for out in (values, indices)]


_declare_running("cummax", torch.cummax, torch.ge)
_declare_running("cummin", torch.cummin, torch.le)


@kernel("cummax_grad", "cummin_grad")
def running_grad(
    x: Tensor, indices: Tensor, out_grad: Tensor, *, axis: int | None, context: BlockContext
) -> Stages[Tensor]:
    start, length = span_of(context.inputs[0], axis)
    positions, grads = _positions(indices, axis, context.inputs[0]), _to_last(out_grad, axis)
    count = positions.shape[-1]
    totals = _scatter_add(positions, grads, count, x.dtype)
    if context.peers > 1:
        outside = (positions < 0) | (positions >= count)
        target = F.pad(torch.where(outside, positions + start, -1), (0, 1), value=-1).amax(-1, keepdim=True)
        require_running(bool((~outside | (positions + start == target)).all()))
        targets = yield AllGather(_for_the_wire(target[..., 0], length))
        owed = yield AllGather(grads.to(totals.dtype).masked_fill(~outside, 0).sum(-1, dtype=totals.dtype))
        totals = totals + _scatter_add(
            targets.movedim(0, -1).long() - start, owed.movedim(0, -1), count, x.dtype
        )
    return _from_last(totals, axis, x.shape)


@kernel("cumsum", casts=result_dtype)
def cumsum(
    x: Tensor, *, axis: int | None, flatten: bool, exclusive: bool, reverse: bool, context: BlockContext
) -> Stages[Tensor]:
    axis = None if flatten else axis
    rows = wide(_to_last(x, axis))
    sums = (rows.flip(-1) if reverse else rows).cumsum(-1).to(rows.dtype)
    totals = yield AllGather(_last(sums))
    if exclusive:
        sums = F.pad(sums, (1, 0))[..., :-1]
    earlier = totals[context.place + 1 :] if reverse else totals[: context.place]
    if len(earlier):
        sums = sums + earlier.sum(0, dtype=sums.dtype).unsqueeze(-1)
    return _from_last(sums.flip(-1) if reverse else sums, axis, context.outputs[0].shape)


@kernel("cumprod", casts=result_dtype)
def cumprod(x: Tensor, *, axis: int) -> Tensor:
    return wide(x).cumprod(axis)


def _in_whole(local: Tensor, block: Region, axis: int | None) -> Tensor:
    """Positions along a block's axis as positions along the whole tensor's."""
    if axis is not None or not block.shape:
        return local + span_of(block, axis)[0]
    return sum(
        (local // prod(block.shape[dim + 1 :]) % size + block.start[dim]) * prod(block.whole[dim + 1 :])
        for dim, size in enumerate(block.shape)
    )


def _declare_arg(kind: str) -> None:
    @kernel(f"arg{kind}")
    def arg(x: Tensor, *, axis: int | None, flatten: bool, context: BlockContext) -> Stages[Tensor]:
        axis, block = None if flatten else axis, context.inputs[0]
        rows, length = _to_last(x, axis), span_of(block, axis)[1]
        if rows.shape[-1]:
            own, local = getattr(rows, kind)(-1, keepdim=True)
            index = _in_whole(local, block, axis)
        else:
            own = rows.new_full((*rows.shape[:-1], 1), extremes(numpy_dtype(x.dtype))[kind == "min"])
            index = torch.full_like(own, length, dtype=torch.int64)
        best = yield AllReduce(own, kind)
        first = yield AllReduce(
            _for_the_wire(torch.where((own == best) | own.isnan(), index, length), length), "min"
        )
        return first.reshape(context.outputs[0].shape)


_declare_arg("max")
_declare_arg("min")
