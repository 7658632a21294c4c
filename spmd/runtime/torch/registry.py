"""Which torch kernel belongs to which op.

A kernel takes tensors as the op's own takes arrays, and of the attributes those that it names. It may also
name `context`, the `BlockContext`; `dtype`, which is that of its first result; and `device`. Its results are
cast to the dtypes that the op's rule gives, so it need not round them itself.
"""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from inspect import isgeneratorfunction
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from spmd.mesh.dtypes import DType, is_complex, is_float, is_float8, promote
from spmd.rules.calls import Call
from spmd.rules.declaration import Function, Op
from spmd.rules.registry import built_in

Declared = TypeVar("Declared", bound=Callable[..., object])
Takes: TypeAlias = Literal["float", "real", "complex", "any"]
"""The dtypes of a kernel: "float" is "real" with a float result. Only "any" includes float8 and the unsigned
integers wider than 8 bits, with which torch hardly computes."""


class TorchKernel(NamedTuple):
    function: Function
    takes: Takes = "real"
    casts: Callable[[Call], DType] | None = None
    """The dtype that all its inputs are brought to first."""
    rounds_inside: bool = False
    """As `Backend.rounds_inside`."""
    when: Callable[[Call], bool] | None = None
    """Whether it takes a call's attributes."""

    def refused(self, call: Call) -> object:
        """What it does not take of this call, if anything."""
        inputs = [self.casts(call)] if self.casts else [spec.dtype for spec in call.inputs if spec]
        for dtype in [*inputs, *(spec.dtype for spec in call.outputs)] if self.takes != "any" else ():
            storage_only = is_float8(dtype) or (dtype.kind == "u" and dtype.itemsize > 1)
            if storage_only or (is_complex(dtype) and self.takes != "complex"):
                return dtype
        if self.takes == "float" and not is_float(result_dtype(call)):
            return result_dtype(call)
        return None if self.when is None or self.when(call) else "these attributes"


_PLAIN: dict[Op, TorchKernel] = {}
_DISTRIBUTED: dict[Op, TorchKernel] = {}


def kernel(
    *names: str,
    takes: Takes = "real",
    casts: Callable[[Call], DType] | None = None,
    rounds_inside: bool = False,
    when: Callable[[Call], bool] | None = None,
) -> Callable[[Declared], Declared]:
    """Make the decorated function the torch kernel of these ops.

    A generator is their distributed kernel. Unless they have a plain one too, it also runs without peers.
    """

    def declare(function: Declared) -> Declared:
        table = _DISTRIBUTED if isgeneratorfunction(function) else _PLAIN
        table.update(
            dict.fromkeys(map(built_in, names), TorchKernel(function, takes, casts, rounds_inside, when))
        )
        return function

    return declare


def result_dtype(call: Call) -> DType:
    return call.outputs[0].dtype


def common_dtype(call: Call) -> DType:
    return promote(*(spec.dtype for spec in call.inputs if spec))


def find(op: Op, distributed: bool) -> TorchKernel | None:
    _load()
    return _DISTRIBUTED.get(op) if distributed else _PLAIN.get(op) or _DISTRIBUTED.get(op)


@cache
def _load() -> None:
    package = importlib.import_module(f"{__package__}.kernels")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
