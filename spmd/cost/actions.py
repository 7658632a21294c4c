"""What the instructions of a graph ask of a rank's streams. Kernels that follow each other count as one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, TypeAlias

from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Compute, Free, Instruction, Start, Wait
from spmd.ir.values import Var
from spmd.mesh.steps import Step

from .fusion import shares
from .network import traffic
from .pricing import Prices


@dataclass(slots=True)
class Run:
    """Kernels, one after another."""

    ops: list[Compute] = field(default_factory=list)
    seconds: float = 0.0
    recomputing: float = 0.0
    """The part of `seconds` that repeats the forward pass."""
    multiplying: float = 0.0
    """The part that is matmuls."""
    launches: int = 0


class Begin(NamedTuple):
    """A collective joins the queue of the stream of its mesh dims."""

    instruction: Compute | Start
    step: Step
    seconds: float
    mesh_dims: tuple[str, ...]
    between_nodes: bool
    target: Var | None = None
    """None inside an op."""
    after: Var | None = None
    """The target of a collective that must end first."""


class Await(NamedTuple):
    """Compute stops until a collective ends."""

    target: Var | None
    cover: float = 0.0
    """Seconds of a matmul that works on the pieces as they come or go."""


Action: TypeAlias = Run | Begin | Await


class Actions:
    """Each body is read once."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self.kernel_seconds: dict[Compute, float] = {}
        """Of each op that has been read."""
        self.of = cache(self._read)

    def _read(self, graph: Graph[Instruction]) -> list[Action | Invoke[Instruction]]:
        found = shares(graph, self._prices.kernels, self._prices.software)
        actions: list[Action | Invoke[Instruction]] = []
        for item in self._in_order([step for step in graph.steps if not isinstance(step, Free)]):
            if not isinstance(item, Compute):
                actions.append(item)
                continue
            if not (actions and isinstance(run := actions[-1], Run)):
                actions.append(run := Run())
            (seconds, launches), call = found[item], item.node.call
            self.kernel_seconds[item] = seconds
            run.ops.append(item)
            run.seconds += seconds
            run.recomputing += seconds * (item.node.scope.phase == "recompute")
            run.multiplying += seconds * bool(call.signature.flops and call.op.priced_as != "attention")
            run.launches += self._prices.software.matmul_launches if call.signature.flops else launches
        return list(_with_cover(actions)) if "matmuls" in self._prices.software.overlap else actions

    def _in_order(
        self, steps: list[Instruction | Invoke[Instruction]]
    ) -> Iterator[Compute | Begin | Await | Invoke[Instruction]]:
        after = None
        for step, following in zip(steps, [*steps[1:], None], strict=False):
            if isinstance(step, Compute):
                yield from self._op(step)
            elif isinstance(step, Start):
                yield self._begin(step, step.step)._replace(target=step.target, after=after)
                after = None
            elif not isinstance(step, Wait):
                assert isinstance(step, Invoke)
                yield step
            elif isinstance(following, Start) and following.source is step.target:
                after = step.target  # one stream waits for another, and compute goes on
            else:
                yield Await(step.target)

    def _op(self, op: Compute) -> list[Compute | Begin | Await]:
        blocking, ring = (
            [self._begin(op, step) for step in own]
            for own in self._prices.exchanges(op.node.call, op.strategy)
        )
        before: list[Begin | Await] = [*blocking, Await(None)] if blocking else []
        return [*before, *ring, op, Await(None)] if ring else [*before, op]

    def _begin(self, instruction: Compute | Start, step: Step) -> Begin:
        network = self._prices.network
        axes = traffic(step).axes if step.cost else ()
        names = self._prices.mesh.names(axes)
        return Begin(instruction, step, network.seconds(step), names, network.group(axes).nodes > 1)


def _with_cover(actions: list[Action | Invoke[Instruction]]) -> Iterator[Action | Invoke[Instruction]]:
    """A gather goes piece by piece into the matmuls after it, and a scatter out of those before it."""
    for index, action in enumerate(actions):
        begin = actions[index - 1] if index else None
        if isinstance(action, Await) and isinstance(begin, Begin) and begin.target is action.target:
            at = {"all_gather": index + 1, "reduce_scatter": index - 2}.get(begin.step.kind, -1)
            if 0 <= at < len(actions) and isinstance(run := actions[at], Run):
                pieces = begin.step.src.process_mesh.count(begin.step.axes)
                action = action._replace(cover=min(run.multiplying, begin.seconds) * (1 - 1 / pieces))
        yield action
