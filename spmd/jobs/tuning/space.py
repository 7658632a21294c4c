"""The layouts that a search chooses from. Those that differ only in a key without effect stand once."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import isqrt
from typing import Any, TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError

from ..division import faults
from ..frameworks import framework_of
from ..job import CHOICES, MATERIALIZED, Job
from ..launch.frameworks import framework_faults

Keys: TypeAlias = dict[str, Any]
MESH_KEYS = ("dp", "tp", "pp", "cp", "ep")
MAX_BATCH = 2**20


@dataclass(frozen=True)
class Grid:
    """The layouts on one mesh: a choice from each of three lists."""

    job: Job
    """One of them."""
    passes: list[Keys]
    """How a micro-batch goes through a layer."""
    pipelines: list[Keys]
    shardings: list[Keys]
    workable: Array
    """For each pass and pipeline, whether they go together."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.passes), len(self.pipelines), len(self.shardings)

    @property
    def size(self) -> int:
        return int(self.workable.sum()) * len(self.shardings)

    def keys(self, cell: int) -> Keys:
        """Of the layout at this flat index, but for its mesh."""
        rest, sharding = divmod(cell, len(self.shardings))
        passing, pipeline = divmod(rest, len(self.pipelines))
        return self.passes[passing] | self.pipelines[pipeline] | self.shardings[sharding]

    def layout(self, cell: int) -> Job:
        return replace(self.job, **self.keys(cell))


class Space:
    """Every layout of `job` on `gpus` that can work and that its framework runs, with its `fixed` keys."""

    def __init__(self, job: Job, gpus: int, fixed: Collection[str]) -> None:
        self._job, self._gpus, self._fixed = job, gpus, fixed
        self._suited_pipelines: dict[tuple[int, int], list[bool]] = {}

    def grids(self) -> list[Grid]:
        """Refuses a space without layouts, with the faults of the one that comes nearest."""
        if self._job.global_batch > MAX_BATCH:
            raise SpmdError(
                f"global_batch counts sequences, and is above the limit of {MAX_BATCH:,} for tuning"
            )
        meshes = list(self._meshes())
        if not meshes:
            given = ", ".join(
                f"{key} = {getattr(self._job, key):,}" for key in MESH_KEYS[:4] if key in self._fixed
            )
            raise SpmdError(f"dp × tp × pp × cp cannot be {self._gpus:,} GPUs with {given}")
        jobs = [self._least_faulty(mesh) for mesh in meshes]
        if grids := [self._grid(job) for job in jobs if not _faults(job)]:
            return grids
        nearest = min(jobs, key=lambda job: (len(_faults(job)), -job.dp))
        mesh = ",".join(f"{key}={getattr(nearest, key)}" for key in MESH_KEYS[:4])
        raise SpmdError(
            f"no layout on {self._gpus:,} GPUs can work. On {mesh}, for one, {'; '.join(_faults(nearest))}"
        )

    def _values(self, key: str, free: Iterable[Any]) -> list[Any]:
        return [getattr(self._job, key)] if key in self._fixed else list(free)

    def _meshes(self) -> Iterator[Job]:
        experts = self._job.architecture.experts
        for tp, pp in product(*(self._values(key, divisors(self._gpus)) for key in ("tp", "pp"))):
            for cp in self._values("cp", divisors(self._gpus // (tp * pp))):
                (dp,) = self._values("dp", [self._gpus // (tp * pp * cp)])
                if dp * tp * pp * cp == self._gpus:
                    for ep in self._values("ep", divisors(experts.count if experts else 1)):
                        yield replace(self._job, dp=dp, tp=tp, pp=pp, cp=cp, ep=ep)

    def _passes(self, job: Job) -> list[Keys]:
        contexts = ["all_to_all"] if job.attention in MATERIALIZED else CHOICES["context"]
        options: dict[str, Iterable[Any]] = {
            "micro_batch": divisors(job.global_batch // job.dp)[::-1] or [1],
            "sequence_parallel": [False, True] if job.tp > 1 else [False],
            "context": contexts if job.cp > 1 else ["ring"],
            "recompute": CHOICES["recompute"],
        }
        values = product(*(self._values(key, free) for key, free in options.items()))
        return [dict(zip(options, own, strict=True)) for own in values]

    def _pipelines(self, job: Job) -> list[Keys]:
        """With several chunks, 1f1b is called interleaved."""
        several = self._values(
            "chunks", _chunks(len(job.architecture.layers) // job.pp) if job.pp > 1 else [1]
        )
        schedules = self._values("schedule", CHOICES["schedule"] if job.pp > 1 else ["1f1b"])
        pairs = list(product(several, schedules))
        named = [(n, name) for n, name in pairs if name != ("1f1b" if n > 1 else "interleaved")]
        return [{"schedule": schedule, "chunks": chunks} for chunks, schedule in named or pairs]

    def _shardings(self, job: Job) -> list[Keys]:
        ranks = job.dp * job.cp
        alone, stays = ranks == job.ep == 1, job.pp > 1 and framework_of(job).pipelines_stay_gathered
        distinct = [0, *[1] * (not alone), *[2] * (not stays), 3]
        hybrid = [size for size in divisors(ranks) if 1 < size < ranks]
        return [
            {"zero": zero, "shard_group": group}
            for zero in self._values("zero", distinct)
            for group in self._values("shard_group", [None, *hybrid] if zero else [None])
        ]

    def _least_faulty(self, job: Job) -> Job:
        """The first entry of each list asks least of the sizes. A framework may need another."""
        lists = self._shardings(job), self._pipelines(job), self._passes(job)
        job = replace(job, **lists[0][0], **lists[1][0], **lists[2][0])
        for options in lists:
            if not faults(job) and framework_faults(job):
                job = min((replace(job, **keys) for keys in options), key=lambda job: len(_faults(job)))
        return job

    def _grid(self, job: Job) -> Grid:
        """`job` has no faults. A fault comes of one list alone, or of a pipeline and its micro-batches."""
        pipelines = self._pipelines(job)
        passes = [
            keys
            for keys in self._passes(job)
            if not _faults(replace(replace(job, **keys), micro_batch=job.micro_batch))
        ]
        shardings = [keys for keys in self._shardings(job) if not _faults(replace(job, **keys))]
        workable = [self._suited(job, keys["micro_batch"], pipelines) for keys in passes]
        return Grid(job, passes, pipelines, shardings, np.array(workable))

    def _suited(self, job: Job, micro_batch: int, pipelines: list[Keys]) -> list[bool]:
        key = job.pp, job.dp * micro_batch
        if key not in self._suited_pipelines:
            layouts = (replace(job, micro_batch=micro_batch, **keys) for keys in pipelines)
            self._suited_pipelines[key] = [not _faults(layout) for layout in layouts]
        return self._suited_pipelines[key]


def _faults(job: Job) -> list[str]:
    return faults(job) or framework_faults(job)


@cache
def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def _chunks(layers: int) -> list[int]:
    """For a GPU with so many layers: up to 4, and then the most for each number of layers in a chunk."""
    return sorted({1, *range(1, min(layers, 4) + 1), *(layers // each for each in range(1, layers + 1))})
