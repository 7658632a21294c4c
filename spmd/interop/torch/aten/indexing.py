"""Converters for ops that read and write by index."""

from collections.abc import Sequence
from math import prod

import numpy as np

from spmd.mesh.blocks import Shape
from spmd.rules.patterns import broadcast_shape
from spmd.tensor.dispatch import Operand, ops
from spmd.tensor.indexing import index as indexed
from spmd.tensor.numpy.protocol import is_differentiated

from ..graph import Slot, Value
from .elementwise import scaled
from .table import along, converts, expanded, permuted, reshaped, sizes, sliced, supported, typed

_BOOL, _INDEX = np.dtype("bool"), np.dtype("int64")
_REDUCTIONS = {"sum": "add", "prod": "mul", "multiply": "mul", None: "assign"}


@converts("embedding")
def embedding(weight: Value, ids: Value, /, padding_idx: int, sparse: bool) -> Value:
    """PyTorch reads the padding row like any other, and only keeps gradients from it."""
    rows = ops.embedding(ids, weight)
    if padding_idx < 0 or not is_differentiated(rows):
        return rows
    return ops.where(ops.unsqueeze(ops.equal(ids, padding_idx), axis=-1), ops.stop_gradient(rows), rows)


@converts("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Value,
    ids: Value,
    starts: Value,
    /,
    mode: int,
    sparse: bool,
    per_sample_weights: Value,
    include_last_offset: bool,
    outs: Sequence[Slot],
    padding_idx: int | None = None,
) -> list[Value]:
    """Padding goes to one more bag, which is dropped. The other results serve only PyTorch's backward."""
    count, width = sizes(outs[0])
    bags = ops.searchsorted(starts, np.arange(sizes(ids)[0]), right=True) - 1
    rows = ops.embedding(ids, weight)
    if padding_idx is not None and padding_idx >= 0:
        bags = ops.where(ids == padding_idx, count, bags)
    if per_sample_weights is not None:
        rows = rows * ops.unsqueeze(per_sample_weights, axis=1)
    empty = np.zeros((count + 1, width), weight.dtype)
    pooled = index_reduce(empty, 0, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return [pooled[:count], *(np.zeros([size or 0 for size in out.shape], out.dtype) for out in outs[1:])]


converts("index_select")(lambda x, /, dim, index: ops.index_select(x, _with_dim(index), axis=dim))
converts("masked_select")(lambda x, mask, /: ops.masked_select(x, mask))
converts("nonzero")(lambda x, /: ops.nonzero(x))
converts("take")(lambda x, index, /: ops.index_select(reshaped(x, (None,)), index))
converts("one_hot")(lambda x, /, num_classes, out: ops.one_hot(x, num_classes=sizes(out)[-1]))


def _with_dim(x: Value) -> Value:
    return x if x.ndim else reshaped(x, (1,))


def _corner(x: Value, shape: Shape, but: int | None = None) -> Value:
    """The first elements of x, as many along each dim as `shape` has."""
    for dim, size in enumerate(shape):
        if dim != but and size is not None and size != x.shape[dim]:
            x = sliced(x, dim, 0, size)
    return x


@converts("gather")
def gather(x: Value, /, dim: int, index: Value, sparse_grad: bool) -> Value:
    index = _with_dim(index)
    return ops.take_along_axis(_corner(x, index.shape, dim % x.ndim), index, axis=dim)


@converts("scatter scatter_reduce")
def scatter(
    x: Value,
    /,
    dim: int,
    index: Value,
    src: Value = None,
    value: Value = None,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if 0 in index.shape:
        return x
    index = _with_dim(index)
    values = typed(value if src is None else _corner(_with_dim(src), index.shape), x.dtype)
    how = _REDUCTIONS.get(reduce, reduce)
    return ops.put_along_axis(x, index, values, axis=dim, reduce=how, include_self=include_self)


converts("scatter_add")(lambda x, /, dim, index, src: scatter(x, dim, index, src, reduce="add"))


def _at_dim(x: Value, dim: int, index: Value, values: Value, accumulate: bool = False) -> Value:
    indices = [*[None] * (dim % x.ndim), _with_dim(index)]
    return index_put(x, indices, values, accumulate)


converts("index_copy")(lambda x, /, dim, index, source: _at_dim(x, dim, index, source))
converts("index_fill")(lambda x, /, dim, index, value: _at_dim(x, dim, index, value))
converts("index_add")(
    lambda x, /, dim, index, source, alpha: _at_dim(x, dim, index, scaled(source, alpha), True)
)


@converts("index_reduce")
def index_reduce(
    x: Value, /, dim: int, index: Value, source: Value, reduce: str, include_self: bool
) -> Value:
    source = _with_dim(source)
    index = expanded(along(_with_dim(index), dim, x.ndim), source.shape)
    return scatter(x, dim, index, source, None, reduce, include_self)


def _is_mask(index: Value) -> bool:
    return index is not None and index.dtype in (_BOOL, np.uint8)


@converts("index _unsafe_index")
def index(x: Value, indices: list[Value], /, out: Slot) -> Value:
    if _picks_all(x, indices):
        return reshaped(x, out.shape)
    key = [
        slice(None) if each is None else typed(each, _BOOL) if _is_mask(each) else each for each in indices
    ]
    if isinstance(x, Operand) or not any(isinstance(each, Operand) for each in key):
        return x[tuple(key)]
    return indexed(x, tuple(key))


def _picks_all(x: Value, indices: Sequence[Value]) -> bool:
    """Whether the indices only count through x, as those with which transformers reads a padding mask."""
    if not all(isinstance(each, np.ndarray) and not _is_mask(each) for each in indices):
        return False
    leading = x.shape[: len(indices)]
    if None in leading or prod(np.broadcast_shapes(*(each.shape for each in indices))) != prod(leading):
        return False
    places = np.ravel_multi_index(tuple(indices), leading, mode="wrap").ravel()
    return bool(np.array_equal(places, np.arange(places.size)))


@converts("index_put _unsafe_index_put")
def index_put(x: Value, indices: list[Value], values: Value, /, accumulate: bool) -> Value:
    values = typed(values, x.dtype)
    given = [each for each in indices if each is not None]
    if len(given) == 1 and _is_mask(mask := given[0]):
        start = next(dim for dim, each in enumerate(indices) if each is not None)
        rest = x.ndim - start - mask.ndim
        if all(size == 1 for size in values.shape[: max(values.ndim - rest, 0)]):  # the same for each pick
            values = reshaped(values, values.shape[max(values.ndim - rest, 0) :])
            mask = reshaped(typed(mask, _BOOL), (*mask.shape, *[1] * rest))
            return ops.where(mask, ops.add(x, values) if accumulate else values, x)
    columns: list[Value] = []
    for each in indices:
        columns += ops.unbind(ops.nonzero(each), axis=1) if _is_mask(each) else [each]
    dims = [dim for dim, each in enumerate(columns) if each is not None]
    picks = len(broadcast_shape(*(columns[dim].shape for dim in dims)))
    ndim = picks + x.ndim - len(dims)
    if (
        dims[0] and dims == list(range(dims[0], dims[-1] + 1)) and values.ndim
    ):  # the picks stand in their place
        values = reshaped(values, ((1,) * ndim + values.shape)[-ndim:])
        first, last = dims[0], dims[0] + picks
        values = permuted(values, [*range(first, last), *range(first), *range(last, ndim)])
    perm = dims + [dim for dim in range(x.ndim) if dim not in dims]
    values = reshaped(values, values.shape[max(values.ndim - ndim, 0) :])
    written = ops.index_put(permuted(x, perm), *(columns[dim] for dim in dims), values, accumulate=accumulate)
    return permuted(written, np.argsort(perm).tolist())


@converts("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value, /, out: Slot) -> Value:
    mask = expanded(mask, out.shape)
    after_zero = ops.concat(np.zeros(1, source.dtype), ops.flatten(source))
    picked = ops.index_select(after_zero, ops.cumsum(reshaped(mask, (None,))))
    return ops.where(mask, reshaped(picked, out.shape), x)


@converts("searchsorted")
def searchsorted(
    edges: Value, x: Value, /, out_int32: bool, right: bool, side: str | None = None, sorter: Value = None
) -> Value:
    edges = edges if sorter is None else ops.take_along_axis(edges, sorter, axis=-1)
    right, x = right or side == "right", x if hasattr(x, "dtype") else np.asarray(x)
    if edges.ndim == 1:
        return ops.searchsorted(edges, x, right=right)
    below = ops.less_equal if right else ops.less_than
    return ops.sum(below(ops.unsqueeze(edges, axis=-2), ops.unsqueeze(x, axis=-1)), axis=-1)


converts("bucketize")(lambda x, edges, /, out_int32, right: searchsorted(edges, x, out_int32, right))


@converts("histc")
def histc(x: Value, /, bins: int, min: float, max: float) -> Value:
    """What lies outside the range goes to one more bin, which is dropped."""
    x = reshaped(typed(x, np.dtype("float64")), (None,))
    low: Value = float(min)
    high: Value = float(max)
    if min == max:
        low, high = ops.min(x), ops.max(x)
        low, high = low - (low == high), high + (low == high)
    places = ops.clip(ops.floor((x - low) * bins / (high - low)), max=bins - 1)
    places = typed(ops.where((x >= low) & (x <= high), places, bins), _INDEX)
    return ops.bincount(places, length=bins + 1)[:bins]


@converts("_unique2")
def unique(
    x: Value, /, sorted: bool, return_inverse: bool, return_counts: bool, outs: Sequence[Slot]
) -> Value:
    values, _, inverse, counts = ops.unique_all(x, equal_nan=False)
    nothing = np.zeros(0, _INDEX)
    return values, nothing if outs[1].shape == (0,) else inverse, nothing if outs[2].shape == (0,) else counts


@converts("bincount")
def bincount(x: Value, weights: Value, /, minlength: int) -> Value:
    """In a plan, `minlength` is the length, as for numpy's bincount."""
    supported(x.ndim == 1, "a tensor that is no vector")
    return np.bincount(x, weights, minlength)
