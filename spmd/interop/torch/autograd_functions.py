"""Keeps the `backward` of each `torch.autograd.Function`, of which export alone leaves no trace.

While a module is exported, a Function's `backward` runs right after its `forward`, on stand-in cotangents,
and a marker op ties the two together. `backward_passes.py` then takes it out of the forward pass again.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import _is_setup_context_defined, _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

torch.library.define(
    "spmd::marked", "(Tensor[] results, Tensor[] inputs, Tensor[] cotangents, Tensor[] gradients) -> Tensor[]"
)
torch.library.register_fake("spmd::marked")(lambda results, *_: [torch.empty_like(x) for x in results])


class _Context:
    """Stands for `ctx`."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(map(_has_gradient, args))
        self.saved_tensors: tuple[Any, ...] = ()
        self.constant: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.constant = tensors

    def _ignore(self, *_: object) -> None:
        pass

    mark_dirty = save_for_forward = set_materialize_grads = _ignore


@contextmanager
def recording_backward() -> Iterator[None]:
    def apply(function: Any, *args: Any) -> Any:
        if function is CheckpointFunction:  # its forward would leave gradients off for the rest of the graph
            return args[0](*args[2:])
        if function.__module__.partition(".")[0] == "torch":
            return super(_SingleLevelFunction, function).apply(*args)
        return _recorded(function, args)

    _SingleLevelFunction.apply = classmethod(apply)
    try:
        yield
    finally:
        del _SingleLevelFunction.apply


def _has_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _copied(x: Any) -> Any:
    """A version that later writes leave alone. It costs nothing once imported."""
    return x.clone() if isinstance(x, torch.Tensor) else x


def _recorded(function: Any, args: tuple[Any, ...]) -> Any:
    context, inputs = _Context(args), list(map(_copied, args))
    if _is_setup_context_defined(function.setup_context):
        returned = function.forward(*args)
        function.setup_context(context, args, returned)
    else:
        returned = function.forward(context, *args)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    constant = [any(x is each for each in context.constant) for x in results]
    results = [x.detach() if fixed else x for x, fixed in zip(results, constant, strict=True)]
    places = [at for at, x in enumerate(results) if _has_gradient(x) and not constant[at]]
    if places and torch.is_grad_enabled():
        marked = _marked(function, context, inputs, results, places)
        for place, x in zip(places, marked, strict=False):
            results[place] = x
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _marked(
    function: Any, context: _Context, inputs: list[Any], results: list[Any], places: list[int]
) -> Any:
    cotangents = [torch.zeros_like(x) if isinstance(x, torch.Tensor) else None for x in results]
    context.saved_tensors = tuple(map(_copied, context.saved_tensors))
    try:
        gradients = function.backward(context, *map(_copied, cotangents))
    except Exception as error:  # the user's code may raise anything
        warnings.warn(
            f"the backward of {function.__name__} cannot be exported ({error!r:.200}), "
            "so its forward is differentiated instead",
            stacklevel=2,
        )
        return []
    pairs = zip(inputs, gradients if isinstance(gradients, tuple) else [gradients], strict=False)
    found = [(x, gradient) for x, gradient in pairs if _has_gradient(x) and gradient is not None]
    return torch.ops.spmd.marked(
        [results[at] for at in places],
        [x for x, _ in found],
        [cotangents[at] for at in places],
        [gradient for _, gradient in found],
    )
