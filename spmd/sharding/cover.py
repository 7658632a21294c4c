"""About how much of a value's collectives compute will hide, before any layout is chosen."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from spmd.cost.pricing import Prices

from .distinct import DistinctGraph, ValueClass

DEPTH = 4
"""How many casts, transposes and the like may lie between a weight or a gradient and its matmul."""


class Cover:
    """A weight's gather hides behind about as much compute as it feeds, and so does its gradient's reduction.

    They run beside the neighbouring layer, which is taken to be like their own. A pinned weight or
    gradient gets no cover, so that no plan undoes a user's cut just because it could hide the traffic.
    """

    def __init__(self, graph: DistinctGraph, prices: Prices) -> None:
        self._graph, self._overlap = graph, prices.software.overlap
        self._seconds = [
            node.call.signature.flops / prices.kernels.rate(node.call.flops_dtype) / prices.mesh.size
            if node.call.signature.flops
            else 0.0
            for node in graph.nodes
        ]
        self._made: dict[int, list[ValueClass]] = defaultdict(list)
        self._read: dict[int, list[ValueClass]] = defaultdict(list)
        for values in graph.classes:
            self._made[values.producer.node].append(values)
            for port in values.readers:
                self._read[port.node].append(values)
        multiplying = [number for number, seconds in enumerate(self._seconds) if seconds]
        self._after_matmuls = _closure(multiplying, self._made, _readers)
        self._before_matmuls = _closure(multiplying, self._read, _producer)
        pins = [number for number, node in enumerate(graph.nodes) if node.pinned]
        self._after_pins = _closure(pins, self._made, _readers)
        self._before_pins = _closure(pins, self._read, _producer)

    def seconds(self, values: ValueClass) -> float:
        """For one of the values."""
        if values not in self._after_matmuls and "gathers" in self._overlap:
            return 0.0 if values in self._after_pins else self._nearest(values, self._made, _readers)
        backward = self._graph.nodes[values.producer.node].scope.phase == "backward"
        if backward and values not in self._before_matmuls and "reductions" in self._overlap:
            return 0.0 if values in self._before_pins else self._nearest(values, self._read, _producer)
        return 0.0

    def _nearest(
        self,
        values: ValueClass,
        beyond: dict[int, list[ValueClass]],
        neighbours: Callable[[ValueClass], list[int]],
    ) -> float:
        """The longest of the nearest matmuls in one direction."""
        nodes = set(neighbours(values))
        for _ in range(DEPTH):
            if seconds := max([self._seconds[node] for node in nodes], default=0.0):
                return seconds
            nodes = {far for node in nodes for passed in beyond[node] for far in neighbours(passed)}
        return 0.0


def _readers(values: ValueClass) -> list[int]:
    return [port.node for port in values.readers]


def _producer(values: ValueClass) -> list[int]:
    return [values.producer.node]


def _closure(
    nodes: Iterable[int], beyond: dict[int, list[ValueClass]], neighbours: Callable[[ValueClass], list[int]]
) -> set[ValueClass]:
    """All values that can be reached from these nodes in one direction."""
    found, unseen = set[ValueClass](), list(nodes)
    while unseen:
        for values in beyond[unseen.pop()]:
            if values not in found:
                found.add(values)
                unseen += neighbours(values)
    return found
