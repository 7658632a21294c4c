"""Plans a deep model in the time that a short one takes, if it pins its own layouts and marks its blocks."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from spmd.cost.hardware import Hardware
from spmd.cost.pricing import Prices
from spmd.cost.software import Overlap
from spmd.ir.instructions import Executable
from spmd.ir.program import Program
from spmd.ir.settings import Settings
from spmd.passes import order
from spmd.passes.lowering import lower
from spmd.passes.preallocation import preallocate
from spmd.passes.repetition import repeat_blocks
from spmd.sharding.distinct import DistinctGraph
from spmd.sharding.following import follow_layouts


def plan_blocks(
    short: Program,
    stages: Sequence[Sequence[int]],
    settings: Settings,
    preallocated: bool,
    overlap: Collection[Overlap],
) -> Executable:
    """The executable of the model whose `stages` have these blocks of the program `short`.

    That has each distinct block once, and a pipeline with a sub-mesh for each. It goes through the usual
    passes, and its blocks are repeated between lowering and the instruction passes. `settings` are the deep
    model's, but for the numbers of its inputs and outputs. Accumulators may be `preallocated`.
    """
    assert short.settings.mesh
    program = replace(short, stages=short.blocks)
    for rewrite in order.PARTING_PASSES:
        program = rewrite(program)
    graph, prices = DistinctGraph(program), Prices(short.settings.mesh, Hardware(), short.settings.along)
    lowered = lower(graph, prices, follow_layouts(graph, prices.mesh))
    lowered = preallocate(lowered) if preallocated else lowered
    return order.run_instruction_passes(repeat_blocks(program, lowered, stages, settings), overlap)
