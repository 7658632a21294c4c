"""The search for the fastest layouts of one program within a memory limit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

from spmd.cost.pricing import Prices
from spmd.passes.scheduling import in_flight
from spmd.rules.calls import Call
from spmd.rules.strategies import Strategy
from spmd.sharding.candidates import options, options_like, searched_roles
from spmd.sharding.choosing import choose_layouts, shrink_layouts
from spmd.sharding.distinct import DistinctGraph
from spmd.sharding.problem import Decision, Problem
from spmd.sharding.regathering import with_regathering
from spmd.sharding.rounds import Roles, Round, Rounds

from .fitting import Bracket, Fitter, Priced

QUICK = 12_000
"""With three or more mesh dims and more reshards to price than this, a search starts with a few at a time."""
SLOW = 150_000
"""With more than this, it never takes all at once."""
RETRIES = 6
"""How often the solver's limit is lowered when its model of memory turns out too hopeful."""
CRAMPED = 0.01
"""A limit that costs more than this share of the time is worth recomputing for."""


class _OutOfTime(Exception):
    """Ends the search before the solver has started."""


def _least_work(call: Call) -> float:
    return call.signature.work({}) if call.signature.work else 1.0


def least_compute(graph: DistinctGraph, prices: Prices) -> float:
    """No plan is faster than its matmuls split evenly, with nothing moved."""
    seconds = sum(
        count
        * node.call.signature.flops
        * _least_work(node.call)
        / prices.kernels.rate(node.call.flops_dtype)
        for node, count in zip(graph.nodes, graph.counts, strict=True)
        if node.call.signature.flops
    )
    return seconds / (prices.mesh.size * len(graph.program.settings.submeshes))


