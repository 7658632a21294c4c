"""Runs a graph's nodes through their converters, on arrays, DistTensors or traced values."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence

import numpy as np

from spmd.ir.tracing import traced_constant
from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError
from spmd.tensor.scopes import scoped

from .aten.elementwise import detach
from .aten.factories import LARGE
from .aten.table import converters
from .graph import Graph, Node, Slot, Value, leading_to, substituted

MAX_KNOWN = 2**26
"""The importer does not work out a constant of more elements to look at it."""


def convert(node: Node, values: Mapping[Slot, Value]) -> list[Value]:
    """The node's results. Of constants they are arrays, unless they are too large to keep in a plan."""
    converter, read = converters()[node.op], values.__getitem__
    with scoped(node.scope), np.errstate(all="ignore"):
        if node.results[0].size > LARGE and all(type(values[slot]) is np.ndarray for slot in node.reads):
            read = {slot: traced_constant(values[slot]) for slot in node.reads}.__getitem__
        results = converter({name: substituted(arg, read) for name, arg in node.args.items()}, node.results)
        return results if node.differentiable else list(map(detach, results))


def evaluate(
    nodes: Iterable[Node], values: MutableMapping[Slot, Value], spent: Mapping[Node, Sequence[Slot]]
) -> None:
    """Add the nodes' results to `values`, and take out what is `spent` after each."""
    for node in nodes:
        try:
            values.update(zip(node.results, convert(node, values), strict=True))
        except SpmdError as error:
            reason = str(error).removeprefix(f"{node.scope}: ")
            raise SpmdError(f"{node.scope}: {node.op}: {reason}") from None
        for slot in spent.get(node, ()):
            del values[slot]


def spent_after(graph: Graph) -> dict[Node, list[Slot]]:
    """For each node, the tensors that nothing needs once it has run."""
    last_reader = {slot: node for node in graph.nodes for slot in node.reads}
    spent: dict[Node, list[Slot]] = {}
    for slot in last_reader.keys() - set(graph.outputs):
        spent.setdefault(last_reader[slot], []).append(slot)
    return spent


class Constants:
    """Works out, when asked, tensors that depend on no weight, input or random number."""

    def __init__(self, graph: Graph) -> None:
        self._values: dict[Slot, Value] = dict(graph.constants)
        self._nodes = graph.nodes
        self._fixed = set(graph.constants)
        for node in graph.nodes:
            if not converters()[node.op].draws and self._fixed.issuperset(node.reads):
                self._fixed.update(slot for slot in node.results if slot.size <= MAX_KNOWN)

    def value(self, slot: Slot) -> Array | None:
        if slot not in self._fixed:
            return None
        if slot not in self._values:
            evaluate(
                [n for n in leading_to(self._nodes, [slot]) if n.results[0] not in self._values],
                self._values,
                {},
            )
        return np.asarray(self._values[slot])
