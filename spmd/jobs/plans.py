"""From a job to its executable, which no hardware changes, and to its plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from spmd.cost.kinds import buffer_kinds
from spmd.cost.memory import Memory
from spmd.cost.peak import memory_by_kind
from spmd.cost.pricing import Prices
from spmd.cost.sources import Kind
from spmd.ir.instructions import Executable
from spmd.ir.program import Program
from spmd.ir.settings import Pipeline, Settings
from spmd.ir.tracing import trace
from spmd.ir.values import Var
from spmd.planning.blocks import plan_blocks
from spmd.planning.plans import Plan, Reference
from spmd.planning.settings import configured
from spmd.planning.steady_state import extrapolated, shortened

from .division import layers_per_stage, require_workable
from .frameworks import framework_of, software_of
from .job import Job
from .precision import Precision
from .ranks import Ranks
from .samples import sample_arguments
from .training import BATCH, DONATE, Training


def build_executable(job: Job, precision: Precision) -> Executable:
    """Only each distinct layer is traced and planned."""
    require_workable(job)
    layers = job.architecture.layers
    distinct = list(dict.fromkeys(layers))
    ranks = Ranks(job, pp=len(distinct) + 2)
    training, schedule = Training(job, distinct, ranks, precision), job.schedule if job.pp > 1 else "1f1b"
    short = trace(training.step, training.arguments())
    short = configured(short, ranks.mesh, DONATE, job.microbatches, BATCH, Pipeline("pp", schedule))

    blocks = (1 + distinct.index(layer) for layer in layers)
    stages = [list(islice(blocks, count)) for count in layers_per_stage(job)]
    stages[0].insert(0, 0)
    stages[-1].append(len(distinct) + 1)
    pipeline = Pipeline(0, schedule, job.stages // job.pp)
    settings = Settings(Ranks(job, job.pp).mesh, pipeline, job.microbatches)
    return plan_blocks(short, stages, settings, framework_of(job).gradient_buffer, software_of(job).overlap)


class JobPlan(Plan):
    """The plan of a job's step. All its layers are traced only when it is run, checked or listed."""

    def __init__(self, job: Job, precision: Precision, executable: Executable | None = None) -> None:
        """`executable` is that of a job which differs in nothing but its hardware."""
        self._job, self._precision, self.name = job, precision, "step"
        executable = executable or build_executable(job, precision)
        mesh, along = executable.settings.mesh, executable.settings.along
        assert mesh
        self._adopt(executable, Prices(mesh, job.hardware, along, software_of(job)))
        self._short = shortened(executable)

    def sample_arguments(self, rng: np.random.Generator) -> Sequence[object]:
        return sample_arguments(self._training, rng)

    @cached_property
    def _training(self) -> Training:
        job = self._job
        return Training(job, job.architecture.layers, Ranks(job, job.pp), self._precision)

    @cached_property
    def reference(self) -> Reference:  # type: ignore[override]
        training = self._training
        return Reference(training.step, trace(training.step, training.arguments()))

    @cached_property
    def program(self) -> Program:  # type: ignore[override]
        return replace(self.reference.program, settings=self.executable.settings)

    @cached_property
    def nominal_time(self) -> float:
        if self._short is self.executable:
            return self._timeline.duration
        return extrapolated(self._short, self._job.microbatches, self._prices)

    @cached_property
    def peak_memory(self) -> int:
        return self._short_memory.peak

    @cached_property
    def memory(self) -> dict[Kind, int]:
        return memory_by_kind(self._short, self._short_memory, self._kinds)

    @cached_property
    def _short_memory(self) -> Memory:
        return self._memory if self._short is self.executable else Memory(self._short)

    @cached_property
    def _kinds(self) -> Mapping[Var, Kind]:
        """Below ZeRO-3 the masters are the optimizer's, and the weights are made of them before the loop."""
        executable = self.executable
        count = len(executable.settings.donations) // len(DONATE)
        sources: list[Kind] = ["weights" if self._job.zero == 3 else "optimizer"] * count
        sources += ["optimizer"] * (2 * count)
        sources += ["activations"] * (executable.params[-1].number + 1 - len(sources))
        kinds = buffer_kinds(sources, executable)
        prepared = (
            step for f in executable.fragments if f.part.phase == "prepare" for step in f.instructions
        )
        kinds |= {var: "weights" for step in prepared for var in step.results if kinds[var] != "gradients"}
        return kinds
