"""`tune` against trying every layout, and its bounds against the estimates."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import spmd
from spmd.jobs.division import faults
from spmd.jobs.job import LAYOUT_KEYS, read_job
from spmd.jobs.launch.frameworks import emit, framework_faults
from spmd.jobs.tuning.space import Space
from spmd.jobs.tuning.tuner import tune_job

LLAMA = {"model_type": "llama", "num_hidden_layers": 8, "num_key_value_heads": 8}
JOB = {"model": LLAMA, "sequence": 4096, "global_batch": 8}
PLAIN = {"cp": 1, "schedule": "1f1b", "micro_batch": 1, "sequence_parallel": True}


@pytest.fixture
def validated_passes():
    """A search makes many plans of the kinds that test_bounds.py validates."""


def gpu(memory):
    return {"preset": "h100-cluster", "memory": memory}


def every_estimate(job, **options):
    """By a plain loop, which knows nothing of the search's space."""
    for values in product(*options.values()):
        keys = dict(zip(options, values, strict=True))
        if keys["dp"] * keys["tp"] * keys["pp"] == 4:
            yield spmd.estimate(**job, **keys)


@pytest.fixture(scope="module")
def all_on_four():
    meshes = dict.fromkeys(("dp", "tp", "pp"), (1, 2, 4))
    return list(every_estimate(JOB | PLAIN, **meshes, zero=range(4), recompute=("none", "full")))


@pytest.mark.parametrize(("memory", "recompute"), [("24GB", "none"), ("17GB", "full")])
def test_pruning_loses_nothing(all_on_four, memory, recompute):
    hardware = spmd.Hardware.load(gpu(memory))
    rivals = [found.on(hardware) for found in all_on_four if found.record.recompute == recompute]
    keys = JOB | PLAIN | {"hardware": hardware, "recompute": recompute}
    tuning = tune_job(read_job(keys), keys, 4)
    assert tuning.best_time == min(found.step_time for found in rivals if found.fits)
    assert tuning.proven


def test_bounds_spare_estimates():
    keys = JOB | {"cp": 1, "pp": 1, "sequence_parallel": True, "zero": 1, "micro_batch": 1}
    tuning = tune_job(read_job(keys), keys, 4)
    assert tuning.proven and tuning.estimated < tuning.layouts


def test_a_budget_finds_what_trying_all_does(all_on_four):
    hardware = spmd.Hardware.load(gpu("24GB"))
    rivals = [found.on(hardware) for found in all_on_four]
    best, *_ = spmd.tune(gpus=4, budget=12, hardware=hardware, **JOB, **PLAIN)
    assert best.step_time <= 1.01 * min(found.step_time for found in rivals if found.fits)


def test_the_results_fit_are_in_order_and_keep_the_given_keys():
    found = spmd.tune(gpus=8, budget=8, tp=2, zero=1, recompute=None, hardware=gpu("30GB"), **JOB)
    times = [each.step_time for each in found]
    assert len(found) > 1 and times == sorted(times)
    assert all(
        each.fits and (each.record.gpus, each.job["tp"], each.job["zero"]) == (8, 2, 1) for each in found
    )
    assert spmd.estimate(**found[0].job).step_time == times[0]
    (only,) = spmd.tune(gpus=8, **found[0].job | {"shard_group": found[0].record.shards})
    assert only.step_time == times[0]


@pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
def test_a_framework_can_run_all_that_is_found_for_it(framework):
    for found in spmd.tune(gpus=8, budget=5, pp=2, framework=framework, **JOB):
        assert emit(found.record, framework).arguments


@pytest.mark.parametrize("framework", [None, "megatron", "torchtitan", "transformers"])
def test_the_space_has_exactly_the_layouts_that_work(framework):
    model = {"model_type": "mixtral", "num_hidden_layers": 4, "num_local_experts": 2}
    job = read_job(JOB | {"model": model, "global_batch": 12, "framework": framework})
    grids = Space(job, 4, ["recompute", "context"]).grids()
    cells = ((grid, np.broadcast_to(grid.workable[..., None], grid.shape)) for grid in grids)
    found = [grid.layout(cell) for grid, workable in cells for cell in np.flatnonzero(workable).tolist()]

    expected = []
    meshes = [sizes for sizes in product((1, 2, 4), repeat=4) if np.prod(sizes) == 4]
    pipelines = [("1f1b", 1), ("interleaved", 2), *product(("gpipe", "zero_bubble"), (1, 2))]
    for (dp, tp, pp, cp), ep, micro, zero in product(meshes, (1, 2), (1, 2, 3, 4, 6, 12), range(4)):
        if zero == dp == cp == ep == 1 or (zero == 2 and pp > 1 and framework == "torchtitan"):
            continue
        groups = [None, 2] if zero and dp * cp == 4 else [None]
        for pipeline, group, cut in product(pipelines[: 1 if pp == 1 else None], groups, {False, tp > 1}):
            values = dp, tp, pp, cp, ep, micro, *pipeline, zero, group, cut
            layout = replace(job, **dict(zip(LAYOUT_KEYS, values, strict=False)))
            expected += [] if faults(layout) or framework_faults(layout) else [layout]

    def written(layouts):
        return sorted(str([getattr(layout, key) for key in LAYOUT_KEYS]) for layout in layouts)

    assert expected and written(found) == written(expected)


def test_nothing_fits():
    with pytest.raises(spmd.SpmdError, match=r"no layout fits on 2 GPUs: the leanest.* needs .* GiB of 3.7"):
        spmd.tune(gpus=2, hardware=gpu("4GB"), **JOB)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "gpus must be a whole number"),
        ({"gpus": 0}, "gpus must be"),
        ({"gpus": 10**12}, "gpus must be"),
        ({"gpus": 8, "budget": 0.5}, "budget must be"),
        ({"gpus": 8, "global_batch": 2**31}, "counts sequences"),
        ({"gpus": 8, "tp": 3}, "cannot be 8 GPUs with tp = 3"),
        ({"gpus": 8, "tp": 16}, "cannot be 8 GPUs with tp = 16"),
        ({"gpus": 11}, "no layout on 11 GPUs can work.* does not divide"),
        ({"gpus": 8, "ep": 2}, "no experts"),
        ({"gpus": 8, "dp": 8, "zero": 1, "framework": "torchtitan"}, "torchtitan has no zero 1"),
        ({"gpus": 8, "tpp": 2}, "Did you mean"),
    ],
)
def test_bad_input_is_refused(keys, message):
    with pytest.raises(spmd.SpmdError, match=message):
        spmd.tune(**JOB | keys)
