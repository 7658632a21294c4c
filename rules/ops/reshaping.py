"""Ops that regroup dims and keep the row-major order: reshape, flatten, squeeze and unsqueeze.

Both shapes are written in common factors, so a sharding stays wherever its blocks line up.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from math import factorial, gcd, prod

import numpy as np

from spmd.mesh.blocks import Shape
from spmd.mesh.dtypes import Array
from spmd.mesh.spec import TensorSpec

from ..attributes import Ints
from ..block_context import BlockContext
from ..declaration import sample
from ..patterns import axis_of, letters, require, write_shape
from ..protocols import Gradients, Ops, TensorLike
from ..registry import op
from ..signature import Signature, signature
from .adjoints import adjoint


class Symbols:
    """Numbers that stand for unknown sizes, so that shapes can be multiplied and factored as integers.

    They share no divisor with each other or with a known size, so what holds for them holds for any size.
    """

    def __init__(self, *shapes: Shape) -> None:
        sizes = [size for shape in shapes for size in shape]
        stride = factorial(len(sizes)) * prod(abs(size) for size in sizes if size)
        self._fresh: Iterator[int] = count(stride + 1, stride)
        self._unknown = 1

    def encode(self, shape: Shape) -> list[int]:
        return [self._draw() if size is None else size for size in shape]

    def decode(self, size: int) -> int | None:
        return size if size == 0 or gcd(size, self._unknown) == 1 else None

    def _draw(self) -> int:
        symbol = next(self._fresh)
        self._unknown *= symbol
        return symbol


def _regrouped(source: Sequence[int], target: Sequence[int], symbols: Symbols) -> Signature:
    """Peel common divisors off the front of both shapes. Where they are out of step, dims stay whole."""
    left = [list(source), list(target)]
    dims: list[list[tuple[str, ...]]] = [[()] * len(source), [()] * len(target)]
    peeled = [1, 1]
    names = iter(letters(2 * (len(source) + len(target))))
    sizes, whole = {}, []
    while fronts := {
        side: next(dim for dim, size in enumerate(rest) if size != 1)
        for side, rest in enumerate(left)
        if set(rest) - {1}
    }:
        heads = [left[side][dim] for side, dim in fronts.items()]
        in_step = len(fronts) == 2 and peeled[0] == peeled[1] and (all(heads) or not any(heads))
        name, size = next(names), gcd(*heads) if in_step else 1
        if size == 1:
            behind = min(fronts, key=lambda side: peeled[side])
            fronts, size = {behind: fronts[behind]}, left[behind][fronts[behind]]
            whole.append(name)
        sizes[name] = symbols.decode(size)
        for side, dim in fronts.items():
            dims[side][dim] += (name,)
            left[side][dim] = left[side][dim] // size if size else 1
            peeled[side] *= size
    shape = [symbols.decode(size) for size in target]
    return signature([dims[0]], [dims[1]], whole=whole, linear=[[0]], sizes=sizes, shapes=[shape])


def _reshape_rule(x: TensorSpec, *, shape: Ints) -> Signature:
    require(
        min(shape, default=0) >= -1 and shape.count(-1) <= 1,
        f"shape {list(shape)} may hold sizes, 0 to copy a size, and one -1 for what is left",
    )
    symbols = Symbols(x.shape, shape)
    source = symbols.encode(x.shape)
    misfit = f"{write_shape(x.shape)} cannot become {list(shape)}; the numbers of elements must be equal"
    copied = {dim for dim, size in enumerate(shape) if size == 0}
    if 0 in source and -1 not in shape and not any(source[dim : dim + 1] == [0] for dim in copied):
        copied = set()  # only zeros taken literally can make the result empty
    require(max(copied, default=-1) < x.ndim, f"shape {list(shape)} has a 0 where x has no size to copy")
    have = prod(size for dim, size in enumerate(source) if dim not in copied)
    want = prod(size for dim, size in enumerate(shape) if dim not in copied and size != -1)
    free = [dim for dim, size in enumerate(x.shape) if size is None and dim not in copied]
    if -1 in shape:
        if free:
            source[free[0]] *= want // gcd(have, want)
            have *= want // gcd(have, want)
        require(have % want == 0, misfit)
    elif free:
        known = prod(size for dim, size in enumerate(x.shape) if size and dim not in copied)
        require(want % known == 0 if have else copied or not want, misfit)
        if len(free) == 1 and have:
            source[free[0]] = want // known
    else:
        require(have == want or any(source[dim] == 0 for dim in copied), misfit)
    target = [source[d] if d in copied else have // want if n == -1 else n for d, n in enumerate(shape)]
    return _regrouped(source, target, symbols)


def _reshape_grad_rule(x: TensorSpec, out_grad: TensorSpec, *, shape: Ints | None) -> Signature:
    if shape is not None:
        return adjoint(_reshape_rule)(x, out_grad, shape=shape)

    def forward(x: TensorSpec) -> Signature:
        if out_grad.shape.count(None) <= 1 and 0 not in out_grad.shape:
            return _reshape_rule(x, shape=tuple(size or -1 for size in out_grad.shape))
        volumes = {prod(symbols.encode(spec.shape)) for spec in (x, out_grad)}
        require(len(volumes) == 1 or None in x.shape + out_grad.shape, "x and out_grad differ in size")
        return _regrouped(symbols.encode(x.shape), symbols.encode(out_grad.shape), symbols)

    symbols = Symbols(*[x.shape, out_grad.shape] * 2)
    return adjoint(forward)(x, out_grad)


def _flatten_rule(x: TensorSpec, *, start_axis: int, stop_axis: int) -> Signature:
    start, stop = axis_of(start_axis, x.ndim, "start_axis"), axis_of(stop_axis, x.ndim, "stop_axis") + 1
    require(start < stop, f"start_axis {start_axis} lies after stop_axis {stop_axis}; swap them")
    symbols = Symbols(x.shape)
    source = symbols.encode(x.shape)
    return _regrouped(source, [*source[:start], prod(source[start:stop]), *source[stop:]], symbols)


def _squeezed(shape: Shape, axis: Ints) -> list[int]:
    """The dims that squeeze drops."""
    named = sorted({axis_of(dim, len(shape)) for dim in axis}) if axis and shape else range(len(shape))
    require(
        all(shape[dim] is not None for dim in named),
        "it cannot tell whether an unknown dim has size 1; list only known dims in axis",
    )
    return [dim for dim in named if shape[dim] == 1]


def _squeeze_rule(x: TensorSpec, *, axis: Ints) -> Signature:
    symbols, dropped = Symbols(x.shape), _squeezed(x.shape, axis)
    source = symbols.encode(x.shape)
    return _regrouped(source, [size for dim, size in enumerate(source) if dim not in dropped], symbols)


def _inserted(ndim: int, axis: Ints) -> list[bool]:
    """For each dim of unsqueeze's result, whether it is new."""
    new = [False] * ndim
    for dim in axis:
        new.insert(axis_of(dim, len(new) + 1), True)
    return new


