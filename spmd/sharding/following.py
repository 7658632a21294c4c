"""The layouts of a program that pins every reshard itself, as a framework does. Nothing is weighed."""

from functools import lru_cache

from spmd.ir.nodes import Apply, Node, Output, Pin
from spmd.ir.values import Arg, Var
from spmd.mesh.layout import Layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.rules.calls import Operands
from spmd.rules.merging import follow
from spmd.rules.signature import factors_of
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
        wanted = tuple([_wanted(node, at, pins.get(var)) for at, var in enumerate(node.results)])
        return _follow(node.call, mesh.shape, given, wanted)
    layout = node.pinned.layout if node.pinned else layouts[node.args[0]]
    if isinstance(node, Output) and not node.pinned:
        layout = layout.with_partial(())
    return Strategy({}, {}, (layout,), (layout,), ())


def _wanted(node: Apply, position: int, pin: Pin | None) -> TensorSpec | None:
    """A result's pin, if that cuts a dim which none of the data has, as in the gradient of a lookup."""
    if pin is None or pin.pinned is None:
        return None
    signature = node.call.signature
    read = [dims for dims, arg in zip(signature.inputs, node.args, strict=True) if isinstance(arg, Var)]
    known = {factor for dims in read for factor in factors_of(dims or ())}
    cut = [dim for dim, axes in zip(signature.outputs[position], pin.pinned.layout.axes, strict=True) if axes]
    return None if known.issuperset(factors_of(tuple(cut))) else pin.pinned
