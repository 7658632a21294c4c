"""softmax, log_softmax, the losses on them, and their gradients."""

from math import inf

import torch
from torch import Tensor

from spmd.rules.block_context import AllReduce, BlockContext, Region, Stages
from spmd.rules.ops.labels import require_label

from ..registry import kernel
from ..tensors import extreme, span, summed, wide, wide_dtype


def _row_sums(x: Tensor, axis: int) -> Stages[Tensor]:
    return (yield AllReduce(summed(x, [axis], True)))


def _shifted(x: Tensor, axis: int) -> Stages[Tensor]:
    values = wide(x)
    return values - (yield AllReduce(extreme("max", values, [axis % max(x.ndim, 1)], True, -inf), "max"))


@kernel("softmax")
def softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.softmax(axis, dtype=wide_dtype(x.dtype))


@kernel("softmax")
def softmax_stages(x: Tensor, *, axis: int) -> Stages[Tensor]:
    out = (yield from _shifted(x, axis)).exp_()
    return out.div_((yield from _row_sums(out, axis)))


@kernel("log_softmax")
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    return wide(x).log_softmax(axis)


@kernel("log_softmax")
def log_softmax_stages(x: Tensor, *, axis: int) -> Stages[Tensor]:
    out = yield from _shifted(x, axis)
    return out.sub_((yield from _row_sums(out.exp(), axis)).log())


@kernel("softmax_grad")
def softmax_grad(out: Tensor, out_grad: Tensor, *, axis: int) -> Stages[Tensor]:
    y, g = wide(out), out_grad.to(wide_dtype(out.dtype))
    return (g - (yield from _row_sums(y * g, axis))).mul_(y)


@kernel("log_softmax_grad")
def log_softmax_grad(out: Tensor, out_grad: Tensor, *, axis: int) -> Stages[Tensor]:
    g = out_grad.to(wide_dtype(out.dtype))
    return torch.addcmul(g, wide(out).exp(), (yield from _row_sums(g, axis)), value=-1)


class _Labels:
    """Hard labels against a block of scores. All tensors here have size 1 along the classes."""

    def __init__(self, label: Tensor, scores: Region, axis: int, ignore_index: int) -> None:
        label = (label if label.ndim == len(scores.shape) else label.unsqueeze(axis)).long()
        self.counted = label != ignore_index
        if not bool((~self.counted | ((label >= 0) & (label < scores.whole[axis]))).all()):
            for end in span(label[self.counted]):
                require_label(end, scores.whole[axis], ignore_index)
        places = label - scores.start[axis]
        self.held = self.counted & (places >= 0) & (places < scores.shape[axis])
        self._places, self._axis = places * self.held, axis

    def picked(self, scores: Tensor) -> Tensor:
        """The score of each label; anything where the block does not hold it."""
        if not scores.shape[self._axis]:
            return scores.new_zeros(self.held.shape)
        return scores.gather(self._axis, self._places)

    def weights(self, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Of each label's class, or 0."""
        if weight is None or not weight.numel():
            return self.held.to(dtype)
        return torch.where(self.held, weight.to(dtype)[self._places], 0)

    def add(self, scores: Tensor, values: Tensor) -> Tensor:
        """Add to the labels' scores, in place."""
        if not scores.shape[self._axis]:
            return scores
        return scores.scatter_add_(self._axis, self._places, torch.where(self.held, values, 0))


@kernel("cross_entropy_with_softmax")
def cross_entropy(
    logits: Tensor,
    label: Tensor,
    *,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
    context: BlockContext,
) -> Stages[tuple[Tensor, Tensor]]:
    if not use_softmax:
        logs = wide(logits).log()
    elif context.parts:
        logs = yield from log_softmax_stages(logits, axis=axis)
    else:
        logs = log_softmax(logits, axis=axis)
    if soft_label:
        loss = yield from _row_sums(torch.where(label != 0, -logs * label.to(logs.dtype), 0), axis)
    else:
        labels = _Labels(label, context.inputs[0], axis, ignore_index)
        loss = yield AllReduce(torch.where(labels.held, -labels.picked(logs), 0))
    return logs.exp_() if use_softmax else logits, loss


@kernel("cross_entropy_with_softmax_grad")
def cross_entropy_grad(
    label: Tensor,
    softmax: Tensor,
    loss_grad: Tensor,
    *,
    soft_label: bool,
    use_softmax: bool,
    ignore_index: int,
    axis: int,
    context: BlockContext,
) -> Stages[Tensor]:
    y, g = wide(softmax), wide(loss_grad)
    if soft_label:
        target = label.to(y.dtype)
        if use_softmax:
            return (y * (yield from _row_sums(target, axis)) - target) * g
        return torch.where(target != 0, target / -y, 0) * g
    labels = _Labels(label, context.inputs[1], axis, ignore_index)
    if not use_softmax:
        return labels.add(torch.zeros_like(y), -1 / labels.picked(y)) * g
    return labels.add(torch.where(labels.counted, y, 0), y.new_full((), -1)).mul_(g)


@kernel("nll_loss")
def nll_loss(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None,
    *,
    ignore_index: int,
    reduction: str,
    context: BlockContext,
) -> Stages[tuple[Tensor, Tensor]]:
    labels = _Labels(label, context.inputs[0], 1, ignore_index)
    weights = labels.weights(weight, wide_dtype(input.dtype))
    losses = torch.where(labels.held, -labels.picked(input) * weights, 0)
    if reduction == "none":
        return losses.squeeze(1), input.new_zeros(())
    loss, total = yield AllReduce(torch.stack([losses.sum(), weights.sum()]))
    return torch.where(total != 0, loss / total, loss) if reduction == "mean" else loss, total


@kernel("nll_loss_grad")
def nll_loss_grad(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None,
    total_weight: Tensor,
    out_grad: Tensor,
    *,
    ignore_index: int,
    reduction: str,
    context: BlockContext,
) -> Tensor:
    labels = _Labels(label, context.inputs[0], 1, ignore_index)
    g = wide(out_grad).unsqueeze(1) if reduction == "none" else wide(out_grad)
    if reduction == "mean":
        g = torch.where(total_weight != 0, g / wide(total_weight), g)
    slopes = -g * labels.weights(weight, wide_dtype(input.dtype))
    return labels.add(input.new_zeros(input.shape), slopes.to(input.dtype))
