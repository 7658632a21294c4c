"""Runs a function once on stand-ins, and writes down what it does."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from inspect import signature, unwrap
from itertools import count
from typing import Any

import numpy as np

from spmd.mesh.dtypes import Array, as_array, require_plain
from spmd.mesh.errors import SpmdError
from spmd.mesh.spec import TensorSpec, replicated
from spmd.rules.calls import Call, bind
from spmd.rules.declaration import Attrs, Op
from spmd.rules.inference import checked_policy
from spmd.rules.patterns import fits
from spmd.runtime.dist_tensor import DistTensor
from spmd.tensor import trees
from spmd.tensor.foreign import numpy_only, require_visible
from spmd.tensor.numpy.formulas import guarded
from spmd.tensor.numpy.sizes import Length, Size
from spmd.tensor.scopes import Scope, call_as_root, current_scope, scoped
from spmd.tensor.seeds import draws_seed
from spmd.tensor.statics import read_statics, unchanged_since
from spmd.tensor.tensor import Tensor

from .captures import Captures
from .dims import Dims
from .nodes import Apply, Constant, Input, Operation, Output, Pin, Seed, identity, without_seed
from .program import Checkpoint, Mark, Program
from .values import Arg, Literal, ShapeOf, Var


class InOrder(list[TensorSpec | None]):
    """Pins for the results one after another, however those are nested. Trailing ones may be left out."""


class Traced(Tensor):
    """A value of the program being traced. It has a shape and a dtype, and no data."""

    __slots__ = ("spec", "tracer", "variable")
    _level = 1

    def __init__(self, tracer: "Tracer", var: Var) -> None:
        self.tracer, self.variable, self.spec = tracer, var, var.spec

    def _apply(self, op: Op, operands: list[Any], attrs: Attrs, policy: str) -> Any:
        scope = current_scope()
        try:
            checked_policy(policy)
            attrs, seed = without_seed(attrs)
            call = bind(op, operands, attrs)
            return call.pack(self.tracer.add_op(call, operands, scope, seed))
        except SpmdError as error:
            raise SpmdError(f"{scope}: {str(error).removeprefix(f'{scope}: ')}") from None

    def _sizes(self) -> tuple[Length, ...]:
        return self.tracer.dims.of(self.variable) if None in self.spec.shape else self.spec.sizes

    def _reshard(self, target: TensorSpec) -> "Traced":
        return self.tracer.add_pin(self, target, current_scope())

    def __deepcopy__(self, _: object) -> "Traced":
        return self

    def __repr__(self) -> str:
        return f"<traced {self.spec}>"


class Tracer:
    """Collects the nodes of one program."""

    def __init__(self) -> None:
        self.sources: list[Input | Constant] = []
        self.steps: list[Operation] = []
        self.draws = 0
        self.open = True
        self.origin: int | None = None
        """That of the op whose gradient is being traced."""
        self.checkpoints: list[Checkpoint] = []
        self.enclosing: list[set[int]] = []
        """For each checkpoint around the next op, the origins that it has been told to keep."""
        self.blocks: dict[int, int] = {}
        self.marks: list[Mark] = []
        self.primals: set[Var] = set()
        """The values with respect to which something is differentiated."""
        self.captures = Captures(borrowing=True)
        self.dims = Dims(self.steps, lambda var: Traced(self, var))
        self._constants: dict[int, Var] = {}
        self._literals: dict[Hashable, Literal] = {}

    @property
    def next_origin(self) -> int:
        return len(self.steps) if self.origin is None else self.origin

    def add_input(self, spec: TensorSpec, name: str, scope: Scope) -> Traced:
        var = Var(replicated(spec.shape, spec.dtype))
        self.sources.append(
            Input(identity(var.spec), (), (var,), scope, spec if spec.mesh else None, name=name)
        )
        return Traced(self, var)

    def add_op(
        self, call: Call, operands: Sequence[Tensor | Array | None], scope: Scope, seed: Seed | None = None
    ) -> list[Traced]:
        unread = call.signature.shape_only
        args = [
            operand.variable
            if type(operand) is Traced and operand.tracer is self and self.open and not unread
            else self._arg(operand, position in unread, scope)
            for position, operand in enumerate(operands)
        ]
        args += [None] * (len(call.inputs) - len(args))
        results = tuple(map(Var, call.outputs))
        seed = (seed or self._seed(call)) if call.op.random and call.op.draws(call.attrs) else None
        self.steps.append(Apply(call, tuple(args), results, scope, None, self.next_origin, seed))
        return [Traced(self, var) for var in results]

    def add_pin(self, value: Traced, target: TensorSpec, scope: Scope) -> Traced:
        given, var = self.var(value, scope), Var(value.spec)
        self.steps.append(Pin(identity(var.spec), (given,), (var,), scope, target, self.next_origin))
        return Traced(self, var)

    def var(self, operand: Tensor | Array, scope: Scope) -> Var:
        """That of a traced value, or of the constant that a captured tensor becomes."""
        if isinstance(operand, Traced) and operand.tracer is self and self.open:
            return operand.variable
        if not isinstance(operand, np.ndarray | DistTensor):
            raise SpmdError(f"{operand!r} belongs to another trace; pass tensors as arguments and results")
        data = operand if isinstance(operand, DistTensor) else self.captures.keep(operand, scope)
        if id(data) not in self._constants:
            var = self._constants[id(data)] = Var(replicated(data.shape, data.dtype))
            pinned = data.spec if isinstance(data, DistTensor) else None
            borrowed = None if isinstance(data, DistTensor) else self.captures.loan_of(data)
            self.sources.append(
                Constant(identity(var.spec), (), (var,), scope, pinned, data=data, borrowed=borrowed)
            )
        return self._constants[id(data)]

    def guard(self, var: Var) -> Var:
        """The same value, but only in runs whose sizes are as the trace took them to be."""
        value: Any = Traced(self, var)
        for line, claims in self.dims.unknowns.claims.items():
            with scoped(line):
                value = guarded(value, claims)
        return self.var(value, current_scope())

    def _arg(self, operand: Tensor | Array | None, shape_only: bool, scope: Scope) -> Arg:
        if operand is None:
            return None
        if isinstance(operand, np.ndarray) and not operand.ndim:
            return self._literal(operand, ())
        var = self.var(operand, scope)
        if not shape_only:
            return var
        if None in var.spec.shape:
            return ShapeOf(var)
        return self._literal(np.zeros((), var.spec.dtype), var.spec.sizes)

    def _literal(self, number: Array, shape: tuple[int, ...]) -> Literal:
        """Equal literals are one object."""
        key = (number.dtype, number.tobytes(), shape)
        if key not in self._literals:
            self._literals[key] = Literal(replicated(shape, number.dtype), number.copy())
        return self._literals[key]

    def _seed(self, call: Call) -> Seed:
        if not draws_seed(call.op, call.attrs):
            return Seed(call.attrs["seed"], fixed=True)
        return self.draw()

    def draw(self) -> Seed:
        self.draws += 1
        return Seed(self.draws - 1, fixed=False)


active_tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
"""That of the function which is being traced."""


def traced_constant(value: Any) -> Any:
    """While a function is traced, an array as a traced value, so that ops on it become steps of the plan."""
    tracer = active_tracer.get()
    if tracer is None or not isinstance(value, np.ndarray):
        return value
    return Traced(tracer, tracer.var(value, current_scope()))


def trace(fn: Callable[..., object], args: Sequence[object], outputs: object = None) -> Program:
    """All that `fn` does to arguments like `args`, with the results' layouts pinned as in `outputs`."""
    if not callable(fn):
        raise SpmdError(f"expected a function to plan, but got {fn!r:.60}")
    tracer, name, scope = Tracer(), _name(fn), _definition(fn)
    arguments = trees.map_leaves(describe, tuple(args))
    named = list(zip(argument_names(fn, len(args)), arguments, strict=True))
    for parameter, arg in named:
        require_visible(arg, parameter)
    statics = read_statics(arguments)
    stand_ins = [
        tracer.add_input(leaf, path, scope) if isinstance(leaf, TensorSpec) else leaf
        for parameter, arg in named
        for path, leaf in trees.paths(arg, parameter)
    ]
    token = active_tracer.set(tracer)
    try:
        with numpy_only(fn):
            result = call_as_root(fn, trees.rebuild(arguments, stand_ins))
        ends = _outputs(tracer, result, outputs, name, scope)
        for borrowed in tracer.captures.borrowed.values():
            borrowed.require_unchanged()
    finally:
        tracer.open = False
        active_tracer.reset(token)
    if not any(ends):
        raise SpmdError(f"{name} returns no tensor, so there is nothing to plan")
    return Program(
        name,
        tuple(tracer.sources),
        tuple(tracer.steps),
        tuple(filter(None, ends)),
        arguments,
        unchanged_since(statics, arguments),
        trees.rebuild(result, [end and end.value.spec for end in ends]),
        tracer.draws,
        tuple(tracer.checkpoints),
        tuple(tracer.marks),
        _differentiated(tracer),
        tracer.blocks,
    )


