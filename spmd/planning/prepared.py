"""What all runs of an executable have in common. It is worked out in the first, and kept for the next."""

import zlib
from collections.abc import Hashable
from functools import cache
from math import lcm
from typing import NamedTuple
from weakref import WeakKeyDictionary

from spmd.ir.instructions import Compute, Executable
from spmd.ir.nodes import BatchCut
from spmd.ir.printer import to_text
from spmd.mesh.spec import TensorSpec
from spmd.mesh.steps import Step
from spmd.runtime.backends import active
from spmd.runtime.execution import ShardedCall
from spmd.transport.agreement import describe
from spmd.transport.base import Blocks
from spmd.transport.transport import current


class ReadyOp(NamedTuple):
    """An op whose sizes and attributes are the same in every run."""

    sharded: ShardedCall
    known: list[Blocks | None]
    """For each operand, its blocks if it is a literal."""
    read: list[int]
    """The positions of the buffers whose values it reads."""


class Move(NamedTuple):
    """The steps of a Start, on the sub-meshes where it runs."""

    steps: tuple[Step, ...]
    target: TensorSpec


class Prepared:
    """For one transport and one backend. It does not keep its executable alive."""

    def __init__(self, executable: Executable) -> None:
        self.ops: dict[Hashable, ReadyOp | None] = {}
        self.moves: dict[Hashable, Move] = {}
        self.unrolled = cache(lambda fragment: list(fragment.graph.unrolled()))
        computes = [step for step in executable.graph.counts() if isinstance(step, Compute)]
        self.differentiated = any(op.node.scope.phase == "backward" for op in computes)
        mesh = executable.settings.submeshes[0]
        cuts = (c.strategy.outputs[0].axes[c.node.dim] for c in computes if isinstance(c.node, BatchCut))
        self.segments = lcm(*map(mesh.count, cuts))
        """Into how many stretches the batch dim falls, if all blocks that are cut or stacked are whole."""
        words = describe([to_text(executable), *executable.settings.submeshes]) if current().size > 1 else ""
        self.checksum = zlib.crc32(words.encode(errors="replace"))
        """Of the instructions. The processes compare it once a run, in place of each instruction."""


_kept: WeakKeyDictionary[Executable, dict[Hashable, Prepared]] = WeakKeyDictionary()


def prepared(executable: Executable) -> Prepared:
    kept, transport = _kept.setdefault(executable, {}), current()
    key = transport.size, transport.index, active()
    if key not in kept:
        kept[key] = Prepared(executable)
    return kept[key]
