"""Convolution, pooling, padding and resizing. The windows and the taps are those of numpy's kernels."""

from typing import Any

import torch
from torch import Tensor

from spmd.mesh.dtypes import extremes
from spmd.rules.attributes import Ints
from spmd.rules.block_context import BlockContext, Region
from spmd.rules.declaration import Attrs
from spmd.rules.ops.padding import Mode, border_copies, margins
from spmd.rules.ops.pooling import Sweep, sweeps_of
from spmd.rules.ops.resampling import Resampling
from spmd.rules.ops.resizing import resamplings
from spmd.rules.ops.unfolding import Unfolding
from spmd.rules.ops.windows import in_format, in_nchw

from ..registry import common_dtype, kernel, result_dtype
from ..tensors import numpy_dtype, on_device, read, wide


def _native(x: Tensor) -> Tensor:
    """A CPU's convolutions in 16 bits add up in 16 bits, and turn infinities into NaN."""
    return x if x.is_cuda else wide(x)


class _Convolution:
    """One rank's work. The box under its windows is read out first, so that torch pads nothing."""

    def __init__(self, image: Region, filter: Region, out: Region, attrs: Attrs) -> None:
        sliding = [attrs[name] for name in ("strides", "paddings", "padding_algorithm", "dilations")]
        self._format, self._shapes = attrs["data_format"], (image.shape, filter.shape, out.shape)
        self._own = own = Unfolding(image, filter, out, self._format, *sliding)
        zeros = [0] * len(own.windows)
        self._settings = [w.stride for w in own.windows], zeros, [w.dilation for w in own.windows]

    def out(self, image: Tensor, filter: Tensor) -> Tensor:
        if self._own.idle:
            return image.new_zeros(self._shapes[2])
        return self._formatted(
            torch.convolution(self._box(image), _native(filter), None, *self._arguments(False))
        )

    def image(self, out: Tensor, filter: Tensor) -> Tensor:
        if self._own.idle:
            return out.new_zeros(self._shapes[0])
        box = torch.convolution(self._nchw(out), _native(filter), None, *self._arguments(True))
        return self._formatted(read(box, self._own.box, self._own.held.start, self._own.held.shape))

    def filter(self, image: Tensor, out: Tensor) -> Tensor:
        if self._own.idle:
            return image.new_zeros(self._shapes[1])
        box = self._box(image)
        given = self._nchw(out), box, box.new_empty(self._shapes[1]), None
        return torch.ops.aten.convolution_backward(*given, *self._arguments(False), [False, True, False])[1]

    def _arguments(self, transposed: bool) -> tuple[object, ...]:
        return *self._settings, transposed, self._settings[1], self._own.groups

    def _box(self, image: Tensor) -> Tensor:
        return read(self._nchw(image), self._own.held, self._own.box.start, self._own.box.shape)

    def _nchw(self, x: Tensor) -> Tensor:
        return _native(x).permute(in_nchw(range(x.ndim), self._format))

    def _formatted(self, x: Tensor) -> Tensor:
        return x.permute(in_format(range(x.ndim), self._format))


@kernel("conv", "conv2d", casts=result_dtype, rounds_inside=True)
def conv(input: Tensor, filter: Tensor, *, context: BlockContext, **attrs: Any) -> Tensor:
    return _Convolution(context.inputs[0], context.inputs[1], context.outputs[0], attrs).out(input, filter)


@kernel("conv_transpose", casts=result_dtype, rounds_inside=True)
def conv_transpose(input: Tensor, filter: Tensor, *, context: BlockContext, **attrs: Any) -> Tensor:
    return _Convolution(context.outputs[0], context.inputs[1], context.inputs[0], attrs).image(input, filter)


@kernel("conv_filter_grad", casts=common_dtype, rounds_inside=True)
def conv_filter_grad(
    input: Tensor, filter: Tensor, out_grad: Tensor, *, context: BlockContext, **attrs: Any
) -> Tensor:
    image, weights, out = context.inputs
    return _Convolution(image, weights, out, attrs).filter(input, out_grad)


@kernel("conv2d_grad", casts=common_dtype, rounds_inside=True)
def conv2d_grad(
    input: Tensor, filter: Tensor, out_grad: Tensor, *, context: BlockContext, **attrs: Any
) -> tuple[Tensor, Tensor]:
    image, weights, out = context.inputs
    own = _Convolution(image, weights, out, attrs)
    return own.image(out_grad, filter), own.filter(input, out_grad)


def _windows(x: Tensor, sweep: Sweep, filler: float) -> Tensor:
    """The elements of each window, along a new axis after the sweep's."""
    beyond = x.new_full([1 if dim == sweep.axis else size for dim, size in enumerate(x.shape)], filler)
    taken = torch.cat([x, beyond], sweep.axis).index_select(
        sweep.axis, on_device(sweep.members.ravel(), x.device)
    )
    return taken.unflatten(sweep.axis, sweep.members.shape)


