"""Lets the backward pass of a checkpoint read fresh copies of its values, so that these need not be kept."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from spmd.ir.nodes import Apply, Operation, rewired
from spmd.ir.program import Checkpoint, Program
from spmd.ir.values import Arg, Var
from spmd.tensor.scopes import Phase


class _Region(NamedTuple):
    """A checkpoint is recomputed stage by stage, so that nothing is sent twice."""

    checkpoint: Checkpoint
    stage: int


def recompute(program: Program) -> Program:
    """Inner checkpoints come first: their copies belong to the backward pass of the outer ones."""
    for depth in sorted({checkpoint.depth for checkpoint in program.checkpoints}, reverse=True):
        level = [checkpoint for checkpoint in program.checkpoints if checkpoint.depth == depth]
        steps = _with_copies(program.operations, dict(_regions(program, level)))
        program = replace(program, steps=tuple(steps))
    return program


def _regions(program: Program, checkpoints: Iterable[Checkpoint]) -> Iterator[tuple[int, _Region]]:
    """The region of each origin. An op that has no stage goes with the next that has one."""
    for checkpoint in checkpoints:
        stages = [program.stages[origin] for origin in checkpoint.span if origin in program.stages]
        region = _Region(checkpoint, stages[-1] if stages else 0)
        for origin in reversed(checkpoint.span):
            if program.stages.get(origin, region.stage) != region.stage:
                region = _Region(checkpoint, program.stages[origin])
            yield origin, region


def _with_copies(steps: Sequence[Operation], regions: dict[int, _Region]) -> Iterator[Operation]:
    """A region's copies all come just before the first step that reads one."""
    members: dict[_Region, list[Operation]] = defaultdict(list)
    dropped: dict[Arg, _Region] = {}
    wanted: set[Arg] = set()
    readers: dict[Operation, _Region] = {}
    for step in steps:
        if (region := regions.get(step.origin)) is None:
            continue
        if step.scope.phase != "forward":
            if read := [arg for arg in step.args if dropped.get(arg) == region]:
                wanted.update(read)
                readers[step] = region
        elif not _is_kept(step, region.checkpoint):
            members[region].append(step)
            dropped.update(dict.fromkeys(step.results, region))
    copies: dict[_Region, dict[Var, Var]] = {}
    for step in steps:
        if region := readers.get(step):
            if region not in copies:
                copies[region] = {}
                yield from _copied(members[region], wanted, copies[region], region.checkpoint.phase)
            step = rewired(step, copies[region])
        yield step


def _is_kept(step: Operation, checkpoint: Checkpoint) -> bool:
    return step.origin in checkpoint.kept or (isinstance(step, Apply) and checkpoint.keeps(step.call))


def _copied(
    members: Sequence[Operation], wanted: set[Arg], copies: dict[Var, Var], phase: Phase
) -> Iterator[Operation]:
    """Copies of the members that lead to a wanted value. `copies` gets their results."""
    needed, read = [], set[Arg]()
    for step in reversed(members):
        if any(var in wanted or var in read for var in step.results):
            needed.append(step)
            read.update(step.args)
    for step in reversed(needed):
        copies.update({var: Var(var.spec) for var in step.results})
        yield rewired(step, copies, scope=step.scope._replace(phase=phase))
