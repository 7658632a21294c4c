"""Reverse-mode differentiation. Ops are recorded on a tape as they run, whatever they run on.

The backward pass is ordinary ops too, so it is sharded, traced or differentiated again like any others.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from spmd.mesh.dtypes import as_array, is_complex, is_inexact
from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import is_integer
from spmd.mesh.spec import TensorSpec, replicated
from spmd.rules.calls import Call, bind
from spmd.rules.declaration import Attrs, Op, invoke
from spmd.rules.patterns import fits, write_shape
from spmd.tensor import trees
from spmd.tensor.dispatch import Operand, dispatch, ops
from spmd.tensor.foreign import numpy_only, require_visible
from spmd.tensor.numpy.sizes import sizes_of
from spmd.tensor.scopes import Scope, current_scope, scoped
from spmd.tensor.seeds import draw_seeds, draws_seed, with_seed
from spmd.tensor.tensor import Tensor

from .captures import Captures
from .nodes import Seed, without_seed
from .tracing import Traced, active_tracer

_levels = count(2)
"""DistTensors have level 0 and traced values 1. An inner tape outranks an outer one."""


Backward: TypeAlias = Callable[..., Sequence[Any]]


class Entry(NamedTuple):
    """An op that ran, or else a function from its outputs' gradients to its inputs'."""

    call: Call | Backward
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    scope: Scope
    origin: int | None
    """Its node's, if it was traced."""
    seed: Seed | None = None
    """That of a traced random op. Any other has its seed among its attributes."""


class Tape:
    def __init__(self) -> None:
        self.level = next(_levels)
        self.entries: list[Entry] = []
        self.tracer = active_tracer.get()
        self._captures = self.tracer.captures if self.tracer else Captures(borrowing=False)

    @property
    def next_origin(self) -> int | None:
        return self.tracer.next_origin if self.tracer else None

    def backwards(self) -> Iterator[Entry]:
        """The entries from last to first. What is traced meanwhile has the origin of the one at hand."""
        if self.tracer is None:
            yield from reversed(self.entries)
            return
        outer = self.tracer.origin
        try:
            for entry in reversed(self.entries):
                self.tracer.origin = entry.origin
                yield entry
        finally:
            self.tracer.origin = outer

    def keep(self, values: Sequence[Any], scope: Scope) -> list[Any]:
        """The values as they are now, whatever their owner writes to them later."""
        return [self._captures.keep(x, scope) if type(x) is np.ndarray else x for x in values]

    def owns(self, value: object) -> bool:
        return isinstance(value, Watched) and value.tape is self

    def strip(self, values: Sequence[Any]) -> list[Any]:
        return [x.value if type(x) is Watched and x.tape is self else x for x in values]


class Watched(Tensor):
    """A value that depends on an argument being differentiated."""

    __slots__ = ("_level", "spec", "tape", "value")

    def __init__(self, tape: Tape, value: Any) -> None:
        self.tape, self.value, self._level = tape, value, tape.level
        self.spec = value.spec if isinstance(value, Operand) else replicated(value.shape, value.dtype)

    def _apply(self, op: Op, operands: list[Any], attrs: Attrs, policy: str) -> Any:
        scope, origin = current_scope(), self.tape.next_origin
        inputs = self.tape.keep(operands, scope)
        values = self.tape.strip(inputs)
        if op.random and draws_seed(op, attrs):
            attrs = with_seed(attrs, _next_seed(values))
        with scoped(scope):
            result = dispatch(op, values, attrs, policy)
        several = isinstance(result, tuple)
        outputs = [
            Watched(self.tape, out) if is_inexact(out.dtype) else out
            for out in (result if several else [result])
        ]
        attrs, seed = without_seed(attrs)
        self.tape.entries.append(Entry(bind(op, values, attrs), inputs, outputs, scope, origin, seed))
        return tuple(map(_own, outputs)) if several else outputs[0]

    def _sizes(self) -> tuple[Any, ...]:
        return sizes_of(self.value)

    def _reshard(self, target: TensorSpec) -> Any:
        if not isinstance(self.value, Operand):
            return self
        origin = self.tape.next_origin
        moved = Watched(self.tape, self.value._reshard(target))
        self.tape.entries.append(Entry(lambda g: [g], [self], [moved], current_scope(), origin))
        return moved

    def __copy__(self, _: object = None) -> "Watched":
        """The tape knows a value by its identity, so a copy would get no gradient."""
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"<differentiated {self.spec}>"


