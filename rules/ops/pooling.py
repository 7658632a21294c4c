"""pool2d and its gradients. A window is a rectangle, so they pool the width and then the height."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array, DType, accumulator, extremes
from spmd.mesh.spec import TensorSpec

from ..attributes import Attr, Ints
from ..block_context import BlockContext, Region
from ..declaration import Attrs, sample
from ..patterns import require, require_kind
from ..registry import op
from ..signature import Dim, Halo, Signature, Span, signature
from .layers import require_floats, require_layout, wide, with_attributes
from .windows import ImageFormat, Padding, Window, in_format, in_nchw, per_dim, slide


def _attributes(
    *,
    kernel_size: Ints = (),
    strides: Ints | None = None,
    paddings: Ints = (0, 0),
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: ImageFormat = "NCHW",
    pooling_type: Literal["max", "avg"] = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: Padding = "EXPLICIT",
) -> None:
    """The strides default to `kernel_size`, which under `adaptive` is the size of the output.

    An `exclusive` average does not count the padding.
    """


def _paths(extent: Sequence[int | None], attrs: Attrs) -> Sequence[Window | int]:
    """For the height and the width: a sliding window, or into how many near-equal windows the dim is cut."""
    if attrs["global_pooling"]:
        return [1, 1]
    taps = per_dim(attrs["kernel_size"], "kernel_size")
    if attrs["adaptive"]:
        return taps
    return slide(extent, taps, attrs["strides"] or taps, attrs["paddings"], attrs["padding_algorithm"])


class _Pooling(NamedTuple):
    """The windows along a dim of `size` elements."""

    path: Window | int
    size: int
    windows: int

    def covered(self, start: int, stop: int) -> Span:
        if isinstance(self.path, Window):
            return self.path.covered(start, stop)
        return start * self.size // self.path, -(-stop * self.size // self.path)

    def covering(self, start: int, stop: int) -> Span:
        if isinstance(self.path, Window):
            first, last = self.path.covering(start, stop)
            return max(first, 0), min(last, self.windows)
        return start * self.path // self.size, -(-stop * self.path // self.size)

    def rivals(self, start: int, stop: int) -> Span:
        """These elements, and all that share a window with one of them."""
        first, last = self.covering(start, stop)
        low, high = self.covered(first, last) if first < last else (start, stop)
        return min(low, start), max(high, stop)


class _Dims(NamedTuple):
    image: list[Dim]
    out: list[Dim]
    shape: tuple[int | None, ...]
    whole: list[str]
    gathered: list[str]
    sliding: dict[str, _Pooling]


def _dims(x: TensorSpec, attrs: Attrs, reducible: bool) -> _Dims:
    """A dim is cut with a halo, or with a partial result if it is `reducible` and one window covers it."""
    data_format = attrs["data_format"]
    require_layout(x, "x", *data_format)
    require_kind(x, "x", "float", *["integer"] * (attrs["pooling_type"] == "max"))
    batch, channels, *extent = in_nchw(x.shape, data_format)
    require(0 not in extent, "x has nothing to pool; its height and width must be at least 1")
    dims = _Dims([("a",), ("c",)], [("a",), ("c",)], (), [], [], {})
    counts = []
    for size, path, place in zip(extent, _paths(extent, attrs), "pq", strict=True):
        if isinstance(path, Window):
            require(max(path.before, path.after) < path.taps, "paddings must be smaller than kernel_size")
            count, tiles = path.checked_count(attrs["ceil_mode"]), path.tiles
        else:
            count, tiles = path, size is not None and size % path == 0
        counts.append(count)
        dims.image.append((place,))
        if count == 1 and (tiles or path == 1) and reducible:
            dims.out.append(())
            continue
        dims.out.append((place,))
        if size and count:
            dims.sliding[place] = _Pooling(path, size, count)
            dims.gathered.extend([place] * (not tiles or count == 1))
        else:
            dims.whole.append(place)
    shape = tuple(in_format([batch, channels, *counts], data_format))
    return dims._replace(
        image=in_format(dims.image, data_format), out=in_format(dims.out, data_format), shape=shape
    )


class Sweep(NamedTuple):
    """One rank's windows along one axis."""

    axis: int
    members: Array
    """For each window, its elements' positions in the block. One past the block's end stands for none."""
    divisors: Array

    def gather(self, x: Array, filler: float) -> Array:
        """The windows' elements, along a new axis after this one."""
        beyond = np.full((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), filler, x.dtype)
        return np.take(np.concatenate([x, beyond], self.axis), self.members, self.axis)

    def largest(self, x: Array) -> Array:
        return np.asarray(self.gather(x, extremes(x.dtype)[0]).max(self.axis + 1))

    def winners(self, x: Array) -> Array:
        """Where in each window its first maximum lies."""
        return np.asarray(self.gather(x, extremes(x.dtype)[0]).argmax(self.axis + 1, keepdims=True))

    def average(self, x: Array) -> Array:
        return np.asarray(self.gather(x, 0).sum(self.axis + 1) / self.divisors)

    def scatter(self, g: Array, x: Array | None, size: int) -> Array:
        """The transpose of taking the maxima of x, or without x, of averaging."""
        shares = np.expand_dims(g / self.divisors if x is None else g, self.axis + 1)
        if x is not None:
            taps = np.arange(self.members.shape[1]).reshape(-1, *[1] * (3 - self.axis))
            shares = np.where(self.winners(x) == taps, shares, 0)
        total = np.zeros((*g.shape[: self.axis], size + 1, *g.shape[self.axis + 1 :]), g.dtype)
        lead: tuple[Any, ...] = (slice(None),) * self.axis
        np.add.at(total, (*lead, self.members), shares)
        return np.delete(total, size, self.axis)


