"""Class labels, as the losses read them. This module declares no op."""

import numpy as np

from spmd.mesh.dtypes import Array, Rng
from spmd.mesh.errors import SpmdError

from ..block_context import Region


def labelled(label: Array, scores: Region, axis: int, ignore_index: int) -> Array:
    """Whether each element of a block of scores is the one that its row's label names."""
    ndim, classes = len(scores.shape), scores.whole[axis]
    label = (label if label.ndim == ndim else np.expand_dims(label, axis)).astype(np.int64)
    counted = label != ignore_index
    if (stray := label[counted & ((label < 0) | (label >= classes))]).size:
        require_label(int(stray[0]), classes, ignore_index)
    return np.asarray(counted & (label == along(scores.indices(axis), axis, ndim)))


def require_label(label: int, classes: int, ignore_index: int) -> None:
    if not 0 <= label < classes:
        raise SpmdError(
            f"label {label} is out of range for {classes} classes; "
            f"use 0 to {classes - 1}, or ignore_index ({ignore_index})"
        )


def along(vector: Array, axis: int, ndim: int) -> Array:
    return vector.reshape(vector.size, *[1] * (ndim - 1 - axis % ndim))


def some_labels(rng: Rng, label: Array, classes: int, ignore_index: int) -> Array:
    """Labels in range, of which a few are ignored where their dtype can say so."""
    drawn, limits = (
        np.asarray(rng.integers(max(min(classes, 127), 1), size=label.shape)),
        np.iinfo(label.dtype),
    )
    ignored = (rng.random(label.shape) < 0.2) | (classes == 0)
    return np.where(ignored, ignore_index, drawn) if limits.min <= ignore_index <= limits.max else drawn
