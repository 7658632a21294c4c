"""The distinct blocks: the embedding, each kind of layer, and the head."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array

from ..division import layers_per_stage
from ..job import Job
from ..weights import embedding_weights, head_weights, layer_weights
from .block_bounds import Passes, Sizes, head_passes, layer_passes
from .rates import Rates
from .space import Grid

EMBEDDING, LAYERS, HEAD = 0, slice(1, -1), -1


class Stages(NamedTuple):
    """Three GPUs of a pipeline stand for all: the first, one with the most layers, and the last."""

    places: Array
    own: Array
    """How many of each block they have."""
    ahead: Array
    """The blocks that a micro-batch passes before it first comes to them."""
    shortest: Array
    """The layers of their shortest chunks."""
    fewest: Array
    """The blocks that every GPU has."""
    total: Array


class Blocks:
    """Many meshes ask for the same, so it remembers its answers."""

    def __init__(self, job: Job) -> None:
        model = job.architecture
        self._job, self.rates = job, Rates(job)
        self._layers = list(dict.fromkeys(model.layers))
        self._kinds = np.array([1 + self._layers.index(layer) for layer in model.layers])
        layers = [layer_weights(model, layer) for layer in self._layers]
        self.sizes = list(map(Sizes.of, [embedding_weights(model), *layers, head_weights(model)]))
        self._passes, self.stages = cache(self._find_passes), cache(self._find_stages)

    def passes(self, grid: Grid) -> Array:
        """[the fields of Passes, blocks, the grid's passes]."""
        job = grid.job
        return np.stack([self._passes(tp=job.tp, cp=job.cp, ep=job.ep, **keys) for keys in grid.passes], -1)

    def least_work(self, grid: Grid) -> float:
        """A quick bound on the time of every layout of a grid: its work, shared out evenly."""
        job, (forward, backward, *_) = grid.job, self.passes(grid)
        seconds = (
            self.stages(1, 1).total @ (forward + backward) / [keys["micro_batch"] for keys in grid.passes]
        )
        return float(seconds.min()) * job.global_batch / job.dp / job.pp

    def _find_passes(self, **keys: Any) -> Array:
        job = replace(self._job, **keys)
        pairs = zip(self._layers, self.sizes[LAYERS], strict=True)
        layers = [layer_passes(job, layer, sizes, self.rates) for layer, sizes in pairs]
        return np.array([Passes(), *layers, head_passes(job, self.rates)]).T

    def _find_stages(self, pp: int, chunks: int) -> Stages:
        job = replace(self._job, pp=pp, chunks=chunks)
        stages = np.split(self._kinds, np.cumsum(layers_per_stage(job))[:-1])
        blocks = np.array([np.bincount(kinds, minlength=len(self.sizes)) for kinds in stages], float)
        blocks[0, EMBEDDING] = blocks[-1, HEAD] = 1
        by_chunk = blocks.reshape(-1, pp, len(self.sizes))
        own, ahead = by_chunk.sum(0), by_chunk[0].cumsum(0) - by_chunk[0]
        places = np.array([0, pp - 1 - own[:, LAYERS].sum(1)[::-1].argmax(), pp - 1])
        shortest = by_chunk[..., LAYERS].sum(2).min(0)
        return Stages(places, own[places], ahead[places], shortest[places], own.min(0), own.sum(0))
