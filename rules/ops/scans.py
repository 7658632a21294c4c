"""cummax, cummin, their gradients and cumsum, on the topk base.

With the axis sharded, each rank scans its own block, and then takes in where the earlier blocks ended.
"""

import numpy as np

from spmd.mesh.dtypes import Array, DType, Rng, accumulator
from spmd.mesh.spec import TensorSpec

from ..attributes import DTypeName
from ..block_context import AllGather, BlockContext, Stages
from ..declaration import sample
from ..patterns import require
from ..protocols import Gradients, Ops, TensorLike
from ..registry import op
from ..signature import Signature
from ..stages import alone
from .reductions import running_dtype, total_dtype
from .topk_base import (
    backward_rule,
    forward_rule,
    from_last,
    index_dtype,
    length_of,
    picked,
    require_indices,
    scatter_add,
    span_of,
    to_last,
    wire_dtype,
)

_INT64 = DTypeName("int64")
_CHUNK = 1 << 17


def _contenders(better: np.ufunc, rows: Array) -> Array | None:
    """For each row, the flat positions of a few elements that include all its records; None if many do.

    In most data records are rare, and comparing is many times faster than scanning. So each stretch of
    a row is held against the extreme of all before it. A row with fewer contenders repeats its last.
    """
    worse = np.less if better is np.maximum else np.greater
    beaten, start = np.zeros(rows.shape, bool), 16
    bar, previous = rows[:, :1], 0
    while start < rows.shape[1]:
        bar = better(bar, better.reduce(rows[:, previous:start], 1, keepdims=True))
        worse(rows[:, start : 4 * start], bar, out=beaten[:, start : 4 * start])
        previous, start = start, 4 * start
    if np.count_nonzero(beaten) < 0.8 * rows.size:
        return None
    flat = np.flatnonzero(~beaten)
    edges = np.searchsorted(flat, np.arange(len(rows) + 1) * rows.shape[1])[:, None]
    slots: Array = np.minimum(edges[:-1] + np.arange(np.diff(edges, axis=0).max()), edges[1:] - 1)
    return flat[slots]


def _among(better: np.ufunc, rows: Array, contenders: Array, dtype: DType | str) -> tuple[Array, Array]:
    """`_running`, by scanning only the contenders."""
    scanned = rows.take(contenders)
    records = contenders[(scanned == better.accumulate(scanned, 1)) | (scanned != scanned)]
    # A row's first element is always a record, so no record's reign runs on into the next row.
    reigns = np.diff(records, append=rows.size)
    return np.repeat(rows.take(records), reigns), np.repeat((records % rows.shape[1]).astype(dtype), reigns)


def _doubled(better: np.ufunc, rows: Array) -> Array:
    """`better.accumulate(rows, 1)`, in passes that each reach twice as far back. These use SIMD."""
    buffers = np.empty((2, *rows.shape), rows.dtype)
    for turn in range((rows.shape[1] - 1).bit_length()):
        out, reach = buffers[turn % 2], 1 << turn
        better(rows.ravel()[:-reach], rows.ravel()[reach:], out=out.ravel()[reach:])
        out[:, :reach] = rows[:, :reach]
        rows = out
    return rows


