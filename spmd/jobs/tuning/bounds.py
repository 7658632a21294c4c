"""Lower bounds on the time and the memory of all the layouts on a mesh at once. They only prune.

Arrays are [passes, pipelines, shardings], as a `Grid` is, with size 1 where a list makes no difference.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array, as_dtype

from ..frameworks import framework_of
from ..headroom import FRAGMENTATION
from ..precision import Precision
from .block_bounds import WIDTH, Passes
from .blocks import LAYERS, Blocks, Stages
from .space import Grid, Keys

STATE = 12
"""Bytes of a master weight and its two moments."""
SLACK = 0.98
"""A framework may keep a small tensor less than is counted here."""


class Bound(NamedTuple):
    least: Array
    parts: list[Array]
    """Some of what `least` is made of."""
    omitted: list[Array]
    """Rough sizes of what it cannot be sure of."""

    @property
    def guess(self) -> Array:
        return np.asarray(self.least + sum(self.omitted))


class GridBounds:
    """Inside, arrays have a fourth dim: for the blocks, or for the GPUs of `Stages`."""

    def __init__(self, grid: Grid, blocks: Blocks) -> None:
        self._job = job = grid.job
        self._rates, self._framework = blocks.rates, framework_of(job)
        self._passes = dict(zip(Passes._fields, blocks.passes(grid)[:, :, None, None], strict=True))
        self._micro_batch = _along(0, grid.passes, "micro_batch")
        self._microbatches = job.global_batch // job.dp // self._micro_batch

        pipelines = grid.pipelines if job.pp > 1 else [{"schedule": "1f1b", "chunks": 1}]
        stages = [blocks.stages(job.pp, keys["chunks"]) for keys in pipelines]
        self._stages = Stages(*(np.array(field)[None, :, None] for field in zip(*stages, strict=True)))
        self._chunks, schedule = _along(1, pipelines, "chunks"), _along(1, pipelines, "schedule")
        self._gpipe, self._defers = schedule == "gpipe", schedule == "zero_bubble"

        zero = _along(2, grid.shardings, "zero")
        groups = np.reshape([keys["shard_group"] or job.dp * job.cp for keys in grid.shardings], zero.shape)
        self._shards = np.where(zero > 0, groups, 1)
        stays = job.pp > 1 and self._framework.pipelines_stay_gathered
        self._regathers, self._scatters = (zero == 3) & (not stays), (zero >= 2) & (not stays)

        cut, whole, experts = np.array(blocks.sizes, float).T
        self._dense = whole + (cut + experts * (job.ep == 1)) / job.tp
        self._dense[-1] *= job.pp > 1 or not job.architecture.tied_embeddings
        self._spread, group = experts / job.ep * (job.ep > 1), self._shards * job.tp
        self._expert_shards = np.where(zero > 0, np.where(group % job.ep, group, group // job.ep), 1)
        self._used = self._dense + self._spread
        self._mastered = self._dense / self._shards + self._spread / self._expert_shards
        """The parameters that a GPU computes with, and those whose state it has."""
        self._weight_bytes = 1 if job.dtype == "fp8" else WIDTH
        self._gradient_bytes = as_dtype(Precision.of(job).gradient).itemsize

    def time(self) -> Bound:
        """The busiest GPU waits for its first micro-batch, works, and then the last one drains."""
        job, stages, count, bandwidth = self._job, self._stages, self._microbatches, self._rates.bandwidth
        forward, backward = self._passes["forward"], self._passes["backward"]
        awaited = forward + backward * ~self._defers  # the weights' gradients may fill the drain
        busy = count * _each(stages.own, forward + backward)
        loop = np.maximum(_most(busy + _each(stages.ahead, awaited)), _sum(stages.total * awaited))

        layers = self._sharding(self._dense, self._shards, job.tp)
        looped, before, after = (_sum(stages.fewest[LAYERS] * seconds[LAYERS]) for seconds in layers)
        others = np.sum(self._sharding(self._spread, self._expert_shards, job.ep), 0)
        others[..., [0, -1]] = np.sum(layers, 0)[..., [0, -1]]
        exposed = talking = looped + before + after
        if job.overlap_dp:
            ends = np.maximum(before - self._busiest(forward), 0) + np.maximum(
                after - self._busiest(backward), 0
            )
            exposed = np.maximum(looped - loop, ends)
        stepping = _sum(stages.fewest * self._mastered) * 2 * STATE / bandwidth

        def total(name: str) -> Array:
            return np.asarray((count + (job.pp - 1) / self._chunks) * self._busiest(self._passes[name]))

        accumulating = count * self._busiest(self._used) * 2 * self._gradient_bytes / bandwidth
        parts = [*map(total, ("attending", "moving", "exchanging")), loop - _most(busy), exposed, stepping]
        omitted = [
            *map(total, ("hidable", "circling", "ramping", "launching")),
            _most(_each(stages.ahead, backward)) * self._defers / 4,
            accumulating,
            accumulating * self._scatters * (1 + self._regathers),
            (talking - exposed) / 4,
            self._busiest(others) / 2,
            (job.pp + count * self._chunks / 4) * self._sending(),
        ]
        return _bound(loop + exposed + stepping, parts, omitted)

    def memory(self) -> Bound:
        """A GPU has its state, and what its micro-batches in flight keep. The guess adds what is lost."""
        stages, count, flying = self._stages, self._microbatches, self._in_flight()
        state = _each(stages.own, STATE * self._mastered)
        looked_up = np.arange(len(self._used)) == 0  # the embedding's copy may go after its last use
        weights = _each(stages.own, self._weight_bytes * self._used * ~looked_up * ~self._regathers)
        gradients = _each(
            stages.own, self._gradient_bytes * np.where(self._scatters, self._mastered, self._used)
        )
        by_block, working = self._passes["kept"], self._passes["working"]
        by_chunk = flying * stages.shortest * by_block[LAYERS].min(-1, keepdims=True)
        through_all = (self._chunks == 1) | self._gpipe
        kept = np.where(through_all, flying / self._chunks * _each(stages.own, by_block), by_chunk)
        if self._framework.gradient_buffer:
            least, together = state + gradients + weights + kept, 0 * kept
        else:  # gradients come as activations go, and in the last backward pass as weights go
            stay = (count > 1) & (self._chunks == 1)
            least = state + np.maximum(weights + kept, weights * stay + gradients)
            together = (state + weights + kept + gradients - least) * (count > 1) * ~self._gpipe

        layer, logits = _most(working[LAYERS]), working[..., -1:] * stages.own[..., -1]
        deferred = np.minimum(stages.places + 1, count * self._chunks) * self._defers
        omitted = [
            together,
            flying / self._chunks * _each(stages.own, by_block) - kept,
            kept * FRAGMENTATION,
            layer,
            logits * np.where(self._gpipe, count / 2, 1),
            deferred * (stages.own[LAYERS].sum(-1) / self._chunks * layer / 2 + logits / 8),
            _most(self._used) * (WIDTH + self._gradient_bytes) * self._scatters,
        ]
        levels = [_most(level) for level in accumulate(omitted, initial=least)]
        rises = [higher - lower for lower, higher in pairwise(levels)]
        return _bound(levels[0] * SLACK, [_most(state + weights), _most(gradients), _most(kept)], rises)

    def _busiest(self, by_block: Array) -> Array:
        return _most(_each(self._stages.own, by_block))

    def _in_flight(self) -> Array:
        """The most forward tasks whose backward pass has not ended."""
        pp, chunks, count = self._job.pp, self._chunks, self._microbatches
        lead = np.where(self._defers, pp - 1, (pp - 1 - self._stages.places) * np.where(chunks > 1, 2, 1))
        steady = np.minimum((chunks - 1) * np.minimum(count, pp) + lead + 1, count * chunks)
        return np.where(self._gpipe, count * chunks, steady)

    def _sharding(self, sizes: Array, shards: Array, stride: int) -> list[Array]:
        """Seconds of the collectives on each block's weights: in the loop, before it and after it.

        The ranks of a stage that have the same weights lie `stride` apart.
        """
        price, ranks = self._rates.collective, self._job.gpus // self._job.pp // stride
        seconds = np.zeros((3, *shards.shape[:3], len(sizes)))
        for block in np.flatnonzero(sizes).tolist():
            weights, gradients = (
                float(sizes[block]) * each for each in (self._weight_bytes, self._gradient_bytes)
            )
            for index, group in enumerate(shards.ravel().tolist()):
                seconds[:, 0, 0, index, block] = (
                    price("all_gather", group, stride, weights),
                    price("reduce_scatter", group, stride, gradients),
                    price("all_reduce", max(ranks // group, 1), stride * group, gradients / group),
                )
        gather, scatter, between_copies = seconds
        looped = self._microbatches * (2 * gather * self._regathers + scatter * self._scatters)
        once = gather * ~self._regathers, scatter * ~self._scatters + between_copies
        return list(np.broadcast_arrays(looped, *once))

    def _sending(self) -> Array:
        """Seconds for a micro-batch to reach the next stage."""
        job = self._job
        sequence = job.sequence * job.architecture.hidden * WIDTH / (job.tp * job.cp)
        return np.asarray(self._micro_batch * self._rates.send(job.pp, job.gpus // job.pp, sequence))


def _along(dim: int, options: list[Keys], key: str) -> Array:
    return np.array([keys[key] for keys in options]).reshape([-1 if at == dim else 1 for at in range(4)])


def _each(counts: Array, by_block: Array) -> Array:
    """For each GPU, the sum over its blocks."""
    return np.asarray((counts * by_block[..., None, :]).sum(-1))


def _sum(values: Array) -> Array:
    return np.asarray(values.sum(-1, keepdims=True))


def _most(values: Array) -> Array:
    return np.asarray(values.max(-1, keepdims=True))


def _bound(least: Array, parts: list[Array], omitted: list[Array]) -> Bound:
    return Bound(least[..., 0], [part[..., 0] for part in parts], [part[..., 0] for part in omitted])
