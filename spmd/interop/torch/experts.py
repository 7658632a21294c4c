"""Rewrites a layer of experts that sorts its tokens, as transformers' do, with our ops for routing.

Taken literally, the sort would gather all tokens on every rank. Between the sort and its undoing each row is
worked on alone, so the rows may as well be sorted within each sequence, which keeps the batch sharded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from .aten.products import GROUPED_PRODUCTS
from .aten.shapes import RESHAPES
from .graph import Graph, Node, Slot, leading_to, made_by, substituted

_CUTS = "chunk split split_with_sizes slice"
_CASTS = "to _to_copy type_as contiguous clone"


def recognize_experts(graph: Graph) -> Graph:
    replacements: dict[Node, list[Node]] = {}
    readers: dict[Slot, list[Node]] = {}
    for node in graph.nodes:
        for slot in node.reads:
            readers.setdefault(slot, []).append(node)
    for position, node in enumerate(graph.nodes):
        if node.op == "sort" and (chosen := _chosen(node)):
            replacements |= _Layer(node, chosen).rewritten(
                graph.nodes[position + 1 :], readers, graph.outputs
            )
    nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    return replace(graph, nodes=leading_to(nodes, graph.outputs))


def _chosen(sort: Node) -> Slot | None:
    """The experts of each token, [tokens, k], if that is what the node may be sorting."""
    flat = made_by(sort.first, RESHAPES)
    if not flat or sort.first.ndim != 1 or sort.args["descending"] or sort.first.dtype.kind != "i":
        return None
    return flat.first if flat.first.ndim == 2 and None not in flat.first.shape else None


class _Layer:
    """A *row* is one choice of one token. `_rows` has our twin of each tensor whose rows are sorted."""

    def __init__(self, sort: Node, chosen: Slot) -> None:
        self._ids, self._order = sort.results
        self._chosen = chosen
        self._rows: dict[Slot, Slot] = {}
        self._counts = Slot((), np.dtype("int32"))

    def rewritten(
        self, later: Sequence[Node], readers: dict[Slot, list[Node]], outputs: Sequence[Slot]
    ) -> dict[Node, list[Node]]:
        """What replaces each node of the layer; nothing, if anything else could see the order of the rows."""
        end = next((at for at, node in enumerate(later) if self._unsorts(node)), None)
        inside = [] if end is None else later[: end + 1]
        experts = {count for node in inside if (count := self._experts(node))}
        if len(experts) != 1:
            return {}
        found = {node: new for node in inside if (new := list(self._rewrite(node, *experts)))}
        seen_only_here = all(node in found for slot in self._rows for node in readers.get(slot, ()))
        return (
            found if seen_only_here and inside[-1] in found and self._rows.keys().isdisjoint(outputs) else {}
        )

    def _unsorts(self, node: Node) -> bool:
        return node.op == "index_copy" and node.args["index"] is self._order and node.args["dim"] == 0

    def _experts(self, node: Node) -> int | None:
        """How many there are, if the node multiplies each one's run of rows by its matrix."""
        if node.op not in GROUPED_PRODUCTS.split() or [slot.ndim for slot in node.reads] != [2, 3, 1]:
            return None
        total, count = made_by(node.reads[2], "cumsum"), node.reads[1].shape[0]
        histogram = total and made_by(total.first, "histc")
        if not (histogram and count):
            return None
        ids = cast.first if (cast := made_by(histogram.first, _CASTS)) else histogram.first
        bins = [histogram.args[name] for name in ("bins", "min", "max")]
        return count if ids is self._ids and bins == [count, 0, count - 1] else None

    def _rewrite(self, node: Node, experts: int) -> Iterator[Node]:
        rows, routing = self._rows, {"chosen": self._chosen, "experts": experts}
        if node.op == "index" and len(node.args["indices"]) == 1 and node.first.ndim == 2:
            (index,) = node.args["indices"]
            if not rows and self._is_token_of_row(index) and node.first.shape[0] == self._chosen.shape[0]:
                source = made_by(node.first, RESHAPES)
                self._counts.shape = (
                    source.first.shape[0] if source and source.first.ndim == 3 else 1,
                    experts,
                )
                results = [*self._twins(node), self._counts]
                yield replace(node, op="spmd.dispatch", args={"x": node.first, **routing}, results=results)
            elif rows and index is self._ids and node.first.shape[0] == experts:
                args = {"table": node.first, "counts": self._counts}
                yield replace(node, op="spmd.rows_of_experts", args=args, results=self._twins(node))
        elif self._unsorts(node) and node.args["source"] in rows:
            yield replace(node, op="spmd.combine", args={"rows": rows[node.args["source"]], **routing})
        elif node.op == "empty_like" and node.first in rows:
            yield replace(node, op="empty", args={})
        elif self._experts(node) and node.first in rows:
            swap = made_by(node.reads[1], "transpose")
            transposed = bool(swap and {swap.args["dim0"] % 3, swap.args["dim1"] % 3} == {1, 2})
            weights = swap.first if swap and transposed else node.reads[1]
            args = {
                "rows": rows[node.first],
                "weights": weights,
                "counts": self._counts,
                "transposed": transposed,
            }
            yield replace(node, op="spmd.grouped_matmul", args=args, results=self._twins(node))
        elif self._is_row_by_row(node):
            args = {name: substituted(arg, lambda x: rows.get(x, x)) for name, arg in node.args.items()}
            yield replace(node, args=args | ({"dim": -1} if "dim" in args else {}), results=self._twins(node))

    def _is_token_of_row(self, index: Slot) -> bool:
        quotient = made_by(index, "floor_divide")
        return bool(quotient and list(quotient.args.values()) == [self._order, self._chosen.shape[1]])

    def _is_row_by_row(self, node: Node) -> bool:
        if self._rows.keys().isdisjoint(node.reads) or any(
            x.ndim > 1 and x not in self._rows for x in node.reads
        ):
            return False
        return (
            node.pointwise
            or node.op in _CASTS.split()
            or (node.op in _CUTS.split() and node.args["dim"] in (1, -1))
        )

    def _twins(self, node: Node) -> list[Slot]:
        groups = self._counts.shape[0] or 1
        for slot in node.results:
            self._rows[slot] = Slot((groups, self._chosen.size // groups, slot.shape[1]), slot.dtype)
        return [self._rows[slot] for slot in node.results]
