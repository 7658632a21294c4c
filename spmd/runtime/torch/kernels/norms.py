"""The norms of layers. Their gradients are written with other ops."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from spmd.rules.block_context import AllReduce, BlockContext, Stages
from spmd.rules.ops.channel_norms import channel_axis, on_running_stats

from ..registry import kernel
from ..tensors import summed, wide, wide_dtype


def _standardized(x: Tensor, axes: Sequence[int], count: int, epsilon: float) -> Stages[tuple[Tensor, ...]]:
    """The standardised values, the mean and the variance."""
    mean = (yield AllReduce(summed(x, axes, True))) / count
    centred = x - mean
    variance = (yield AllReduce(summed(centred * centred, axes, True))) / count
    return centred.mul_((variance + epsilon).rsqrt()), mean, variance


def _affine(normed: Tensor, scale: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    if scale is not None:
        normed = normed * scale.reshape(shape)
    return normed if bias is None else normed + bias.reshape(shape)


@kernel("layer_norm")
def layer_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
    context: BlockContext,
) -> Stages[tuple[Tensor, ...]]:
    axes, count = tuple(range(x.ndim))[begin_norm_axis:], prod(context.inputs[0].whole[begin_norm_axis:])
    normed, mean, variance = yield from _standardized(wide(x), axes, count, epsilon)
    return _affine(normed, scale, bias, x.shape[begin_norm_axis:]), mean.squeeze(axes), variance.squeeze(axes)


@kernel("rms_norm")
def rms_norm(
    x: Tensor, scale: Tensor | None, *, epsilon: float, context: BlockContext
) -> Stages[tuple[Tensor, Tensor]]:
    values = wide(x)
    squares = yield AllReduce((values * values).sum(-1, keepdim=True))
    invvar = (squares / context.inputs[0].whole[-1] + epsilon).rsqrt()
    return _affine(values * invvar, scale, None, x.shape[-1:]), invvar.squeeze(-1)


@kernel("batch_norm")
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    context: BlockContext,
    **attrs: Any,
) -> Stages[tuple[Tensor, ...]]:
    channel, epsilon, momentum = (
        channel_axis(x.ndim, attrs["data_format"]),
        attrs["epsilon"],
        attrs["momentum"],
    )
    axes = [axis for axis in range(x.ndim) if axis != channel]
    shape, running = [size if axis == channel else 1 for axis, size in enumerate(x.shape)], [mean, variance]
    if on_running_stats(**attrs):
        used = [old.to(wide_dtype(x.dtype)).reshape(shape) for old in running]
        normed = (x - used[0]) * (used[1] + epsilon).rsqrt()
    else:
        count = prod(context.inputs[0].whole[axis] for axis in axes)
        normed, *used = yield from _standardized(wide(x), axes, count, epsilon)
        pairs = zip(running, used, strict=True)
        running = [wide(old) * momentum + new.ravel() * (1 - momentum) for old, new in pairs]
    return _affine(normed, scale, bias, shape), *running, used[0].ravel(), (used[1] + epsilon).rsqrt().ravel()


@kernel("group_norm", "instance_norm")
def group_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float,
    data_format: str = "NCHW",
    context: BlockContext,
) -> Stages[tuple[Tensor, ...]]:
    channel, stats = channel_axis(x.ndim, data_format), context.outputs[1]
    image = wide(x).movedim(channel, 1)
    groups = image.reshape(*stats.shape, image.numel() // max(prod(stats.shape), 1))
    count = prod(context.inputs[0].whole) // max(prod(stats.whole), 1)
    normed, mean, variance = yield from _standardized(groups, [2], count, epsilon)
    out = _affine(normed.reshape(image.shape), scale, bias, [image.shape[1], *[1] * (x.ndim - 2)])
    return out.movedim(1, channel), mean.squeeze(2), variance.squeeze(2)
