"""An exported module as plain data: ATen calls in running order, none of which writes to a tensor."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from spmd.mesh.blocks import Shape, volume
from spmd.mesh.dtypes import Array, DType, is_inexact
from spmd.tensor.scopes import Scope

Value: TypeAlias = Any
"""An array, a DistTensor, or a value that is being traced or differentiated."""


class Slot:
    """A tensor of the graph. A size that depends on the data is None."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self.maker: Node | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return volume(self.shape)

    def twin(self) -> "Slot":
        return Slot(self.shape, self.dtype)


@dataclass(eq=False)
class Node:
    """One call. `args` has every argument by its name in ATen's schema, and in that order."""

    op: str
    args: Mapping[str, Any]
    results: Sequence[Slot]
    scope: Scope
    modules: Sequence[str] = ()
    """The paths of the modules whose calls enclose it, from the outermost on."""
    differentiable: bool = True
    """False under `no_grad`."""
    refusal: str | None = None
    """What to tell the user, if the call cannot be converted."""
    pointwise: bool = False

    def __post_init__(self) -> None:
        for slot in self.results:
            slot.maker = self

    @cached_property
    def reads(self) -> list[Slot]:
        return list(slots_in(self.args.values()))

    @property
    def first(self) -> Any:
        return next(iter(self.args.values()))


@dataclass(frozen=True)
class Graph:
    """What no node makes is a weight, an input, one of the `constants`, or `absent`."""

    nodes: Sequence[Node]
    weights: Mapping[str, Slot]
    inputs: Mapping[str, Slot]
    constants: Mapping[Slot, Array]
    absent: Mapping[str, Slot]
    """Buffers and other constants on the meta device, which have no values."""
    outputs: Sequence[Slot]


def made_by(slot: Slot, ops: str) -> Node | None:
    """The node that makes the tensor, if its op is one of these and lets gradients through."""
    node = slot.maker
    return (
        node
        if node and node.op in ops.split() and (node.differentiable or not is_inexact(slot.dtype))
        else None
    )


def slots_in(args: Iterable[object]) -> Iterator[Slot]:
    for arg in args:
        if isinstance(arg, Slot):
            yield arg
        elif isinstance(arg, list):
            yield from slots_in(arg)


def substituted(arg: object, value_of: Callable[[Slot], object]) -> Any:
    if isinstance(arg, list):
        return [substituted(item, value_of) for item in arg]
    return value_of(arg) if isinstance(arg, Slot) else arg


def leading_to(nodes: Sequence[Node], wanted: Iterable[Slot]) -> list[Node]:
    """Those of the nodes without which the wanted tensors cannot be made."""
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.reads)
            kept.append(node)
    return kept[::-1]
