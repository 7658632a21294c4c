"""What the ops that read or write by index share.

Each reading op has a position-aware kernel that gives zeros for what another rank holds, so its indexed dims
can be sharded and leave a partial sum. Run on element numbers, the same kernel says where to write.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from spmd.mesh.blocks import Sizes
from spmd.mesh.dtypes import Array, Rng, accumulator
from spmd.mesh.errors import SpmdError

from ..block_context import Region

Reduce: TypeAlias = Literal["assign", "add", "mul", "multiply", "amax", "amin", "mean"]
PRODUCTS = ("mul", "multiply")
_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mean": np.add, "amax": np.maximum, "amin": np.minimum}


def require_index(index: int, size: int, dim: int) -> None:
    if not -size <= index < size:
        advice = f"use {-size} to {size - 1}" if size else "it is empty"
        raise SpmdError(f"the index {index} is out of range for dim {dim} of size {size}; {advice}")


def locate(index: Array, block: Region, dim: int) -> tuple[Array, Array]:
    """Global indices as positions in a block along `dim`, and whether the block holds them."""
    size = block.whole[dim]
    wide = index.astype(np.int64, copy=False)
    for extreme in (wide.min(), wide.max()) if wide.size else ():
        require_index(int(extreme), size, dim)
    positions = np.where(wide < 0, wide + size, wide) - block.start[dim]
    held = (positions >= 0) & (positions < block.shape[dim])
    return np.where(held, positions, 0), held


def read(x: Array, key: tuple[slice | Array, ...], held: Array, trailing: int) -> Array:
    """`x[key]`, with zeros where not `held`. The result has `trailing` dims after those of `held`."""
    if x.size == 0:  # position 0 must exist, though nothing is kept of it
        lengths = zip(x.shape, key, strict=False)
        shape = [
            size if isinstance(part, slice) or not np.size(part) else size or 1 for size, part in lengths
        ]
        x = np.zeros((*shape, *x.shape[len(key) :]), x.dtype)
    out: Array = np.asarray(x[key])
    if held.all():
        return out
    return np.where(held.reshape(held.shape + (1,) * trailing), out, np.zeros((), x.dtype))


def read_at(x: Array, coordinates: Sequence[Array], block: Region) -> Array:
    """The parts of x at global coordinates on its leading dims, given as arrays of one shape."""
    key, held = zip(*(locate(index, block, dim) for dim, index in enumerate(coordinates)), strict=True)
    return read(x, key, np.all(held, axis=0), x.ndim - len(key))


def slots(x: Array, lookup: Callable[[Array], Array]) -> Array:
    """The row-major number of each element that `lookup` reads from x, from 1; 0 for one held elsewhere."""
    return lookup(np.arange(1, x.size + 1).reshape(x.shape))


def put(x: Array, slots: Array, values: Array, reduce: Reduce, include_self: bool = True) -> Array:
    """x with values written to their slots. Of several values assigned to one slot, the last stays."""
    out, targets = _slotted(x), slots.ravel()
    updates = np.broadcast_to(values, slots.shape).astype(out.dtype, copy=False).ravel()
    if reduce == "assign":
        last = _last(targets, out.size)
        out[targets[last]] = updates[last]
    else:
        combine = _COMBINE.get(reduce, np.multiply)
        if not include_self:
            out[targets] = updates if combine.identity is None else combine.identity
        combine.at(out, targets, updates)
        if reduce == "mean":
            out /= np.maximum(np.bincount(targets, minlength=out.size) + include_self, 1)
    return _unslotted(out, x)


def add_up(x: Array, slots: Array, out_grad: Array) -> Array:
    """The gradient of x, from that of what was read from its slots."""
    return put(np.broadcast_to(np.zeros((), out_grad.dtype), x.shape), slots, out_grad, "add")


def put_grad(slots: Array, out_grad: Array, reduce: Reduce, include_self: bool) -> tuple[Array, Array]:
    """The gradients of the x and the values of a `put` that assigns or adds."""
    x_grad, targets = _slotted(out_grad), slots.ravel()
    values_grad = x_grad[targets]
    if reduce == "assign":
        values_grad[~_last(targets, x_grad.size)] = 0
    if reduce == "assign" or not include_self:
        x_grad[targets] = 0
    return _unslotted(x_grad, out_grad), values_grad.astype(out_grad.dtype, copy=False).reshape(slots.shape)


def product_grad(
    x: Array, slots: Array, values: Array, out_grad: Array, include_self: bool
) -> tuple[Array, Array]:
    """The gradients of the x and the values of a `put` that multiplies. Zeros are counted, not divided by."""
    g, targets = _slotted(out_grad), slots.ravel()
    factors = np.broadcast_to(values, slots.shape).astype(g.dtype).ravel()
    zero = factors == 0
    factors[zero] = 1
    product, zeros = np.ones_like(g), np.bincount(targets[zero], minlength=g.size)
    np.multiply.at(product, targets, factors)
    x_grad, others = np.where(zeros, 0, g * product), product[targets] / factors
    if include_self:
        others *= _slotted(x)[targets]
    else:
        x_grad[targets] = 0
    values_grad = np.where((zeros[targets] == zero) & (targets > 0), g[targets] * others, 0)
    return _unslotted(x_grad, out_grad), values_grad.astype(out_grad.dtype).reshape(slots.shape)


def shared_grad(
    x: Array, slots: Array, values: Array, out_grad: Array, reduce: Reduce, include_self: bool
) -> tuple[Array, Array]:
    """The same for a mean or an extreme. The terms of a mean share evenly, and so do extremes that tie."""
    g, targets = _slotted(out_grad), slots.ravel()
    own, new = include_self | (np.bincount(targets, minlength=g.size) == 0), np.ones(targets.size, bool)
    if reduce != "mean":
        out = _slotted(put(x, slots, values, reduce, include_self))
        own &= out == _slotted(x)
        new = out[targets] == np.broadcast_to(values, slots.shape).astype(x.dtype).ravel()
    shares = g / np.maximum(np.bincount(targets[new], minlength=g.size) + own, 1).astype(g.dtype)
    values_grad = np.where(new, shares[targets], 0).astype(out_grad.dtype).reshape(slots.shape)
    return _unslotted(np.where(own, shares, 0), out_grad), values_grad


def indices_into(rng: Rng, index: Array, sizes: int | Sizes) -> Array:
    """Random indices like `index` for dims of these sizes, negative ones among them."""
    high = np.minimum(np.maximum(sizes, 1), min(np.iinfo(index.dtype).max, 2**62))
    return np.asarray(rng.integers(0 if index.dtype.kind == "u" else -high, high, index.shape))


def _slotted(x: Array) -> Array:
    """A flat copy to compute in, after a zero for slot 0."""
    flat = np.zeros(x.size + 1, accumulator(x.dtype))
    flat[1:].reshape(x.shape)[...] = x
    return flat


def _unslotted(flat: Array, like: Array) -> Array:
    return flat[1:].astype(like.dtype, copy=False).reshape(like.shape)


def _last(targets: Array, count: int) -> Array:
    """Whether each target is the last to name its slot."""
    order, latest = np.arange(targets.size), np.zeros(count, np.int64)
    np.maximum.at(latest, targets, order)
    return np.asarray(latest[targets] == order)