def sweeps_of(image: Region, out: Region, dtype: DType, attrs: Attrs) -> list[Sweep]:
    """The width first, so that of equal maxima the first in row-major order wins."""
    axes = in_nchw(range(4), attrs["data_format"])[2:]
    sweeps = []
    for axis, path in zip(axes, _paths([image.whole[axis] for axis in axes], attrs), strict=True):
        size, places = image.whole[axis], out.indices(axis)
        if isinstance(path, Window):
            starts = places * path.stride - path.before
            stops = np.minimum(starts + path.taps, size + path.after)
        else:
            starts, stops = places * size // path, -(-(places + 1) * size // path)
        counted = np.minimum(stops, size) - np.maximum(starts, 0) if attrs["exclusive"] else stops - starts
        starts, stops = (np.clip(ends - image.start[axis], 0, image.shape[axis]) for ends in (starts, stops))
        members = starts[:, None] + np.arange(np.max(stops - starts, initial=1))
        members = np.where(members < stops[:, None], members, image.shape[axis])
        divisors = counted.astype(accumulator(dtype)).reshape(len(counted), *[1] * (3 - axis))
        sweeps.append(Sweep(axis, members, divisors))
    return sweeps[::-1]


def _pool_rule(x: TensorSpec, **attrs: Attr) -> Signature:
    image, out, shape, whole, gathered, sliding = _dims(x, attrs, reducible=True)
    reduce, linear = ("sum", [[0]]) if attrs["pooling_type"] == "avg" else ("max", [])
    halos = [Halo(place, pooling.covered) for place, pooling in sliding.items()]
    return signature(
        [image],
        [out],
        whole=whole,
        gathered=gathered,
        halos=halos,
        reduce=reduce,
        linear=linear,
        shapes=[shape],
    )


_CALLS: list[tuple[str, str, dict[str, Attr]]] = [
    ("f32[2,3,5,4]", "f32[2,3,3,2]", {"kernel_size": [3, 2], "strides": [2, 2], "paddings": [1, 0]}),
    (
        "f32[2,6,5,3]",
        "f32[2,3,3,3]",
        {"kernel_size": 2, "pooling_type": "avg", "ceil_mode": True, "data_format": "NHWC"},
    ),
    ("f16[2,2,5,4]", "f16[2,2,3,1]", {"kernel_size": [3, 1], "pooling_type": "avg", "adaptive": True}),
    ("f32[2,2,3,4]", "f32[2,2,1,1]", {"global_pooling": True}),
]


