"""What a GPU's memory must hold beside a job's tensors."""

from .job import Job

CONTEXT = 0.75 * 2**30
"""Bytes for the driver, the CUDA context, the loaded kernels, and the workspaces of cuBLAS and cuDNN."""
COMMUNICATOR = 0.4 * 2**30
"""Bytes of NCCL's buffers for each group of ranks that talk."""
ALLOCATOR = 0.05
"""What PyTorch's caching allocator reserves and cannot use, as a share of what is allocated."""


def usable_memory(job: Job) -> int:
    """The most that may be allocated on a GPU if the job is to fit."""
    groups = sum(size > 1 for size in (job.dp * job.cp, job.tp, job.pp, job.cp, job.ep))
    return max(int((job.hardware.memory - CONTEXT - groups * COMMUNICATOR) / (1 + ALLOCATOR)), 0)
