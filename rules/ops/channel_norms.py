"""batch_norm, group_norm and instance_norm, which scale and shift each channel."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array, accumulator
from spmd.mesh.spec import TensorSpec

from ..block_context import BlockContext, Stages
from ..declaration import sample
from ..patterns import require, require_kind
from ..protocols import Gradients, Ops, OutGrads, TensorLike, TensorOrNumber, Tensors
from ..registry import op
from ..signature import Dim, Signature, signature
from ..stages import alone
from .layers import added, known, quotient, require_floats, wide
from .standardizing import (
    affine,
    affine_grads,
    moment_exchanges,
    moments,
    standardized_grad,
    times,
    unsqueezed,
)

Format: TypeAlias = Literal["NCHW", "NHWC", "NC", "NCL", "NLC", "NCDHW", "NDHWC"]
"""It matters only whether the channels come second or last."""


def channel_axis(ndim: int, data_format: str) -> int:
    return 1 if data_format[1] == "C" else ndim - 1


def _image_dims(
    x: TensorSpec, data_format: str, channel: Dim, **per_channel: TensorSpec | None
) -> tuple[list[str | Dim], list[str]]:
    """The dims of x, and the spatial ones among them."""
    require_kind(x, "x", "float")
    require(x.ndim >= 2, f"x must have a batch dim and a channel dim, but it has {x.ndim} dims")
    axis = channel_axis(x.ndim, data_format)
    for name, spec in per_channel.items():
        require_floats(spec, name, (x.shape[axis],))
    spatial = [f"p{i or ''}" for i in range(x.ndim - 2)]
    dims: list[str | Dim] = ["a", *spatial]
    dims.insert(axis, channel)
    return dims, spatial


def on_running_stats(is_test: bool, use_global_stats: bool, trainable_statistics: bool, **_: object) -> bool:
    return use_global_stats or (is_test and not trainable_statistics)


def _batch_rule(
    x: TensorSpec,
    mean: TensorSpec,
    variance: TensorSpec,
    scale: TensorSpec | None,
    bias: TensorSpec | None,
    **attrs: Any,
) -> Signature:
    """In training the batch stays sharded under both policies, and the statistics are those of all of it."""
    dims, spatial = _image_dims(
        x, attrs["data_format"], ("c",), mean=mean, variance=variance, scale=scale, bias=bias
    )
    training = not on_running_stats(**attrs)
    return signature(
        [dims, "c", "c", "c" if scale else None, "c" if bias else None],
        [dims, *"cccc"],
        spread=["a", *spatial] if training else [],
        collectives=moment_exchanges(x, ["c"]) if training else [],
        linear=[[3, 4]] if scale else [],
        constant=[1, 2, 3, 4],
        dtypes=[x.dtype, mean.dtype, variance.dtype, *[accumulator(x.dtype)] * 2],
    )


def _batch_stages(
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    context: BlockContext,
    **attrs: Any,
) -> Stages[tuple[Array, ...]]:
    channel = channel_axis(x.ndim, attrs["data_format"])
    axes = tuple(axis for axis in range(x.ndim) if axis != channel)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    running = [mean, variance]
    if on_running_stats(**attrs):
        used: Sequence[Array] = [old.astype(accumulator(x.dtype)).reshape(shape) for old in running]
    else:
        used = yield from moments(wide(x), axes, prod(context.inputs[0].whole[axis] for axis in axes))
        running = [
            (wide(old) * attrs["momentum"] + new.ravel() * (1 - attrs["momentum"])).astype(old.dtype)
            for old, new in zip(running, used, strict=True)
        ]
    invstd = 1 / np.sqrt(used[1] + attrs["epsilon"])
    out = affine((wide(x) - used[0]) * invstd, scale, bias, shape, x)
    return out, *running, used[0].ravel(), invstd.ravel()


def _batch_grad(
    ops: Ops,
    g: OutGrads,
    out: Tensors,
    x: TensorLike,
    _mean: TensorLike,
    _variance: TensorLike,
    scale: TensorLike | None,
    _bias: TensorLike | None,
    **attrs: Any,
) -> Gradients:
    momentum = attrs["momentum"]
    axes = tuple(axis for axis in range(x.ndim) if axis != channel_axis(x.ndim, attrs["data_format"]))
    mean, invstd = unsqueezed(ops, axes, out[3], out[4])
    (scale,) = unsqueezed(ops, axes, scale)
    normed, scaled = (x - mean) * invstd, times(g[0], scale)
    g_mean, g_variance = g[3], None if g[4] is None else -0.5 * g[4] * out[4] ** 3

    def pulled(value: TensorOrNumber, *earlier: TensorLike | None) -> TensorLike | None:
        return added(*earlier, None if scaled is None else -ops.sum(scaled * invstd * value, axis=axes))

    if on_running_stats(**attrs):
        gradients = [
            lambda: times(scaled, invstd),
            lambda: pulled(1, g[1], g_mean),
            lambda: pulled(normed * invstd / 2, g[2], g_variance),
        ]
    else:
        of_moments = added(g_mean, times(g[1], 1 - momentum)), added(g_variance, times(g[2], 1 - momentum))
        gradients = [
            lambda: standardized_grad(ops, normed, invstd, axes, scaled, *unsqueezed(ops, axes, *of_moments)),
            lambda: times(g[1], momentum),
            lambda: times(g[2], momentum),
        ]
    return [*gradients, *affine_grads(ops, g[0], normed, axes)]


@op(
    _batch_rule,
    samples=[
        sample("f32[4,3,2,3]", *["f32[3]"] * 4),
        sample("f16[5,2,4]", "f32[4]", "f32[4]", None, None, data_format="NHWC"),
        sample("f32[4,3,2]", *["f32[3]"] * 4, is_test=True),
    ],
    distributed=_batch_stages,
    valid=lambda rng, x, mean, variance, *rest: [x, mean, np.abs(variance) + 0.5, *rest],
    grad=_batch_grad,
    position_free=True,
)
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    /,
    *,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: Format = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    context: BlockContext,
) -> tuple[Array, ...]:
    """Standardise each channel: (out, new running mean and variance, the mean and inverse deviation used)."""
    stages = _batch_stages(
        *(x, mean, variance, scale, bias),
        is_test=is_test,
        momentum=momentum,
        epsilon=epsilon,
        data_format=data_format,
        use_global_stats=use_global_stats,
        trainable_statistics=trainable_statistics,
        context=context,
    )
    return alone(stages)


def _group_rule(
    x: TensorSpec,
    scale: TensorSpec | None,
    bias: TensorSpec | None,
    *,
    groups: int | None = None,
    data_format: str = "NCHW",
) -> Signature:
    """The channels are `g` groups of `k`. Without `groups`, each channel is a group."""
    channel = ("g", "k") if groups is not None else ("g",)
    dims, spatial = _image_dims(x, data_format, channel, scale=scale, bias=bias)
    channels, sizes = x.shape[channel_axis(x.ndim, data_format)], {}
    if groups is not None:
        require(
            groups > 0 and (channels or 0) % groups == 0,
            f"groups must be positive and divide the {channels} channels, but it is {groups}",
        )
        sizes = {"g": groups, "k": quotient(channels, groups)}
    return signature(
        [dims, [channel] if scale else None, [channel] if bias else None],
        [dims, "a g", "a g"],
        whole=[*channel[1:], *spatial],
        spread=[*channel[1:], *spatial],
        collectives=moment_exchanges(x, ["a", "g"]),
        linear=[[1, 2]] if scale else [],
        constant=[1, 2],
        sizes=sizes,
        dtypes=[x.dtype, *[accumulator(x.dtype)] * 2],
    )


def _group_stages(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    epsilon: float,
    data_format: str = "NCHW",
    context: BlockContext,
) -> Stages[tuple[Array, ...]]:
    channel = channel_axis(x.ndim, data_format)
    image, stats = np.moveaxis(wide(x), channel, 1), context.outputs[1]
    grouped = image.reshape(*stats.shape, image.size // max(prod(stats.shape), 1))
    mean, variance = yield from moments(
        grouped, (2,), prod(context.inputs[0].whole) // max(prod(stats.whole), 1)
    )
    normed = ((grouped - mean) / np.sqrt(variance + epsilon)).reshape(image.shape)
    out = affine(normed, scale, bias, [image.shape[1], *[1] * (x.ndim - 2)], x)
    return np.moveaxis(out, 1, channel), mean.squeeze(2), variance.squeeze(2)


def _group_grad(
    ops: Ops,
    g: OutGrads,
    out: Tensors,
    x: TensorLike,
    scale: TensorLike | None,
    _: TensorLike | None,
    *,
    epsilon: float,
    data_format: str = "NCHW",
) -> Gradients:
    channel = channel_axis(x.ndim, data_format)
    channels, groups = (known(size, "the number of channels") for size in (x.shape[channel], out[1].shape[1]))
    if channels == 0:
        return []
    split = [groups, channels // groups]
    shape, axes, repeats = (
        ([0, *split, -1], (2, 3), (0, 3)) if channel == 1 else ([0, -1, *split], (1, 3), (0, 1))
    )
    grouped = ops.reshape(x, shape=shape)
    g_out = None if g[0] is None else ops.reshape(g[0], shape=shape)
    mean, variance = unsqueezed(ops, axes, *out[1:])
    g_mean, g_variance = unsqueezed(ops, axes, *g[1:])
    invstd = ops.rsqrt(variance + epsilon)
    normed = (grouped - mean) * invstd

    def x_grad() -> TensorLike | None:
        factor = None if scale is None else ops.reshape(scale, shape=[*split, *[1] * (channel == 1)])
        gradient = standardized_grad(ops, normed, invstd, axes, times(g_out, factor), g_mean, g_variance)
        return ops.reshape_grad(x, gradient)

    return [x_grad, *affine_grads(ops, g_out, normed, repeats)]


@op(
    _group_rule,
    samples=[
        sample("f32[2,8,3]", "f32[8]", "f32[8]", groups=4),
        sample("bf16[3,2,2,6]", "bf16[6]", None, groups=2, data_format="NHWC"),
        sample("f64[3,4]", None, None),
    ],
    distributed=_group_stages,
    grad=_group_grad,
    position_free=True,
)
def group_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    /,
    *,
    epsilon: float = 1e-5,
    groups: int = 1,
    data_format: Format = "NCHW",
    context: BlockContext,
) -> tuple[Array, ...]:
    """Standardise each group of channels in each sample: (out, mean, variance)."""
    return alone(_group_stages(x, scale, bias, epsilon=epsilon, data_format=data_format, context=context))


@op(
    _group_rule,
    samples=[sample("f32[2,4,3,2]", "f32[4]", "f32[4]"), sample("f16[3,2,5]", None, None)],
    distributed=_group_stages,
    grad=_group_grad,
    position_free=True,
)
def instance_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    /,
    *,
    epsilon: float = 1e-5,
    context: BlockContext,
) -> tuple[Array, ...]:
    """Standardise each channel of each sample: (out, mean, variance)."""
    return alone(_group_stages(x, scale, bias, epsilon=epsilon, context=context))