def vjp(fn: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`fn(*primals)`, and a function from a cotangent of that result to a tuple of the primals' gradients."""
    if not callable(fn):
        raise SpmdError(f"vjp takes a function and then its arguments, but got {fn!r:.60} first")
    tape = Tape()
    paths: list[tuple[str, object]] = list(trees.paths(primals))
    require_visible(primals, "primal ")
    values = [None if leaf is None else _differentiable(leaf, path) for path, leaf in paths]
    watched = [None if x is None else Watched(tape, x) for x in tape.keep(values, current_scope())]
    if tape.tracer:
        tape.tracer.primals.update(x.variable for x in values if isinstance(x, Traced))
    with numpy_only(fn):
        result = fn(*trees.rebuild(primals, watched))
    outputs = trees.leaves(result)
    require_visible(result, "result")

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        gradients: dict[int, Any] = {}
        for out, seed in zip(outputs, trees.leaves_like(result, cotangent, "the cotangent"), strict=True):
            if tape.owns(out) and seed is not None:
                seed = seed if isinstance(seed, Operand) else as_array(seed)
                if not fits(seed.shape, out.shape):
                    shapes = f"{write_shape(out.shape)}, not {write_shape(seed.shape)}"
                    raise SpmdError(f"a cotangent must have its result's shape, {shapes}")
                _accumulate(gradients, out, seed)
        with np.errstate(all="ignore"):
            for entry in tape.backwards():
                _step_back(tape, entry, gradients)
        for x in watched:
            if x is not None and id(x) not in gradients:
                gradients[id(x)] = ops.full_like(x.value, value=0)
        return tuple(trees.rebuild(primals, [_own(gradients.get(id(x))) for x in watched]))

    return trees.rebuild(result, map(_own, tape.strip(outputs))), pullback


def with_gradient(forward: Callable[..., tuple[Sequence[Any], Backward]], *inputs: Any) -> list[Any]:
    """The outputs of `forward(*inputs)`, which also returns its own backward pass, as an autograd function.

    The gradients are taken as they come, in whichever dtype. Only first derivatives follow from them.
    """
    tape = next((x.tape for x in inputs if isinstance(x, Watched)), None)
    if tape is None:
        return list(forward(*inputs)[0])
    scope, origin = current_scope(), tape.next_origin
    results, backward = forward(*tape.strip(inputs))
    outputs = [Watched(tape, result) for result in results]
    tape.entries.append(Entry(backward, inputs, outputs, scope, origin))
    return outputs


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The gradient of a scalar function with respect to one argument, or a tuple of them for several."""
    both = value_and_grad(fn, argnums)
    return wraps(fn)(lambda *args, **keywords: both(*args, **keywords)[1])


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A scalar function's value and its `grad`, from one forward pass.

    With `has_aux`, the function returns a pair of the scalar and anything else, and the value is that pair.
    """
    numbers: Sequence[Any] = argnums if isinstance(argnums, list | tuple) else [argnums]
    if not callable(fn) or not all(map(is_integer, numbers)):
        raise SpmdError(
            "grad takes a function, and in argnums the position of an argument or a tuple of them"
        )

    @wraps(fn)
    def value_and_gradient(*args: Any, **keywords: Any) -> tuple[Any, Any]:
        chosen = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if len(set(chosen)) < len(numbers):
            raise SpmdError(f"argnums={argnums} must name distinct arguments among the {len(args)} given")

        def partial(*primals: Any) -> Any:
            replaced = dict(zip(chosen, primals, strict=True))
            with numpy_only(fn):
                return fn(*(replaced.get(index, arg) for index, arg in enumerate(args)), **keywords)

        value, pullback = vjp(partial, *(args[index] for index in chosen))
        if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
            raise SpmdError("with has_aux, the function must return a pair: the scalar, and anything else")
        out = value[0] if has_aux else value
        if isinstance(out, dict | list | tuple | None) or trees.is_record(out) or np.shape(out) != ():
            got = f"shape {write_shape(out.shape)}" if hasattr(out, "shape") else f"a {type(out).__name__}"
            raise SpmdError(f"grad needs a function that returns one scalar, not {got}; sum it, or use vjp")
        seed = np.ones((), getattr(out, "dtype", float))
        if is_complex(seed.dtype):
            raise SpmdError(f"grad needs a real scalar, not {seed.dtype}; take np.real or abs, or use vjp")
        gradients = pullback((seed, None) if has_aux else seed)
        return value, gradients if isinstance(argnums, list | tuple) else gradients[0]

    return value_and_gradient


def _next_seed(operands: Sequence[object]) -> Seed | int:
    """The seed that an op on these would draw. The tape draws it, so that the gradient can have it too."""
    for operand in operands:
        while isinstance(operand, Watched):
            operand = operand.value
        if isinstance(operand, Traced):
            return operand.tracer.draw()
    return draw_seeds(1)


def _own(value: Any) -> Any:
    """What the caller may change in place, without changing the tape or another gradient."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _differentiable(leaf: Any, path: str) -> Any:
    if isinstance(leaf, TensorSpec):
        raise SpmdError(f"the spec {leaf} has no data; use spmd.plan(spmd.grad(fn), spec)")
    value = leaf if isinstance(leaf, Operand) else as_array(leaf)
    if not is_inexact(value.dtype):
        raise SpmdError(
            f"only floats have gradients, but primal {path} holds {value.dtype}; cast it or leave it out"
        )
    return value


def _step_back(tape: Tape, entry: Entry, gradients: dict[int, Any]) -> None:
    if gradients.keys().isdisjoint(map(id, entry.outputs)):
        return
    incoming = [gradients.pop(id(out), None) for out in entry.outputs]
    call, inputs, outputs = entry.call, tape.strip(entry.inputs), tape.strip(entry.outputs)
    with scoped(entry.scope.backward()):
        if not isinstance(call, Call):
            for target, gradient in zip(entry.inputs, call(*incoming), strict=True):
                if tape.owns(target) and gradient is not None:
                    _add(gradients, target, gradient)
            return
        op = call.op
        unread = call.signature.shape_only
        needed = [i for i, x in enumerate(entry.inputs) if x is not inputs[i] and i not in unread]
        if not needed:
            return
        if op.grad is None:
            raise SpmdError(f"{entry.scope}: {op.name} has no gradient; give it one, or do without it")
        inputs += [None] * (len(call.inputs) - len(inputs))
        attrs = with_seed(call.attrs, entry.seed) if entry.seed else call.attrs
        found = invoke(op.grad, [ops, call.pack(incoming), call.pack(outputs), *inputs], attrs)
        for index in needed:
            gradient = found[index] if index < len(found) else None
            gradient = gradient() if callable(gradient) else gradient
            if gradient is not None:
                _accumulate(gradients, entry.inputs[index], gradient)


def _accumulate(gradients: dict[int, Any], target: Watched, gradient: Any) -> None:
    """Add to a value's gradient, summed over the dims it was broadcast along and in its dtype."""
    if not isinstance(gradient, Operand):
        gradient = as_array(gradient)
    if is_complex(gradient.dtype) and not is_complex(target.dtype):
        gradient = ops.real(gradient)
    have, want = getattr(gradient, "spec", gradient).shape, target.spec.shape
    if have != want and (len(have) != len(want) or any(a == 1 != b for a, b in zip(want, have, strict=True))):
        gradient = ops.reduce_as(gradient, target.value)
    if gradient.dtype != target.spec.dtype:
        gradient = ops.cast(gradient, dtype=target.dtype)
    _add(gradients, target, gradient)


def _add(gradients: dict[int, Any], target: Watched, gradient: Any) -> None:
    key = id(target)
    gradients[key] = ops.add(gradients[key], gradient) if key in gradients else gradient
