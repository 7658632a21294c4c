"""A function as data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias, cast

from spmd.mesh.spec import TensorSpec
from spmd.rules.calls import Call
from spmd.tensor import trees
from spmd.tensor.scopes import Phase
from spmd.tensor.statics import Statics
from spmd.tensor.trees import Tree

from .graph import Graph, Invoke
from .nodes import Constant, Input, Node, Operation, Output
from .settings import Settings
from .tasks import WHOLE, Part
from .values import Var

Step: TypeAlias = Operation | Invoke[Operation]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The origins of the ops inside one call of a checkpointed function, and how many others enclose it."""

    span: range
    depth: int
    keeps: Callable[[Call], bool]
    kept: frozenset[int] = frozenset()
    """The origins of the steps whose results it keeps, whatever their op."""
    phase: Phase = "recompute"
    """That of its copies."""


class Mark(NamedTuple):
    """`next_stage` of these values, before the op whose origin is `position`."""

    position: int
    values: tuple[Var, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """What a graph pass takes and returns."""

    name: str
    sources: tuple[Input | Constant, ...]
    """The inputs come first."""
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    arguments: tuple[Tree[object], ...]
    """Nested as the function's are. A leaf is a spec for each input in order, or what was not a tensor."""
    statics: Statics
    """What was not a tensor, as the function found it."""
    results: Tree[object]
    """Nested as the function's are, with a spec for each output."""
    draws: int
    """How many seeds a run takes for the random ops that were given none."""
    checkpoints: tuple[Checkpoint, ...] = ()
    marks: tuple[Mark, ...] = ()
    differentiated: frozenset[int] = frozenset()
    """The numbers of the inputs of which a gradient is taken, or of something that is made of them."""
    blocks: Mapping[int, int] = field(default_factory=dict)
    """The block of each origin that is in one. Its steps stay in the loop over micro-batches, as written."""
    settings: Settings = field(default_factory=Settings)
    stages: Mapping[int, int] = field(default_factory=dict)
    """The stage of each origin that has one."""
    lengths: tuple[tuple[Part, int], ...] = ()
    """Once the program is cut into parts, how many of the steps each has."""
    homes: Mapping[Var, tuple[int, ...]] = field(default_factory=dict)
    """The sub-meshes on which a source lies, if not just the first."""

    @cached_property
    def graph(self) -> Graph[Operation]:
        """The steps, which take the sources and give the outputs."""
        params = tuple(source.results[0] for source in self.sources)
        return Graph(params, self.steps, tuple(output.value for output in self.outputs))

    @property
    def nodes(self) -> Graph[Node]:
        """The sources, the steps and the outputs, as a graph that takes and gives nothing."""
        return Graph((), (*self.sources, *self.steps, *self.outputs), ())

    @property
    def operations(self) -> Sequence[Operation]:
        """`steps`, for the passes that come before outlining."""
        return cast(Sequence[Operation], self.steps)

    @property
    def inputs(self) -> list[Input]:
        return [source for source in self.sources if isinstance(source, Input)]

    @property
    def loops(self) -> bool:
        """Whether it runs as a loop over micro-batches. A program in blocks does so even for one."""
        return self.settings.microbatches > 1 or bool(self.blocks)

    @property
    def argnums(self) -> list[int]:
        """For each input, the position of the argument that has it."""
        return numbered_specs(self.arguments)

    def spans(self) -> Iterator[tuple[Part, slice]]:
        """Where each part lies among the steps."""
        start = 0
        for part, length in self.lengths or [(WHOLE, len(self.steps))]:
            yield part, slice(start, start + length)
            start += length

    def with_parts(self, parts: Iterable[tuple[Part, Sequence[Step]]]) -> "Program":
        parts = list(parts)
        lengths = tuple((part, len(steps)) for part, steps in parts)
        return replace(self, steps=tuple(step for _, steps in parts for step in steps), lengths=lengths)


def numbered_specs(nested: Iterable[Tree[object]]) -> list[int]:
    """For each spec in these trees, the position of its tree."""
    return [
        position
        for position, tree in enumerate(nested)
        for leaf in trees.leaves(tree)
        if isinstance(leaf, TensorSpec)
    ]
