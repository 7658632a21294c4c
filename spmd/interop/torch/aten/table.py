"""The table of converters, and what they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from inspect import Parameter, signature
from typing import Any, TypeVar

import numpy as np

from spmd.mesh.blocks import Shape
from spmd.mesh.dtypes import DType
from spmd.mesh.errors import SpmdError
from spmd.rules.operands import is_number
from spmd.rules.patterns import fits, write_shape
from spmd.tensor.dispatch import Operand, ops

from ..graph import Slot, Value

Function = TypeVar("Function", bound=Callable[..., Any])

_FAMILIES = (
    "attention",
    "backward",
    "elementwise",
    "factories",
    "images",
    "indexing",
    "layers",
    "products",
    "reductions",
    "shapes",
    "writes",
)
_NO_EFFECT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "dtype"}
"""Arguments that a converter need not name. A result gets its dtype whatever the converter gives."""


@dataclass(frozen=True)
class Converter:
    """A function that computes all the overloads of an ATen op with `ops`.

    Its positional-only parameters get the call's first arguments, and the others those of their names.
    `out` gets the shape and the dtype that PyTorch gives the first result, and `outs` those of all.
    """

    function: Callable[..., Any]
    draws: bool = False
    """Whether it is random even if its operands are constants."""

    @cached_property
    def _parameters(self) -> Mapping[str, Parameter]:
        return signature(self.function).parameters

    @cached_property
    def _leading(self) -> int:
        return sum(each.kind is each.POSITIONAL_ONLY for each in self._parameters.values())

    @cached_property
    def _takes_all(self) -> bool:
        return any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())

    def ignored(self, names: Sequence[str]) -> list[str]:
        """Those of a call's arguments that may matter, and that it would not get."""
        unnamed = [name for name in names[self._leading :] if name not in self._parameters]
        return [] if self._takes_all else [name for name in unnamed if name not in _NO_EFFECT]

    def __call__(self, args: Mapping[str, Any], outs: Sequence[Slot]) -> list[Value]:
        if all(0 in out.shape and None not in out.shape for out in outs):
            return [np.zeros(sizes(out), out.dtype) for out in outs]
        given = [*args.items()]
        leading = [value for _, value in given[: self._leading]]
        if "dim" in args and getattr(leading[0], "ndim", None) == 0:  # to ATen, a scalar has a dim 0
            leading[0] = ops.unsqueeze(leading[0], axis=0)
        named = {
            name: value
            for name, value in given[self._leading :]
            if self._takes_all or name in self._parameters
        }
        named |= {name: x for name, x in (("out", outs[0]), ("outs", outs)) if name in self._parameters}
        result = self.function(*leading, **named)
        results = result if isinstance(result, list | tuple) else [result]
        supported(len(results) >= len(outs), f"its result {len(results)}")
        return list(map(_conformed, results, outs))


_CONVERTERS: dict[str, Converter] = {}


def converts(names: str, draws: bool = False) -> Callable[[Function], Function]:
    """Declare the decorated function as the converter of these ops; `NAMESPACE.NAME` for any but ATen's."""

    def declare(function: Function) -> Function:
        _CONVERTERS.update(dict.fromkeys(names.split(), Converter(function, draws)))
        return function

    return declare


@cache
def converters() -> Mapping[str, Converter]:
    for family in _FAMILIES:
        import_module(f".{family}", __package__)
    return _CONVERTERS


def supported(condition: object, feature: str) -> None:
    """Refuse a form of an op. PyTorch's decomposition is then tried, if it has one."""
    if not condition:
        raise SpmdError(f"{feature} is not supported")


def _conformed(result: Value, out: Slot) -> Value:
    result = typed(result, out.dtype)
    if result.shape == (1,) and out.shape == ():
        return reshaped(result, ())
    if not fits(result.shape, out.shape):
        raise SpmdError(f"it gives {write_shape(result.shape)}, where PyTorch gives {write_shape(out.shape)}")
    return result


def typed(x: Value, dtype: DType) -> Value:
    """A tensor or a number as a tensor of this dtype."""
    if is_number(x) or isinstance(x, np.generic):
        return np.asarray(x).astype(dtype)
    return x if x.dtype == dtype else ops.cast(x, dtype=dtype)


def sizes(x: Slot | Value) -> tuple[int, ...]:
    supported(None not in x.shape, "a size that depends on the data")
    return tuple(size or 0 for size in x.shape)


def reshaped(x: Value, shape: Shape) -> Value:
    if x.shape == tuple(shape):
        return x
    supported(shape.count(None) < 2, "a shape with two sizes that depend on the data")
    return ops.reshape(x, shape=[-1 if size is None else size for size in shape])


def expanded(x: Value, shape: Shape) -> Value:
    if x.shape == tuple(shape):
        return x
    full = tuple(-1 if size is None else size for size in shape)
    return ops.expand(x, shape=full) if isinstance(x, Operand) or -1 in full else np.broadcast_to(x, full)


def permuted(x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == sorted(perm) else ops.transpose(x, perm=perm)


def sliced(x: Value, dim: int, start: int, stop: int, step: int = 1) -> Value:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, stop, step))]


def along(x: Value, dim: int, ndim: int) -> Value:
    """A vector, shaped to broadcast along one of so many dims."""
    return reshaped(x, (*x.shape, *[1] * (ndim - 1 - dim % ndim)))
