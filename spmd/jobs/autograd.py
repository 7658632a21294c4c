"""Small autograd functions, from which the modules are made."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from spmd.ir.gradients import Backward, vjp, with_gradient
from spmd.mesh.dtypes import as_dtype
from spmd.tensor.dispatch import ops

from .buffer_ops import touch

Tensor: TypeAlias = Any
"""An array, or whatever stands in for one while it is traced or differentiated."""
Forward: TypeAlias = tuple[Sequence[Tensor], Backward]


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == as_dtype(dtype) else ops.cast(x, dtype=dtype)


def both_ways(x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
    """`there(x)`, whose gradient is `back` of the one that comes in."""
    return with_gradient(lambda x: ([there(x)], lambda g: [back(g)]), x)[0]


def one_kernel(fn: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`fn(*inputs)`, of which only the inputs are kept, as by a fused kernel."""
    return with_gradient(lambda *xs: ([fn(*xs)], lambda g: vjp(fn, *xs)[1](g)), *inputs)[0]


def holding(x: Tensor, held: Sequence[Tensor], pin: Callable[[Tensor], Tensor]) -> Tensor:
    """`pin(x)`, whose gradient waits for the `held` values. So they are kept, or recomputed, until then."""

    def forward(x: Tensor, *held: Tensor) -> Forward:
        return [pin(x)], lambda g: [sum([touch(value) for value in held], g), *[None] * len(held)]

    return with_gradient(forward, x, *held)[0]
