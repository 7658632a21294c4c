"""What runs beside compute, what that holds, and that the plan still gives the right numbers."""

import numpy as np
import pytest
from support import spec

import spmd
from spmd.cost.pricing import CONTENTION, Prices
from spmd.cost.timeline import Timeline


def loss(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return x.mean()


def step(weights, x):
    return [w - g for w, g in zip(weights, spmd.grad(loss)(weights, x), strict=True)]


def training(layers, weight="bf16[4096@dp,4096]", batch="bf16[65536@dp,4096]", **keywords):
    return spmd.plan(step, [spec(weight, dp=4)] * layers, spec(batch, dp=4), donate={0: 0}, **keywords)


def seconds(plan):
    """Of the kernels, and of the collectives."""
    return [sum(step.time for step in plan.steps if bool(step.bytes) == moves) for moves in (False, True)]


@pytest.mark.parametrize("layers", [12, 96])
@pytest.mark.parametrize(
    "keywords", [{"regather": True}, {"weight": "bf16[4096,4096]"}, {"microbatches": 2}], ids=str
)
def test_gathers_and_reductions_hide_behind_compute(layers, keywords):
    serial, plan = (training(layers, overlap=overlap, **keywords) for overlap in (False, True))
    computing, talking = seconds(plan)
    assert serial.time == pytest.approx(sum(seconds(serial)), rel=1e-3)
    assert plan.bytes == serial.bytes and talking > computing / 30
    assert computing + CONTENTION * talking <= plan.time < computing + 0.35 * talking


def test_a_slow_link_is_never_idle_and_never_faster_than_it_is():
    plan = training(12, regather=True, hardware=spmd.Hardware(bandwidth="10GB/s"))
    computing, talking = seconds(plan)
    assert talking > 2 * computing and talking <= plan.time < talking + computing / 2


def test_overlap_holds_no_more_for_more_layers():
    more = [
        training(layers, regather=True).peak_memory
        - training(layers, regather=True, overlap=False).peak_memory
        for layers in (48, 96)
    ]
    assert more[0] == more[1] > 0


def test_what_the_next_op_needs_stays_exposed():
    x, up, down = (
        spec(text, tp=4) for text in ("bf16[8192,4096]", "bf16[4096,16384@tp]", "bf16[16384@tp,4096]")
    )
    plan = spmd.plan(lambda x, up, down: np.tanh(np.tanh(x @ up) @ down) @ up, x, up, down)
    assert plan.bytes and plan.time == pytest.approx(sum(seconds(plan)))


def test_a_ring_passes_keys_while_it_computes():
    x = spec("bf16[1,131072@cp,8,128]", cp=8)
    plan = spmd.plan(lambda x: spmd.ops.flash_attention(x, x, x, causal=True, context_parallel="ring")[0], x)
    computing, talking = seconds(plan)
    ring = sum(step.time for step in plan.steps if "round a ring" in step.reason)
    assert 0 < ring < talking and plan.time == pytest.approx(computing + talking - (1 - CONTENTION) * ring)


def pipeline(**keywords):
    weights, x = [spec("bf16[2048,2048]", pp=4)] * 8, spec("bf16[262144,2048]", pp=4)
    slow = spmd.Hardware(bandwidth="100GB/s")
    return spmd.plan(
        step, weights, x, microbatches=32, pipeline=spmd.Pipeline("pp"), hardware=slow, **keywords
    )


def test_a_stage_goes_on_while_it_sends():
    assert pipeline().time < 0.9 * pipeline(overlap=False).time


@pytest.mark.parametrize("make", [pipeline, lambda: training(12, regather=True, microbatches=2)])
def test_the_parts_of_the_time_add_up_and_no_stream_does_two_things_at_once(make):
    plan = make()
    timeline = Timeline(plan.executable, Prices(plan.mesh, plan.hardware, plan.executable.settings.along))
    compute, recomputation, launching, exposed, bubble, _ = timeline.breakdown
    assert compute + recomputation + launching + sum(exposed.values()) + bubble == pytest.approx(plan.time)
    for fragment in plan.executable.fragments:
        free = {}
        for _, stream, start, end in timeline.events(fragment):
            assert start >= free.get(stream, 0) - 1e-12
            free[stream] = end


@pytest.mark.parametrize("layers", [5, 64])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_plan_with_collectives_under_way_checks(layers, microbatches):
    small = {"weight": "f64[8@dp,8]", "batch": "f64[16@dp,8]", "hardware": spmd.Hardware(flops=1e7)}
    plan, serial = (
        training(layers, **small, regather=True, microbatches=microbatches, overlap=overlap)
        for overlap in (True, False)
    )
    assert plan.time < serial.time
    assert spmd.check(plan).ok


def test_search_gives_up_overlap_to_fit():
    weights, x = [spec("bf16[4096@dp,4096]", dp=4)] * 4, spec("bf16[8192@dp,4096]", dp=4)
    free = spmd.search(loss, weights, x, overlap=False)
    assert spmd.search(loss, weights, x, memory_limit=free.peak_memory).peak_memory <= free.peak_memory


def test_search_takes_more_traffic_where_compute_hides_it():
    def mlp(weights, x):
        return (np.tanh(x @ weights[0]) @ weights[1]).sum()

    def found(rows, overlap):
        weights = [spmd.TensorSpec(shape, dtype="bfloat16") for shape in [(4096, 16384), (16384, 4096)]]
        x, mesh = spmd.TensorSpec((rows, 4096), dtype="bfloat16"), spmd.ProcessMesh.of(x=8)
        return spmd.search(spmd.grad(mlp, (0, 1)), weights, x, mesh=mesh, overlap=overlap)

    assert any(found(rows, True).bytes > found(rows, False).bytes for rows in (32768, 40960, 49152))