class Search:
    """Keeps the best decision so far: the fastest that fits, or while none does, the smallest."""

    def __init__(
        self, graph: DistinctGraph, prices: Prices, limit: int | None, tell: Callable[[str], None]
    ) -> None:
        self.graph, self._prices, self._limit, self._tell = graph, prices, limit, tell
        self._fitter = Fitter(graph, prices, limit)
        self._brackets: list[Bracket] = []
        self._deadline, self._bound = inf, least_compute(graph, prices)
        self.is_finished = False
        """Whether all strategies have been searched, in the time given."""
        for start in self._starts():
            if not self._offer(start).plain.excess:
                break

    @property
    def best(self) -> Priced:
        return min((priced for pair in self._brackets for priced in pair), key=lambda priced: priced.score)

    @property
    def score(self) -> tuple[float, float]:
        """About that of `best`, after `regather_less`."""
        return min([self.best.score, *[(0, pair.promise) for pair in self._brackets if pair.promise < inf]])

    @property
    def gap(self) -> float:
        """The share of the best time that lies above the lower bound."""
        return max(1 - self._bound / self.best.seconds, 0.0) if self.best.seconds else 0.0

    @property
    def is_cramped(self) -> bool:
        """Whether more memory would help."""
        fastest = min(bracket.plain.seconds for bracket in self._brackets)
        return self.score > (0, fastest * (1 + CRAMPED))

    def run(self, deadline: float) -> None:
        self._deadline, grid = deadline, self._prices.mesh.shape
        roles = searched_roles(self.graph, grid)
        rounds = Rounds(self.graph, grid, roles, QUICK)
        with suppress(_OutOfTime):
            if not rounds.affords(rounds.whole):
                self._solve_in_rounds(rounds, roles)
            if Rounds(self.graph, grid, roles, SLOW).affords(rounds.whole):
                bound = self._solve(partial(options, self.graph, grid, roles, rounds.whole))
                self._bound = max(self._bound, bound)
        self.is_finished = monotonic() < deadline

    def run_like(self, other: "Search", deadline: float) -> None:
        """Try only the strategies that are best for a program which recomputes more or less."""
        self._deadline, own = deadline, self.best.decision.strategies
        with suppress(_OutOfTime):
            self._solve(lambda: options_like(self.graph, own, other.graph, other.best.decision.strategies))

    def regather_less(self, deadline: float) -> None:
        """Until this is called, a decision that does not fit regathers all that it can."""
        for bracket in sorted(self._brackets, key=lambda bracket: bracket.promise):
            if bracket.promise >= self.best.seconds or monotonic() >= deadline:
                break
            self._report("choosing what to regather")
            narrowed = self._fitter.narrow(bracket, lambda: monotonic() < deadline)
            self._brackets.append(Bracket(narrowed, narrowed))

    def _starts(self) -> Iterator[Decision]:
        """What `plan` gives, without `regather` and with it, and then a simple sharding of everything."""
        decision = choose_layouts(self.graph, self._prices)
        yield with_regathering(self.graph, decision, weights=False)
        yield with_regathering(self.graph, decision, weights=True)
        if self.best.excess:
            yield shrink_layouts(self.graph, self._prices, decision)

    def _offer(self, decision: Decision) -> Bracket:
        for bracket in self._brackets:
            if bracket.plain.decision._replace(overlaps=True) == decision:
                return bracket
        self._brackets.append(self._fitter.bracket(decision))
        return self._brackets[-1]

    def _check_time(self) -> None:
        if monotonic() >= self._deadline:
            raise _OutOfTime

    def _solve_in_rounds(self, rounds: Rounds, roles: list[Roles]) -> None:
        def solve(turn: Round) -> None:
            chosen = self.best.decision.strategies
            self._solve(partial(options, self.graph, self._prices.mesh.shape, roles, turn, chosen))

        for turn in rounds.coarse():
            solve(turn)
        before = None
        while self.score != before:
            before = self.score
            for turn in rounds.fine():
                solve(turn)

    def _solve(self, choices: Callable[[], list[list[Strategy]]]) -> float:
        """Offer what the solver finds among these. Returns its lower bound, in the timeline's terms."""
        from spmd.sharding.footprint import Footprint
        from spmd.sharding.formulation import Formulation
        from spmd.sharding.solver import Solution, Solver

        self._check_time()
        self._report("pricing every strategy")
        limit, settings = self._limit, self.graph.program.settings
        problem = Problem(
            self.graph, self._prices, choices(), transient=limit is not None, check_time=self._check_time
        )
        footprint = None if limit is None else Footprint(problem, in_flight(settings))
        typical = self.best.seconds * len(settings.submeshes), max(limit or 0, self.best.peak / 100, 1)
        program = Formulation(problem, footprint, *typical)
        doing = f"solving for {len(program.costs):,} unknowns"

        def found(picks: list[int]) -> int:
            peak = min(priced.peak for priced in self._offer(problem.decision(picks)))
            self._report(doing)
            return peak

        def peak_of(solution: Solution) -> float:
            return inf if solution.picks is None else found(solution.picks)

        self._report(doing)
        solver = Solver(program, self._deadline, found)
        solution = first = solver.fastest(limit)
        peak = peak_of(solution)
        for _ in range(RETRIES):
            if limit is None or peak <= limit or solution.picks is None:
                break
            self._report("solving again with less memory")
            solution = solver.fastest(solution.peak * min(limit / peak, 0.999))
            peak = peak_of(solution)
        if limit is not None and peak > limit and monotonic() < self._deadline:
            self._report("looking for the least memory")
            least = solver.smallest()
            if peak_of(least) <= limit:
                peak_of(solver.fastest(least.peak * (1 + 1e-6)))
        if first.picks is None or first.seconds <= 0:
            return 0.0
        return float(first.bound / first.seconds * self._offer(problem.decision(first.picks)).plain.seconds)

    def _report(self, doing: str) -> None:
        best = self.best
        if best.excess:
            self._tell(f"{doing}; nothing fits yet (least {best.peak:,} bytes)")
        else:
            self._tell(f"{doing}; best so far {best.seconds * 1e3:.4g} ms")
