"""Plans a program by propagation, as it is written and as the rewrites would have it, and keeps the best."""

from functools import cached_property
from math import inf

from spmd.cost.memory import Memory
from spmd.cost.pricing import Prices
from spmd.cost.timeline import Timeline
from spmd.ir.graph import Invoke
from spmd.ir.instructions import Executable
from spmd.ir.program import Program
from spmd.mesh.errors import SpmdError
from spmd.passes import order
from spmd.sharding.choosing import choose_layouts
from spmd.sharding.distinct import DistinctGraph
from spmd.sharding.problem import Decision
from spmd.sharding.regathering import with_regathering

FASTER = 0.999
SMALLER, SLOWER = 0.95, 1.01
"""A rewrite pays if it leaves this share of the time, or this share of the memory and about the time."""
WORTH_MEMORY = 0.98
"""Overlap that raises the peak of a program without layers must leave no more than this share of the time."""


class Draft:
    """Nothing is planned until it is asked for."""

    def __init__(self, program: Program, prices: Prices, strict: bool, regather: bool) -> None:
        self.program, self._prices, self._strict, self._regather = program, prices, strict, regather

    @cached_property
    def graph(self) -> DistinctGraph:
        return DistinctGraph(order.run_graph_passes(self.program))

    @cached_property
    def _decision(self) -> Decision:
        decision = choose_layouts(self.graph, self._prices, self._strict)
        return with_regathering(self.graph, decision, self._regather)

    @cached_property
    def _without_overlap(self) -> Executable:
        return order.to_instructions(self.graph, self._prices, self._decision._replace(overlaps=False))

    @cached_property
    def executable(self) -> Executable:
        overlapping = order.to_instructions(self.graph, self._prices, self._decision)
        if self._regather or any(isinstance(step, Invoke) for step in self.graph.program.steps):
            return overlapping  # it holds the buffers of one more layer among many
        plain = self._without_overlap
        if Memory(overlapping).peak <= Memory(plain).peak:
            return overlapping
        with_it, without = (Timeline(each, self._prices).duration for each in (overlapping, plain))
        return overlapping if with_it < WORTH_MEMORY * without else plain

    @cached_property
    def costs(self) -> tuple[float, int] | None:
        """Its seconds and its peak memory, or None if it is refused.

        All collectives count, hidden or not, and matmuls. The pads and stacks of a rewrite would fuse.
        """
        try:
            plain = self._without_overlap
            return Timeline(plain, self._prices.rough).duration, Memory(plain).peak
        except SpmdError:
            return None

    def beats(self, other: "Draft", limit: float) -> bool:
        """Whoever regathers has asked to save memory, whatever it costs."""
        if not (self.costs and other.costs):
            return bool(self.costs)
        (seconds, peak), (before, held) = self.costs, other.costs
        if peak < SMALLER * held:
            return seconds <= SLOWER * before or self._regather or held > limit
        return seconds < FASTER * before and peak <= max(held, limit)


def best_draft(
    program: Program, prices: Prices, strict: bool = False, regather: bool = False, limit: int | None = None
) -> Draft:
    best = Draft(program, prices, strict, regather)
    for rewrite in order.REWRITES:
        if (rewritten := rewrite(best.program)) is not best.program:
            draft = Draft(rewritten, prices, strict, regather)
            best = draft if draft.beats(best, inf if limit is None else limit) else best
    return best
