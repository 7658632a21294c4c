"""Ops that read or write by index. A block gives zeros for what it does not hold, and skips writes there."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from spmd.rules.block_context import BlockContext, Region
from spmd.rules.calls import Call
from spmd.rules.ops.embedding import require_class
from spmd.rules.ops.lookups import require_index

from ..registry import kernel
from ..tensors import indices, span, wide, wide_dtype


class _Slots(NamedTuple):
    """Where some indices point, in a block whose leading dims count as one of `size` slots."""

    at: Tensor
    """Of a slot that lies elsewhere it is `size`."""
    size: int
    all_held: bool

    @classmethod
    def along(cls, index: Tensor, block: Region, dim: int) -> "_Slots":
        at, size, first, count = index.long(), block.whole[dim], block.start[dim], block.shape[dim]
        low, high = span(at)
        for end in (low, high) if at.numel() else ():
            require_index(end, size, dim)
        if low < 0:
            at = torch.where(at < 0, at + size, at)
        if count == size:
            return cls(at, count, True)
        return cls(torch.where((at >= first) & (at < first + count), at - first, count), count, False)

    @classmethod
    def of(cls, coordinates: Sequence[Tensor], block: Region) -> "_Slots":
        return cls.joined([cls.along(index, block, dim) for dim, index in enumerate(coordinates)])

    @classmethod
    def elements(cls, index: Tensor, block: Region, axis: int) -> "_Slots":
        """Those that `take_along_axis` reads."""
        ranges = (torch.arange(size, device=index.device) for size in index.shape)
        dims = [
            cls(at.view(-1, *[1] * (index.ndim - dim - 1)), block.shape[dim], True)
            for dim, at in enumerate(ranges)
        ]
        dims[axis] = cls.along(index, block, axis % index.ndim)
        return cls.joined(dims)

    @classmethod
    def joined(cls, dims: Sequence["_Slots"]) -> "_Slots":
        at, count = dims[0].at, prod(dim.size for dim in dims)
        for dim in dims[1:]:
            at = at * dim.size + dim.at
        for dim in dims:
            at = at if dim.all_held else torch.where(dim.at == dim.size, count, at)
        return cls(at, count, all(dim.all_held for dim in dims))

    def without(self, slot: int) -> "_Slots":
        if not 0 <= slot < self.size:
            return self
        return _Slots(self.at.masked_fill(self.at == slot, self.size), self.size, False)

    def read(self, x: Tensor, dim: int = 0) -> Tensor:
        """`x` has the slots along `dim`. The dims of the indices take its place."""
        at, shape = self.at.reshape(-1), (*x.shape[:dim], *self.at.shape, *x.shape[dim + 1 :])
        if not self.size:
            return x.new_zeros(shape)
        if self.all_held:
            return x.index_select(dim, at).reshape(shape)
        elsewhere = (at == self.size).view(-1, *[1] * (x.ndim - dim - 1))
        return x.index_select(dim, at.clamp(max=self.size - 1)).masked_fill_(elsewhere, 0).reshape(shape)

    def add_up(self, values: Tensor, dim: int = 0) -> Tensor:
        """The transpose of `read`."""
        before, after = values.shape[:dim], values.shape[dim + self.at.ndim :]
        totals = values.new_zeros(
            (*before, self.size + (not self.all_held), *after), dtype=wide_dtype(values.dtype)
        )
        totals.index_add_(dim, self.at.reshape(-1), wide(values).reshape(*before, self.at.numel(), *after))
        return totals.narrow(dim, 0, self.size)

    def rows(self, x: Tensor, leading: int) -> Tensor:
        return x.reshape(self.size, *x.shape[leading:])

    def put(self, x: Tensor, leading: int, values: Tensor, adds: bool, include_self: bool = True) -> Tensor:
        """Of several values assigned to one slot, the last stays."""
        rows, rest = self.rows(x, leading), x.shape[leading:]
        values = values.to(wide_dtype(x.dtype)).expand((*self.at.shape, *rest))
        if adds:
            return ((rows if include_self else self._cleared(rows)) + self.add_up(values)).reshape(x.shape)
        if not self.at.numel():
            return x
        latest = self._latest()[:-1]
        written = values.reshape(self.at.numel(), *rest).index_select(0, latest.clamp(min=0))
        return torch.where(_column(latest >= 0, rest), written.to(x.dtype), rows).reshape(x.shape)

    def put_grad(
        self, out_grad: Tensor, leading: int, adds: bool, include_self: bool = True
    ) -> tuple[Tensor, Tensor]:
        rows = self.rows(out_grad, leading)
        values_grad = self.read(rows)
        if not adds:
            order = torch.arange(self.at.numel(), device=self.at.device).view(self.at.shape)
            values_grad = torch.where(
                _column(self._latest()[self.at] == order, rows.shape[1:]), values_grad, 0
            )
        return (rows if adds and include_self else self._cleared(rows)).reshape(out_grad.shape), values_grad

    def _latest(self) -> Tensor:
        """For each slot, and last for elsewhere, the last index that names it; -1 for none."""
        order = torch.arange(self.at.numel(), device=self.at.device)
        return order.new_full((self.size + 1,), -1).scatter_reduce_(0, self.at.reshape(-1), order, "amax")

    def _cleared(self, rows: Tensor) -> Tensor:
        return rows.masked_fill(_column(self._latest()[:-1] >= 0, rows.shape[1:]), 0)


def _column(mask: Tensor, rest: Sequence[int]) -> Tensor:
    return mask.reshape((*mask.shape, *[1] * len(rest)))


def _once(x: Tensor, starts: Sequence[int]) -> Tensor:
    """As `scattering.counted_once`."""
    return torch.zeros_like(x) if any(starts) else x


def _rows_of(ids: Tensor, block: Region, padding_idx: int) -> _Slots:
    return _Slots.along(ids, block, 0).without(padding_idx - block.start[0])


@kernel("embedding", takes="complex")
def embedding(ids: Tensor, weight: Tensor, *, padding_idx: int, context: BlockContext) -> Tensor:
    return _rows_of(ids, context.inputs[1], padding_idx).read(weight)


@kernel("embedding_grad")
def embedding_grad(
    ids: Tensor, weight: Tensor, out_grad: Tensor, *, padding_idx: int, context: BlockContext
) -> Tensor:
    return _rows_of(ids, context.inputs[1], padding_idx).add_up(out_grad)


@kernel("one_hot")
def one_hot(x: Tensor, *, num_classes: int, context: BlockContext) -> Tensor:
    for end in span(x):
        require_class(end, num_classes)
    return x.unsqueeze(-1) == indices(context.outputs[0], -1, x.device)


@kernel("index_select", "gather", takes="complex")
def index_select(x: Tensor, index: Tensor, *, axis: int, context: BlockContext) -> Tensor:
    return _Slots.along(index, context.inputs[0], axis % x.ndim).read(x, axis % x.ndim)


@kernel("index_select_grad")
def index_select_grad(
    x: Tensor, index: Tensor, out_grad: Tensor, *, axis: int, context: BlockContext
) -> Tensor:
    return _Slots.along(index, context.inputs[0], axis % x.ndim).add_up(out_grad, axis % x.ndim)


@kernel("gather_nd", takes="complex")
def gather_nd(x: Tensor, index: Tensor, *, context: BlockContext) -> Tensor:
    slots = _Slots.of(index.unbind(-1), context.inputs[0])
    return slots.read(slots.rows(x, index.shape[-1]))


@kernel("gather_nd_grad")
def gather_nd_grad(x: Tensor, index: Tensor, out_grad: Tensor, *, context: BlockContext) -> Tensor:
    return _Slots.of(index.unbind(-1), context.inputs[0]).add_up(out_grad).reshape(x.shape)


@kernel("take_along_axis", takes="complex")
def take_along_axis(arr: Tensor, index: Tensor, *, axis: int, context: BlockContext) -> Tensor:
    return _Slots.elements(index, context.inputs[0], axis).read(arr.reshape(-1))


@kernel("take_along_axis_grad")
def take_along_axis_grad(
    arr: Tensor, index: Tensor, out_grad: Tensor, *, axis: int, context: BlockContext
) -> Tensor:
    return _Slots.elements(index, context.inputs[0], axis).add_up(out_grad).reshape(arr.shape)


def _assigns_or_adds(call: Call) -> bool:
    return call.attrs["reduce"] in ("assign", "add")


@kernel("put_along_axis", when=_assigns_or_adds)
def put_along_axis(
    arr: Tensor,
    index: Tensor,
    values: Tensor,
    *,
    axis: int,
    reduce: str,
    include_self: bool,
    context: BlockContext,
) -> Tensor:
    slots, own = _Slots.elements(index, context.inputs[0], axis), _once(arr, [context.inputs[1].start[axis]])
    return slots.put(own, arr.ndim, values, reduce == "add", include_self)


@kernel("put_along_axis_grad", when=_assigns_or_adds)
def put_along_axis_grad(
    *tensors: Tensor, axis: int, reduce: str, include_self: bool, context: BlockContext
) -> tuple[Tensor, Tensor]:
    _, index, _, _, out_grad = tensors
    slots = _Slots.elements(index, context.inputs[0], axis)
    return slots.put_grad(out_grad, out_grad.ndim, reduce == "add", include_self)


@kernel("scatter")
def scatter(x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool, context: BlockContext) -> Tensor:
    return _Slots.along(index, context.inputs[0], 0).put(x, 1, updates, not overwrite, False)


@kernel("scatter_grad")
def scatter_grad(
    index: Tensor, updates: Tensor, out_grad: Tensor, *, overwrite: bool, context: BlockContext
) -> tuple[Tensor, Tensor]:
    return _Slots.along(index, context.inputs[2], 0).put_grad(out_grad, 1, not overwrite, False)


@kernel("scatter_nd_add")
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor, *, context: BlockContext) -> Tensor:
    slots = _Slots.of(index.unbind(-1), context.inputs[0])
    return slots.put(_once(x, context.inputs[1].start), index.shape[-1], updates, adds=True)


@kernel("index_put")
def index_put(x: Tensor, *tensors: Tensor, accumulate: bool, context: BlockContext) -> Tensor:
    *coordinates, value = tensors
    own = _once(x, [start for block in context.inputs[1:-1] for start in block.start])
    slots = _Slots.of(torch.broadcast_tensors(*coordinates), context.inputs[0])
    return slots.put(own, len(coordinates), value, accumulate)


@kernel("index_put_grad")
def index_put_grad(
    x: Tensor, *tensors: Tensor, accumulate: bool, context: BlockContext
) -> tuple[Tensor, Tensor]:
    *coordinates, _, out_grad = tensors
    slots = _Slots.of(torch.broadcast_tensors(*coordinates), context.inputs[0])
    return slots.put_grad(out_grad, len(coordinates), accumulate)
