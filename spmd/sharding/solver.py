"""Solves the integer program with HiGHS: a small one whole, a large one on a shortlist of its columns.

The shortlist comes from putting a price on memory. At each price, propagation gives a good plan and a lower
bound; a small linear program over the plans so far gives the next price (Dantzig-Wolfe decomposition).
HiGHS then combines the parts of those plans.
"""

from collections.abc import Callable
from math import inf
from time import monotonic
from typing import NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array

from .formulation import Formulation
from .highs import Equalities, Model
from .propagation import MAX_SWEEPS, propagate

TOLERANCE = 1e-3
"""A solution is good enough within this share of the cost that choices can affect..."""
SLACK = 5e-4
"""...or within this share of the cost that they cannot."""
SMALL = 12_000
"""Up to this many columns, there is no shortlist."""
MAX_PRICES = 20
MAX_PRICE = 1e4
"""Of a unit of memory. Plans that exceed the limit at this price are as small as any."""


class Solution(NamedTuple):
    picks: list[int] | None
    bound: float
    """No solution takes fewer seconds."""
    peak: float = 0.0
    seconds: float = 0.0
    """The sum of its own prices."""


class _Candidate(NamedTuple):
    picks: list[int]
    used: Array
    cost: float
    peak: float


class Solver:
    def __init__(self, program: Formulation, deadline: float, found: Callable[[list[int]], object]) -> None:
        """`found` is told of each plan on the way, in case time runs out."""
        self.program, self.deadline, self.found = program, deadline, found
        self.equalities = program.equalities()
        self.whole = program.costs.size <= SMALL
        self.pool: list[_Candidate] = []
        if self.whole:
            program.limit_all_moments_if_few()

    def fastest(self, limit: float | None) -> Solution:
        program = self.program
        ceiling = inf if limit is None else limit / program.bytes
        bound = 0.0 if self.whole and limit is None else self._fill_pool(ceiling)
        if self.whole:
            best, proven = self._solve(program.costs, ceiling, whole=True)
            return self._solution(best, max(bound, proven))
        best, _ = self._solve(program.costs, ceiling, whole=False)
        if not program.limits and best is not None and program.costs @ best > bound * (1 + TOLERANCE) + 1e-6:
            # Propagation could not prove its answer. Without memory rows, even a large program is tractable.
            best, proven = self._solve(program.costs, ceiling, whole=True)
            bound = max(bound, proven)
        return self._solution(best, bound)

    def smallest(self) -> Solution:
        """The least peak, whatever it costs in time."""
        costs = self.program.costs / max(self.program.costs.max(), 1e3)
        costs[-1] = 1.0
        return self._solution(self._solve(costs, inf, self.whole)[0], 0.0)

    def _solution(self, values: Array | None, bound: float) -> Solution:
        program = self.program
        seconds = program.floor + bound * program.seconds
        if values is None:
            return Solution(None, seconds)
        peak, own = program.profile(values).max() * program.bytes, float(program.costs @ values)
        return Solution(program.picks_of(values), seconds, peak, program.floor + own * program.seconds)

    def _solve(self, costs: Array, ceiling: float, whole: bool) -> tuple[Array | None, float]:
        """The best solution in the time that is left, and a bound on those in the same columns."""
        program = self.program
        if not (whole or self.pool):
            return None, 0.0
        upper = (
            np.ones(costs.size) if whole else program.columns_of([c.picks for c in self.pool]).astype(float)
        )
        upper[-1] = ceiling
        fitting = [program.values_of(c.picks) for c in self.pool if c.peak <= ceiling]
        start = min(fitting, key=lambda values: float(costs @ values), default=None)
        slack = 1e-6 if costs[-1] else max(SLACK * program.floor / program.seconds, 1e-6)
        while monotonic() < self.deadline:
            model = Model(self.equalities, costs, upper)
            for row in program.limits:
                model.add_limit(row)
            values, bound = model.solve_whole(
                program.variables[-1].stop, TOLERANCE, slack, start, self.deadline
            )
            if values is None:
                break
            if not program.limit_worst_moment(values, values[-1] if costs[-1] else ceiling):
                return values, bound
        return start, 0.0

    def _fill_pool(self, ceiling: float) -> float:
        """Collect plans at ever better prices of memory. Returns a lower bound on the cost."""
        program, prices, bound, cap = self.program, np.zeros(0), 0.0, 0.5
        # With no limit there is one round, and its proof spares HiGHS the whole program.
        sweeps = MAX_SWEEPS * (5 if ceiling == inf else 1)
        for _ in range(MAX_PRICES):
            if monotonic() >= self.deadline:
                break
            costs = program.costs + sum(
                price * row for price, row in zip(prices, program.limits, strict=False)
            )
            unary, pairs = ([costs[span] for span in spans] for spans in (program.variables, program.edges))
            picks, least = propagate(program.problem, unary, pairs, TOLERANCE, self.deadline, sweeps)
            bound = max(bound, least - (prices.sum() * ceiling if prices.size else 0.0))
            values = self._admit(picks)
            fresh = program.limit_worst_moment(values, ceiling)
            if not program.limits:
                break
            mixed, excess, following = self._next_prices(ceiling, cap)
            settled = following.size == prices.size and np.allclose(following, prices, 0.02, 1e-9)
            if excess > 1e-6 and cap < MAX_PRICE:
                cap *= 12
                following = self._next_prices(ceiling, cap)[2]
            elif not fresh and (settled or mixed <= bound * (1 + 5 * TOLERANCE)):
                break
            prices = following
        return bound

    def _admit(self, picks: list[int]) -> Array:
        values = self.program.values_of(picks)
        self.pool.append(
            _Candidate(picks, np.flatnonzero(values[:-1]), self.program.costs @ values, values[-1])
        )
        self.found(picks)
        return values

    def _next_prices(self, ceiling: float, cap: float) -> tuple[float, float, Array]:
        """The cheapest blend of the plans so far, if memory above the ceiling costs `cap`.

        Returns its cost, its excess, and what a unit of memory is worth at each limited moment.
        """
        count = len(self.pool)
        blend = Equalities(np.zeros(count, int), np.arange(count), np.ones(count), np.ones(1))
        costs = np.array([*(candidate.cost for candidate in self.pool), cap])
        model = Model(blend, costs, np.full(count + 1, inf))
        for row in self.program.limits:
            model.add_limit(
                np.array([*(row[candidate.used].sum() for candidate in self.pool), -1.0]), ceiling
            )
        weights = model.solve()
        assert weights is not None
        return float(costs @ weights), float(weights[-1]), np.maximum(-model.duals()[1:], 0.0)
