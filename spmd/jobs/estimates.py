"""`estimate`: how long a job's step takes, and whether it fits."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

from spmd.cost.hardware import Hardware
from spmd.cost.sources import Kind
from spmd.mesh.drawable import Drawable
from spmd.planning.bottlenecks import Bottleneck, memory_bottleneck
from spmd.planning.planners import without_collections

from .advice import Change, Figures, best_changes
from .headroom import overheads
from .job import Job, read_job
from .plans import JobPlan
from .precision import Precision
from .trust import caveats
from .utilization import peak_flops, token_flops


def estimate(model: object = None, **job: Any) -> "Estimate":
    """Plan a training step of a Hugging Face config, and price it. docs/jobs.md has the keys of a job.

    `spmd.estimate("config.json", sequence=8192, global_batch=128, dp=8, tp=8, zero=1)`
    """
    return estimate_job(read_job({"model": model, **job}))


def estimate_job(job: Job) -> "Estimate":
    with without_collections():
        return Estimate(job, JobPlan(job, Precision.of(job)))


class Estimate(Drawable):
    """What `estimate` returns. Memory is that of the fullest GPU, in bytes."""

    def __init__(self, record: Job, plan: JobPlan) -> None:
        self.record, self.plan = record, plan
        self.step_time = plan.nominal_time
        """In seconds."""

    @property
    def job(self) -> dict[str, Any]:
        """Every key, so that `estimate(**found.job)` gives the same."""
        return self.record.to_keys()

    @property
    def parameters(self) -> int:
        return self.record.architecture.parameters

    @property
    def tokens_per_gpu_second(self) -> float:
        return self.record.global_batch * self.record.sequence / self.record.gpus / self.step_time

    @property
    def mfu(self) -> float:
        """The share of the peak FLOPs that the model needs, without recomputation and masked attention."""
        return self.tokens_per_gpu_second * token_flops(self.record) / peak_flops(self.record)

    @property
    def peak_memory(self) -> int:
        """What is allocated, as `torch.cuda.max_memory_allocated` counts it."""
        return self.plan.peak_memory

    @property
    def memory(self) -> dict[Kind, int]:
        """`peak_memory` by kind: weights, gradients, optimizer, activations and buffers."""
        return dict(self.plan.memory)

    @property
    def overheads(self) -> dict[str, int]:
        """What CUDA, NCCL and the allocator take beside `peak_memory`."""
        return overheads(self.record, self.memory)

    @property
    def needed_memory(self) -> int:
        return self.peak_memory + sum(self.overheads.values())

    @property
    def fits(self) -> bool:
        return self.needed_memory <= self.record.hardware.memory

    @cached_property
    def bottleneck(self) -> Bottleneck:
        """Memory if the job does not fit, and otherwise what costs the most time."""
        return (self.fits and self.plan.bottleneck) or memory_bottleneck(self.memory)

    @cached_property
    def advice(self) -> list[Change]:
        """The one or two changes that would help most, each estimated in turn."""
        return best_changes(self._figures(), estimate=lambda job: estimate_job(job)._figures())

    @property
    def trust(self) -> list[str]:
        """How far the figures may be off, in sentences."""
        return caveats(self.record, self.needed_memory)

    def to_json(self) -> dict[str, Any]:
        """All that `spmd estimate` shows, as plain data."""
        names = "job parameters step_time tokens_per_gpu_second mfu peak_memory memory overheads fits trust"
        return {name: getattr(self, name) for name in names.split()} | {
            "gpus": self.record.gpus,
            "bottleneck": self.bottleneck.to_json(),
            "advice": [change._asdict() for change in self.advice],
            "plan": self.plan.summary_json(),
        }

    def on(self, hardware: str | PathLike[str] | Mapping[str, Any] | Hardware) -> "Estimate":
        """The same plan, priced on other hardware."""
        job = replace(self.record, hardware=Hardware.load(hardware))
        return Estimate(job, JobPlan(job, Precision.of(job), self.plan.executable))

    def _figures(self) -> Figures:
        return Figures(self.record, self.step_time, self.needed_memory)

    def __repr__(self) -> str:
        verdict = "fits" if self.fits else "does not fit"
        return (
            f"<estimate on {self.plan.mesh}: {self.step_time:.3g} s a step, MFU {self.mfu:.0%}, "
            f"{self.peak_memory / 2**30:.1f} GiB, {verdict}>"
        )
