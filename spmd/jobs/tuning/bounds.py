"""Lower bounds on the time and the memory of all the layouts on a mesh at once. They only prune.

Arrays end with [passes, pipelines, shardings], as a `Grid` is, with size 1 where a list makes no difference.
Before that they may have a dim for the GPUs of `Stages`, for the blocks, or for both.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array, as_dtype

from ..frameworks import framework_of
from ..headroom import FRAGMENTATION
from ..precision import Precision
from .block_bounds import WIDTH, Passes
from .blocks import EMBEDDING, HEAD, LAYERS, Blocks, Stages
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
    def __init__(self, grid: Grid, blocks: Blocks) -> None:
        self._job = job = grid.job
        self._rates, self._framework = blocks.rates, framework_of(job)
        self._passes = dict(zip(Passes._fields, blocks.passes(grid)[..., None, None], strict=True))
        self._micro_batch = _along(0, grid.passes, "micro_batch")
        self._microbatches = job.global_batch // job.dp // self._micro_batch

        pipelines = grid.pipelines if job.pp > 1 else [{"schedule": "1f1b", "chunks": 1}]
        stages = zip(*(blocks.stages(job.pp, keys["chunks"]) for keys in pipelines), strict=True)
        self._stages = Stages(*(np.stack(field, -1)[..., None, :, None] for field in stages))
        self._chunks, schedule = _along(1, pipelines, "chunks"), _along(1, pipelines, "schedule")
        self._gpipe, self._defers = schedule == "gpipe", schedule == "zero_bubble"

        zero, group = _along(2, grid.shardings, "zero"), job.dp * job.cp
        self._shards = np.where(zero > 0, [keys["shard_group"] or group for keys in grid.shardings], 1)
        sharing = self._shards * job.tp
        self._expert_shards = np.where(zero > 0, np.where(sharing % job.ep, sharing, sharing // job.ep), 1)
        stays = job.pp > 1 and self._framework.pipelines_stay_gathered
        self._regathers, self._scatters = (zero == 3) & (not stays), (zero >= 2) & (not stays)

        cut, whole, experts = np.array(blocks.sizes, float).T[..., None, None, None]
        self._dense = whole + (cut + experts * (job.ep == 1)) / job.tp
        self._dense[HEAD] *= job.pp > 1 or not job.architecture.tied_embeddings
        self._spread = experts / job.ep * (job.ep > 1)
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
        busy = count * self._own(forward + backward)
        loop = np.maximum((busy + (stages.ahead * awaited).sum(1)).max(0), (stages.total * awaited).sum(0))

        dense = self._sharding(self._dense, self._shards, job.tp)
        each, before, after = ((stages.fewest * seconds)[LAYERS].sum(0) for seconds in dense)
        exposed = talking = count * each + before + after
        if job.overlap_dp:
            first, last = self._own(forward).max(0), self._own(backward).max(0)
            exposed = np.maximum(
                count * each - loop, np.maximum(before - first, 0) + np.maximum(after - last, 0)
            )
        stepping = (stages.fewest * self._mastered).sum(0) * 2 * STATE / bandwidth

        def total(name: str) -> Array:
            return np.asarray((count + (job.pp - 1) / self._chunks) * self._own(self._passes[name]).max(0))

        uncounted = self._sharding(self._spread, self._expert_shards, job.ep)
        uncounted[:, [EMBEDDING, HEAD]] = dense[:, [EMBEDDING, HEAD]]
        looped, *once = (self._own(seconds).max(0) for seconds in uncounted)
        accumulating = count * self._own(self._used).max(0) * 2 * self._gradient_bytes / bandwidth
        parts = [*map(total, ("attending", "moving", "exchanging")), loop - busy.max(0), exposed, stepping]
        omitted = [
            *map(total, ("hidable", "repeating", "circling", "ramping", "launching")),
            (stages.ahead * backward).sum(1).max(0) * self._defers / 4,
            (job.pp + count * self._chunks / 4) * self._micro_batch * self._sending(),
            accumulating,
            accumulating * self._scatters * (1 + self._regathers),
            (talking - exposed) / 4,
            (count * looped + sum(once)) / 2,
        ]
        return Bound(loop + exposed + stepping, parts, omitted)

    def memory(self) -> Bound:
        """A GPU has its state, and what its micro-batches in flight keep. The guess adds what is lost."""
        stages, count, flying = self._stages, self._microbatches, self._in_flight()
        state, copies = self._own(STATE * self._mastered), self._weight_bytes * self._used * ~self._regathers
        copies[EMBEDDING] = 0  # it may go after its last use
        weights = self._own(copies)
        gradients = self._own(self._gradient_bytes * np.where(self._scatters, self._mastered, self._used))
        on_average = flying / self._chunks * self._own(self._passes["kept"])
        by_chunk = flying * stages.shortest * self._passes["kept"][LAYERS].min(0)
        kept = np.where((self._chunks == 1) | self._gpipe, on_average, by_chunk)
        least = together = state + weights + gradients + kept
        if not self._framework.gradient_buffer:  # gradients come as activations go, and at last as weights go
            stay = (count > 1) & (self._chunks == 1)
            least = state + np.maximum(weights + kept, weights * stay + gradients)
            together = np.where((count > 1) & ~self._gpipe, together, least)

        layer = self._passes["working"][LAYERS].max(0)
        logits = self._passes["working"][HEAD] * stages.own[:, HEAD]
        deferred = np.minimum(stages.places + 1, count * self._chunks) * self._defers
        omitted = [
            on_average - kept,
            kept * FRAGMENTATION,
            layer,
            logits * np.where(self._gpipe, count / 2, 1),
            deferred * (stages.own[:, LAYERS].sum(1) / self._chunks * layer / 2 + logits / 8),
            self._used.max(0) * (WIDTH + self._gradient_bytes) * self._scatters,
        ]
        levels = [level.max(0) for level in (least, *accumulate(omitted, initial=together))]
        rises = [higher - lower for lower, higher in pairwise(levels)]
        return Bound(levels[0] * SLACK, [part.max(0) for part in (state + weights, gradients, kept)], rises)

    def _own(self, by_block: Array) -> Array:
        """For each GPU, the sum over its blocks."""
        return np.asarray((self._stages.own * by_block).sum(1))

    def _in_flight(self) -> Array:
        """For each GPU, the most forward tasks whose backward pass has not ended."""
        pp, chunks, count = self._job.pp, self._chunks, self._microbatches
        lead = np.where(self._defers, pp - 1, (pp - 1 - self._stages.places) * np.where(chunks > 1, 2, 1))
        steady = np.minimum((chunks - 1) * np.minimum(count, pp) + lead + 1, count * chunks)
        return np.asarray(np.where(self._gpipe, count * chunks, steady))

    def _sharding(self, sizes: Array, shards: Array, stride: int) -> Array:
        """Seconds of the collectives on each block's weights: for a micro-batch, before all, and after all.

        The ranks of a stage that have the same weights lie `stride` apart.
        """
        price, ranks = self._rates.collective, self._job.gpus // self._job.pp // stride
        gather, scatter, between_copies = seconds = np.zeros((3, len(sizes), *shards.shape))
        for block in np.flatnonzero(sizes).tolist():
            weights, gradients = (
                sizes.item(block) * self._weight_bytes,
                sizes.item(block) * self._gradient_bytes,
            )
            for index, group in enumerate(shards.ravel().tolist()):
                seconds[:, block, 0, 0, index] = (
                    price("all_gather", group, stride, weights),
                    price("reduce_scatter", group, stride, gradients),
                    price("all_reduce", max(ranks // group, 1), stride * group, gradients / group),
                )
        looped = 2 * gather * self._regathers + scatter * self._scatters
        return np.array([looped, gather * ~self._regathers, scatter * ~self._scatters + between_copies])

    def _sending(self) -> float:
        """Seconds for a sequence to reach the next stage."""
        job = self._job
        size = job.sequence * job.architecture.hidden * WIDTH / (job.tp * job.cp)
        return self._rates.send(job.pp, job.gpus // job.pp, size)


def _along(dim: int, options: list[Keys], key: str) -> Array:
    return np.array([keys[key] for keys in options]).reshape([-1 if at == dim else 1 for at in range(3)])
