"""Converters for convolution, pooling and resampling, in one to three dims."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

import numpy as np

from spmd.mesh.dtypes import Array, extremes, is_inexact
from spmd.tensor.dispatch import apply, ops

from ..graph import Slot, Value
from .table import along, converts, expanded, reshaped, sizes, supported, typed


def _each(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank // len(values))


@converts("convolution _convolution conv1d conv2d conv3d")
def convolution(
    x: Value,
    weight: Value,
    bias: Value,
    /,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
    out: Slot,
    transposed: bool = False,
    output_padding: Sequence[int] = (0,),
    **_: object,
) -> Value:
    rank, dtype = weight.ndim - 2, out.dtype if is_inexact(out.dtype) else np.dtype("float64")
    x = typed(x if x.ndim == weight.ndim else ops.unsqueeze(x, axis=0), dtype)
    if isinstance(padding, str):
        spans = zip(weight.shape[2:], _each(dilation, rank), strict=True)
        totals = [(taps - 1) * gap * (padding == "same") for taps, gap in spans]
    else:
        totals = [2 * width for width in _each(padding, rank)]
    attrs = {
        "strides": _each(stride, rank),
        "paddings": [edge for total in totals for edge in (total // 2, total - total // 2)],
        "dilations": _each(dilation, rank),
        "groups": groups,
    }
    if transposed:
        attrs["output_padding"] = _each(output_padding, rank)
    op = "conv_transpose" if transposed else "conv2d" if rank == 2 else "conv"
    result = apply(op, [x, typed(weight, dtype)], attrs)
    if bias is not None:
        result = ops.add(result, along(typed(bias, dtype), 1, result.ndim))
    return reshaped(result, out.shape)


@converts("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(x: Value, weight: Value, bias: Value, /, out: Slot, **how: Value) -> Value:
    return convolution(x, weight, bias, out=out, transposed=True, **how)


def _pooled(x: Value, rank: int, neutral: dict[str, int], **attrs: Value) -> Value:
    """pool2d over the last `rank` dims. `neutral` says what each list among `attrs` has for an idle dim."""

    def of_dims(dims: slice, before: int = 0, after: int = 0) -> dict[str, Value]:
        own = {name: [idle] * before + attrs[name][dims] + [idle] * after for name, idle in neutral.items()}
        return attrs | own

    shape = sizes(x)
    outer = shape[:-rank]
    leading = outer if len(outer) == 2 else (1, prod(outer))
    if rank < 3:
        images = reshaped(x, (*leading, *[1] * (2 - rank), *shape[-rank:]))
        images = apply("pool2d", [images], of_dims(slice(None), before=2 - rank))
        return reshaped(images, (*outer, *images.shape[-rank:]))
    planes = apply("pool2d", [reshaped(x, (leading[0], None, *shape[-2:]))], of_dims(slice(1, None)))
    columns = reshaped(planes, (*leading, shape[-3], prod(planes.shape[-2:])))
    depth = of_dims(slice(1), after=1)
    if attrs.get("adaptive"):
        depth["kernel_size"][1] = columns.shape[-1]
    return reshaped(apply("pool2d", [columns], depth), (*outer, None, *planes.shape[-2:]))


class _Windows:
    """Where the windows of a pooling lie along each of the last dims."""

    def __init__(
        self,
        rank: int,
        kernel_size: list[int],
        stride: list[int],
        padding: list[int],
        ceil_mode: bool,
        dilation: Sequence[int] = (1,),
    ) -> None:
        self.rank, self.ceil_mode = rank, ceil_mode
        self.kernel, self.stride = _each(kernel_size, rank), _each(stride or kernel_size, rank)
        self.padding, self.dilation = _each(padding, rank), _each(dilation, rank)

    def places(self, out: Slot) -> list[Array]:
        """For each dim, the positions that each window reads. Some lie in the padding."""
        dims = zip(
            sizes(out)[-self.rank :], self.kernel, self.stride, self.padding, self.dilation, strict=True
        )
        return [
            np.arange(n)[:, None] * step + np.arange(taps) * gap - pad for n, taps, step, pad, gap in dims
        ]

    def pool(self, x: Value, kind: str) -> Value:
        lists = {"kernel_size": self.kernel, "strides": self.stride, "paddings": self.padding}
        neutral = {"kernel_size": 1, "strides": 1, "paddings": 0}
        return _pooled(x, self.rank, neutral, pooling_type=kind, ceil_mode=self.ceil_mode, **lists)


def _largest(x: Value, places: Sequence[Array]) -> tuple[Value, Value]:
    """The first largest element of each window, and its position among the last dims, flattened."""
    rank = len(places)
    shape = sizes(x)[-rank:]
    grids = [
        np.expand_dims(own, [axis for axis in range(2 * rank) if axis % rank != dim])
        for dim, own in enumerate(places)
    ]
    inside = reduce(np.logical_and, [(grid >= 0) & (grid < n) for grid, n in zip(grids, shape, strict=True)])
    windows = (*inside.shape[:rank], -1)
    sources = np.ravel_multi_index(tuple(grids), shape, mode="clip").reshape(windows)
    read = ops.index_select(reshaped(x, (*x.shape[:-rank], prod(shape))), sources, axis=-1)
    read = ops.where(inside.reshape(windows), read, extremes(x.dtype)[0])
    best = ops.argmax(read, axis=-1, keepdims=True)
    found = (ops.take_along_axis(each, best, axis=-1) for each in (read, expanded(sources, read.shape)))
    values, positions = (ops.squeeze(each, axis=-1) for each in found)
    return values, positions


def _max_pool(rank: int) -> Callable[..., Value]:
    def convert(x: Value, /, outs: Sequence[Slot], **how: Value) -> Value:
        windows = _Windows(rank, **how)
        if len(outs) == 1 and set(windows.dilation) == {1}:
            return windows.pool(x, "max")
        return _largest(x, windows.places(outs[0]))

    return convert


def _avg_pool(rank: int) -> Callable[..., Value]:
    def convert(
        x: Value, /, count_include_pad: bool, out: Slot, divisor_override: int | None = None, **how: Value
    ) -> Value:
        """The mean of the elements inside, corrected where PyTorch divides by another count."""
        windows = _Windows(rank, **how)

        def counts(margins: Sequence[int]) -> Value:
            dims = zip(windows.places(out), sizes(x)[-rank:], margins, strict=True)
            return reduce(np.multiply.outer, [((at >= -m) & (at < n + m)).sum(1) for at, n, m in dims])

        inside = counts([0] * rank)
        factors = inside / (divisor_override or (counts(windows.padding) if count_include_pad else inside))
        if not is_inexact(x.dtype):
            sums = ops.round(windows.pool(typed(x, np.dtype("float64")), "avg") * inside)
            return ops.trunc_divide(sums, np.rint(inside / factors))
        means = windows.pool(x, "avg")
        return means if np.all(factors == 1) else means * factors.astype(out.dtype)

    return convert


def _adaptive_avg_pool(x: Value, size: list[int], /, out: Slot) -> Value:
    if set(size) == {1}:
        return ops.mean(x, axis=range(-len(size), 0), keepdim=True)
    return _pooled(x, len(size), {"kernel_size": 1}, kernel_size=size, pooling_type="avg", adaptive=True)


def _adaptive_max_pool(x: Value, size: list[int], /) -> Value:
    places = []
    for old, new in zip(sizes(x)[-len(size) :], size, strict=True):
        starts, stops = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
        places.append(np.minimum(starts[:, None] + np.arange(max(stops - starts)), stops[:, None] - 1))
    return _largest(x, places)


for _rank in (1, 2, 3):
    converts(f"max_pool{_rank}d max_pool{_rank}d_with_indices")(_max_pool(_rank))
    converts(f"avg_pool{_rank}d")(_avg_pool(_rank))
    converts(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(_adaptive_avg_pool)
    converts(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)


def _upsample(**method: Value) -> Callable[..., Value]:
    def convert(x: Value, _: object, /, out: Slot, align_corners: bool = False, **given: Value) -> Value:
        """The scales come as one list, or as an argument for each dim."""
        scales = given.get("scale_factors", list(given.values())) or [None]
        supported(not (align_corners and method.get("antialias")), "antialiasing with aligned corners")
        placing = (
            {"coordinates": "align_corners"}
            if align_corners
            else {"scales": () if None in scales else scales}
        )
        return apply("interpolate", [x], {"size": sizes(out)[2:], **method, **placing})

    return convert


_ANTIALIASED = {"antialias": True, "exclude_outside": True}
converts("upsample_nearest1d upsample_nearest2d upsample_nearest3d")(
    _upsample(coordinates="asymmetric", rounding="floor")
)
converts("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")(_upsample())
converts("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(_upsample(mode="linear"))
converts("upsample_bicubic2d")(_upsample(mode="cubic"))
converts("_upsample_bilinear2d_aa")(_upsample(mode="linear", **_ANTIALIASED))
converts("_upsample_bicubic2d_aa")(_upsample(mode="cubic", cubic_coefficient=-0.5, **_ANTIALIASED))