def _largest(x: Tensor, sweep: Sweep) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and which of its elements is the first that has it."""
    values, winners = _windows(x, sweep, extremes(numpy_dtype(x.dtype))[0]).max(sweep.axis + 1)
    return values, winners


@kernel("pool2d")
def pool2d(x: Tensor, *, context: BlockContext, **attrs: Any) -> Tensor:
    out = wide(x)
    for sweep in sweeps_of(context.inputs[0], context.outputs[0], numpy_dtype(x.dtype), attrs):
        if attrs["pooling_type"] == "max":
            out = _largest(out, sweep)[0]
        else:
            out = _windows(out, sweep, 0).sum(sweep.axis + 1) / on_device(sweep.divisors, x.device)
    return out


def _unpooled(g: Tensor, sweep: Sweep, winners: Tensor | None, size: int) -> Tensor:
    axis, taps = sweep.axis, sweep.members.shape[1]
    if winners is None:
        shares = (g / on_device(sweep.divisors, g.device)).repeat_interleave(taps, axis)
    else:
        hit = winners.unsqueeze(axis + 1) == torch.arange(taps, device=g.device).view(-1, *[1] * (3 - axis))
        shares = torch.where(hit, g.unsqueeze(axis + 1), 0).flatten(axis, axis + 1)
    return _added_at(shares, axis, on_device(sweep.members.ravel(), g.device), size)


def _added_at(shares: Tensor, axis: int, places: Tensor, size: int) -> Tensor:
    """The place `size` stands for none."""
    total = shares.new_zeros([size + 1 if dim == axis else n for dim, n in enumerate(shares.shape)])
    return total.index_add_(axis, places, shares).narrow(axis, 0, size)


@kernel("pool2d_grad")
def pool2d_grad(x: Tensor, out: Tensor, out_grad: Tensor, *, context: BlockContext, **attrs: Any) -> Tensor:
    across, down = sweeps_of(context.inputs[0], context.inputs[2], numpy_dtype(x.dtype), attrs)
    in_rows = in_columns = None
    if attrs["pooling_type"] == "max":
        rows, in_rows = _largest(x, across)
        in_columns = _largest(rows, down)[1]
    g = _unpooled(wide(out_grad), down, in_columns, x.shape[down.axis])
    own = context.outputs[0]
    return read(_unpooled(g, across, in_rows, x.shape[across.axis]), context.inputs[0], own.start, own.shape)


def _weighted(taps: Tensor, resampling: Resampling, rows: Any, dim: int) -> Tensor:
    if resampling.weights is None:
        return taps
    weights = on_device(resampling.weights[rows], taps.device).to(taps.dtype)
    weights = weights.reshape(*weights.shape, *[1] * (taps.ndim - dim - 2))
    return torch.where(weights == 0, 0, taps * weights)


def _resampled(x: Tensor, resampling: Resampling, dim: int, held: Region, out: Region) -> Tensor:
    """As `Resampling.apply`."""
    rows = out.indices(dim)
    sources = (resampling.sources[rows] - held.start[dim]) % max(held.whole[dim], 1)
    taps = x.index_select(dim, on_device(sources.ravel(), x.device)).unflatten(dim, sources.shape)
    if resampling.weights is None:
        return taps.squeeze(dim + 1)
    return _weighted(wide(taps), resampling, rows, dim).sum(dim + 1)


def _transposed(g: Tensor, resampling: Resampling, dim: int, held: Region, out: Region) -> Tensor:
    rows, size = held.indices(dim) % max(held.whole[dim], 1), out.shape[dim]
    targets = on_device(resampling.sources[rows].ravel() - out.start[dim], g.device)
    shares = _weighted(wide(g).unsqueeze(dim + 1), resampling, rows, dim).flatten(dim, dim + 1)
    return _added_at(shares, dim, torch.where(targets < 0, size, targets.clamp(max=size)), size)


@kernel("interpolate")
def interpolate(x: Tensor, *, context: BlockContext, **attrs: Any) -> Tensor:
    held, out = context.inputs[0], context.outputs[0]
    for dim, resampling in resamplings(held.whole, attrs).items():
        x = _resampled(x, resampling, dim, held, out)
    return x


@kernel("interpolate_grad")
def interpolate_grad(x: Tensor, g: Tensor, *, context: BlockContext, **attrs: Any) -> Tensor:
    held, out = context.inputs[1], context.outputs[0]
    for dim, resampling in resamplings(out.whole, attrs).items():
        g = _transposed(g, resampling, dim, held, out)
    return g


@kernel("pad", takes="complex")
def pad(x: Tensor, *, paddings: Ints, pad_value: float, mode: Mode, context: BlockContext) -> Tensor:
    held, out = context.inputs[0], context.outputs[0]
    if mode == "constant":
        corner = [first - before for first, before in zip(out.start, paddings[::2], strict=True)]
        return read(x, held, corner, out.shape, pad_value)
    for dim, margin in margins(paddings).items():
        x = _resampled(x, border_copies(held.whole[dim], margin, mode), dim, held, out)
    return x


@kernel("pad_grad")
def pad_grad(g: Tensor, *, paddings: Ints, mode: Mode, context: BlockContext) -> Tensor:
    held, out = context.inputs[0], context.outputs[0]
    if mode == "constant":
        return read(
            g,
            held,
            [first + before for first, before in zip(out.start, paddings[::2], strict=True)],
            out.shape,
        )
    for dim, margin in margins(paddings).items():
        g = _transposed(g, border_copies(out.whole[dim], margin, mode), dim, held, out)
    return g
