"""Follows views and writes, so that the graph has neither: a write makes a new version of a tensor."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .graph import Node, Slot


class View(NamedTuple):
    """The result number `which` of a node whose first argument is `base`."""

    base: "Variable"
    node: Node
    which: int


@dataclass(eq=False)
class Variable:
    """A tensor as PyTorch has it, with its latest version. A view is up to date while its base is `seen`."""

    slot: Slot
    view: View | None = None
    seen: Slot | None = None

    def read(self, nodes: list[Node], reader: Node) -> Slot:
        """Its values now. If they need new nodes, those are added, and stand where the reader does."""
        if self.view and (base := self.view.base.read(nodes, reader)) is not self.seen:
            node = self.view.node
            args = {**node.args, next(iter(node.args)): base}
            results = [slot.twin() for slot in node.results]
            nodes.append(
                replace(node, args=args, results=results, scope=reader.scope, modules=reader.modules)
            )
            self.slot, self.seen = results[self.view.which], base
        return self.slot

    def write(self, nodes: list[Node], writer: Node, new: Slot) -> None:
        def derived(op: str, like: Slot, **args: object) -> Slot:
            nodes.append(Node(op, args, [like.twin()], writer.scope, writer.modules))
            return nodes[-1].results[0]

        if not writer.differentiable:
            new = derived("spmd.overwrite", new, old=self.read(nodes, writer), new=new)
        variable = self
        while view := variable.view:
            base = view.base.read(nodes, writer)
            variable.slot = new
            new = variable.seen = derived(
                "spmd.write_view", base, base=base, new=new, view=view.node, which=view.which
            )
            variable = view.base
        variable.slot = new
