"""Random numbers that depend only on a seed and on each element's position in the whole tensor."""

from math import prod

import numpy as np

from spmd.mesh.dtypes import Array

from ..block_context import Region

RANGE = 2**32
"""Draws are uniform below this."""
GAMMA = 0x9E3779B97F4A7C15
MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
"""The shift and the factor of each round."""
_CHUNK = 1 << 14
"""Elements mixed at a time, few enough to stay in the cache."""


def draws(seed: int | None, block: Region, stream: int = 0) -> Array:
    """A uint32 for each element of the block: SplitMix64's output at the element's row-major position.

    Different streams of one seed are independent.
    """
    key = key_of(seed, stream)
    # Trailing dims that the block spans entirely form one run of positions.
    split = len(block.shape) - 1
    while split > 0 and block.shape[split] == block.whole[split]:
        split -= 1
    starts = key
    for dim in range(split + 1):
        indices = block.indices(dim) if dim < split else np.array([block.start[dim]])
        stride = prod(block.whole[dim + 1 :]) * GAMMA % 2**64
        starts = np.add.outer(starts, indices.astype(np.uint64) * stride).ravel()
    run = prod(block.shape[max(split, 0) :])
    out = np.empty((len(starts), run), np.uint32)
    width = max(min(run, _CHUNK), 1)
    steps, height = np.arange(width, dtype=np.uint64) * GAMMA, _CHUNK // width
    for top in range(0, len(starts), height):
        for left in range(0, run, width):
            states = starts[top : top + height, None] + left * GAMMA % 2**64 + steps[: run - left]
            tile = out[top : top + height, left : left + width]
            np.right_shift(_mixed(states), 32, out=tile, casting="unsafe")
    return out.reshape(block.shape)


def key_of(seed: int | None, stream: int) -> Array:
    """The state at position 0, as an array of one."""
    return _mixed(_mixed(np.array([(seed or 0) % 2**64], np.uint64) + GAMMA) + stream)


def uniform(seed: int | None, block: Region, stream: int = 0) -> Array:
    """`draws` as doubles strictly between 0 and 1."""
    return np.asarray((draws(seed, block, stream) + 0.5) / RANGE)


def _mixed(states: Array) -> Array:
    """SplitMix64's mixing, in place, less the last shift, which barely touches the upper half."""
    for shift, factor in MIXING:
        states ^= states >> shift
        states *= factor
    return states
