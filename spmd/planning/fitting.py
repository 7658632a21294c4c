"""Holds a decision against the memory limit, and regathers as few values as will make it fit."""

from collections.abc import Callable
from math import inf
from operator import attrgetter
from typing import NamedTuple

from spmd.cost.memory import Memory
from spmd.cost.pricing import Prices
from spmd.cost.timeline import Timeline
from spmd.passes.order import to_instructions
from spmd.sharding.distinct import DistinctGraph
from spmd.sharding.problem import Decision
from spmd.sharding.regathering import worth_regathering


class Priced(NamedTuple):
    decision: Decision
    seconds: float
    peak: int
    excess: float
    """By how many bytes the peak is above the limit."""

    @property
    def score(self) -> tuple[float, float]:
        return self.excess, self.seconds


class Bracket(NamedTuple):
    """A decision as it is, and as `lean` with all values regathered if it does not fit."""

    plain: Priced
    lean: Priced

    @property
    def promise(self) -> float:
        """About how fast it is with just enough regathered."""
        plain, lean = self
        if lean.excess or not plain.excess:
            return inf
        return plain.seconds + (lean.seconds - plain.seconds) * plain.excess / (plain.peak - lean.peak)


class Fitter:
    """Prices decisions by the ordinary cost model."""

    def __init__(self, graph: DistinctGraph, prices: Prices, limit: int | None) -> None:
        self._graph, self._prices, self._limit = graph, prices, inf if limit is None else limit

    def bracket(self, decision: Decision) -> Bracket:
        plain = self._price(decision)
        cramped = plain.excess or not plain.decision.overlaps
        if not cramped or not (more := worth_regathering(self._graph, self._prices, decision)):
            return Bracket(plain, plain)
        return Bracket(plain, self._price(decision._replace(regathered=decision.regathered.union(more))))

    def narrow(self, bracket: Bracket, in_time: Callable[[], bool]) -> Priced:
        """Bisects on how many values are regathered."""
        best, decision = bracket.lean, bracket.plain.decision._replace(overlaps=True)
        more = worth_regathering(self._graph, self._prices, decision)
        too_few, enough = 0, len(more)
        while enough - too_few > 1 and in_time():
            middle = (too_few + enough) // 2
            tried = self._price(decision._replace(regathered=decision.regathered.union(more[:middle])))
            if tried.excess:
                too_few = middle
            else:
                enough, best = middle, min(tried, best, key=attrgetter("score"))
        return best

    def _price(self, decision: Decision) -> Priced:
        """Overlap is given up where that saves memory which the decision lacks."""
        priced = self._price_as_it_is(decision)
        if priced.excess and decision.overlaps:
            return min(
                priced, self._price_as_it_is(decision._replace(overlaps=False)), key=attrgetter("score")
            )
        return priced

    def _price_as_it_is(self, decision: Decision) -> Priced:
        executable = to_instructions(self._graph, self._prices, decision)
        seconds, peak = Timeline(executable, self._prices).duration, Memory(executable).peak
        return Priced(decision, seconds, peak, max(peak - self._limit, 0))
