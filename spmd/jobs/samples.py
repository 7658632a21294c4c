"""Random arguments of a training step, of the sizes that they have in training.

On numbers that are all near 1, a step in 16 bits gives little but rounding, which Adam then magnifies.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.mesh.spec import TensorSpec

from .buckets import Bucket
from .training import Training
from .weights import Weight

GRADIENT, RATE = 0.01, 0.001
"""The size of the gradients that Adam's moments remember, and its rate."""
MASKED = -10_000.0
"""Added to the score of a key that is not seen. float16 holds it."""


def sample_arguments(training: Training, rng: np.random.Generator) -> tuple[object, ...]:
    """Arrays for `training.step`."""
    job, master = training.job, training.precision.master

    def state(draw: Callable[[Weight, tuple[int, int]], Array]) -> list[dict[str, Array]]:
        def flat(bucket: Bucket) -> Array:
            parts = training.ranks.mesh.count(bucket.parts)
            pieces = [draw(weight, (parts, prod(weight.shape) // parts)) for weight in bucket.weights]
            return np.concatenate(pieces, axis=1).astype(master)

        return [{name: flat(bucket) for name, bucket in own.items()} for own in training.blocks]

    text = rng.integers(job.architecture.vocabulary, size=(job.global_batch, job.sequence + 1))
    batch = {"tokens": text[:, :-1]}
    if training.model.learned_positions:
        batch["positions"] = np.tile(np.arange(job.sequence), (job.global_batch, 1))
    batch["labels"] = text[:, 1:, None]
    return (
        state(lambda weight, shape: _initial(weight, rng.standard_normal(shape))),
        state(lambda _, shape: GRADIENT * rng.standard_normal(shape)),
        state(lambda _, shape: GRADIENT**2 * rng.uniform(1, 2, shape)),
        batch,
        {name: _table(name, spec).astype(spec.dtype) for name, spec in dict(training.table_specs()).items()},
        np.array(RATE, master),
    )


def _initial(weight: Weight, noise: Array) -> Array:
    if weight.name.endswith("_norm"):
        return 1 + 0.1 * noise
    if weight.name.endswith("_bias"):
        return 0.1 * noise
    inputs = prod(weight.shape[1:]) if weight.name == "o" else weight.shape[-1]
    return np.asarray(noise / np.sqrt(inputs))


def _table(name: str, spec: TensorSpec) -> Array:
    """The name has the kind of table, and then a mask's window or a rotation's base."""
    kind, setting = name.split()
    at, width = np.arange(spec.sizes[1])[:, None], spec.sizes[-1]
    if kind == "mask":
        behind, window = at - at.T, width if setting == "None" else int(setting)
        return np.where((behind >= 0) & (behind < window), 0.0, MASKED)
    angles = np.tile(at * max(float(setting), 1.0) ** (-np.arange(0, width, 2) / width), 2)
    return np.reshape(np.cos(angles) if kind == "cos" else np.sin(angles), spec.sizes)
