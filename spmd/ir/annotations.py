"""`checkpoint`, `next_stage` and their kin: they change no value, and leave a note for the passes."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeAlias, TypeVar

from spmd.mesh.errors import SpmdError
from spmd.rules.calls import Call
from spmd.rules.registry import lookup
from spmd.tensor import trees
from spmd.tensor.scopes import Phase

from .gradients import Watched
from .program import Checkpoint, Mark
from .tracing import Traced, active_tracer

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Policy: TypeAlias = str | Collection[str] | Callable[[str], bool] | None


def checkpoint(fn: Callable[Parameters, Result], policy: Policy = None) -> Callable[Parameters, Result]:
    """`fn`, of which a plan keeps only the inputs, and recomputes the rest for the backward pass.

    `policy` says whose results to keep as well: "matmuls" for all ops with FLOPs, a list of ops' names,
    or a function that is asked about each name.
    """
    if not callable(fn):
        raise SpmdError(f"checkpoint takes a function, such as one layer, but got {fn!r:.60}")
    keeps = read_policy(policy)

    @wraps(fn)
    def checkpointed(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with repeated("recompute", keeps):
            return fn(*args, **keywords)

    return checkpointed


@contextmanager
def repeated(phase: Phase, keeps: Callable[[Call], bool] = lambda call: False) -> Iterator[None]:
    """A checkpoint around what is traced inside, whose copies count as this phase."""
    if (tracer := active_tracer.get()) is None:
        yield
        return
    start = len(tracer.steps)
    tracer.enclosing.append(set())
    try:
        yield
    finally:
        span, origins = range(start, len(tracer.steps)), frozenset(tracer.enclosing.pop())
        tracer.checkpoints.append(Checkpoint(span, len(tracer.enclosing), keeps, origins, phase))


@contextmanager
def kept() -> Iterator[None]:
    """The innermost checkpoint around this context keeps the results of what is traced inside."""
    tracer = active_tracer.get()
    start = len(tracer.steps) if tracer else 0
    yield
    if tracer and tracer.enclosing:
        tracer.enclosing[-1].update(range(start, len(tracer.steps)))


@contextmanager
def block(number: int) -> Iterator[None]:
    """What is traced inside, and its gradient, belongs to this block of a model; see `planning.blocks`."""
    tracer = active_tracer.get()
    start = len(tracer.steps) if tracer else 0
    yield
    if tracer:
        tracer.blocks.update(dict.fromkeys(range(start, len(tracer.steps)), number))


def read_policy(policy: Policy) -> Callable[[Call], bool]:
    if policy is None:
        return lambda call: False
    if policy == "matmuls":
        return lambda call: call.signature.flops > 0
    if callable(policy):
        return lambda call: bool(policy(call.op.name))
    if not isinstance(policy, list | tuple | set | frozenset):
        raise SpmdError(
            f"a checkpoint's policy is \"matmuls\", a list of ops to keep, or a function of an op's name, "
            f"not {policy!r:.60}"
        )
    kept = set(map(lookup, policy))
    return lambda call: call.op in kept


def next_stage(x: Result) -> Result:
    """`x`, which may be nested. In a plan with a pipeline, a new stage starts here."""
    if tracer := active_tracer.get():
        values = []
        leaves: list[object] = trees.leaves(x)
        for leaf in leaves:
            while isinstance(leaf, Watched):
                leaf = leaf.value
            if isinstance(leaf, Traced):
                values.append(leaf.variable)
        if values:
            tracer.marks.append(Mark(len(tracer.steps), tuple(values)))
    return x
