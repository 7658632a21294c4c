"""The layouts that a search may estimate: all of a small space, and of a large one the most promising."""

from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple, TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array

from ..headroom import usable_memory
from ..job import Job
from .blocks import Blocks
from .bounds import Bound, GridBounds
from .space import MESH_KEYS, Grid

Progress: TypeAlias = Callable[[float], None]

BANDS = (0.5, 0.7, 0.8, 0.88, 0.94, 1.0, 1.08, 1.25)
"""Guesses at memory, as shares of what is usable. They may be wrong, so each band sends its fastest:"""
PER_PASS, PER_BAND = 4, 2000
"""so many for each entry of a grid's passes, and of those so many in all."""
HOPELESS = 1.5
"""A mesh is left out if its work alone takes so many times the guess for a layout with memory to spare."""


class Rows(NamedTuple):
    """Layouts, with the terms of their bounds: `least`, `guess`, and then the parts and what is omitted."""

    grid: Array
    cell: Array
    usable: Array
    time: Array
    memory: Array

    def take(self, rows: Array) -> "Rows":
        return Rows(*(column[rows] for column in self))

    @classmethod
    def joined(cls, tables: Iterable["Rows"]) -> "Rows":
        return cls(*map(np.concatenate, zip(*tables, strict=True)))


class Candidates:
    """With `everything`, none is left out. `advance` is told the share of the grids that are done."""

    def __init__(self, grids: list[Grid], everything: bool, advance: Progress) -> None:
        self._grids, self._everything = grids, everything
        self.floor = inf
        """No layout that is left out and that may fit takes less time."""
        blocks, tables, roomy = Blocks(grids[0].job), [], inf
        works = [blocks.least_work(grid) for grid in grids]
        for done, index in enumerate(np.argsort(works, kind="stable").tolist()):
            if works[index] > HOPELESS * roomy and not everything:
                self.floor = min(self.floor, works[index])
                break
            tables.append(rows := self._of_grid(index, GridBounds(grids[index], blocks)))
            roomy = rows.time[rows.memory[:, 1] < BANDS[2] * rows.usable, 1].min(initial=roomy)
            advance(done / len(grids))
        self.rows = Rows.joined(tables) if everything else self._thinned(Rows.joined(tables))

    def layout(self, row: int) -> Job:
        return self._grids[int(self.rows.grid[row])].layout(int(self.rows.cell[row]))

    def codes(self) -> Array:
        """[rows, keys]: numbers that are equal where two layouts agree in a key."""
        meshes = [[getattr(grid.job, key) for key in MESH_KEYS] for grid in self._grids]
        numbers: dict[object, int] = {}
        cells = zip(self.rows.grid.tolist(), self.rows.cell.tolist(), strict=True)
        values = ([*meshes[grid], *self._grids[grid].keys(cell).values()] for grid, cell in cells)
        return np.array(
            [[numbers.setdefault(value, len(numbers)) for value in own] for own in values], np.int16
        )

    def _of_grid(self, index: int, bounds: GridBounds) -> Rows:
        grid, time, memory = self._grids[index], bounds.time(), bounds.memory()
        usable, workable = usable_memory(grid.job), np.broadcast_to(grid.workable[..., None], grid.shape)
        chosen = workable if self._everything else workable & _promising(time, memory, usable, workable)
        self._leave_out(time.least, workable & ~chosen & (memory.least <= usable))
        cells = np.flatnonzero(chosen)
        terms = (_terms(bound, chosen) for bound in (time, memory))
        return Rows(np.full(len(cells), index), cells, np.full(len(cells), max(usable, 1)), *terms)

    def _thinned(self, rows: Rows) -> Rows:
        fullness = rows.memory[:, 1] / rows.usable
        bands, by_time = np.searchsorted(BANDS, fullness), np.argsort(rows.time[:, 1], kind="stable")
        chosen = np.zeros(len(bands), bool)
        for band in range(len(BANDS) + 1):
            chosen[by_time[bands[by_time] == band][:PER_BAND]] = True
        chosen[np.argsort(fullness, kind="stable")[:PER_BAND]] = True
        self._leave_out(rows.time[:, 0], ~chosen & (rows.memory[:, 0] <= rows.usable))
        return rows.take(chosen)

    def _leave_out(self, least_time: Array, where: Array) -> None:
        self.floor = float(np.broadcast_to(least_time, where.shape).min(initial=self.floor, where=where))


def _promising(time: Bound, memory: Bound, usable: int, workable: Array) -> Array:
    """For each pass, the fastest few in each band, and the leanest."""
    seconds, needed = (
        np.where(workable, bound.guess, inf).reshape(len(workable), -1) for bound in (time, memory)
    )
    passes = np.arange(len(workable))[:, None]
    order = np.argsort(seconds)
    bands = np.searchsorted(np.multiply(BANDS, usable), needed[passes, order])
    chosen = np.zeros(seconds.shape, bool)
    for band in range(len(BANDS) + 1):
        inside = bands == band
        chosen |= inside & (inside.cumsum(1) <= PER_PASS)
    chosen[passes, order] = chosen.copy()
    chosen[passes, needed.argmin(1, keepdims=True)] = True
    return chosen.reshape(workable.shape)


def _terms(bound: Bound, chosen: Array) -> Array:
    at = np.nonzero(chosen)
    terms = (bound.least, bound.guess, *bound.parts, *bound.omitted)
    return np.stack([np.broadcast_to(term, chosen.shape)[at] for term in terms], axis=1)