def _unsqueeze_rule(x: TensorSpec, *, axis: Ints) -> Signature:
    symbols = Symbols(x.shape)
    source = symbols.encode(x.shape)
    old = iter(source)
    return _regrouped(source, [1 if new else next(old) for new in _inserted(x.ndim, axis)], symbols)


def _local(x: Array, context: BlockContext) -> Array:
    return x.reshape(context.outputs[0].shape)


@op(
    _reshape_rule,
    samples=[
        sample("f32[4,6]", shape=[2, -1]),
        sample("i32[4,6,2]", shape=[0, 3, 1, 4]),
        sample("bf16[6,2,3]", shape=[4, 3, 3]),
        sample("f32[]", shape=[1]),
    ],
    grad=lambda ops, g, out, x, *, shape: [ops.reshape_grad(x, g, shape=shape)],
    aliases=["reshape2"],
    shaping=True,
    priced_as="alias",
)
def reshape(x: Array, /, *, shape: Ints, context: BlockContext) -> Array:
    """The same elements in another shape, where 0 copies a size and -1 stands for what is left."""
    return _local(x, context)


@op(
    _reshape_grad_rule,
    samples=[sample("f32[4,6]", "f32[2,12]"), sample("f32[4,6]", "f32[4,2,3]", shape=[0, 2, -1])],
    grad=lambda ops, g, out, x, out_grad, *, shape: [
        None,
        ops.reshape_grad(out_grad, g) if shape is None else ops.reshape(g, shape=shape),
    ],
    shaping=True,
    priced_as="alias",
)
def reshape_grad(x: Array, out_grad: Array, /, *, shape: Ints | None = None) -> Array:
    """out_grad in the shape of x. reshape's own `shape` says which unknown dims are the same."""
    return out_grad.reshape(x.shape)


@op(
    _flatten_rule,
    samples=[sample("f32[4,2,3]"), sample("i64[2,4,3]", start_axis=1), sample("f32[]")],
    grad=lambda ops, g, out, x, **axes: [ops.flatten_grad(x, g, **axes)],
    aliases=["flatten_contiguous_range"],
    shaping=True,
    priced_as="alias",
)
def flatten(x: Array, /, *, start_axis: int = 0, stop_axis: int = -1, context: BlockContext) -> Array:
    """The dims from start_axis to stop_axis, both included, joined into one."""
    return _local(x, context)


@op(
    adjoint(_flatten_rule),
    samples=[sample("f32[4,2,3]", "f32[8,3]", stop_axis=1)],
    grad=lambda ops, g, out, x, out_grad, **axes: [None, ops.flatten(g, **axes)],
    priced_as="alias",
)
def flatten_grad(x: Array, out_grad: Array, /, *, start_axis: int = 0, stop_axis: int = -1) -> Array:
    """The gradient of flatten's input."""
    return out_grad.reshape(x.shape)


@op(
    _squeeze_rule,
    samples=[sample("f32[4,1,3]"), sample("bool[1,4,1]", axis=[-1, 1])],
    grad=lambda ops, g, out, x, *, axis: [ops.unsqueeze(g, axis=_squeezed(x.shape, axis))],
    aliases=["squeeze2"],
    shaping=True,
    priced_as="alias",
)
def squeeze(x: Array, /, *, axis: Ints = (), context: BlockContext) -> Array:
    """x without those of the listed dims that have size 1; an empty list means all dims."""
    return _local(x, context)


def _unsqueeze_grad(ops: Ops, g: TensorLike, _: TensorLike, x: TensorLike, *, axis: Ints) -> Gradients:
    return [ops.squeeze(g, axis=np.flatnonzero(_inserted(x.ndim, axis))) if axis else g]


@op(
    _unsqueeze_rule,
    samples=[sample("f32[4,3]", axis=[1]), sample("f16[4]", axis=[-1, 0])],
    grad=_unsqueeze_grad,
    aliases=["unsqueeze2"],
    priced_as="alias",
)
def unsqueeze(x: Array, /, *, axis: Ints = (), context: BlockContext) -> Array:
    """x with new dims of size 1, inserted one after another."""
    return _local(x, context)
