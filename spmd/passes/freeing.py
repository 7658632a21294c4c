"""Frees each buffer after its last use. The outputs stay, and the sources that are not donated."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

from spmd.cost.liveness import lifetimes
from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Executable, Free, Instruction, released
from spmd.ir.values import Arg, Var

_Step: TypeAlias = Instruction | Invoke[Instruction]


def insert_frees(executable: Executable) -> Executable:
    """What all micro-batches read is freed when the update starts."""
    graph, fragments, freer = executable.graph, executable.fragments, _Freer()
    owners = [fragment for fragment in fragments for _ in fragment.instructions]
    kept = ({*graph.params, *graph.results} - executable.donated) | set(_taken_over(graph))
    homes = {param.var: param.submesh for param in executable.params}
    dying: dict[int, list[Var]] = defaultdict(list)
    after_loop: dict[int, list[Var]] = defaultdict(list)
    for var, lifetime in lifetimes(graph.params, graph.steps).items():
        if var in kept:
            continue
        made_once = lifetime.born < 0 or not owners[lifetime.born].part.looped
        if lifetime.last < 0:
            after_loop[homes[var]].append(var)
        elif made_once and executable.runs(owners[lifetime.last]) > 1:
            after_loop[executable.submesh(owners[lifetime.last])].append(var)
        else:
            dying[lifetime.last].append(var)
    rewritten, start = [], 0
    for fragment in fragments:
        steps = list(freer.with_frees(fragment.instructions, dying, start))
        if fragment.part.phase in ("update", "step") and (done := after_loop.pop(fragment.part.stage, None)):
            steps.insert(0, Free(tuple(done)))
        rewritten.append(replace(fragment, instructions=tuple(steps)))
        start += len(fragment.instructions)
    return replace(executable, fragments=tuple(rewritten))


def _taken_over(graph: Graph[Instruction]) -> Iterator[Arg]:
    """The buffers that an instruction already gives to its result."""
    positions: dict[Graph[Instruction], list[int]] = {}
    for step in graph.steps:
        if isinstance(step, Invoke):
            if step.body not in positions:
                inside = set(_taken_over(step.body))
                positions[step.body] = [at for at, param in enumerate(step.body.params) if param in inside]
            yield from map(step.args.__getitem__, positions[step.body])
        else:
            yield from released(step, step.args)


class _Freer:
    """A body frees those of its arguments that nothing needs after it, so it may get several versions."""

    def __init__(self) -> None:
        self._version = cache(self._freeing_body)

    def with_frees(
        self, steps: Sequence[_Step], dying: Mapping[int, list[Var]], start: int
    ) -> Iterator[_Step]:
        """`dying` has the buffers that each step is the last to use. The first step is number `start`."""
        for index, step in enumerate(steps, start):
            if isinstance(step, Invoke):
                body, dead = step.body, set(dying.get(index, ()))
                pairs = zip(step.args + step.results, body.params + body.results, strict=True)
                outliving = frozenset([inner for outer, inner in pairs if outer not in dead])
                yield Invoke(self._version(body, outliving), step.args, step.results, step.overrides)
            else:
                yield step
                if index in dying:
                    yield Free(tuple(dying[index]))

    def _freeing_body(self, body: Graph[Instruction], kept: Collection[Var]) -> Graph[Instruction]:
        dying: dict[int, list[Var]] = defaultdict(list)
        for var, lifetime in lifetimes(body.params, body.steps).items():
            if var not in kept:
                dying[lifetime.last].append(var)
        return replace(body, steps=tuple(self.with_frees(body.steps, dying, 0)))
