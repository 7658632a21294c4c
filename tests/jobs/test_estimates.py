"""What `spmd.estimate` returns, and what it refuses."""

import json
from dataclasses import replace

import pytest
from support import ROOT
from tiny_jobs import CONFIGS, keys

import spmd
from spmd.checking.job_checks import check_job, shrunk
from spmd.jobs.division import faults, layers_per_stage
from spmd.jobs.job import KEYS, read_job
from spmd.planning import steady_state

LLAMA = {"model": ROOT / "examples/configs/llama-3-8b.json", "sequence": 8192, "global_batch": 16}
GIB = 2**30


def test_the_job_is_plain_data_that_gives_the_same_estimate():
    found = spmd.estimate(**LLAMA, dp=4, tp=2, zero=1, hardware={"preset": "a100-cluster", "memory": "40GB"})
    assert list(found.job) == list(KEYS)
    again = spmd.estimate(**json.loads(json.dumps(found.job)))
    assert (again.job, again.step_time, again.memory) == (found.job, found.step_time, found.memory)


def test_the_figures_are_those_of_the_plan():
    found = spmd.estimate(**LLAMA, dp=2, tp=2, pp=2, zero=1, framework="megatron")
    assert (found.step_time, found.peak_memory) == (found.plan.time, found.plan.peak_memory)
    assert sum(found.memory.values()) == found.peak_memory
    assert found.parameters == 8_030_261_248 and found.plan.mesh.size == 8
    assert found.tokens_per_gpu_second == pytest.approx(16 * 8192 / 8 / found.step_time)
    flops = 6 * (found.parameters - 128256 * 4096) + 6 * 32 * 4096 * 8192
    assert found.mfu == pytest.approx(found.tokens_per_gpu_second * flops / 989e12, rel=1e-3)


@pytest.mark.parametrize(
    ("zero", "weights", "gradients", "optimizer"),
    [(0, 2, 4, 12), (1, 2, 4, 1.5), (2, 2, 0.5, 1.5), (3, 0.5, 0.5, 1)],
)
def test_zero_shards_the_bytes_of_a_parameter(zero, weights, gradients, optimizer):
    found = spmd.estimate(**LLAMA, dp=8, zero=zero)
    own = [found.memory[kind] / found.parameters for kind in ("weights", "gradients", "optimizer")]
    assert own == pytest.approx([weights, gradients, optimizer], rel=0.02)


def test_a_buffer_of_gradients_is_there_even_for_one_micro_batch():
    one, two = (spmd.estimate(**LLAMA | {"global_batch": n}, tp=8, framework="megatron") for n in (1, 2))
    assert one.peak_memory == pytest.approx(two.peak_memory, rel=0.01)


def test_fits_leaves_room_for_cuda_and_the_allocator():
    found = spmd.estimate(**LLAMA, dp=8, zero=3)
    assert GIB < found.needed_memory - found.peak_memory < 0.2 * found.peak_memory
    tight, enough = (replace(found.plan.hardware, memory=found.needed_memory + spare) for spare in (-1, 0))
    assert found.on(enough).fits and not found.on(tight).fits
    assert found.on(tight).bottleneck.cause == "memory"


def test_pricing_again_gives_what_a_new_estimate_does():
    job = LLAMA | {"dp": 8, "tp": 2, "zero": 3}
    other = spmd.estimate(**job, hardware="a100-cluster")
    assert spmd.estimate(**job).on(other.plan.hardware).step_time == other.step_time


@pytest.mark.parametrize("job", [{"recompute": "full", "zero": 3}, {"zero": 0}], ids=["slow", "too large"])
def test_advice_is_priced_and_helps(job):
    found = spmd.estimate(**LLAMA | {"sequence": 2048}, dp=8, framework="megatron", **job)
    assert 1 <= len(found.advice) <= 2
    for change in found.advice:
        changed = spmd.estimate(**found.job | change.keys)
        assert changed.fits and changed.step_time == change.step_time
        assert changed.step_time < found.step_time or not found.fits


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"pp": 3},
        {"pp": 3, "chunks": 2},
        {"pp": 4, "schedule": "zero_bubble"},
        {"pp": 2, "schedule": "gpipe"},
    ],
    ids=str,
)
def test_a_long_loop_is_priced_as_if_every_task_were_followed(layout, monkeypatch):
    job = LLAMA | {"global_batch": 101} | layout
    followed = spmd.estimate(**job)
    monkeypatch.setattr(steady_state, "MANY", 0)
    steady = spmd.estimate(**job)
    assert (steady_state.shortened(steady.plan.executable) is steady.plan.executable) == (
        "gpipe" in str(layout)
    )
    assert steady.step_time == steady.plan.time == pytest.approx(followed.step_time, rel=1e-3)
    assert steady.memory == followed.memory