def _differentiated(tracer: Tracer) -> frozenset[int]:
    """The inputs that lead to a primal, as master weights lead to the copy that is cast from them."""
    inputs = [source.results[0] for source in tracer.sources if isinstance(source, Input)]
    reached = set(tracer.primals)
    if not reached.issubset(inputs):
        for step in reversed(tracer.steps):
            if not reached.isdisjoint(step.results) and len(step.variables) == 1:
                reached.update(step.variables)
    return frozenset(number for number, var in enumerate(inputs) if var in reached)


def describe(leaf: object) -> object:
    """An argument's spec. What is not a tensor, such as a Python number, stays as it is."""
    if isinstance(leaf, np.ndarray | np.generic):
        require_plain(leaf)
        return TensorSpec(leaf.shape, dtype=leaf.dtype)
    return leaf.spec if isinstance(leaf, Tensor) else leaf


def _pins(result: object, outputs: object) -> Sequence[object]:
    if not isinstance(outputs, InOrder):
        return trees.leaves_like(result, outputs, "outputs")
    results = len(trees.leaves(result))
    if len(outputs) > results:
        raise SpmdError(f"{len(outputs)} results are pinned, but there are only {results}")
    return [*outputs, *[None] * (results - len(outputs))]


def _outputs(
    tracer: Tracer, result: object, pins: object, function: str, scope: Scope
) -> list[Output | None]:
    """One for each leaf of the result that is not None."""
    ends: list[Output | None] = []
    numbers = count()
    unguarded = bool(tracer.dims.unknowns.claims)
    leaves: list[tuple[str, object]] = list(trees.paths(result, "result"))
    for (name, leaf), pin in zip(leaves, _pins(result, pins), strict=True):
        if leaf is None:
            ends.append(None)
            continue
        try:
            with scoped(scope):
                leaf = leaf.tensor() if isinstance(leaf, Size) else leaf
            var = tracer.var(leaf if isinstance(leaf, Tensor) else as_array(leaf), scope)
        except SpmdError as error:
            raise SpmdError(f"{name} of {function}: {error}") from None
        if unguarded:
            var, unguarded = tracer.guard(var), False
        ends.append(_output(var, describe(pin), name, next(numbers), scope))
    require_visible(trees.rebuild(result, [None] * len(leaves)), "result")
    return ends


