"""The memory of a plan over time. An unknown dim counts at its nominal size."""

from collections import Counter
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Compute, Executable, Fragment, Instruction, Start, Wait, released
from spmd.mesh.spec import block_bytes


class Moment(NamedTuple):
    """When the run with this index in the walk has done so many of its instructions."""

    run: int
    done: int


class _Run(NamedTuple):
    """What one run of a fragment does to memory."""

    submesh: int
    levels: list[int]
    """On its own sub-mesh, relative to the start: at the start, and then after each instruction."""
    highest: int
    sent: list[tuple[int, int]]
    """Each other sub-mesh on which it leaves something, with the bytes."""


class Memory:
    """Bytes on the first rank of each sub-mesh, whose blocks are the largest. Each fragment is read once."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._changes, self._run = cache(self._find_changes), cache(self._find_run)
        levels = [0] * len(executable.settings.submeshes)
        for param in executable.params:
            levels[param.submesh] += block_bytes(param.var.spec)
        self.peaks = list(levels)
        """Of each sub-mesh."""
        self._moments = [Moment(0, 0)] * len(levels)
        self._fullest_runs: dict[Fragment, tuple[int, _Run]] = {}
        highs: dict[Fragment, int] = {}
        for index, (fragment, _) in enumerate(executable.walk()):
            high = highs.get(fragment)
            submesh, own, highest, sends = run = self._run(fragment, high is None)
            base = levels[submesh]
            if high is None or base + highest > high:
                highs[fragment], self._fullest_runs[fragment] = base + highest, (base, run)
                if base + highest > self.peaks[submesh]:
                    self._raise(submesh, base + highest, Moment(index, own.index(highest)))
            levels[submesh] = base + own[-1]
            for receiver, sent in sends:
                levels[receiver] += sent
                if levels[receiver] > self.peaks[receiver]:
                    self._raise(receiver, levels[receiver], Moment(index, len(own) - 1))
        self.peak = max(self.peaks)
        self.fullest = self.peaks.index(self.peak)
        self.moment = self._moments[self.fullest]
        """When the fullest sub-mesh has its peak."""

    def profile(self, fragment: Fragment) -> list[int]:
        """In its fullest run, the bytes at the start, and then after each instruction."""
        base, run = self._fullest_runs[fragment]
        return [base + level for level in run.levels]

    def _raise(self, submesh: int, peak: int, moment: Moment) -> None:
        self.peaks[submesh], self._moments[submesh] = peak, moment

    def _find_run(self, fragment: Fragment, first: bool) -> _Run:
        submesh, sent = self._executable.submesh(fragment), Counter[int]()
        changes = []
        for step in fragment.instructions:
            if isinstance(step, Start) and step.receiver not in (None, submesh):
                sent[step.receiver or 0] += block_bytes(step.target.spec)
                changes.append(0)
            else:
                changes += (
                    self._changes(step.body, first) if isinstance(step, Invoke) else [_change(step, first)]
                )
        levels = list(accumulate(changes, initial=0))
        return _Run(submesh, levels, max(levels), list(sent.items()))

    def _find_changes(self, body: Graph[Instruction], first: bool) -> list[int]:
        return [_change(step, first) for step in body.steps if not isinstance(step, Invoke)]


def _change(instruction: Instruction, first: bool) -> int:
    if isinstance(instruction, Wait) or (
        not first and isinstance(instruction, Compute) and instruction.collects
    ):
        return 0
    made = sum([block_bytes(var.spec) for var in instruction.results])
    return made - sum([block_bytes(var.spec) for var in released(instruction, instruction.args)])
