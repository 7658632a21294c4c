"""Runs a job's layout on a model that is small enough, and compares it with a single process."""

from dataclasses import replace
from math import gcd, lcm
from typing import NamedTuple

import numpy as np

from spmd.jobs.architecture import Architecture, LatentAttention, Layer
from spmd.jobs.job import Job
from spmd.jobs.plans import JobPlan
from spmd.jobs.precision import EXACT
from spmd.mesh.errors import SpmdError

from .plan_checks import check_plan
from .reports import CheckReport

MAX_RANKS = 128
"""Above so many, data parallelism is made narrower."""
AFFORDABLE, LIMIT = 128, 8192
"""How often a rank runs a layer, summed over the ranks: with more than two micro-batches, and at all."""


class JobCheck(NamedTuple):
    job: Job
    """The small one that ran."""
    report: CheckReport


def check_job(job: Job) -> JobCheck:
    """One step in float64 on random data. Its results, bytes and peak memory are held as any plan's are."""
    small = shrunk(job)
    return JobCheck(small, check_plan(JobPlan(small, EXACT), (), np.random.default_rng(0)))


def shrunk(job: Job) -> Job:
    """The same layout and software, on the least sizes that it divides."""
    job = _narrower(job) if job.gpus > MAX_RANKS else job
    model = _small_model(job)
    runs = job.dp * job.cp * job.tp * len(model.layers)
    microbatches = min(job.microbatches, job.pp + 1, max(AFFORDABLE // runs, 2))
    if runs * microbatches > LIMIT:
        raise SpmdError(
            f"a check of {job.stages:,} stages on {job.gpus:,} ranks would take too long, even with dp = "
            f"{job.dp:,}; check the same job with smaller mesh dims or fewer chunks"
        )
    micro_batch = min(job.micro_batch, 2)
    return replace(
        job,
        architecture=model,
        sequence=job.cp * job.tp * (2 if job.ep > 1 or job.cp * job.tp > 2 else 4),
        micro_batch=micro_batch,
        global_batch=job.dp * micro_batch * microbatches,
    )


def _narrower(job: Job) -> Job:
    """With the least dp that still has each of its roles: spreading experts, sharding, and replicating."""
    inner_ep, inner_shards = gcd(job.ep, job.tp * job.cp), gcd(job.shards, job.cp)
    spreads, shards = job.ep > inner_ep, job.shards > inner_shards
    replicates = job.shards // inner_shards < job.dp
    dp = (2 if spreads or shards else 1) * (2 if replicates else 1)
    if dp >= job.dp:
        return job
    return replace(job, dp=dp, ep=inner_ep * (1 + spreads), shard_group=inner_shards * (1 + shards))


def _small_model(job: Job) -> Architecture:
    model = job.architecture
    kv_heads = job.tp * (job.cp if job.context == "all_to_all" else 1)
    experts = model.experts and replace(
        model.experts,
        count=lcm(job.ep, 4),
        per_token=max(job.ep // gcd(job.ep, 2), 2),
        width=2 * job.tp,
        groups=min(model.experts.groups, 1),
    )
    rotary = 0 if not model.rotary_size else 4 if model.rotary_size == model.head_size else 2
    return replace(
        model,
        vocabulary=3 * job.tp + 4,
        hidden=8,
        layers=_few_layers(job),
        learned_positions=min(model.learned_positions, 1),
        heads=kv_heads * min(model.heads // model.kv_heads, 2),
        kv_heads=kv_heads,
        head_size=4,
        value_size=4,
        rotary_size=rotary,
        embedding_scale=min(model.embedding_scale, 2),
        latent=model.latent and LatentAttention(model.latent.query_rank and 6, 4),
        mlp_width=3 * job.tp,
        experts=experts,
    )


def _few_layers(job: Job) -> tuple[Layer, ...]:
    """Each kind, and a layer for each stage."""
    layers = job.architecture.layers
    kinds = [replace(layer, window=layer.window and 3) for layer in dict.fromkeys(layers)]
    count = min(max(job.stages, len(kinds), 2), len(layers))
    return tuple([kinds[index % len(kinds)] for index in range(count)])
