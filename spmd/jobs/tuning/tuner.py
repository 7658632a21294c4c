"""`tune`: the layouts of a job, fastest first."""

from collections.abc import Collection
from typing import Any

from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import MAX_RANKS, is_integer
from spmd.mesh.words import int_if_whole
from spmd.planning.planners import without_collections

from ..estimates import Estimate
from ..job import Job, read_job
from .best_first import Search
from .candidates import Candidates, Progress
from .results import NEAR_MISSES, Tuning
from .space import Space

BUDGET, MAX_BUDGET = 60, 10_000
"""Estimates for a large space."""
SMALL = 600
"""A space of at most so many layouts has no budget."""
_BOUNDING = 0.2
"""The share of the progress that comes before the first estimate."""


def tune(
    model: object = None, *, gpus: int | None = None, budget: int | None = None, **job: Any
) -> list[Estimate]:
    """Estimates of layouts on `gpus` that fit, fastest first. A layout key that is given stays fixed.

    `best, *others = spmd.tune("config.json", gpus=64, sequence=8192, global_batch=128)`

    With a framework, only layouts that it can run are tried. `budget` is how many estimates the search may
    make; docs/tune.md says when it misses nothing. If nothing fits, the error says what comes closest.
    """
    given = [key for key, value in job.items() if value is not None]
    budget = None if budget is None else _count("budget", budget, MAX_BUDGET)
    tuning = tune_job(read_job({"model": model, **job}), given, _count("gpus", gpus, MAX_RANKS), budget)
    if not tuning.fitting:
        raise SpmdError(tuning.why_nothing_fits)
    return tuning.fitting


def tune_job(
    job: Job, given: Collection[str], gpus: int, budget: int | None = None, advance: Progress = lambda _: None
) -> Tuning:
    """The job's keys that are `given` stay fixed. `advance` is told the share of the work that is done."""
    with without_collections():
        grids = Space(job, gpus, given).grids()
        layouts = sum(grid.size for grid in grids)
        budget = budget or (layouts + NEAR_MISSES if layouts <= SMALL else BUDGET)
        candidates = Candidates(grids, layouts <= MAX_BUDGET, lambda done: advance(done * _BOUNDING))
        return Search(candidates, layouts).run(
            budget, lambda done: advance(_BOUNDING + done * (1 - _BOUNDING))
        )


def _count(name: str, value: object, most: int) -> int:
    number = int_if_whole(value)
    if not is_integer(number) or not 1 <= number <= most:
        raise SpmdError(f"{name} must be a whole number from 1 to {most:,}, not {value!r:.60}")
    return int(number)
