"""The reshards that a decision calls for: from which layout each is made, by which steps, and why."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from spmd.cost.pricing import Prices
from spmd.ir.instructions import Reshard
from spmd.ir.nodes import Apply, Input, Output, Pin
from spmd.mesh.layout import Layout
from spmd.mesh.resharding import plan_reshard
from spmd.mesh.spec import TensorSpec
from spmd.mesh.steps import Step
from spmd.rules.reasons import reason

from .distinct import DistinctGraph, Port, ValueClass
from .problem import Decision


class _Tree(NamedTuple):
    seconds: float
    parents: dict[Layout, Layout]
    """For each layout, the one to make it from."""


class Reshards:
    """A value's layouts form a tree, with the one that it is made in at the root."""

    def __init__(self, graph: DistinctGraph, prices: Prices, decision: Decision) -> None:
        self._graph, self._prices, self._decision = graph, prices, decision
        self._stored = dict(zip(graph.classes, decision.stored_layouts, strict=True))
        self._parents, self._tree = cache(self._find_parents), cache(self._cheapest_tree)
        self.into = cache(self._into)
        """The reshard that makes one layout of a class of values, which are regathered or not."""
        self.at_once = cache(self._at_once)

    def _at_once(self, values: ValueClass, regathered: bool) -> Layout | None:
        """A layout in which to hold the values from the start, as a gradient is once it is reduced."""
        made, stored = self._made(values), self._stored[values]
        if not isinstance(maker := self._graph.nodes[values.producer.node], Apply):
            return None
        if regathered and stored:
            first = stored
        elif made.partial and values.readers and made not in map(self._needed, values.readers):
            first, *others = [dst for dst, src in self._tree(values).items() if src == made]
            if others:
                return None
        else:
            return None
        before, after = (self._prices.block(values.spec, layout) for layout in (made, first))
        # A gradient's all-reduce saves no memory by starting at once, but then has compute to run beside.
        early = made.partial and maker.scope.phase == "backward" and self._prices.software.overlap
        return first if after < before or (early and after == before) else None

    def _into(self, values: ValueClass, regathered: bool, layout: Layout) -> Reshard:
        placed = self._prices.placed
        src, dst = placed(values.spec, self._parents(values, regathered)[layout]), placed(values.spec, layout)
        steps = plan_reshard(src, dst).steps or [Step("slice", src, dst, (), 0)]
        readers = [port for port in values.readers if self._needed(port) == layout]
        if not readers:
            return Reshard(src, dst, tuple(steps), "several ops cut what they need from this one copy", False)
        port = max(readers, key=self._is_pinned)
        why, others = self._why(port, src), sum(values.readers[reader] for reader in readers) - 1
        if others and not regathered:
            why += f" (shared with {others} more use{'s' * (others > 1)})"
        return Reshard(src, dst, tuple(steps), why, self._is_pinned(port))

    def _made(self, values: ValueClass) -> Layout:
        return self._decision.strategies[values.producer.node].outputs[values.producer.position]

    def _needed(self, port: Port) -> Layout:
        layout = self._decision.strategies[port.node].inputs[port.position]
        assert layout is not None
        return layout

    def _is_pinned(self, port: Port) -> bool:
        return self._graph.nodes[port.node].pinned is not None

    def _find_parents(self, values: ValueClass, regathered: bool) -> dict[Layout, Layout]:
        if regathered and (held := self.at_once(values, regathered)):
            return dict.fromkeys(map(self._needed, values.readers), held) | {held: self._made(values)}
        return self._tree(values)

    def _cheapest_tree(self, values: ValueClass) -> dict[Layout, Layout]:
        made, stored = self._made(values), self._stored[values]
        wanted = [layout for layout in dict.fromkeys(map(self._needed, values.readers)) if layout != made]
        firsts = [*wanted, stored] if stored and stored != made else wanted
        trees = [self._grow(values.spec, made, first, wanted) for first in firsts]
        return min(trees, key=lambda tree: tree.seconds).parents

    def _grow(self, spec: TensorSpec, made: Layout, first: Layout, wanted: Sequence[Layout]) -> _Tree:
        """Make `first`, and then always the wanted layout that is cheapest to reach from one at hand."""
        price = self._prices.rough.reshard
        seconds, parents = price(spec, made, first), {first: made}
        while pairs := [(src, dst) for dst in wanted if dst not in parents for src in (made, *parents)]:
            src, dst = min(pairs, key=lambda pair: price(spec, *pair))
            parents[dst] = src
            seconds += price(spec, src, dst)
        return _Tree(seconds, parents)

    def _why(self, port: Port, given: TensorSpec) -> str:
        node = self._graph.nodes[port.node]
        if isinstance(node, Apply):
            op = node.call.op
            cause = reason(node.call, self._decision.strategies[port.node], port.position, given)
            return f"{op.name} reads it as {op.input_name(port.position)}: {cause}"
        if isinstance(node, Pin):
            return "spmd.reshard asks for this layout"
        if isinstance(node, Input):
            return "the result takes the place of a donated argument, which has this layout"
        if not isinstance(node, Output):
            return f"{node.label} reads it in this layout"
        if node.pinned:
            return "the result is pinned to this layout"
        return (
            "a result may not stay partial" if given.layout.partial else "the result is left in this layout"
        )
