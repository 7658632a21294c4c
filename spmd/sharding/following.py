"""The layouts of a program that pins every reshard itself, as a framework does. Nothing is weighed."""

from functools import lru_cache

from spmd.ir.nodes import Apply, Node, Output, Pin
from spmd.ir.values import Arg, Var
from spmd.mesh.layout import Layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.calls import Operands
from spmd.rules.merging import follow
from spmd.rules.strategies import Strategy

from .distinct import DistinctGraph
from .problem import Decision

_follow = lru_cache(maxsize=4096)(follow)


def follow_layouts(graph: DistinctGraph, mesh: ProcessMesh) -> Decision:
    """Each op runs as its operands lie, and a pin's copy lasts no longer than its phase.

    The graph has no Invoke, and its sources are pinned. The result is the same on any hardware.
    """
    pins: dict[Arg, Pin] = {node.value: node for node in graph.nodes if isinstance(node, Pin)}
    layouts: dict[Arg, Layout] = {}
    strategies: dict[int, Strategy] = {}
    for node in graph.program.nodes.counts():
        if (number := graph.number[node]) not in strategies:
            strategies[number] = _strategy(node, mesh, layouts, pins)
        layouts.update(zip(node.results, strategies[number].outputs, strict=False))
    regathered = frozenset([pin.value for pin in pins.values()])
    return Decision([strategies[n] for n in range(len(graph.nodes))], [None] * len(graph.classes), regathered)


def _strategy(node: Node, mesh: ProcessMesh, layouts: dict[Arg, Layout], pins: dict[Arg, Pin]) -> Strategy:
    if isinstance(node, Apply):
        given: Operands = tuple(
            [a.spec.with_layout(layouts.get(a, a.spec.layout), mesh) if a else None for a in node.args]
        )
        wanted = tuple(
            [pins[var].pinned if var in pins and _is_blank(node) else None for var in node.results]
        )
        return _follow(node.call, mesh.shape, given, wanted)
    layout = node.pinned.layout if node.pinned else layouts[node.args[0]]
    if isinstance(node, Output) and not node.pinned:
        layout = layout.with_partial(())
    return Strategy({}, {}, (layout,), (layout,), ())


def _is_blank(node: Apply) -> bool:
    """Whether it makes dims that none of the data has, as the gradient of a sum or of a lookup does."""
    signature = node.call.signature
    read = [dims for dims, arg in zip(signature.inputs, node.args, strict=True) if isinstance(arg, Var)]
    known = {dim for dims in read for dim in dims or ()}
    return any(dim not in known for dims in signature.outputs for dim in dims)
