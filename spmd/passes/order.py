"""The passes, in the order in which a program goes through them."""

from collections.abc import Callable, Collection

from spmd.cost.pricing import Prices
from spmd.cost.software import Overlap
from spmd.ir.instructions import Executable
from spmd.ir.program import Program
from spmd.sharding.distinct import DistinctGraph
from spmd.sharding.problem import Decision

from .dead_code import drop_dead_code
from .donation import reuse_donated, stack_in_place
from .freeing import insert_frees
from .lowering import lower
from .microbatches import split_microbatches
from .outlining import outline
from .overlap.deferring import defer_waits
from .overlap.prefetching import prefetch
from .partitioning import partition
from .recomputation import recompute
from .rewrites.batching import batch_equal_chains
from .rewrites.bundling import bundle_reductions
from .rewrites.fused_products import split_fused_products
from .rewrites.merging import merge_equal_ops
from .rewrites.portions import slice_portions
from .rewrites.shifts import pad_borders
from .rewrites.tiling import unstack_layers
from .rewrites.unflattening import unflatten_rows
from .scheduling import schedule_tasks
from .staging import assign_stages

REWRITES: list[Callable[[Program], Program]] = [
    merge_equal_ops,
    slice_portions,
    pad_borders,
    unflatten_rows,
    unstack_layers,
    split_fused_products,
    batch_equal_chains,
    bundle_reductions,
]
"""Each returns its very argument if it finds nothing to do. What it does is kept only where that pays."""
PARTING_PASSES: list[Callable[[Program], Program]] = [
    assign_stages,
    recompute,
    drop_dead_code,
    split_microbatches,
    partition,
]
GRAPH_PASSES = [*PARTING_PASSES, outline]
INSTRUCTION_PASSES: list[Callable[[Executable], Executable]] = [
    insert_frees,
    reuse_donated,
    stack_in_place,
    schedule_tasks,
]


def run_graph_passes(program: Program) -> Program:
    """What comes before layouts are chosen."""
    for rewrite in GRAPH_PASSES:
        program = rewrite(program)
    return program


def to_instructions(graph: DistinctGraph, prices: Prices, decision: Decision) -> Executable:
    """What comes after."""
    overlap = prices.software.overlap if decision.overlaps else ()
    return run_instruction_passes(lower(graph, prices, decision), overlap)


def run_instruction_passes(executable: Executable, overlap: Collection[Overlap]) -> Executable:
    if overlap:
        executable = defer_waits(executable, overlap)
    if "gathers" in overlap:
        executable = prefetch(executable)
    for rewrite in INSTRUCTION_PASSES:
        executable = rewrite(executable)
    return executable