def _throughout(better: np.ufunc, rows: Array, dtype: DType | str) -> tuple[Array, Array]:
    """`_running`, by scanning every element, as many rows at a time as stay in the cache."""
    values, positions = np.empty_like(rows), np.empty(rows.shape, dtype)
    length = rows.shape[1]
    places, height = np.arange(length, dtype=np.min_scalar_type(length - 1)), max(_CHUNK // length, 1)
    for top in range(0, len(rows), height):
        tile = rows[top : top + height]
        values[top : top + height] = best = _doubled(better, tile)
        positions[top : top + height] = _doubled(np.maximum, ((tile == best) | (tile != tile)) * places)
    return values, positions


def _running(better: np.ufunc, x: Array, dtype: DType | str) -> tuple[Array, Array]:
    """Each row's running extreme, and where it lies. The last index wins a tie, and NaN sticks."""
    if not x.size:
        return x.copy(), np.empty(x.shape, dtype)
    rows = np.ascontiguousarray(x, accumulator(x.dtype)).reshape(-1, x.shape[-1])
    few = _contenders(better, rows) if x.shape[-1] >= 1024 else None
    values, positions = _throughout(better, rows, dtype) if few is None else _among(better, rows, few, dtype)
    return values.astype(x.dtype, copy=False).reshape(x.shape), positions.reshape(x.shape)


def _last(x: Array) -> Array:
    """Each row's last element; zero for an empty row."""
    return x[..., -1] if x.shape[-1] else np.zeros(x.shape[:-1], x.dtype)


def _running_rule(x: TensorSpec, *, axis: int | None, dtype: str) -> Signature:
    length = length_of(x.shape, axis)
    shared = {"each block's extreme": x.dtype, "its index": wire_dtype(length)}
    return forward_rule(x, axis, [x.dtype, index_dtype(dtype, length)], shared=shared)


def _running_stages(
    better: np.ufunc, x: Array, axis: int | None, dtype: str, context: BlockContext
) -> Stages[tuple[Array, ...]]:
    start, length = span_of(context.inputs[0], axis)
    values, indices = _running(better, to_last(x, axis), dtype)
    if start:
        indices += start
    ends = yield AllGather(_last(values))
    where = yield AllGather(_last(indices).astype(wire_dtype(length)))
    if start and values.size:
        cut = context.inputs[0].whole[axis or 0]
        earlier = [peer for peer, (a, b) in enumerate(context.blocks(cut)[: context.place]) if a < b]
        carry, peer = (out[..., -1:] for out in _running(better, np.moveaxis(ends[earlier], 0, -1), dtype))
        beaten = (better(values, carry) != values) & (values == values)
        np.copyto(values, carry, where=beaten)
        np.copyto(indices, np.take_along_axis(np.moveaxis(where[earlier], 0, -1), peer, -1), where=beaten)
    return tuple(from_last(out, axis, context.outputs[0].shape) for out in (values, indices))


def _running_grad_rule(
    x: TensorSpec, indices: TensorSpec, out_grad: TensorSpec, *, axis: int | None, dtype: str
) -> Signature:
    length = length_of(x.shape, axis)
    index_dtype(dtype, length)
    shared = {
        "the earlier index that each block points to": wire_dtype(length),
        "its gradient": accumulator(x.dtype),
    }
    return backward_rule(x, indices, out_grad, axis, (length,) if axis is None else x.shape, shared=shared)


def require_running(points_to_one: bool) -> None:
    require(
        points_to_one,
        "indices are not those of a running extreme; pass the forward op's, or use policy='merge'",
    )


def _running_grad_stages(
    x: Array, indices: Array, out_grad: Array, *, axis: int | None, context: BlockContext
) -> Stages[Array]:
    """Outside its own block a row points to one element at most: the extreme of all earlier blocks."""
    start, length = span_of(context.inputs[0], axis)
    require_indices(indices, length)
    positions, grads = to_last(indices, axis).astype(np.int64) - start, to_last(out_grad, axis)
    count = positions.shape[-1]
    totals = scatter_add(positions, grads, count, x.dtype)
    if context.peers > 1:
        outside = (positions < 0) | (positions >= count)
        target = np.max(positions, -1, keepdims=True, initial=-start - 1, where=outside)
        require_running(bool(np.all(positions == target, where=outside)))
        targets = yield AllGather((target[..., 0] + start).astype(wire_dtype(length)))
        owed = yield AllGather(
            np.sum(grads.astype(totals.dtype, copy=False), -1, totals.dtype, where=outside)
        )
        totals += scatter_add(np.moveaxis(targets, 0, -1) - start, np.moveaxis(owed, 0, -1), count, x.dtype)
    return from_last(totals.astype(x.dtype, copy=False), axis, x.shape)


def _declare_running(name: str, better: np.ufunc, word: str) -> None:
    """Declare cummax or cummin, and its gradient."""

    def stages(x: Array, *, axis: int | None, dtype: str, context: BlockContext) -> Stages[tuple[Array, ...]]:
        return _running_stages(better, x, axis, dtype, context)

    def forward(
        x: Array, /, *, axis: int | None = -1, dtype: DTypeName = _INT64, context: BlockContext
    ) -> tuple[Array, ...]:
        return alone(_running_stages(better, x, axis, dtype, context))

    def backward(
        x: Array,
        indices: Array,
        out_grad: Array,
        /,
        *,
        axis: int | None = -1,
        dtype: DTypeName = _INT64,
        context: BlockContext,
    ) -> Array:
        return alone(_running_grad_stages(x, indices, out_grad, axis=axis, context=context))

    def real_indices(_: Rng, x: Array, indices: Array, out_grad: Array, *, axis: int | None) -> list[Array]:
        positions = _running(better, to_last(x, axis), indices.dtype)[1]
        indices = positions if axis is None else from_last(positions, axis, x.shape)
        return [x, indices, np.resize(out_grad, indices.shape)]

    forward.__doc__ = f"The running {word} along an axis, and its indices. The last index wins a tie."
    backward.__doc__ = f"The gradient of {name}'s input: out_grad, added up at the indices."
    op(
        _running_rule,
        name=name,
        samples=[
            sample("f32[4,7]"),
            sample("i32[2,5,3]", axis=1, dtype="int32"),
            sample("bf16[4,3]", axis=None),
            sample("f64[]"),
        ],
        distributed=stages,
        position_free=True,
        grad=lambda ops, g, out, x, **attrs: [getattr(ops, f"{name}_grad")(x, out[1], g[0], **attrs)],
    )(forward)
    op(
        _running_grad_rule,
        name=f"{name}_grad",
        samples=[
            sample("f32[4,7]", "i64[4,7]", "f32[4,7]"),
            sample("f16[2,5,3]", "i32[2,5,3]", "f16[2,5,3]", axis=1, dtype="int32"),
            sample("f64[4,3]", "i64[12]", "f64[12]", axis=None),
        ],
        distributed=_running_grad_stages,
        position_free=True,
        valid=real_indices,
        grad=lambda ops, g, out, x, indices, _, *, axis: [None, None, lambda: picked(ops, g, indices, axis)],
    )(backward)


_declare_running("cummax", np.maximum, "maximum")
_declare_running("cummin", np.minimum, "minimum")


def _cumsum_rule(x: TensorSpec, *, axis: int | None, flatten: bool, dtype: str | None) -> Signature:
    result = total_dtype(x.dtype, dtype)
    shared = {"each block's total": accumulator(result)}
    return forward_rule(x, None if flatten else axis, [result], shared=shared, linear=True)


def _cumsum_stages(
    x: Array,
    *,
    axis: int | None,
    flatten: bool,
    exclusive: bool,
    reverse: bool,
    dtype: str | None,
    context: BlockContext,
) -> Stages[Array]:
    axis, result = None if flatten else axis, total_dtype(x.dtype, dtype)
    forwards = np.s_[..., :: -1 if reverse else 1]
    wide = running_dtype(result, span_of(context.inputs[0], axis)[1])
    rows = to_last(x, axis).astype(result, copy=False).astype(wide, copy=False)
    out = np.empty_like(rows)
    rows, sums = rows[forwards], out[forwards]
    if exclusive:
        sums[..., :1] = 0
        np.cumsum(rows[..., :-1], -1, out.dtype, out=sums[..., 1:])
    else:
        np.cumsum(rows, -1, out.dtype, out=sums)
    total = _last(sums) + _last(rows) if exclusive else _last(sums)
    totals = yield AllGather(total.astype(accumulator(result)))
    earlier = totals[context.place + 1 :] if reverse else totals[: context.place]
    if len(earlier):
        out += np.sum(earlier, 0, out.dtype)[..., None]
    return from_last(out.astype(result, copy=False), axis, context.outputs[0].shape)


def _cumsum_grad(
    ops: Ops,
    g: TensorLike,
    _: TensorLike,
    x: TensorLike,
    *,
    axis: int | None,
    flatten: bool,
    exclusive: bool,
    reverse: bool,
) -> Gradients:
    flat = flatten or axis is None
    sums = ops.cumsum(g, axis=0 if flat else axis, exclusive=exclusive, reverse=not reverse)
    return [ops.reshape_grad(x, sums) if flat else sums]


@op(
    _cumsum_rule,
    samples=[
        sample("f32[4,7]"),
        sample("i32[2,5,3]", axis=1, exclusive=True, reverse=True),
        sample("bf16[4,3]", flatten=True, exclusive=True),
        sample("f64[]"),
    ],
    distributed=_cumsum_stages,
    grad=_cumsum_grad,
    position_free=True,
)
def cumsum(
    x: Array,
    /,
    *,
    axis: int | None = -1,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: DTypeName | None = None,
    context: BlockContext,
) -> Array:
    """The running sum along an axis. Integers and bools add up in 64 bits unless `dtype` is given."""
    return alone(
        _cumsum_stages(
            x, axis=axis, flatten=flatten, exclusive=exclusive, reverse=reverse, dtype=dtype, context=context
        )
    )
