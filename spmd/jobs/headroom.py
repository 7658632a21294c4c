"""What a GPU's memory must hold beside a job's tensors. docs/jobs.md says how far these sizes are known."""

from collections.abc import Mapping

from spmd.cost.sources import Kind

from .job import Job

CONTEXT = 0.75 * 2**30
"""Bytes for the driver, the CUDA context, the loaded kernels, and the workspaces of cuBLAS and cuDNN."""
COMMUNICATOR = 0.4 * 2**30
"""Bytes of NCCL's buffers for each group of ranks that talk."""
FRAGMENTATION = 0.15
"""What PyTorch's caching allocator loses between blocks, as a share of those that come and go."""


def overheads(job: Job, memory: Mapping[Kind, int]) -> dict[str, int]:
    """By name, given what is allocated of each kind."""
    fragments = int(FRAGMENTATION * (memory["activations"] + memory["buffers"]))
    return {"CUDA and NCCL": _libraries(job), "allocator": fragments}


def usable_memory(job: Job) -> int:
    """A job that allocates more cannot fit, however little its allocator loses."""
    return max(job.hardware.memory - _libraries(job), 0)


def _libraries(job: Job) -> int:
    groups = sum(size > 1 for size in (job.dp * job.cp, job.tp, job.pp, job.cp, job.ep))
    return int(CONTEXT + groups * COMMUNICATOR)
