"""The search prunes by bounds, so no estimate may fall below them. $SPMD_BOUND_TRIALS widens the sweep."""

import os
import random

import numpy as np
import pytest

from spmd import SpmdError
from spmd.jobs.estimates import estimate_job
from spmd.jobs.families import FAMILIES
from spmd.jobs.job import CHOICES, LAYOUT_KEYS, read_job
from spmd.jobs.tuning.blocks import Blocks
from spmd.jobs.tuning.bounds import GridBounds
from spmd.jobs.tuning.space import Space

TRIALS = int(os.environ.get("SPMD_BOUND_TRIALS", 3))
TABLES = {"preset": "h100-cluster", "bandwidth": {"dp": 200e9, "default": 400e9}}
KEYS = CHOICES | {
    **dict.fromkeys(("dp", "tp", "pp"), (1, 2, 4, 8)),
    **dict.fromkeys(("cp", "ep", "micro_batch", "chunks"), (1, 1, 2, 4)),
    **dict.fromkeys(
        ("sequence_parallel", "compile", "fused_norms", "overlap_dp", "overlap_tp"), (False, True)
    ),
    "framework": (None, "megatron", "torchtitan"),
    "attention": ("flash2", "cudnn", *CHOICES["attention"]),
    "hardware": ("h100-cluster", "a100-cluster", "b200-cluster", TABLES),
    "zero": (0, 1, 2, 3),
    "shard_group": (None, 2, 4),
    "sequence": (512, 4096, 16384),
    "global_batch": (8, 32, 96),
}


def random_grid(rng, family):
    """A grid of one layout."""
    while True:
        keys = {key: rng.choice(values) for key, values in KEYS.items()}
        if rng.random() < 0.01:
            keys |= {"framework": "transformers", "tp": 1, "pp": 1, "cp": 1}
        job = read_job(keys | {"model": {"model_type": family, "num_hidden_layers": rng.choice([8, 13])}})
        try:
            return Space(job, job.gpus, LAYOUT_KEYS).grids()[0], keys
        except SpmdError:
            continue


@pytest.mark.parametrize("family", FAMILIES)
def test_no_estimate_is_below_its_bounds(family):
    rng, broken = random.Random(family), []
    for _ in range(TRIALS):
        grid, keys = random_grid(rng, family)
        blocks, found = Blocks(grid.job), estimate_job(grid.job)
        bounds = GridBounds(grid, blocks)
        ratios = {
            "work": found.step_time / blocks.least_work(grid),
            "time": found.step_time / bounds.time().least.item(),
            "memory": found.peak_memory / bounds.memory().least.item(),
        }
        broken += [f"{name} {ratio:.3f} {keys}" for name, ratio in ratios.items() if ratio < 1]
    assert not broken, "\n".join(broken)


def test_bounds_are_near_enough_to_prune():
    model = {"model_type": "llama"}
    keys = {"dp": 4, "tp": 2, "pp": 2, "zero": 1, "sequence_parallel": True, "framework": "megatron"}
    job = read_job({"model": model, "sequence": 4096, "global_batch": 64} | keys)
    bounds, found = GridBounds(Space(job, 16, LAYOUT_KEYS).grids()[0], Blocks(job)), estimate_job(job)
    least = np.ravel([bounds.time().least, bounds.memory().least])
    assert all(least > 0.7 * np.array([found.step_time, found.peak_memory]))
