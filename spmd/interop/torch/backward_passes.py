"""Takes the `backward` of each autograd Function out of the forward pass, where export has recorded it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .evaluation import evaluate
from .graph import Node, Slot, Value, leading_to


@dataclass(frozen=True)
class _Backward:
    nodes: Sequence[Node]
    sources: Sequence[Slot]
    """What it reads of the forward pass, followed by the cotangents."""
    gradients: Sequence[Slot]

    def __call__(self, *given: Value) -> list[Value]:
        values = dict(zip(self.sources, given, strict=True))
        evaluate(self.nodes, values, {})
        return [values[slot] for slot in self.gradients]


def fold_backward_passes(nodes: Sequence[Node]) -> list[Node]:
    return [_folded(node, nodes[:at]) if node.op == "spmd.marked" else node for at, node in enumerate(nodes)]


def _folded(marker: Node, before: Sequence[Node]) -> Node:
    results, inputs, cotangents, gradients = marker.args.values()
    own = leading_to(before[before.index(cotangents[-1].maker) + 1 :], gradients)
    known = {*cotangents, *(slot for node in own for slot in node.results)}
    read = [*(slot for node in own for slot in node.reads), *gradients]
    saved = [slot for slot in dict.fromkeys(read) if slot not in known]
    own = [replace(node, scope=node.scope.backward()) for node in own]
    backward = _Backward(own, [*saved, *cotangents], gradients)
    args = {"results": results, "inputs": inputs, "saved": saved, "backward": backward}
    return replace(marker, op="spmd.custom_gradient", args=args)
