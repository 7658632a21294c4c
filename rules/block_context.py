"""What a kernel may know about where it runs, and how a distributed kernel asks for data."""

from collections.abc import Generator, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from spmd.mesh.blocks import Sizes, cuts
from spmd.mesh.dtypes import Array
from spmd.mesh.transfers import Box


class Region(NamedTuple):
    """A block within its tensor. A dim whose length depends on the data has size -1."""

    whole: Sizes
    start: Sizes
    shape: Sizes

    @classmethod
    def entire(cls, shape: Sequence[int | None]) -> "Region":
        sizes = tuple(-1 if size is None else size for size in shape)
        return cls(sizes, (0,) * len(sizes), sizes)

    def indices(self, dim: int) -> Array:
        """The block's global positions along one dim."""
        return np.arange(self.start[dim], self.start[dim] + self.shape[dim])

    def along(self, dim: int, start: int, stop: int) -> "Region":
        """The region with another span on one dim. It may overhang the tensor."""
        starts, shape = list(self.start), list(self.shape)
        starts[dim], shape[dim] = start, stop - start
        return Region(self.whole, tuple(starts), tuple(shape))

    def overlap(self, held: Sequence[int], start: Sequence[int], shape: Sequence[int]) -> tuple[Box, Box]:
        """What a block of the shape `held` here shares with a box: as slices of the one, and of the other."""
        source: list[slice] = []
        target: list[slice] = []
        for first, length, wanted, count in zip(self.start, held, start, shape, strict=True):
            low = max(first, wanted)
            high = max(min(first + length, wanted + count), low)
            source.append(slice(low - first, high - first))
            target.append(slice(low - wanted, high - wanted))
        return tuple(source), tuple(target)

    def read(self, block: Array, start: Sequence[int], shape: Sequence[int], fill: float = 0) -> Array:
        """The box at these global positions, from a `block` that lies here, with `fill` where that ends."""
        source, target = self.overlap(block.shape, start, shape)
        held = np.asarray(block[source])
        if held.shape == tuple(shape):
            return held
        box = np.full(shape, fill, block.dtype)
        box[target] = held
        return box


class BlockContext(NamedTuple):
    """Where one rank's blocks lie. A kernel gets it through a keyword parameter annotated `BlockContext`."""

    inputs: tuple[Region, ...]
    """An absent input has the region of a scalar."""
    outputs: tuple[Region, ...]
    addends: int = 1
    """How many ranks share the reduced factors."""
    parts: Sizes = ()
    """The sizes of the mesh dims that cut a distributed kernel's factors."""
    place: int = 0
    """This rank's index among the ranks of a distributed kernel, in block order."""

    @property
    def peers(self) -> int:
        return prod(self.parts)

    def blocks(self, size: int) -> list[tuple[int, int]]:
        """The start and stop that each peer has on a dim of this size."""
        return cuts(size, self.parts)


class AllReduce(NamedTuple):
    """Yield this to get the reduction of all peers' arrays."""

    array: Array
    kind: str = "sum"


class AllGather(NamedTuple):
    """Yield this to get all peers' arrays, stacked along a new first dim in block order."""

    array: Array


class Exchange(NamedTuple):
    """Yield this to send `pieces[i]` to peer i, and to get a list of flat arrays of `counts[i]` from each."""

    pieces: Sequence[Array]
    counts: Sequence[int]


Outputs: TypeAlias = Array | Sequence[Array]
"""What a kernel returns."""

Result = TypeVar("Result")
Request: TypeAlias = AllReduce | AllGather | Exchange
Stages: TypeAlias = Generator[Request, Any, Result]
"""A distributed kernel: one rank's code, which yields its collectives and returns its result.

What comes back from a `yield` depends on the request.
"""
