"""Turns nodes into instructions: each op under its strategy, and each reshard just before it is needed.

A layout of a value is made once and serves all later readers, in whichever layer or micro-batch they are,
unless the value is regathered. So a body is lowered once for each way in which its arguments lie on entry,
which as a rule are three: for the first use, for the last, and for all between.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import NamedTuple, TypeAlias, TypeVar

from spmd.cost.pricing import Prices
from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Binding, Compute, Executable, Fragment, Instruction, Reshard, Start, Wait
from spmd.ir.nodes import Node, Operation, Pin, Send
from spmd.ir.program import Step
from spmd.ir.tasks import Part
from spmd.ir.values import Arg, ShapeOf, Var
from spmd.mesh.layout import Layout
from spmd.sharding.distinct import DistinctGraph, ValueClass
from spmd.sharding.problem import Decision
from spmd.sharding.reshards import Reshards

Item = TypeVar("Item")
_Instructions: TypeAlias = list[Instruction | Invoke[Instruction]]


def lower(graph: DistinctGraph, prices: Prices, decision: Decision) -> Executable:
    """No buffer is freed yet, and the tasks have no order."""
    program, settings = graph.program, graph.program.settings
    context = _Context(graph, prices, decision)
    emitters = [_SubmeshEmitter(context, submesh) for submesh in range(len(settings.submeshes))]
    context.emitters += emitters
    params = [
        Binding(number, submesh, emitters[submesh].define(source)[0])
        for number, source in enumerate(program.sources)
        for submesh in program.homes.get(source.results[0], (0,))
    ]
    parts = [
        (part, emitters[settings.submesh(part.stage)].emit_part(part, program.steps[span]))
        for part, span in program.spans()
    ]
    results = [
        Binding(output.number, output.submesh, emitters[output.submesh].read(output, 0, output.value))
        for output in program.outputs
    ]
    fragments = tuple(Fragment(part, tuple(instructions)) for part, instructions in parts)
    return Executable(settings, tuple(params), fragments, tuple(results))


@dataclass(eq=False, slots=True)
class _Value:
    """A Var of the program, and the buffers that hold it so far, each in another layout."""

    of: ValueClass
    regathered: bool
    """Whether only the first buffer outlasts the forward pass, the backward pass, or a task."""
    buffers: list[Var] = field(default_factory=list)
    read_forwards: bool = True
    """Of a regathered value, whether its other buffers are those of the forward pass."""


class _Version(NamedTuple):
    """A lowered body. Buffers go by number: those that the arguments have on entry, and then its results."""

    body: Graph[Instruction]
    takes: list[tuple[int, bool]]
    """A buffer for each parameter but the literals, and whether more is read of it than its shape."""
    leaves: list[tuple[list[int], bool]]
    """The buffers that each argument and each result has afterwards, and its `read_forwards`."""


class _Context:
    """What all emitters share."""

    def __init__(self, graph: DistinctGraph, prices: Prices, decision: Decision) -> None:
        self.graph, self.prices, self.decision = graph, prices, decision
        self.reshards = Reshards(graph, prices, decision)
        self.strategies = {node: decision.strategies[number] for node, number in graph.number.items()}
        self.versions: dict[Hashable, _Version] = {}
        self.emitters: list[_SubmeshEmitter] = []
        self.reads = cache(_reads_of_parameters)


class _Emitter:
    """Writes the instructions of a body. A Var that has no value stands for a literal."""

    def __init__(self, context: _Context, values: dict[Var, _Value]) -> None:
        self.instructions: _Instructions = []
        self._context, self._values = context, values

    def emit(self, step: Step) -> None:
        if isinstance(step, Invoke):
            self._invoke(step)
        elif isinstance(step, Pin):
            self.hold(step.results[0], self.read(step, 0, step.value))
        else:
            assert not isinstance(step, Send)
            args = tuple([self._arg(step, position, arg) for position, arg in enumerate(step.args)])
            buffers = self._buffers_for(step)
            self.instructions.append(Compute(step, self._context.strategies[step], args, buffers))
            for var, buffer in zip(step.results, buffers, strict=True):
                self.hold(var, buffer, step)

    def hold(self, var: Var, buffer: Var, maker: Node | None = None) -> None:
        """Give a value its first buffer. One that shrinks on its way to all readers does so at once."""
        value = self._value(var)
        value.buffers.append(buffer)
        if maker and (layout := self._context.reshards.at_once(value.of, value.regathered)):
            value.buffers = [self._fetch(value, layout, maker)]

    def read(self, node: Node, position: int, var: Var) -> Var:
        """A buffer that has `var` as the node needs it."""
        value, layout = self._values[var], self._context.strategies[node].inputs[position]
        assert layout is not None
        if value.regathered and value.read_forwards != (node.scope.phase == "forward"):
            del value.buffers[1:]
            value.read_forwards = not value.read_forwards
        return self._fetch(value, layout, node)

    def _buffers_for(self, node: Node) -> tuple[Var, ...]:
        layouts, placed = self._context.strategies[node].outputs, self._context.prices.placed
        return tuple([Var(placed(var.spec, at)) for var, at in zip(node.results, layouts, strict=True)])

    def _value(self, var: Var) -> _Value:
        if var not in self._values:
            context = self._context
            self._values[var] = _Value(context.graph.class_of[var], var in context.decision.regathered)
        return self._values[var]

    def _arg(self, node: Node, position: int, arg: Arg) -> Arg:
        if isinstance(arg, ShapeOf):
            return ShapeOf(self._values[arg.var].buffers[0])
        return self.read(node, position, arg) if isinstance(arg, Var) and arg in self._values else arg

    def _fetch(self, value: _Value, layout: Layout, reader: Node) -> Var:
        for buffer in value.buffers:
            if buffer.spec.layout == layout:
                return buffer
        reshard = self._context.reshards.into(value.of, value.regathered, layout)
        buffer = self._fetch(value, reshard.src.layout, reader)
        for step in reshard.steps:
            # A step leaves out the mesh dims of size 1, which the layout at the end may name.
            target = Var(reshard.dst if step is reshard.steps[-1] else step.dst)
            self.instructions += [Start(reader, reshard, step, buffer, target), Wait(buffer, target)]
            buffer = target
        value.buffers.append(buffer)
        return buffer

    def _invoke(self, invoke: Invoke[Operation]) -> None:
        given = [self._values[arg] for arg in invoke.args if isinstance(arg, Var)]
        values = [*given, *map(self._value, invoke.results)]
        numbers = _numbered(buffer for value in given for buffer in value.buffers)
        same, versions = _numbered(values), self._context.versions
        entry = [
            (same[v], v.of, v.regathered, v.read_forwards, *[(numbers[b], b.spec) for b in v.buffers])
            for v in values
        ]
        if (key := (invoke.body, *entry)) not in versions:
            versions[key] = self._lower_body(invoke, values, list(numbers))
        body, takes, leaves = versions[key]
        results = tuple([Var(var.spec) for var in body.results])
        buffers = [*numbers, *results]
        for value, (kept, read_forwards) in zip(values, leaves, strict=True):
            value.buffers, value.read_forwards = [buffers[number] for number in kept], read_forwards
        args: list[Arg] = [buffers[number] if read else ShapeOf(buffers[number]) for number, read in takes]
        args += [arg for arg in invoke.args if not isinstance(arg, Var)]
        self.instructions.append(Invoke(body, tuple(args), results, invoke.overrides))

    def _lower_body(self, invoke: Invoke[Operation], values: list[_Value], at_hand: list[Var]) -> _Version:
        """`values` are those of the arguments and the results, and `at_hand` their buffers."""
        pairs = list(zip(invoke.body.params, invoke.args, strict=True))
        ends = [param for param, arg in pairs if isinstance(arg, Var)] + list(invoke.body.results)
        literals = [param for param, arg in pairs if not isinstance(arg, Var)]
        params = {buffer: Var(buffer.spec) for buffer in at_hand}
        inner = {value: replace(value, buffers=[params[b] for b in value.buffers]) for value in values}
        emitter = _Emitter(self._context, {var: inner[v] for var, v in zip(ends, values, strict=True)})
        for step in invoke.body.steps:
            emitter.emit(step)

        numbers = _numbered(chain(params.values(), *(value.buffers for value in inner.values())))
        args = {arg for instruction in emitter.instructions for arg in instruction.args}
        used = [param for param in params.values() if param in args or ShapeOf(param) in args]
        return _Version(
            Graph((*used, *literals), tuple(emitter.instructions), tuple(numbers)[len(params) :]),
            [(numbers[param], param in args) for param in used],
            [([numbers[b] for b in inner[value].buffers], inner[value].read_forwards) for value in values],
        )


class _SubmeshEmitter(_Emitter):
    """Writes the fragments of one sub-mesh."""

    def __init__(self, context: _Context, submesh: int) -> None:
        super().__init__(context, {})
        self._submesh = submesh
        self._prepared: _Instructions = []
        self._invariant: set[Var] = set()
        """The values that are there before the loop, and whose copies serve all micro-batches."""

    def define(self, source: Node) -> tuple[Var, ...]:
        buffers = self._buffers_for(source)
        self.hold(source.results[0], buffers[0])
        return buffers

    def emit_part(self, part: Part, steps: Iterable[Step]) -> _Instructions:
        """The list that is returned may still grow: by what the loop or the outputs need."""
        self.instructions = []
        hoisting = part.looped and self._context.graph.program.loops
        for value in self._values.values():
            if value.regathered:
                del value.buffers[1:]
        for step in steps:
            if hoisting:
                self._hoist(step)
            if isinstance(step, Send):
                self._send(step)
            else:
                self.emit(step)
        if part.phase == "prepare":
            self._prepared = self.instructions
            self._invariant = {var for var, value in self._values.items() if not value.regathered}
        return self.instructions

    def _hoist(self, step: Step) -> None:
        """Make the layouts that a step needs of invariant values before the loop."""
        own, self.instructions = self.instructions, self._prepared
        reads = self._context.reads(step.body) if isinstance(step, Invoke) else _reads(step)
        for index, node, position in reads:
            if isinstance(var := step.args[index], Var) and var in self._invariant:
                self.read(node, position, var)
        self.instructions = own

    def _send(self, send: Send) -> None:
        context, source = self._context, self.read(send, 0, send.value)
        receiver, target = context.graph.program.settings.submesh(send.stage), Var(source.spec)
        step = context.prices.send(source.spec, local=receiver == self._submesh)
        reshard = Reshard(source.spec, source.spec, (step,), f"stage {send.stage} reads it", True)
        self.instructions += [Start(send, reshard, step, source, target, receiver), Wait(source, target)]
        context.emitters[receiver].hold(send.results[0], target)


def _reads(node: Node) -> Iterator[tuple[int, Node, int]]:
    return ((position, node, position) for position in range(len(node.args)))


def _reads_of_parameters(body: Graph[Operation]) -> list[tuple[int, Node, int]]:
    """The index of a parameter, a node that reads it, and at which position."""
    indices: dict[Arg, int] = {param: index for index, param in enumerate(body.params)}
    return [
        (indices[arg], node, position)
        for node in body.counts()
        for position, arg in enumerate(node.args)
        if arg in indices
    ]


def _numbered(items: Iterable[Item]) -> dict[Item, int]:
    """The distinct items, numbered in order."""
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
