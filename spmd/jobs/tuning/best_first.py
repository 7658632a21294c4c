"""Estimates the most promising layout next, until the bounds rule out the rest or the budget is spent."""

import gc
from dataclasses import replace
from math import inf

import numpy as np

from spmd.mesh.dtypes import Array

from ..estimates import estimate_job
from .candidates import Candidates, Progress
from .guesses import Guesses
from .results import NEAR, NEAR_MISSES, RANKED, Tuning

WORTHWHILE = 0.998
"""While there are others, a layout waits its turn unless it may take this share of the time to beat."""
COLLECT_EVERY = 30
"""Plans that are dropped hold cycles, and the collector is off. It is called after so many estimates."""


class Search:
    def __init__(self, candidates: Candidates, layouts: int) -> None:
        self._candidates, self._rows = candidates, candidates.rows
        codes = candidates.codes()
        self._time, self._memory = Guesses(self._rows.time, codes), Guesses(self._rows.memory, codes)
        self._untried = np.ones(len(codes), bool)
        self._best = np.full(self._rows.grid.max() + 1, inf)
        """For each mesh, the least time of a layout that fits."""
        self._found = Tuning(layouts)

    def run(self, budget: int, advance: Progress) -> Tuning:
        """The last few estimates of the budget are for near misses."""
        misses = min(NEAR_MISSES, budget // 10)
        while self._found.estimated < budget - misses and (row := self._next()) is not None:
            self._estimate(row)
            advance(self._found.estimated / budget)
        for _ in range(misses or not self._found.estimated):
            if (row := self._near_miss()) is not None:
                self._estimate(row)
        floor = self._time.least[self._open()].min(initial=min(self._best.min(), self._candidates.floor))
        return replace(self._found, floor=float(floor))

    def _estimate(self, row: int) -> None:
        if self._found.estimated and self._found.estimated % COLLECT_EVERY == 0:
            gc.collect()
        found, mesh = estimate_job(self._candidates.layout(row)), self._rows.grid[row]
        self._found = self._found.with_estimate(found)
        self._untried[row] = False
        self._time.learn(row, found.step_time)
        self._memory.learn(row, found.peak_memory + found.overheads["allocator"])
        if found.fits:
            self._best[mesh] = min(self._best[mesh], found.step_time)

    def _open(self) -> Array:
        return np.asarray(self._untried & (self._memory.least <= self._rows.usable))

    def _next(self) -> int | None:
        """First what may enter the ranking, and then the least unlikely of what the bounds leave open."""
        time, usable, best = self._time.hopeful, self._rows.usable, self._best.min()
        last = np.sort(self._best)[:RANKED][-1]
        to_beat = np.minimum(self._best[self._rows.grid], last) * WORTHWHILE
        fullness = self._memory.likely / usable
        hopeful = self._memory.hopeful / usable if best < inf else fullness
        if (promising := self._open() & (hopeful <= 1) & (time < to_beat)).any():
            return _least(time, promising)
        remote = fullness if best == inf else np.maximum(self._time.excess(best), self._memory.excess(usable))
        return _least(remote, self._open() & (self._time.least < best))

    def _near_miss(self) -> int | None:
        """The fastest that needs a little too much, or else the leanest that would win."""
        time, fullness = self._time.likely, self._memory.likely / self._rows.usable
        if self._best.min() == inf:
            return _least(fullness, self._untried)
        faster = self._untried & (fullness > 1) & (time < self._best.min())
        near = faster & (fullness < NEAR)
        return _least(time, near) if near.any() else _least(fullness, faster)


def _least(values: Array, where: Array) -> int | None:
    return int(np.where(where, values, inf).argmin()) if where.any() else None