@op(
    _pool_rule,
    samples=[sample(image, **attrs) for image, _, attrs in _CALLS],
    grad=lambda ops, g, out, x, **attrs: [ops.pool2d_grad(x, out, g, **attrs)],
)
@with_attributes(_attributes)
def pool2d(x: Array, /, *, context: BlockContext, **attrs: Attr) -> Array:
    """The maximum or the average of each window of a batch of images."""
    out = wide(x)
    for sweep in sweeps_of(context.inputs[0], context.outputs[0], x.dtype, attrs):
        out = sweep.average(out) if attrs["pooling_type"] == "avg" else sweep.largest(out)
    return out.astype(x.dtype, copy=False)


def _pool_grad_rule(x: TensorSpec, out: TensorSpec, out_grad: TensorSpec, **attrs: Attr) -> Signature:
    averages = attrs["pooling_type"] == "avg"
    image, pooled, shape, whole, gathered, sliding = _dims(x, attrs, reducible=averages)
    require_kind(x, "x", "float")
    require_floats(out, "out", shape)
    require_floats(out_grad, "out_grad", shape)
    halos = [Halo(place, pooling.covering, 2) for place, pooling in sliding.items()]
    halos += [Halo(place, pooling.rivals) for place, pooling in sliding.items() if not averages]
    return signature(
        [image, pooled, pooled],
        [image],
        whole=whole,
        linear=[[2]],
        shape_only=[0, 1] if averages else [1],
        gathered=gathered,
        halos=halos,
        shapes=[x.shape],
    )


@op(
    _pool_grad_rule,
    samples=[sample(image, out, out, **attrs) for image, out, attrs in _CALLS],
    grad=lambda ops, g, _, x, *rest, **attrs: [None, None, ops.pool2d_double_grad(x, g, **attrs)],
)
@with_attributes(_attributes)
def pool2d_grad(x: Array, out: Array, out_grad: Array, /, *, context: BlockContext, **attrs: Attr) -> Array:
    """The gradient of pool2d's input. Of equal maxima, the first takes it all."""
    across, down = sweeps_of(context.inputs[0], context.inputs[2], x.dtype, attrs)
    image = None if attrs["pooling_type"] == "avg" else wide(x)
    g = down.scatter(wide(out_grad), None if image is None else across.largest(image), x.shape[down.axis])
    own = context.outputs[0]
    return (
        context.inputs[0]
        .read(across.scatter(g, image, x.shape[across.axis]), own.start, own.shape)
        .astype(x.dtype)
    )


def _pool_double_grad_rule(x: TensorSpec, grad_x_grad: TensorSpec, **attrs: Attr) -> Signature:
    averages = attrs["pooling_type"] == "avg"
    image, out, shape, whole, gathered, sliding = _dims(x, attrs, reducible=averages)
    require_kind(x, "x", "float")
    require_floats(grad_x_grad, "grad_x_grad", x.shape)
    return signature(
        [image, image],
        [out],
        whole=whole,
        linear=[[1]],
        shape_only=[0] * averages,
        gathered=gathered,
        halos=[
            Halo(place, pooling.covered, i) for i in range(averages, 2) for place, pooling in sliding.items()
        ],
        shapes=[shape],
    )


@op(
    _pool_double_grad_rule,
    samples=[sample(image, image, **attrs) for image, _, attrs in _CALLS],
    grad=lambda ops, g, out, x, _, **attrs: [None, ops.pool2d_grad(x, out, g, **attrs)],
)
@with_attributes(_attributes)
def pool2d_double_grad(x: Array, grad_x_grad: Array, /, *, context: BlockContext, **attrs: Attr) -> Array:
    """The gradient of pool2d_grad's out_grad: grad_x_grad, pooled as x was."""
    image, out = wide(x), wide(grad_x_grad)
    for sweep in sweeps_of(context.inputs[1], context.outputs[0], x.dtype, attrs):
        if attrs["pooling_type"] == "avg":
            out = sweep.average(out)
        else:
            out = np.take_along_axis(sweep.gather(out, 0), sweep.winners(image), sweep.axis + 1).squeeze(
                sweep.axis + 1
            )
            image = sweep.largest(image)
    return out.astype(x.dtype, copy=False)
