"""Waits for a collective only when a matmul needs its result, or when the next layer is done."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import inf

from spmd.cost.software import Overlap
from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Executable, Instruction, Start, Wait
from spmd.ir.values import Arg

from .moves import REACH, Halves, Item, filled, is_collective, leading_to, length, used


def defer_waits(executable: Executable, overlap: Collection[Overlap]) -> Executable:
    """A collective counts among the reductions of gradients if no matmul and no send depends on it."""
    halves = cache(partial(_cut_body, overlap))
    fragments = []
    for fragment in executable.fragments:
        steps: list[Item] = []
        ends: set[Item] = set()
        for step, needed in _with_needed_results(fragment.instructions):
            parts: Sequence[Item] = [step]
            if isinstance(step, Invoke) and (cut := halves(step.body, needed)):
                parts = cut.of(step)
            steps += parts
            ends.update(parts[1:])
        waits, pressing = _last_waits(steps), leading_to(steps, _is_pressing)
        allowed = {wait for wait in waits if ("activations" if wait in pressing else "reductions") in overlap}
        queue = _Queue(dict.fromkeys((allowed | ends) & _passable(steps), REACH))
        fragments.append(replace(fragment, instructions=(*queue.reorder(steps), *queue.rest())))
    return replace(executable, fragments=tuple(fragments))


def _passable(steps: Sequence[Item]) -> set[Item]:
    """The steps that the next matmul can overtake."""
    found: set[Item] = set()
    wanted: set[Arg] | None = None
    for step in reversed(steps):
        if length(step):
            wanted = set(step.args)
        elif wanted is not None and wanted.isdisjoint(filled(step)):
            found.add(step)
        elif wanted is not None:
            wanted.update(step.args)
    return found


def _is_pressing(step: Item) -> bool:
    return bool(length(step)) or (isinstance(step, Start) and step.receiver is not None)


def _with_needed_results(steps: Sequence[Item]) -> list[tuple[Item, tuple[bool, ...]]]:
    """For each result of each step, whether a matmul or a send depends on it."""
    wanted, found = set[Arg](), []
    for step in reversed(steps):
        found.append((step, tuple([var in wanted for var in step.results])))
        if _is_pressing(step) or not wanted.isdisjoint(filled(step)):
            wanted.update(step.args)
    return found[::-1]


def _last_waits(steps: Sequence[Item]) -> set[Item]:
    """Those of collectives that start among the steps, and after which their reshard is done."""
    targets = {s.target for s in steps if isinstance(s, Start) and is_collective(s) and _is_last(s)}
    return {step for step in steps if isinstance(step, Wait) and step.target in targets}


def _is_last(start: Start) -> bool:
    return start.step is [step for step in start.reshard.steps if step.cost][-1]


def _cut_body(
    overlap: Collection[Overlap], body: Graph[Instruction], needed: tuple[bool, ...]
) -> Halves | None:
    """The second half ends the collectives that can go on beside the next layer."""
    waits = _last_waits(body.steps)
    if not waits or not any(map(length, body.steps)):
        return None
    results = [var for var, is_needed in zip(body.results, needed, strict=True) if is_needed]
    pressing = leading_to(body.steps, _is_pressing, results)
    delays: dict[Item, float] = dict.fromkeys(waits - pressing if "reductions" in overlap else (), inf)
    if "activations" in overlap:
        delays |= dict.fromkeys(waits & pressing & _passable(body.steps), REACH)
    if not delays:
        return None
    queue = _Queue(delays)
    first = [*queue.reorder(body.steps), *queue.rest(pressing)]
    return Halves(body, first, list(queue.rest()))


class _Queue:
    """Holds steps back, and with them whatever depends on them."""

    def __init__(self, delays: Mapping[Item, float]) -> None:
        self._delays = delays
        self._held: dict[Item, float] = {}
        """When each is due, in the lengths of the steps that have passed."""
        self._missing: dict[Arg, Item] = {}

    def reorder(self, steps: Sequence[Item]) -> Iterator[Item]:
        now = 0
        for step in steps:
            awaited = [self._missing[var] for var in used(step) if var in self._missing] if self._held else []
            if _is_pressing(step):
                if awaited:
                    yield from self.rest(leading_to(list(self._held), set(awaited).__contains__))
                yield step
                now += length(step)
                yield from self.rest([held for held, due in self._held.items() if due <= now])
            elif awaited or step in self._delays:
                self._held[step] = max(
                    [now + self._delays.get(step, 0), *map(self._held.__getitem__, awaited)]
                )
                self._missing |= dict.fromkeys(filled(step), step)
            else:
                yield step

    def rest(self, among: Collection[Item] | None = None) -> Iterator[Item]:
        """Lets go of these steps, or of all."""
        chosen = self._held if among is None else set(among)
        for step in [step for step in self._held if step in chosen]:
            del self._held[step]
            for var in filled(step):
                if self._missing.get(var) is step:
                    del self._missing[var]
            yield step
