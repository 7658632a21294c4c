"""The steps of a program whose layouts are chosen. They work on buffers, and hold no prices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, groupby
from typing import ClassVar, NamedTuple, TypeAlias

from spmd.mesh.spec import TensorSpec
from spmd.mesh.steps import Step
from spmd.rules.strategies import Strategy

from .graph import Graph, Invoke
from .nodes import Accumulate, Apply, Node, Stack, Take
from .records import record
from .settings import Settings
from .tasks import Part, Task
from .values import Arg, Var


@record
class Compute:
    """Works on every rank's blocks. An op's distributed kernel makes its own collectives."""

    node: Apply | Take | Accumulate | Stack
    strategy: Strategy
    args: tuple[Arg, ...]
    results: tuple[Var, ...]
    overwrites: int | None = None
    """The position of the argument whose memory the first result takes over: of a Stack, an extra one."""

    @property
    def collects(self) -> bool:
        """Whether the result is made for the first micro-batch, and then shared by all."""
        return isinstance(self.node, Accumulate | Stack)


@record
class Reshard:
    """A change of layout, by one collective or several in a row, and why it is made."""

    src: TensorSpec
    dst: TensorSpec
    steps: tuple[Step, ...]
    reason: str
    asked: bool
    """Whether a pin asks for it."""


@record
class Start:
    """Begins one step of a reshard. Until the Wait, `source` must stay and `target` holds nothing."""

    node: Node
    """The one that needs the reshard."""
    reshard: Reshard
    step: Step
    source: Var
    target: Var
    receiver: int | None = None
    """Of a send, the sub-mesh on which `target` lies."""

    @property
    def args(self) -> tuple[Var]:
        return (self.source,)

    @property
    def results(self) -> tuple[Var]:
        return (self.target,)


@record
class Wait:
    """The data of the Start with these buffers arrives."""

    source: Var
    target: Var
    results: ClassVar[tuple[()]] = ()

    @property
    def args(self) -> tuple[Var, Var]:
        return self.source, self.target


@record
class Free:
    """Gives back the memory of buffers. Their shapes may still be asked for."""

    args: tuple[Var, ...]
    results: ClassVar[tuple[()]] = ()


Instruction: TypeAlias = Compute | Start | Wait | Free


def released(instruction: Instruction, args: Sequence[Arg]) -> list[Var]:
    """Those of an instruction's arguments that are gone after it."""
    if isinstance(instruction, Compute) and instruction.overwrites is not None:
        args = [args[instruction.overwrites]]
    elif not isinstance(instruction, Free):
        return []
    return [arg for arg in args if isinstance(arg, Var)]


@record
class Fragment:
    """The instructions of one part. They read and make buffers on its sub-mesh alone, but for a send."""

    part: Part
    instructions: tuple[Instruction | Invoke[Instruction], ...]

    @property
    def graph(self) -> Graph[Instruction]:
        return Graph((), self.instructions, ())


class Binding(NamedTuple):
    """The buffer that holds the source or the output with this number on one sub-mesh."""

    number: int
    submesh: int
    var: Var


@dataclass(frozen=True, eq=False)
class Executable:
    """What an instruction pass takes and returns.

    All specs name the first sub-mesh, so that stages can share a body. A run puts them on their own.
    """

    settings: Settings
    params: tuple[Binding, ...]
    fragments: tuple[Fragment, ...]
    """In the order in which they would run for a single micro-batch."""
    results: tuple[Binding, ...]
    order: Sequence[Task] = ()

    @cached_property
    def graph(self) -> Graph[Instruction]:
        """Every fragment once."""
        steps = tuple(step for fragment in self.fragments for step in fragment.instructions)
        return Graph(tuple(param.var for param in self.params), steps, tuple(end.var for end in self.results))

    @property
    def donated(self) -> set[Var]:
        """The parameters that the program may free or overwrite."""
        numbers = set(self.settings.donations.values())
        return {param.var for param in self.params if param.number in numbers} - set(self.graph.results)

    def specs(self, bindings: Iterable[Binding]) -> list[TensorSpec]:
        """Of the sources or the outputs, each on the sub-meshes that hold it."""
        mesh_of, specs = cache(self.settings.mesh_of), []
        for _, group in groupby(bindings, key=lambda binding: binding.number):
            copies = list(group)
            spec = copies[0].var.spec
            specs.append(spec.with_layout(spec.layout, mesh_of(tuple([copy.submesh for copy in copies]))))
        return specs

    def submesh(self, fragment: Fragment) -> int:
        return self.settings.submesh(fragment.part.stage)

    def runs(self, fragment: Fragment) -> int:
        return self.settings.microbatches if fragment.part.looped else 1

    def walk(self) -> Iterator[tuple[Fragment, int]]:
        """The fragments as they run, each with its micro-batch, which is 0 outside the loop."""
        looped = {fragment.part[:2]: fragment for fragment in self.fragments if fragment.part.looped}
        once = [(fragment, 0) for fragment in self.fragments if not fragment.part.looped]
        return chain(
            [run for run in once if run[0].part.phase == "prepare"],
            ((looped[stage, phase], microbatch) for stage, phase, microbatch in self.order),
            [run for run in once if run[0].part.phase != "prepare"],
        )
