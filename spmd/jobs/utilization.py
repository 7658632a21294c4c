"""The two sides of MFU. No time is derived from them."""

from collections import Counter

from spmd.mesh.dtypes import as_dtype

from .job import Job
from .precision import FORWARD_FLOAT8, Precision


def token_flops(job: Job) -> float:
    """Of both passes: 6 for each weight that a token meets, and for each feature that it attends."""
    model, length = job.architecture, job.sequence
    looked_up = (model.learned_positions + model.vocabulary * (not model.tied_embeddings)) * model.hidden
    windows = Counter([min(layer.window or length, length) for layer in model.layers])
    keys = sum([layers * window * (1 - window / length / 2) for window, layers in windows.items()])
    return 6 * (
        model.active_parameters - looked_up + keys * model.heads * (model.head_size + model.value_size)
    )


def peak_flops(job: Job) -> float:
    """Of one GPU, in the job's dtype."""
    precision = Precision.of(job)
    return job.hardware.rate(as_dtype(FORWARD_FLOAT8 if precision.float8 else precision.compute))
