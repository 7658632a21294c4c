"""What all runs of an executable have in common. It is worked out in the first, and kept for the next."""

import zlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from math import lcm
from typing import NamedTuple
from weakref import WeakKeyDictionary

from spmd.ir.instructions import Compute, Executable, Start
from spmd.ir.nodes import BatchCut
from spmd.ir.printer import to_text
from spmd.ir.values import Arg, Literal, Var
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.resharding import plan_reshard
from spmd.mesh.spec import TensorSpec
from spmd.mesh.steps import Step
from spmd.rules.calls import Call
from spmd.runtime.backends import active
from spmd.runtime.dist_tensor import distribute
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

    @classmethod
    def of(cls, instruction: Compute, args: Sequence[Arg], call: Call, mesh: ProcessMesh) -> "ReadyOp | None":
        """None if an operand does not lie as the strategy needs it."""
        ready = cls(ShardedCall(call, mesh, instruction.strategy), [None] * len(call.inputs), [])
        for index, (arg, layout) in enumerate(zip(args, instruction.strategy.inputs, strict=False)):
            if arg is None or layout is None or index in call.signature.shape_only:
                continue
            if isinstance(arg, Literal):
                ready.known[index] = distribute(arg.array, arg.spec.with_layout(layout, mesh)).blocks
            elif isinstance(arg, Var) and arg.spec.layout == layout:
                ready.read.append(index)
            else:
                return None
        return ready


class Move(NamedTuple):
    """The steps of a Start, on the sub-meshes where it runs."""

    steps: tuple[Step, ...]
    target: TensorSpec

    @classmethod
    def of(cls, start: Start, source: TensorSpec, mesh: ProcessMesh) -> "Move":
        """`mesh` is the target's."""
        target, step = on_mesh(mesh, start.target.spec), start.step
        if start.receiver is not None or None in target.shape:  # the best way there depends on the size
            target = target.with_shape(source.shape)
            return cls(tuple(plan_reshard(source, target).steps), target)
        return cls((replace(step, src=on_mesh(mesh, step.src), dst=on_mesh(mesh, step.dst)),), target)


def on_mesh(mesh: ProcessMesh, spec: TensorSpec) -> TensorSpec:
    return spec.with_layout(spec.layout, mesh)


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
