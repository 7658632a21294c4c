"""Unrolls a plan into the steps that users read, with the tensors that are live at its peak."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from spmd.cost.memory import Memory
from spmd.ir.graph import Invoke, Occurrence
from spmd.ir.instructions import Compute, Executable, Fragment, Instruction, Start, released
from spmd.ir.nodes import Node, Output
from spmd.ir.program import Program
from spmd.ir.repeats import find_repeats
from spmd.ir.values import Arg
from spmd.mesh.spec import TensorSpec, block_bytes
from spmd.tensor.scopes import Scope

from .steps import PlanStep, Works, scope_json

MIN_FOLD = 6
"""A repeat is worth listing once if that hides this many steps."""


class Held(NamedTuple):
    """A buffer, and the node that made the value in it."""

    spec: TensorSpec
    node: Node
    scope: Scope
    copies: int = 1
    """How many micro-batches have one."""

    @property
    def bytes(self) -> int:
        return self.copies * block_bytes(self.spec)

    def to_json(self) -> dict[str, object]:
        return {
            **tensor_json(self.spec, self.node),
            "bytes": self.bytes,
            "copies": self.copies,
            **scope_json(self.scope),
        }


def tensor_json(spec: TensorSpec, node: Node) -> dict[str, object]:
    return {"name": node.label, "spec": str(spec), "pinned": node.pinned is not None}


class Listing:
    """Each fragment stands once, however often it runs."""

    def __init__(self, program: Program, executable: Executable, works: Works, memory: Memory) -> None:
        self._executable, self._memory = executable, memory
        self._work = works.of
        self.steps: list[PlanStep] = []
        self._held: dict[Arg, Held] = {}
        self._copies = Counter[Arg]()
        """How many of each buffer the fullest sub-mesh has at its peak."""
        for number, submesh, var in executable.params:
            self._held[var] = Held(var.spec, program.sources[number], program.sources[number].scope)
            self._copies[var] += submesh == memory.fullest
        walk = [fragment for fragment, _ in executable.walk()]
        ended = Counter(walk[: memory.moment.run])
        for fragment in executable.fragments:
            self._list(fragment, ended[fragment], memory.moment.done * (fragment is walk[memory.moment.run]))
        live = [self._held[var]._replace(copies=copies) for var, copies in self._copies.items() if copies]
        self.live_at_peak = sorted(live, key=lambda held: -held.bytes)
        """The largest first."""

    def _list(self, fragment: Fragment, ended: int, done: int) -> None:
        """At the peak, so many of its runs have ended, and another has done so many instructions."""
        profile, held = self._memory.profile(fragment), self._held
        submesh, times = self._executable.submesh(fragment), self._executable.runs(fragment)
        for index, occurrence in enumerate(fragment.graph.unrolled()):
            instruction, (before, after) = occurrence.step, profile[index : index + 2]
            self._count_copies(occurrence, submesh, ended + (index < done))
            if not isinstance(instruction, Compute | Start):
                continue
            scope = occurrence.overrides.scope(instruction.node)
            if isinstance(instruction, Compute):
                held |= {var: Held(var.spec, instruction.node, scope) for var in occurrence.results}
            else:
                source, (target,) = held[occurrence.args[0]], occurrence.results
                held[target] = source._replace(spec=target.spec)
                if isinstance(instruction.node, Output):  # it has no line of its own
                    scope = source.scope
            for work in self._work(instruction):
                memory = after if work.outputs else before
                self.steps.append(PlanStep(work.repeated(times), scope, memory, fragment.part, times))

    def _count_copies(self, occurrence: Occurrence[Instruction], submesh: int, runs: int) -> None:
        instruction, fullest = occurrence.step, self._memory.fullest
        if isinstance(instruction, Compute) and instruction.collects:
            runs = min(runs, 1)
        for var in released(instruction, occurrence.args):
            self._copies[var] -= runs * (submesh == fullest)
        if isinstance(instruction, Start) and instruction.receiver is not None:
            submesh = instruction.receiver
        for var in occurrence.results:
            self._copies[var] += runs * (submesh == fullest)

    def lengths(self) -> Iterator[int]:
        """The steps in pieces: all those of an Invoke, or else one."""
        for step in self._executable.graph.steps:
            if isinstance(step, Invoke):
                yield sum(len(self._work(instruction)) for instruction in step.body.counts())
            else:
                yield from [1] * len(self._work(step))


def repeats_json(steps: Sequence[Mapping[str, Any]], lengths: Iterable[int]) -> list[dict[str, int]]:
    """Where equal pieces of these lengths follow one another among the steps of a plan's JSON."""
    alike = ("kind", "line", "gradient", "stage", "phase")
    keys = [(*step["inputs"], *step["outputs"], *(step.get(key) for key in alike)) for step in steps]
    starts = list(accumulate(filter(None, lengths), initial=0))
    repeats = []
    for repeat in find_repeats(tuple(keys[start:stop]) for start, stop in pairwise(starts)):
        period = starts[repeat.start + repeat.period] - starts[repeat.start]
        if (repeat.times - 1) * period >= MIN_FOLD:
            repeats.append({"start": starts[repeat.start], "period": period, "times": repeat.times})
    return repeats
