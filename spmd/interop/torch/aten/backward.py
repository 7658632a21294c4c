"""Converters for backward passes: a user's own, and those ops of core ATen that PyTorch cannot decompose."""

from collections.abc import Sequence

from spmd.ir.gradients import Backward, vjp, with_gradient
from spmd.tensor.dispatch import ops

from ..graph import Slot, Value
from .factories import filled
from .images import convolution
from .table import converters, converts, typed

converts("spmd.marked")(lambda results, /, **_: results)


@converts("spmd.custom_gradient")
def custom_gradient(
    results: list[Value], /, inputs: list[Value], saved: list[Value], backward: Backward
) -> Value:
    """`backward(*saved, *cotangents)` gives the gradients of `inputs`, which reach them in no other way."""

    def forward(*values: Value) -> tuple[list[Value], Backward]:
        kept, made = values[len(inputs) : -len(results)], values[-len(results) :]

        def pull(*cotangents: Value) -> list[Value]:
            whole = [
                ops.full_like(x, value=0) if g is None else g for x, g in zip(made, cotangents, strict=True)
            ]
            gradients = map(_gradient_of, values, backward(*kept, *whole))
            return [*gradients, *[None] * (len(kept) + len(made))]

        return [ops.assign(x) for x in made], pull  # a step, to whose stage the backward pass then belongs

    return with_gradient(forward, *inputs, *saved, *results)


def _gradient_of(x: Value, gradient: Value) -> Value:
    return typed(gradient if gradient.shape == x.shape else ops.reduce_as(gradient, x), x.dtype)


def _pulled_back(op: str, g: Value, x: Value, settings: dict[str, Value]) -> Value:
    _, pullback = vjp(lambda x: converters()[op]({"self": x, **settings}, [Slot(g.shape, g.dtype)])[0], x)
    return pullback(g)


converts("avg_pool2d_backward")(lambda g, x, /, **settings: _pulled_back("avg_pool2d", g, x, settings))
converts("_adaptive_avg_pool2d_backward")(
    lambda g, x, /: _pulled_back("adaptive_avg_pool2d", g, x, {"size": [*g.shape[-2:]]})
)


@converts("convolution_backward")
def convolution_backward(
    g: Value, x: Value, weight: Value, /, output_mask: list[bool], outs: Sequence[Slot], **how: Value
) -> list[Value]:
    _, pullback = vjp(lambda x, w: convolution(x, w, None, out=Slot(g.shape, g.dtype), **how), x, weight)
    gradients = [*pullback(g), ops.sum(g, axis=[0, *range(2, g.ndim)])]
    found = zip(gradients, output_mask, outs, strict=True)
    return [gradient if wanted else filled(out, 0) for gradient, wanted, out in found]
