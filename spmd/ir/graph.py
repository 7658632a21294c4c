"""A sequence of steps, in which a repeated layer stands once. The steps are nodes or instructions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import Generic, Protocol, TypeVar, cast

from spmd.tensor.scopes import Scope

from .nodes import Apply, Node, Seed
from .records import record
from .values import Arg, Var, substituted


class HasOperands(Protocol):
    @property
    def args(self) -> tuple[Arg, ...]: ...

    @property
    def results(self) -> tuple[Var, ...]: ...


T = TypeVar("T", bound=HasOperands, covariant=True)


@record
class Overrides:
    """The scopes and the seeds that a body's nodes have in one use, where they are not the nodes' own."""

    scopes: Mapping[Node, Scope] = field(default_factory=dict)
    seeds: Mapping[Node, Seed] = field(default_factory=dict)

    def scope(self, node: Node) -> Scope:
        return self.scopes.get(node, node.scope)

    def seed(self, node: Apply) -> Seed | None:
        return self.seeds.get(node, node.seed)


NO_OVERRIDES = Overrides()


@record
class Invoke(Generic[T]):
    """One use of a body, which holds no Invoke itself. All uses of a body of nodes get the same layouts."""

    body: "Graph[T]"
    args: tuple[Arg, ...]
    results: tuple[Var, ...]
    overrides: Overrides = NO_OVERRIDES


@record
class Occurrence(Generic[T]):
    """One time that a step runs, with the operands that it has then."""

    step: T
    args: tuple[Arg, ...]
    results: tuple[Var, ...]
    overrides: Overrides = NO_OVERRIDES


@record
class Graph(Generic[T]):
    """Each Var is a parameter or the result of one step, and is defined before it is used."""

    params: tuple[Var, ...]
    steps: tuple[T | Invoke[T], ...]
    results: tuple[Var, ...]

    def counts(self) -> dict[T, int]:
        """Each distinct step, and how often it runs. The steps come in the order of their first run."""
        counts: dict[T, int] = {}
        uses = Counter([step.body for step in self.steps if isinstance(step, Invoke)])
        for step in self.steps:
            if not isinstance(step, Invoke):
                counts[step] = 1
            elif times := uses.pop(step.body, 0):
                for inner in cast(Sequence[T], step.body.steps):  # versions of a body share steps
                    counts[inner] = counts.get(inner, 0) + times
        return counts

    def unrolled(self) -> Iterator[Occurrence[T]]:
        """The steps as they run. Each use of a body gets Vars of its own."""
        for step in self.steps:
            if isinstance(step, Invoke):
                yield from _inlined(step)
            else:
                yield Occurrence(step, step.args, step.results)


def _inlined(invoke: Invoke[T]) -> Iterator[Occurrence[T]]:
    body = invoke.body
    outer = dict(zip(body.results, invoke.results, strict=True))
    renamed = dict(zip(body.params, invoke.args, strict=True))
    for step in body.steps:
        assert not isinstance(step, Invoke)
        args = tuple([substituted(arg, renamed) for arg in step.args])
        results = tuple([outer.get(var) or Var(var.spec) for var in step.results])
        renamed.update(zip(step.results, results, strict=True))
        yield Occurrence(step, args, results, invoke.overrides)
