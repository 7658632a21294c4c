"""How far an estimate may be off. The figures are those of docs/accuracy.md, rounded up."""

from collections.abc import Mapping

from .job import Job
from .launch.frameworks import framework_faults

TIME_ERROR, MEMORY_ERROR = 0.10, 0.05
"""On published runs, roughly the mean error of a step's time, and the largest of allocated memory."""


def caveats(job: Job, needed_memory: int) -> list[str]:
    """First what holds for any job, and then why this one cannot run or where it leaves what was measured."""
    found = [
        f"On published runs, times are off by about {TIME_ERROR:.0%} and allocated memory by under "
        f"{MEMORY_ERROR:.0%}. `spmd calibrate` fits the times to your cluster."
    ]
    if faults := framework_faults(job):
        found.append(f"This layout cannot run as estimated: {'; '.join(faults)}.")
    if job.dtype == "fp8" and _lacks_float8(job):
        found.append(
            f"{job.hardware.name} has no float8 rate, so it may not run fp8 at all; its 16-bit rate is used."
        )
    if abs(needed_memory / job.hardware.memory - 1) < 2 * MEMORY_ERROR:
        found.append(f"The memory is within {2 * MEMORY_ERROR:.0%} of the GPU's, so it may go either way.")
    if job.framework is None:
        found.append("No framework is named, so this is plain eager PyTorch; Megatron-LM keeps less.")
    if any(layer.routed for layer in job.architecture.layers):
        found.append(
            "All experts are taken to get equally many tokens. Uneven routing costs time and memory."
        )
    if job.dtype == "fp8":
        found.append("The memory of fp8 has not been held against a measured allocation.")
    if job.pp > 1 and job.schedule in ("gpipe", "zero_bubble"):
        found.append(f"No measured run has the schedule {job.schedule}.")
    return found


def _lacks_float8(job: Job) -> bool:
    """A single rate stands for every dtype."""
    rates = job.hardware.flops
    return isinstance(rates, Mapping) and not any(name.startswith("float8") for name in rates)
