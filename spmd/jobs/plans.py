"""From a job to its executable, which no hardware changes, and to its plan."""

from dataclasses import replace
from itertools import islice

from spmd.cost.hardware import Hardware
from spmd.cost.pricing import Prices
from spmd.ir.instructions import Executable
from spmd.ir.settings import Pipeline, Settings
from spmd.ir.tracing import trace
from spmd.planning.blocks import plan_blocks
from spmd.planning.plans import Plan, Reference
from spmd.planning.settings import configured

from .division import layers_per_stage, require_workable
from .frameworks import framework_of, software_of
from .job import Job
from .precision import Precision
from .ranks import Ranks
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
    return plan_blocks(short, stages, settings, preallocated=framework_of(job).gradient_buffer)


def prices_of(job: Job, executable: Executable, hardware: Hardware) -> Prices:
    settings = executable.settings
    assert settings.mesh
    return Prices(settings.mesh, hardware, settings.along, software_of(job))


def plan_of(job: Job, executable: Executable, precision: Precision) -> Plan:
    """Its reference is a trace of the step with all its layers."""
    training = Training(job, job.architecture.layers, Ranks(job, job.pp), precision)
    written = trace(training.step, training.arguments())
    program = replace(written, settings=executable.settings)
    return Plan(Reference(training.step, written), program, executable, prices_of(job, executable, job.hardware))
