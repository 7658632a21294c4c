"""Starts to gather a layer's weights when the layer before it starts to compute."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Compute, Executable, Instruction, Start
from spmd.ir.values import Arg, Var

from .moves import REACH, Halves, Item, filled, is_collective, leading_to, length, used


def prefetch(executable: Executable) -> Executable:
    finder = _Finder({param.var for param in executable.params})
    fragments = []
    for fragment in executable.fragments:
        steps = list(finder.split(fragment.instructions))
        fragments.append(replace(fragment, instructions=tuple(_hoisted(steps, finder.gathers))))
    return replace(executable, fragments=tuple(fragments))


class _Body(NamedTuple):
    halves: Halves | None
    """The gathers with what leads to them, and the rest."""
    early: list[bool]
    """Which of its results are early."""


class _Finder:
    """A buffer is *early* if it follows from the program's inputs by no more than casts and reshards."""

    def __init__(self, early: set[Var]) -> None:
        self._early = early
        self._body = cache(self._read_body)
        self.gathers: set[Item] = set()
        """The steps that start to move early buffers."""

    def split(self, steps: Sequence[Item]) -> Iterator[Item]:
        for step in steps:
            if not isinstance(step, Invoke):
                self.gathers.update(_follow([step], self._early))
                yield step
                continue
            given = tuple([not isinstance(arg, Var) or arg in self._early for arg in step.args])
            halves, early = self._body(step.body, given)
            self._early.update([var for var, is_early in zip(step.results, early, strict=True) if is_early])
            parts = halves.of(step) if halves else [step]
            self.gathers.update(parts[:-1])
            yield from parts

    def _read_body(self, body: Graph[Instruction], given: tuple[bool, ...]) -> _Body:
        early = {var for var, is_early in zip(body.params, given, strict=True) if is_early}
        first = leading_to(body.steps, set(_follow(body.steps, early)).__contains__)
        parts = [[step for step in body.steps if (step in first) == side] for side in (True, False)]
        halves = Halves(body, *parts) if first and any(map(length, body.steps)) else None
        return _Body(halves, [var in early for var in body.results])


def _follow(steps: Sequence[Item], early: set[Var]) -> Iterator[Item]:
    """Add to the early buffers, and give the collectives among them."""
    for step in steps:
        if _is_light(step) and early.issuperset(used(step)):
            early.update(step.results)
            if is_collective(step):
                yield step


def _is_light(step: Item) -> bool:
    if isinstance(step, Compute):
        return not (length(step) or step.collects or step.node.call.op.priced_as == "lookup")
    return isinstance(step, Start) and step.receiver is None


def _hoisted(steps: Sequence[Item], gathers: set[Item]) -> Iterator[Item]:
    """Step number i of those that have a length is preceded by the steps at place i."""
    heavy: list[Item] = []
    places: dict[Item, int] = {}
    makers: dict[Arg, list[Item]] = defaultdict(list)
    last = latest = 0  # where the gathers before these stood, and where these do
    for step in steps:
        here = places[step] = len(heavy)
        if step in gathers:
            if here != latest:
                last, latest = latest, here
            _move_up(step, max(last, _reached(heavy)), places, makers)
        for var in filled(step):
            makers[var].append(step)
        if length(step):
            heavy.append(step)
    before: dict[int, list[Item]] = defaultdict(list)
    for step in steps:
        if not length(step):
            before[places[step]].append(step)
    for place, step in enumerate(heavy):
        yield from (*before[place], step)
    yield from before[len(heavy)]


def _reached(heavy: Sequence[Item]) -> int:
    """The earliest place that is within reach of the end."""
    place, left = len(heavy), REACH
    while place and left > 0:
        place -= 1
        left -= length(heavy[place])
    return place


def _move_up(gather: Item, place: int, places: dict[Item, int], makers: dict[Arg, list[Item]]) -> None:
    """It takes along what it depends on, and stops after any of that which has a length."""
    moving, unseen = {gather}, [gather]
    while unseen:
        for maker in [maker for var in used(unseen.pop()) for maker in makers[var]]:
            if length(maker):
                place = max(place, places[maker] + 1)
            elif places[maker] > place and maker not in moving:
                moving.add(maker)
                unseen.append(maker)
    for step in moving:
        places[step] = min(places[step], place)
