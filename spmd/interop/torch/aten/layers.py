"""Converters for norms and losses."""

from math import prod

import numpy as np

from spmd.mesh.dtypes import accumulator, epsilon, is_float
from spmd.tensor.dispatch import ops

from ..graph import Slot, Value
from .table import along, converts, reshaped, sizes, supported, typed

_REDUCTIONS = ("none", "mean", "sum")


def _flat(x: Value) -> Value:
    return None if x is None else reshaped(x, (prod(x.shape),))


@converts("layer_norm")
def layer_norm(
    x: Value, shape: list[int], weight: Value, bias: Value, /, eps: float, cudnn_enable: bool
) -> Value:
    return ops.layer_norm(x, _flat(weight), _flat(bias), epsilon=eps, begin_norm_axis=x.ndim - len(shape))[0]


@converts("rms_norm")
def rms_norm(x: Value, shape: list[int], weight: Value, /, eps: float | None) -> Value:
    rows = reshaped(x, (*x.shape[: x.ndim - len(shape)], prod(shape)))
    eps = epsilon(accumulator(x.dtype)) if eps is None else eps
    return reshaped(ops.rms_norm(rows, _flat(weight), epsilon=eps)[0], x.shape)


@converts("group_norm")
def group_norm(
    x: Value, groups: int, weight: Value, bias: Value, /, eps: float, cudnn_enabled: bool
) -> Value:
    return ops.group_norm(x, weight, bias, epsilon=eps, groups=groups)[0]


@converts("batch_norm")
def batch_norm(
    x: Value,
    /,
    weight: Value,
    bias: Value,
    running_mean: Value,
    running_var: Value,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    """The running statistics are read, and not updated."""
    if running_mean is None:
        running_mean = running_var = np.ones(sizes(x)[1], x.dtype)
    return ops.batch_norm(x, running_mean, running_var, weight, bias, is_test=not training, epsilon=eps)[0]


@converts("instance_norm")
def instance_norm(
    x: Value, /, weight: Value, bias: Value, use_input_stats: bool, eps: float, **rest: Value
) -> Value:
    if use_input_stats:
        return ops.instance_norm(x, weight, bias, epsilon=eps)[0]
    return batch_norm(x, weight, bias, training=False, eps=eps, **rest)


def _reduced(losses: Value, reduction: int, count: Value) -> Value:
    if _REDUCTIONS[reduction] == "none":
        return losses
    return ops.sum(losses) / count if _REDUCTIONS[reduction] == "mean" else ops.sum(losses)


@converts("nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward")
def nll_loss(logs: Value, target: Value, /, weight: Value, reduction: int, ignore_index: int) -> Value:
    if logs.ndim == 1:
        logs, target = reshaped(logs, (1, *logs.shape)), reshaped(target, (1,))
    return ops.nll_loss(logs, target, weight, reduction=_REDUCTIONS[reduction], ignore_index=ignore_index)


@converts("cross_entropy_loss")
def cross_entropy(
    logits: Value,
    target: Value,
    /,
    weight: Value,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
    out: Slot,
) -> Value:
    logits, axis = typed(logits, out.dtype), min(logits.ndim - 1, 1)
    if is_float(target.dtype):
        supported(weight is None and not label_smoothing, "probabilities with weights or smoothing")
        losses = ops.cross_entropy_with_softmax(logits, target, soft_label=True, axis=axis)[1]
        return _reduced(ops.squeeze(losses, axis=axis), reduction, prod(sizes(losses)))
    target = reshaped(target, logits.shape[:axis] + logits.shape[axis + 1 :])
    losses = ops.cross_entropy_with_softmax(logits, target, ignore_index=ignore_index, axis=axis)[1]
    losses, counted = ops.squeeze(losses, axis=axis), ops.not_equal(target, ignore_index)
    shares = typed(counted, accumulator(out.dtype))
    if weight is not None:
        shares = shares * ops.index_select(weight, ops.where(counted, target, 0))
        losses = losses * shares
    if label_smoothing:
        logs = ops.log_softmax(logits, axis=axis)
        spread = ops.mean(logs if weight is None else logs * along(weight, axis, logs.ndim), axis=axis)
        losses = (1 - label_smoothing) * losses - label_smoothing * ops.where(counted, spread, 0)
    return _reduced(losses, reduction, ops.sum(shares))
