"""What moving instructions needs: how far apart they are, what they depend on, and bodies cut in two."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Compute, Instruction, Start, Wait
from spmd.ir.values import Arg, ShapeOf, Var, var_of

Item: TypeAlias = Instruction | Invoke[Instruction]
"""A step of a fragment or of a body."""

REACH = 2
"""A collective runs beside so many matmuls, or beside one layer. Its buffers are held for as long."""


def length(step: Item) -> int:
    """How much of the `REACH` it takes."""
    if isinstance(step, Invoke):
        return REACH * _multiplies(step.body)
    return isinstance(step, Compute) and step.node.call.signature.flops > 0


def is_collective(step: Item) -> bool:
    """Whether it starts one. A send is none, and nor is a slice."""
    return isinstance(step, Start) and step.receiver is None and step.step.cost > 0


def used(step: Item) -> list[Var]:
    """For their data or their shapes."""
    return [var for var in map(var_of, step.args) if var]


def filled(step: Item) -> Sequence[Arg]:
    """The buffers that nothing may read before it: its results, and those that it waits for."""
    if isinstance(step, Invoke):
        return [*step.results, *[step.args[position] for position in _awaited(step.body)]]
    return (step.target,) if isinstance(step, Wait) else step.results


def leading_to(
    steps: Sequence[Item], is_goal: Callable[[Item], bool], needed: Iterable[Arg] = ()
) -> set[Item]:
    """The goals, and all that they or the `needed` buffers depend on."""
    wanted, found = set(needed), set[Item]()
    for step in reversed(steps):
        if is_goal(step) or not wanted.isdisjoint(filled(step)):
            found.add(step)
            wanted.update(used(step))
    return found


class Halves:
    """A body as two that run one after the other. The first may start what the second waits for."""

    def __init__(self, body: Graph[Instruction], first: Sequence[Item], second: Sequence[Item]) -> None:
        self._whole = body
        later = {var for step in second for var in used(step)}
        made = [var for step in first for var in step.results]
        self._passed = [var for var in made if var in later and var not in body.results]
        self._halves = [
            _Half(first, body.params, {*body.results, *self._passed}),
            _Half(second, [*body.params, *made], body.results),
        ]

    def of(self, invoke: Invoke[Instruction]) -> list[Invoke[Instruction]]:
        outer: dict[Var, Arg] = dict(zip(self._whole.params, invoke.args, strict=True))
        results = dict(zip(self._whole.results, invoke.results, strict=True))
        results |= {var: Var(var.spec) for var in self._passed}
        outer |= results
        return [
            Invoke(
                half.body,
                half.args(outer),
                tuple([results[var] for var in half.body.results]),
                invoke.overrides,
            )
            for half in self._halves
            if half.body.steps
        ]


class _Half:
    def __init__(self, steps: Sequence[Item], at_hand: Iterable[Var], returned: Collection[Var]) -> None:
        self._read = {arg for step in steps for arg in step.args}
        params = [var for var in at_hand if var in self._read or ShapeOf(var) in self._read]
        results = [var for step in steps for var in step.results if var in returned]
        self.body = Graph[Instruction](tuple(params), tuple(steps), tuple(results))

    def args(self, outer: dict[Var, Arg]) -> tuple[Arg, ...]:
        args = [outer[var] for var in self.body.params]
        pairs = zip(self.body.params, args, strict=True)
        return tuple(
            [ShapeOf(arg) if var not in self._read and isinstance(arg, Var) else arg for var, arg in pairs]
        )


@lru_cache(maxsize=256)
def _multiplies(body: Graph[Instruction]) -> bool:
    return any(map(length, body.steps))


@lru_cache(maxsize=256)
def _awaited(body: Graph[Instruction]) -> list[int]:
    """The positions of the parameters that arrive in it."""
    targets = {step.target for step in body.steps if isinstance(step, Wait)}
    return [position for position, var in enumerate(body.params) if var in targets]