def test_switches_default_to_the_frameworks():
    on = {
        framework: {
            key
            for key, value in read_job(keys("llama", framework=framework)).to_keys().items()
            if value is True
        }
        for framework in (None, "megatron", "transformers")
    }
    assert on == {
        None: {"fused_norms", "overlap_dp"},
        "megatron": {"fused_norms"},
        "transformers": {"overlap_dp"},
    }


def test_keys_may_be_written_as_people_do():
    loose = keys("llama", dp=2.0, dtype="BFloat16", schedule="zero-bubble", compile=1, cp=None)
    assert read_job(loose) == read_job(keys("llama", dp=2, schedule="zero_bubble", compile=True))


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        (keys("llama", tp=3), "tp = 3 does not divide the attention heads, 4"),
        (keys("llama", tp=4), "tp = 4 does not divide the key-value heads, 2"),
        (keys("llama", dp=2, micro_batch=3), "dp × micro_batch = 6 does not divide global_batch, 4"),
        (keys("llama", cp=3), "cp = 3 does not divide the sequence, 8"),
        (keys("llama", cp=4, context="all_to_all"), "tp × cp = 4 does not divide the key-value heads"),
        (keys("llama", cp=2, attention="plain"), "plain attention has no ring"),
        (keys("llama", dp=4, zero=3, shard_group=3), "shard_group = 3 does not divide dp × cp, 4"),
        (keys("llama", pp=2, chunks=2), "4 stages are more than the 2 layers"),
        (keys("llama", dp=2, ep=2), "the model has no experts"),
        (keys("mixtral", dp=2, ep=4), "ep = 4 does not divide a stage's ranks, 2"),
        (keys("mixtral", dp=3, ep=3, global_batch=3), "ep = 3 does not divide the experts, 4"),
        (keys("llama", global_batch=10**9), "above the limit"),
        (keys("llama", sequence=10**18), "above the limit"),
        (keys("llama", microbatch=2), "no key 'microbatch'. Did you mean 'micro_batch'"),
        (keys("llama", sequence=None), "needs sequence"),
        (keys("llama", tp=0), "tp must be a whole number of 1 or more"),
        (keys("llama", tp=True), "tp must be a whole number"),
        (keys("llama", zero=4), "zero must be 0, 1, 2 or 3"),
        (keys("llama", compile="no"), "compile must be true or false"),
        (keys("llama", framework="jax"), "choose from megatron, torchtitan, transformers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_job_that_cannot_work_says_why(job, complaint):
    with pytest.raises(spmd.SpmdError, match=complaint):
        spmd.estimate(**job)


def test_the_ends_of_a_pipeline_get_the_fewer_layers():
    shares = [layers_per_stage(read_job(keys("llama", layers, pp=4))) for layers in (8, 7, 6, 5)]
    assert shares == [[2, 2, 2, 2], [2, 2, 2, 1], [1, 2, 2, 1], [1, 1, 2, 1]]


@pytest.mark.parametrize("family", CONFIGS)
def test_a_check_keeps_the_layout_and_shrinks_the_rest(family):
    experts = {"ep": 4} if read_job(keys(family)).architecture.experts else {}
    job = read_job(keys(family, 6, dp=2, tp=2, cp=2, pp=3, global_batch=64, sequence=4096, zero=1, **experts))
    small = shrunk(job)
    assert not faults(small) and small.sequence <= 16
    assert {key for key in KEYS if getattr(small, key) != getattr(job, key)} == {"sequence", "global_batch"}


def test_a_check_of_thousands_of_ranks_narrows_dp_and_keeps_its_roles():
    small, report = check_job(
        read_job(keys("mixtral", dp=1024, global_batch=1024, ep=4, zero=3, shard_group=8))
    )
    assert (small.dp, small.shard_group, small.ep) == (4, 2, 2) and report.ok


@pytest.mark.parametrize(
    ("job", "change", "caveat"),
    [
        ({"dtype": "fp8"}, {"hardware": "a100-cluster"}, "no float8 rate"),
        ({"tp": 2, "pp": 2}, {"framework": "transformers"}, "cannot run as estimated: transformers"),
        ({"framework": "megatron", "pp": 2}, {"schedule": "gpipe"}, "cannot run as estimated: Megatron"),
    ],
)
def test_a_job_that_cannot_run_is_not_trusted(job, change, caveat):
    possible, impossible = (spmd.estimate(**keys("mistral", **own)).trust for own in (job, job | change))
    assert caveat in " ".join(impossible) and caveat not in " ".join(possible)


def test_other_hardware_may_be_named():
    found = spmd.estimate(**keys("llama")).on("a100-cluster")
    assert found.step_time == spmd.estimate(**keys("llama", hardware="a100-cluster")).step_time
