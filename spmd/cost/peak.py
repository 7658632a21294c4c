"""What the fullest rank holds when its memory peaks. Each fragment and each body is read once."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Compute, Executable, Instruction, Start, Wait, released
from spmd.ir.values import Var
from spmd.mesh.spec import block_bytes

from .memory import Memory
from .sources import KINDS, Kind


class _Change(NamedTuple):
    """A buffer is made or freed, or with `arriving` a collective starts or ends to fill it."""

    var: Var
    copies: int
    arriving: bool = False
    once: bool = False
    """Whether only the first micro-batch does it."""


def memory_by_kind(executable: Executable, memory: Memory, kinds: Mapping[Var, Kind]) -> dict[Kind, int]:
    """Bytes that add up to `memory.peak`. A buffer that a collective is still filling counts as such."""
    held, arriving = Counter[Var](), Counter[Var]()
    for change, runs in _changes_until_peak(executable, memory):
        times = min(runs, 1) if change.once else runs
        (arriving if change.arriving else held)[change.var] += change.copies * times
    found = dict.fromkeys(KINDS, 0)
    for var, copies in held.items():
        if copies:
            size = block_bytes(var.spec)
            found[kinds[var]] += (copies - arriving[var]) * size
            found["buffers"] += arriving[var] * size
    return found


def _changes_until_peak(executable: Executable, memory: Memory) -> Iterator[tuple[_Change, int]]:
    """Those on the fullest sub-mesh, each with how often it has happened."""
    fullest, net = memory.fullest, cache(_net_changes)
    yield from ((_Change(param.var, 1), 1) for param in executable.params if param.submesh == fullest)
    *earlier, current = [fragment for fragment, _ in islice(executable.walk(), memory.moment.run + 1)]
    ended = Counter(earlier)
    for fragment in executable.fragments:
        runs, own = ended[fragment], executable.submesh(fragment) == fullest
        done = memory.moment.done if fragment is current else 0
        """How many of its instructions the unfinished run has yet to be counted for."""
        sent: set[Var] = set()
        for step in fragment.instructions:
            length = len(step.body.steps) if isinstance(step, Invoke) else 1
            times = runs + (done >= length)
            if isinstance(step, Start) and step.receiver is not None:
                sent.add(step.target)
                yield _Change(step.target, 1), times * (step.receiver == fullest)
            elif own and isinstance(step, Invoke):
                yield from ((change, runs) for change in _outside(step, net(step.body, length)))
                if done > 0:
                    begun = _outside(step, net(step.body, min(done, length)))
                    yield from ((change, not (runs and change.once)) for change in begun)
            elif (
                own and not isinstance(step, Invoke) and not (isinstance(step, Wait) and step.target in sent)
            ):
                yield from ((change, times) for change in _changes(step))
            done -= length


def _changes(instruction: Instruction) -> Iterator[_Change]:
    once = isinstance(instruction, Compute) and instruction.collects
    yield from (_Change(var, 1, once=once) for var in instruction.results)
    yield from (_Change(var, -1, once=once) for var in released(instruction, instruction.args))
    if isinstance(instruction, Start | Wait):
        yield _Change(instruction.target, 1 if isinstance(instruction, Start) else -1, arriving=True)


def _net_changes(body: Graph[Instruction], done: int) -> list[_Change]:
    """Of the first so many instructions, without those that undo each other."""
    net = Counter[_Change]()
    for step in body.steps[:done]:
        assert not isinstance(step, Invoke)
        for change in _changes(step):
            net[change._replace(copies=0)] += change.copies
    return [change._replace(copies=copies) for change, copies in net.items() if copies]


def _outside(invoke: Invoke[Instruction], changes: Sequence[_Change]) -> Iterator[_Change]:
    """A body's changes, with its parameters and results as this use names them."""
    body = invoke.body
    outer = dict(zip(body.params + body.results, invoke.args + invoke.results, strict=True))
    for change in changes:
        var = outer.get(change.var, change.var)
        assert isinstance(var, Var)
        yield change._replace(var=var)
