"""Reads an FX graph into nodes that all have converters, or else say why they have none."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from spmd.mesh.dtypes import Array
from spmd.tensor.scopes import Scope

from .aliases import Variable, View
from .aten.table import converters
from .forms import failure, form_of, ignored_argument, untracked_view
from .graph import Node, Slot, leading_to
from .overloads import (
    Fx,
    Overload,
    bound,
    changes_shape_only,
    decompositions,
    functional,
    is_assertion,
    is_overload,
    returns_itself,
    schema,
    updated_statistics,
)
from .places import place_of
from .tensors import array_of, shares_memory, slot_of

Args: TypeAlias = dict[str, Any]
"""A call's arguments by name."""

MAX_DEPTH = 8
"""Of decompositions inside decompositions, some of which lead in circles."""


class Reader:
    """Collects the nodes of a graph, of the graphs inside it, and of the decompositions that it needs.

    While it reads, a tensor is a `Variable`. A *site* is an empty node that says where a call stands.
    """

    def __init__(self, caller: Scope) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Slot, Array] = {}
        self.absent: dict[str, Slot] = {}
        self.top = Node("", {}, (), caller)
        self._forms: dict[Hashable, Fx | str | None] = {}
        """For each distinct call: None if it converts, or its decomposition, or why it is refused."""
        self._depth = 0

    def constant(self, name: str, tensor: torch.Tensor) -> Variable:
        slot = slot_of(tensor)
        if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
            slot = self.absent.setdefault(name, slot)
        else:
            self.constants[slot] = array_of(tensor)
        return Variable(slot)

    def read(self, module: Fx, args: Sequence[Any], outer: Node) -> Any:
        """What the graph returns for these arguments, when it is called at the site `outer`."""
        given, values = iter(args), dict[torch.fx.Node, Any]()
        for fx in module.graph.nodes:
            if fx.op == "placeholder":
                values[fx] = next(given)
            elif fx.op == "get_attr":
                found = operator.attrgetter(fx.target)(module)
                values[fx] = (
                    self.constant(f"{fx.target}#{id(module)}", found) if torch.is_tensor(found) else found
                )
            elif fx.op == "output":
                return map_arg(fx.args[0], values.get)
            elif not is_assertion(fx.target):
                site = outer if self._depth else place_of(fx, outer)
                operands, keywords = map_arg((fx.args, fx.kwargs), values.get)
                values[fx] = self._step(fx, operands, keywords, site)

    def _step(self, fx: torch.fx.Node, args: Any, kwargs: Mapping[str, Any], site: Node) -> Any:
        op, result = fx.target, fx.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        if op is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self.read(args[1], args[2:], replace(site, differentiable=args[0]))
        if op is torch.ops.higher_order.wrap_with_autocast:
            return self.read(args[4], args[5:], site)
        if op is torch.ops.higher_order.cond:
            return self._either(site, *args)
        if not is_overload(op):
            name = f"{getattr(op, '__module__', '').lstrip('_')}.{op.__name__}"
            refusal = None if name in converters() else "torch.vmap" if "_batch_dim" in name else op.__name__
            return self._add(name, {f"arg{n}": arg for n, arg in enumerate(args)}, result, site, refusal)
        named = bound(op, args, kwargs)
        examples = bound(op, *map_arg((fx.args, fx.kwargs), lambda arg: arg.meta.get("val")))
        for name in updated_statistics(op, examples):
            old, refusal = named[name], f"reading {name} after its update by {op}"
            old.write(self.nodes, site, self._add(schema(op).name, {}, old.slot, site, refusal).slot)
            named[name] = examples[name] = None
        if not schema(op).written:
            return self._call(op, named, examples, result, site)
        if changes_shape_only(op):
            return self._call(functional(op) or op, named, examples, result, site)
        return self._write(op, named, examples, result, site)

    def _write(self, op: Overload, named: Args, examples: Args, result: Any, site: Node) -> Any:
        """A call that overwrites arguments, in place or as `out`."""
        targets, before = (tree_leaves([x[name] for name in schema(op).written]) for x in (named, examples))
        found = targets if isinstance(result, list | tuple) else targets[0]
        if plain := functional(op):
            named, examples = (
                dict(zip(schema(plain).defaults, x.values(), strict=False)) for x in (named, examples)
            )
            news = self._call(plain, named, examples, before, site, aliasing=False)
        else:
            count = len(self.nodes)
            found = self._call(op, named, examples, result, site)
            if not (refusal := next((node.refusal for node in self.nodes[count:] if node.refusal), None)):
                return found  # its decomposition has made the writes
            news = self._add(schema(op).name, named, before, site, refusal)
        for target, new in zip(targets, news, strict=True):
            if target:
                target.write(self.nodes, site, new.read(self.nodes, site))
        return found

    def _either(self, site: Node, condition: Any, then: Fx, otherwise: Fx, operands: Sequence[Any]) -> Any:
        """Both branches run, and the condition picks among their results."""
        if not isinstance(condition, Variable):
            return self.read(then if condition else otherwise, operands, site)

        def branch(graph: Fx, taken: bool) -> Any:
            gate = {"condition": condition, "taken": taken}
            gated = [
                self._add("spmd.gate", {"x": x, **gate}, x.slot, site) if isinstance(x, Variable) else x
                for x in operands
            ]
            return self.read(graph, gated, site)

        pairs = zip(branch(then, True), branch(otherwise, False), strict=True)
        return [self._add("where", {"condition": condition, "x": x, "y": y}, x.slot, site) for x, y in pairs]

    def _call(
        self,
        op: Overload,
        named: Args,
        examples: Args,
        result: Any,
        site: Node,
        aliasing: bool = True,
    ) -> Any:
        """A call that writes nothing. `examples` and `result` are PyTorch's stand-ins for its tensors."""
        name, first = schema(op).name, next(iter(examples.values()), None)
        if aliasing and returns_itself(op, examples, result):  # so its gradient goes on, even under no_grad
            return next(iter(named.values()))
        if name.startswith("as_strided") and named["storage_offset"] is not None:
            named = named | {"storage_offset": named["storage_offset"] - examples["self"].storage_offset()}
        found = self._add(name, named, result, site)
        node = self.nodes[-1]
        key = form_of(op, node, first)
        if key not in self._forms:
            ignored = ignored_argument(op, node)
            view = untracked_view(op, examples, result) if aliasing else None
            self._forms[key] = ignored or failure(op, node, first) or view
            # A decomposition has the op's values, but may lose an argument that changes only gradients.
            if self._forms[key] and self._depth < MAX_DEPTH and (not ignored or schema(op).written):
                self._forms[key] = self._decomposition(op, named, examples, site) or self._forms[key]
        form = self._forms[key]
        if not isinstance(form, str | None):
            self.nodes.pop()
            parts = tree_leaves(self._decomposed(form, named, site))
            parts = [self._like(part, slot, site) for part, slot in zip(parts, node.results, strict=False)]
            return parts[0] if isinstance(found, Variable) else parts
        node.refusal, node.pointwise = form, torch.Tag.pointwise in op.tags
        if aliasing and node.results and shares_memory(first, tree_leaves(result)[0]):
            for which, variable in enumerate(tree_leaves(found)):
                variable.view, variable.seen = View(next(iter(named.values())), node, which), node.first
        return found

    def _decomposition(self, op: Overload, named: Args, examples: Args, site: Node) -> Fx | None:
        """The first one of which every op is supported."""
        for graph in decompositions(op, examples):
            trial = Reader(site.scope)
            trial._forms, trial._depth = self._forms, self._depth
            copies = [Variable(x.slot.twin()) if isinstance(x, Variable) else x for x in tree_leaves(named)]
            results = tree_leaves(trial._decomposed(graph, copies, site))
            wanted = [x.read(trial.nodes, site) for x in results if isinstance(x, Variable)]
            if not any(node.refusal for node in leading_to(trial.nodes, wanted)):
                return graph
        return None

    def _decomposed(self, graph: Fx, args: object, site: Node) -> Any:
        self._depth += 1
        try:
            return self.read(graph, [x for x in tree_leaves(args) if isinstance(x, Variable)], site)
        finally:
            self._depth -= 1

    def _like(self, found: Any, slot: Slot, site: Node) -> Any:
        """A decomposition's result in the call's dtype, which autocast or a write may have changed."""
        if found is None or (isinstance(found, Variable) and found.slot.dtype == slot.dtype):
            return found
        return self._add("to", {"self": found}, slot, site)

    def _add(
        self, op: str, args: Mapping[str, Any], result: Any, site: Node, refusal: str | None = None
    ) -> Any:
        """Append a node. Its results are nested as `result` is, which gives their shapes and dtypes."""

        def plain(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return list(map(plain, arg))
            return arg.read(self.nodes, site) if isinstance(arg, Variable) else arg

        leaves, nesting = tree_flatten(result)
        slots = [x.twin() if isinstance(x, Slot) else slot_of(x) for x in leaves]
        args = {name: plain(arg) for name, arg in args.items()}
        self.nodes.append(Node(op, args, slots, site.scope, site.modules, site.differentiable, refusal))
        return tree_unflatten(map(Variable, slots), nesting)