def _output(var: Var, pin: object, name: str, number: int, scope: Scope) -> Output:
    if not isinstance(pin, TensorSpec | None):
        raise SpmdError(f"outputs pins {name} with {pin!r:.60}; use a TensorSpec, or None to leave it open")
    if pin and not fits(pin.shape, var.spec.shape):
        raise SpmdError(f"outputs pins {name} as {pin}, but it is {var.spec}; correct the shape")
    pinned = var.spec.with_layout(pin.layout, pin.mesh) if pin and pin.mesh else None
    return Output(identity(var.spec), (var,), (), scope, pinned, name=name, number=number)


def _definition(fn: Callable[..., object]) -> Scope:
    code = getattr(unwrap(getattr(fn, "func", fn)), "__code__", None)
    ours = str(getattr(fn, "__module__", "")).startswith("spmd.")
    return Scope(code.co_filename, code.co_firstlineno) if code and not ours else Scope(_name(fn), 0)


def _name(fn: Callable[..., object]) -> str:
    return getattr(fn, "__name__", None) or getattr(getattr(fn, "func", fn), "__name__", "function")


def argument_names(fn: Callable[..., object], count: int) -> list[str]:
    try:
        parameters = signature(fn)
    except (TypeError, ValueError):
        return [f"args[{index}]" for index in range(count)]
    try:
        bound = parameters.bind(*range(count))
    except TypeError as error:
        raise SpmdError(f"{_name(fn)}{parameters} cannot take {count} arguments: {error}") from None
    return [
        name if isinstance(taken, int) else f"{name}[{index}]"
        for name, taken in bound.arguments.items()
        for index in range(1 if isinstance(taken, int) else len(taken))
    ]
