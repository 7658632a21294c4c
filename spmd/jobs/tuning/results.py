"""What a search found, and which of it is worth showing."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import Any

from ..estimates import Estimate
from ..job import LAYOUT_KEYS, Job
from ..trust import MEMORY_ERROR
from .space import MESH_KEYS

RANKED, NEAR_MISSES = 8, 3
"""How many layouts are shown that fit, and how many that do not."""
FASTEST = 16
"""So many layouts that fit are kept beside those. Their plans take megabytes each."""
NEAR = 1.25
"""Of layouts that need at most so many times the GPU's memory, the fastest are the nearest misses."""


@dataclass(frozen=True)
class Tuning:
    layouts: int
    """How many there are to choose from."""
    estimated: int = 0
    kept: tuple[Estimate, ...] = ()
    """Fastest first, and of equally fast ones the leanest."""
    floor: float = 0.0
    """No layout that fits takes fewer seconds."""

    @property
    def fitting(self) -> list[Estimate]:
        return [found for found in self.kept if found.fits]

    @property
    def best_time(self) -> float:
        return min([found.step_time for found in self.fitting], default=inf)

    @property
    def ranking(self) -> list[Estimate]:
        """The best layout of each of the best meshes, and where there are few meshes the runners-up too."""
        fitting = self.fitting
        shown = list(dict.fromkeys([*_one_a_mesh(fitting), *fitting]))[:RANKED]
        return [found for found in fitting if found in shown]

    @property
    def with_room(self) -> Estimate | None:
        """The fastest layout that would still fit if its memory were underestimated by the usual error."""
        return next(filter(_has_room, self.kept), None)

    @property
    def near_misses(self) -> list[Estimate]:
        """Layouts that would win with more memory, or if nothing fits those that need the least."""
        best = self.best_time
        if best == inf:
            return _one_a_mesh(sorted(self.kept, key=lambda found: found.needed_memory))[:NEAR_MISSES]
        faster = [found for found in self.kept if found.step_time < best]
        near = NEAR * self.kept[0].record.hardware.memory
        nearest = _one_a_mesh(sorted(faster, key=lambda found: max(found.needed_memory, near)))[:NEAR_MISSES]
        return sorted(nearest, key=lambda found: found.step_time)

    @property
    def proven(self) -> bool:
        """Whether the bounds rule out every layout that was not estimated."""
        return self.floor >= self.best_time

    @property
    def why_nothing_fits(self) -> str:
        leanest = self.near_misses[0]
        job, kind = leanest.record, max(leanest.memory, key=leanest.memory.__getitem__)
        return (
            f"no layout {'fits' if self.proven else 'was found that fits'} on {job.gpus:,} GPUs: "
            f"the leanest tried, on {mesh_name(job)} with zero {job.zero} and recompute {job.recompute}, "
            f"needs {leanest.needed_memory / 2**30:,.1f} GiB of {job.hardware.memory / 2**30:,.1f}, of which "
            f"{leanest.memory[kind] / 2**30:,.1f} are for the {kind}. "
            "Use more GPUs or larger ones, or leave more layout keys open"
        )

    def with_estimate(self, found: Estimate) -> "Tuning":
        ordered = sorted([*self.kept, found], key=lambda each: (each.step_time, each.peak_memory))
        every = Tuning(self.layouts, kept=tuple(ordered))
        wanted = {*every.fitting[:FASTEST], *every.ranking, *every.near_misses, every.with_room}
        return Tuning(self.layouts, self.estimated + 1, tuple(each for each in ordered if each in wanted))

    def to_json(self) -> dict[str, Any]:
        """The winner's `job` has every key. Each layout has its own."""
        return {
            "job": self.fitting[0].job if self.fitting else None,
            "ranking": list(map(_row, self.ranking)),
            "near_misses": list(map(_row, self.near_misses)),
            "with_room": _row(self.with_room) if self.with_room else None,
            "layouts": self.layouts,
            "estimated": self.estimated,
            "proven": self.proven,
        }


def mesh_name(job: Job) -> str:
    return ",".join(f"{key}={getattr(job, key)}" for key in MESH_KEYS if getattr(job, key) > 1) or "dp=1"


def _has_room(found: Estimate) -> bool:
    return found.needed_memory * (1 + MEMORY_ERROR) <= found.record.hardware.memory


def _row(found: Estimate) -> dict[str, Any]:
    names = "step_time tokens_per_gpu_second mfu peak_memory needed_memory memory fits"
    layout = {key: found.job[key] for key in LAYOUT_KEYS}
    return {"layout": layout} | {name: getattr(found, name) for name in names.split()}


def _one_a_mesh(estimates: Iterable[Estimate]) -> list[Estimate]:
    firsts: dict[str, Estimate] = {}
    for found in estimates:
        firsts.setdefault(mesh_name(found.record), found)
    return list(firsts.values())
