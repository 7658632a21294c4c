"""Which single change to a job would help most. The model, the GPUs, the batch and the dtypes stay."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from .division import faults
from .job import CHOICES, Job

WORTHWHILE = 0.02
"""The share of the time, or of the memory if that is short, which a change must save."""


class Figures(NamedTuple):
    job: Job
    step_time: float
    needed_memory: int

    @property
    def fits(self) -> bool:
        return self.needed_memory <= self.job.hardware.memory


class Change(NamedTuple):
    """`estimate(**found.job | change.keys)` has these figures."""

    keys: dict[str, Any]
    step_time: float
    needed_memory: int
    fits: bool


def best_changes(now: Figures, estimate: Callable[[Job], Figures]) -> list[Change]:
    """The fastest that fit. If the job does not and no change makes it, those that save the most memory."""
    job, changes = now.job, []
    for keys in _faster(job) if now.fits else _smaller(job):
        if not faults(changed := replace(job, **keys)):
            then = estimate(changed)
            changes.append(Change(keys, then.step_time, then.needed_memory, then.fits))
    if now.fits:
        changes = [c for c in changes if c.fits and c.step_time < (1 - WORTHWHILE) * now.step_time]
    else:
        changes = [c for c in changes if c.fits or c.needed_memory < (1 - WORTHWHILE) * now.needed_memory]
    changes.sort(key=lambda change: (0, change.step_time) if change.fits else (1, change.needed_memory))
    others = [change for change in changes[1:] if change.keys.keys() != changes[0].keys.keys()]
    return changes[:1] + others[:1]


def _faster(job: Job) -> Iterator[dict[str, Any]]:
    levels = CHOICES["recompute"]
    yield from ({"recompute": level} for level in levels[: levels.index(job.recompute)])
    yield {"micro_batch": 2 * job.micro_batch}
    if job.zero != 1 and job.dp * job.cp > 1:
        yield {"zero": 1}
    if job.pp > 1:
        yield {"schedule": "interleaved", "chunks": 2 * job.chunks}
    if job.dp * job.cp > 1 and not job.overlap_dp:
        yield {"overlap_dp": True}
    if job.tp > 1 and job.sequence_parallel and not job.overlap_tp:
        yield {"overlap_tp": True}
    if job.framework == "torchtitan" and not job.compile:
        yield {"compile": True}
    for dim in ("tp", "pp", "cp"):
        if getattr(job, dim) % 2 == 0:
            yield _regrouped(job, {dim: getattr(job, dim) // 2, "dp": 2 * job.dp})
    yield from _either(job)


def _smaller(job: Job) -> Iterator[dict[str, Any]]:
    levels = CHOICES["recompute"]
    yield from ({"recompute": level} for level in levels[levels.index(job.recompute) + 1 :])
    if job.dp * job.cp > 1:
        yield from ({"zero": stage} for stage in range(job.zero + 1, 4))
    if job.zero and job.shards < job.dp * job.cp:
        yield {"shard_group": job.dp * job.cp}
    if job.pp > 1 and (job.schedule != "1f1b" or job.chunks > 1):
        yield {"schedule": "1f1b", "chunks": 1}
    if job.architecture.experts:
        yield {"ep": 2 * job.ep}
    if job.dp % 2 == 0:
        yield from (_regrouped(job, {d: 2 * getattr(job, d), "dp": job.dp // 2}) for d in ("tp", "pp", "cp"))
    yield from _either(job)


def _either(job: Job) -> Iterator[dict[str, Any]]:
    """The changes that may save both time and memory."""
    if job.micro_batch > 1:
        yield {"micro_batch": job.micro_batch // 2}
    if job.tp > 1 and not job.sequence_parallel:
        yield {"sequence_parallel": True}
    if job.attention not in ("flash2", "cudnn"):
        yield {"attention": "flash2"}
    if not (job.fused_norms or job.compile):
        yield {"fused_norms": True}


def _regrouped(job: Job, sizes: dict[str, Any]) -> dict[str, Any]:
    """Other mesh dims for the same GPUs. What was sharded over all data-parallel ranks still is."""
    return sizes | ({"shard_group": None} if job.zero and job.shard_group == job.dp * job.cp else {})
