"""Ops that repeat elements: expand, expand_as, tile and repeat_interleave.

The copies are a factor that only the output has, so each rank makes just its own.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from spmd.mesh.blocks import Shape, Sizes
from spmd.mesh.dtypes import Array, accumulator
from spmd.mesh.spec import TensorSpec

from ..attributes import Ints
from ..block_context import BlockContext
from ..declaration import sample
from ..patterns import aligned, around, axis_of, fits, letters, require, write_shape
from ..registry import op
from ..signature import Dim, Signature, signature
from .adjoints import adjoint


def _stretched(x: TensorSpec, target: Shape) -> tuple[list[str], list[str]]:
    """The dims of x and of the shape that it broadcasts to."""
    tail = target[max(len(target) - x.ndim, 0) :]
    require(
        fits(tuple(None if size == 1 else size for size in x.shape), tail),
        f"x {write_shape(x.shape)} does not broadcast to {write_shape(target)}; "
        "from the right, its sizes must be 1 or the same",
    )
    dims = letters(len(target))
    return aligned(x.shape, target, dims), dims


def _target(x: TensorSpec, shape: Ints) -> Shape:
    """`shape`, with the size of x in place of each -1."""
    new = len(shape) - x.ndim
    require(new >= 0, f"the shape {list(shape)} must have at least the {x.ndim} dims of x")
    require(
        all(size >= (0 if dim < new else -1) for dim, size in enumerate(shape)),
        f"the shape {list(shape)} may hold sizes, and -1 to keep a dim that x has",
    )
    return tuple(x.shape[dim - new] if size == -1 else size for dim, size in enumerate(shape))


def _expand_rule(x: TensorSpec, *, shape: Ints) -> Signature:
    target = _target(x, shape)
    own, dims = _stretched(x, target)
    return signature([own], [dims], linear=[[0]], shapes=[target])


def _expand_as_rule(x: TensorSpec, y: TensorSpec | None, *, target_shape: Ints) -> Signature:
    require(y or target_shape, "it needs a shape; pass y or target_shape")
    target = y.shape if y else _target(x, target_shape)
    require(
        not target_shape or fits(target, tuple(None if size == -1 else size for size in target_shape)),
        f"target_shape {list(target_shape)} is not the shape of y; leave it out",
    )
    own, dims = _stretched(x, target)
    return signature([own, dims if y else None], [dims], linear=[[0]], shape_only=[1], shapes=[target])


@op(
    _expand_rule,
    samples=[sample("f32[4,1]", shape=[2, -1, 3]), sample("i32[]", shape=[4])],
    grad=lambda ops, g, out, x: [g],
    aliases=["expand_v2"],
    shaping=True,
    priced_as="view",
)
def expand(x: Array, /, *, shape: Ints, context: BlockContext) -> Array:
    """x broadcast to a shape, in which -1 keeps a size."""
    return np.broadcast_to(x, context.outputs[0].shape).copy()


@op(
    _expand_as_rule,
    samples=[sample("f32[4,1]", "f32[2,4,3]"), sample("bool[3]", target_shape=[4, 3])],
    grad=lambda ops, g, out, x, y: [g],
    aliases=["expand_as_v2"],
    shaping=True,
    priced_as="view",
)
def expand_as(
    x: Array, y: Array | None = None, /, *, target_shape: Ints = (), context: BlockContext
) -> Array:
    """x broadcast to the shape of y."""
    return expand(x, shape=target_shape, context=context)


def _tile_rule(x: TensorSpec, *, repeat_times: Ints) -> Signature:
    require(min(repeat_times, default=0) >= 0, f"repeat_times {list(repeat_times)} must not be negative")
    ndim = max(x.ndim, len(repeat_times))
    new, times = ndim - x.ndim, (1,) * (ndim - len(repeat_times)) + repeat_times
    names = letters(x.ndim)
    own: list[Dim] = [()] * new + [(name,) for name in names]
    copies = {dim: f"r{dim}" for dim, count in enumerate(times) if count != 1}
    return signature(
        [names],
        [[(copies[dim], *own[dim]) if dim in copies else own[dim] for dim in range(ndim)]],
        linear=[[0]],
        gathered=copies.values(),
        sizes={name: times[dim] for dim, name in copies.items()},
        shapes=[[_times(size, count) for size, count in zip((1,) * new + x.shape, times, strict=True)]],
    )


def _repeat_interleave_rule(x: TensorSpec, *, repeats: int, axis: int) -> Signature:
    require(x.ndim, "x must have a dim to repeat along; unsqueeze it first")
    require(repeats >= 0, f"repeats must not be negative, but is {repeats}")
    dims, along = around(x.ndim, axis), axis_of(axis, x.ndim)
    shape = [_times(size, repeats) if dim == along else size for dim, size in enumerate(x.shape)]
    repeated = [("n", "r") if dim == "n" and repeats != 1 else dim for dim in dims]
    return signature([dims], [repeated], linear=[[0]], sizes={"r": repeats}, shapes=[shape])


def _times(size: int | None, count: int) -> int | None:
    return None if size is None else size * count


def copies_of(small: Sizes, large: Sizes) -> list[tuple[int, int]]:
    """For each dim of a block of the result: how many copies it has, and of how many elements."""
    sizes = (1,) * (len(large) - len(small)) + small
    return [(total // max(size, 1), size) for size, total in zip(sizes, large, strict=True)]


def _summed(out_grad: Array, pairs: Sequence[Sequence[int]], copies: int, shape: Sizes) -> Array:
    """Split each dim into a pair, and sum over the member that counts the copies."""
    split = out_grad.reshape(tuple(chain(*pairs)))
    total = split.sum(tuple(range(copies, split.ndim, 2)), accumulator(out_grad.dtype))
    return np.asarray(total, out_grad.dtype).reshape(shape)


@op(
    _tile_rule,
    samples=[sample("f32[4,3]", repeat_times=[2]), sample("i16[3]", repeat_times=[4, 1])],
    grad=lambda ops, g, out, x, **attrs: [ops.tile_grad(x, g, **attrs)],
    shaping=True,
)
def tile(x: Array, /, *, repeat_times: Ints = (), context: BlockContext) -> Array:
    """Copies of x side by side; repeat_times counts them for the last dims."""
    return np.tile(x, [count for count, _ in copies_of(x.shape, context.outputs[0].shape)])


@op(
    adjoint(_tile_rule),
    samples=[sample("f32[4,3]", "f32[2,4,6]", repeat_times=[2, 1, 2])],
    grad=lambda ops, g, out, x, out_grad, **attrs: [None, ops.tile(g, **attrs)],
    shaping=True,
)
def tile_grad(x: Array, out_grad: Array, /, *, repeat_times: Ints = ()) -> Array:
    """The gradient of tile's input."""
    return _summed(out_grad, copies_of(x.shape, out_grad.shape), 0, x.shape)


@op(
    _repeat_interleave_rule,
    samples=[sample("f32[3,4]", repeats=2, axis=1), sample("bf16[2,3]", repeats=3)],
    grad=lambda ops, g, out, x, **attrs: [ops.repeat_interleave_grad(x, g, **attrs)],
)
def repeat_interleave(x: Array, /, *, repeats: int, axis: int = 0, context: BlockContext) -> Array:
    """Each element of x several times in a row, along an axis."""
    return np.repeat(x, copies_of(x.shape, context.outputs[0].shape)[axis][0], axis)


@op(
    adjoint(_repeat_interleave_rule),
    samples=[sample("f32[3,2]", "f32[3,4]", repeats=2, axis=-1)],
    grad=lambda ops, g, out, x, out_grad, **attrs: [None, ops.repeat_interleave(g, **attrs)],
)
def repeat_interleave_grad(x: Array, out_grad: Array, /, *, repeats: int, axis: int = 0) -> Array:
    """The gradient of repeat_interleave's input."""
    return _summed(out_grad, [pair[::-1] for pair in copies_of(x.shape, out_grad.shape)], 1, x.shape)
