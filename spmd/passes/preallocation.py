"""Gives each accumulator its memory before the loop, as frameworks do that keep a buffer of gradients."""

from dataclasses import replace

import numpy as np

from spmd.ir.instructions import Compute, Executable, Fragment, Instruction
from spmd.ir.nodes import Accumulate, Apply
from spmd.ir.values import Literal, Var
from spmd.rules.calls import bind
from spmd.rules.registry import built_in


def preallocate(executable: Executable) -> Executable:
    """The accumulator takes over a buffer of zeros. It comes right after lowering, and needs no Invoke."""
    zeroing: list[list[Instruction]] = [[] for _ in executable.settings.submeshes]

    def with_buffer(step: Instruction, submesh: int) -> Instruction:
        if not (isinstance(step, Compute) and isinstance(step.node, Accumulate) and step.node.kind == "sum"):
            return step
        zeroing[submesh].append(zeros := _zeros_for(step))
        return replace(step, args=(*step.args, *zeros.results), overwrites=1)

    rewritten = [
        Fragment(f.part, tuple([with_buffer(step, executable.submesh(f)) for step in f.graph.counts()]))
        for f in executable.fragments
    ]
    fragments = [
        Fragment(f.part, (*f.instructions, *zeroing[f.part.stage])) if f.part.phase == "prepare" else f
        for f in rewritten
    ]
    return replace(executable, fragments=tuple(fragments))


def _zeros_for(accumulation: Compute) -> Compute:
    (total,), (buffer,) = accumulation.node.results, accumulation.results
    like = Literal(total.spec, np.zeros((), total.spec.dtype))
    node = Apply(
        bind(built_in("full_like"), [like.spec], {}), (like,), (Var(like.spec),), accumulation.node.scope
    )
    strategy = accumulation.strategy._replace(inputs=(buffer.spec.layout.with_partial(()),))
    return Compute(node, strategy, (like,), (Var(buffer.spec),))
