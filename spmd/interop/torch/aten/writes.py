"""Converters that give a tensor with a part replaced. A write into a view becomes one of these."""

from math import prod

import numpy as np

from spmd.tensor.dispatch import ops
from spmd.tensor.numpy.protocol import is_differentiated

from ..graph import Node, Slot, Value
from .shapes import RESHAPES, as_strided, diagonal, permutation
from .table import converters, converts, expanded, permuted, reshaped, sizes, sliced, supported, typed


@converts("slice_scatter")
def slice_scatter(x: Value, part: Value, /, dim: int, start: int | None, end: int | None, step: int) -> Value:
    length, part = sizes(x)[dim], typed(part, x.dtype)
    places = range(length)[start:end:step]
    if not places:
        return x
    if step == 1 or len(places) == 1:
        before = [sliced(x, dim, 0, places[0])] if places[0] else []
        after = [sliced(x, dim, places[-1] + 1, length)] if places[-1] + 1 < length else []
        return ops.concat(*before, part, *after, axis=dim) if before or after else part
    sources = np.arange(length)
    sources[start:end:step] = length + np.arange(len(places))
    return ops.index_select(ops.concat(x, part, axis=dim), sources, axis=dim)


@converts("select_scatter")
def select_scatter(x: Value, part: Value, /, dim: int, index: int) -> Value:
    supported(type(index) is int, "an index that depends on the data")
    start = index % sizes(x)[dim]
    return slice_scatter(x, ops.unsqueeze(part, axis=dim % x.ndim), dim, start, start + 1, 1)


def _numbered(x: Value) -> Value:
    return np.arange(prod(sizes(x))).reshape(x.shape)


def _put(x: Value, places: Value, part: Value) -> Value:
    flat = reshaped(x, (prod(x.shape),))
    return reshaped(ops.index_put(flat, places, expanded(typed(part, x.dtype), places.shape)), x.shape)


converts("diagonal_scatter")(lambda x, part, /, **where: _put(x, diagonal(_numbered(x), **where), part))
converts("as_strided_scatter")(lambda x, part, /, **where: _put(x, as_strided(_numbered(x), **where), part))


@converts("spmd.overwrite")
def overwrite(old: Value, new: Value, /) -> Value:
    """A write that autograd does not see: the values are new, and the gradient goes where it went."""
    new = ops.stop_gradient(new) if is_differentiated(new) else new
    return new + (old - ops.stop_gradient(old)) if is_differentiated(old) else new


@converts("spmd.write_view")
def write_view(base: Value, new: Value, /, view: Node, which: int, out: Slot) -> Value:
    """`base`, after the result number `which` of its `view` has been overwritten."""
    first, *names = view.args
    settings = {name: view.args[name] for name in names}
    if view.op == "slice":
        return slice_scatter(base, new, **settings)
    if view.op == "select":
        return select_scatter(base, new, **settings)
    if view.op in ("permute", "transpose", "t"):
        return permuted(new, np.argsort(permutation(base.ndim, **settings)).tolist())
    if view.op == "detach":
        return overwrite(base, new)
    if view.op in ("view_as_real", "view_as_complex"):
        inverse = "view_as_real" if view.op == "view_as_complex" else "view_as_complex"
        return converters()[inverse]({"self": new}, [out])
    if view.op in (*RESHAPES.split(), "alias", "requires_grad_", "lift_fresh"):
        return reshaped(new, base.shape)
    supported(new.dtype == base.dtype, f"a write into the result of {view.op}")
    slots = [Slot(slot.shape, np.dtype("int64")) for slot in view.results]
    return _put(base, converters()[view.op]({first: _numbered(base), **settings}, slots)[which], new)
