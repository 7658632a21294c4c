import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, mpiexec, spec
from tiny_llama import Llama, data

import spmd
from spmd.ir.settings import SCHEDULES
from spmd.tensor import trees
from spmd.tensor.seeds import rewound

MESH = spmd.ProcessMesh.of(pp=2, dp=2, tp=2)
NO_LATENCY = spmd.Hardware(latency=0, flops=1e9, bandwidth=1e9)
"""On it even a tiny model is worth sharding."""


def planned(model, schedule="1f1b", chunks=1, mesh=MESH, parallel="tp", microbatches=3, **keywords):
    specs = model.specs(mesh, parallel, rows=2 * microbatches)
    pipeline = spmd.Pipeline("pp", schedule, chunks)
    plan = spmd.plan(
        model.step,
        *specs,
        donate={0: 1},
        microbatches=microbatches,
        pipeline=pipeline,
        hardware=NO_LATENCY,
        **keywords,
    )
    return plan, *data(*specs)


@pytest.mark.parametrize("awkward", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_llama_trains_as_in_a_single_process(schedule, awkward):
    model = Llama(layers=2, recompute=awkward, dropout=0.25 * awkward)
    plan, state, batch = planned(model, schedule, 1 + (schedule == "interleaved"))
    plain = state
    for _ in range(3):
        with rewound():
            expected, plain = model.step(plain, batch)
        with spmd.record_traffic() as traffic:
            loss, state = plan.run(state, batch)
        assert traffic.bytes == plan.bytes
        np.testing.assert_allclose(loss.numpy(), expected, rtol=1e-10)
    for got, want in zip(trees.leaves(state), trees.leaves(plain), strict=True):
        np.testing.assert_allclose(got.numpy(), want, atol=1e-10)


SEQUENCE = spec("f64[1@dp,1@tp,1]", pp=2, dp=2, tp=2)


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        (
            Llama(2, True, 0.1, between=SEQUENCE),
            {"parallel": "fsdp_tp", "regather": True, "schedule": "zero_bubble"},
        ),
        (Llama(4, cuts=(1, 3), clip=True), {"mesh": spmd.ProcessMesh.of(pp=3), "microbatches": 2}),
        (Llama(2, clip=True), {"mesh": spmd.ProcessMesh.of(dp=2, pp=2), "microbatches": 1, "chunks": 2}),
        (
            Llama(2, cuts=(0, 1)),
            {"mesh": spmd.ProcessMesh.of(pp=1, tp=2), "chunks": 3, "schedule": "zero_bubble"},
        ),
        (
            Llama(9, True),
            {"mesh": spmd.ProcessMesh.of(pp=2), "chunks": 2, "microbatches": 2, "schedule": "gpipe"},
        ),
    ],
)
def test_the_check_passes_with_its_bytes_and_its_memory(model, keywords):
    plan, state, batch = planned(model, **keywords)
    assert spmd.check(plan, state, batch).faults == ()
    assert sum(tensor["bytes"] for tensor in plan.to_json()["live_at_peak"]) == plan.peak_memory


def test_results_are_bit_identical_on_any_number_of_processes():
    job, env = Path(__file__).parent / "jobs/train.py", os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    runs = [mpiexec(count, sys.executable, job, env=env) for count in (1, 2, 4)]
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 3
    assert len({run.stdout for run in runs}) == 1 and runs[0].stdout.count("True") == len(SCHEDULES)


def ranks(spec):
    return spec.mesh.process_ids


def test_a_tensor_lies_only_on_the_stages_that_use_it():
    plan, *_ = planned(Llama(4, cuts=(1, 3), clip=True), mesh=spmd.ProcessMesh.of(pp=3, dp=2))
    (state, batch), (loss, after) = plan.inputs, plan.outputs
    assert after == state
    for kind in state.values():
        assert [{*map(tuple, map(ranks, layer.values()))} for layer in kind["layers"]] == [
            {(0, 1)},
            {(2, 3)},
            {(2, 3)},
            {(4, 5)},
        ]
    assert ranks(state["weights"]["embedding"]) == [0, 1, 4, 5]
    assert len(ranks(state["moments"]["embedding"])) == 2
    assert (ranks(batch["tokens"]), ranks(batch["labels"]), ranks(loss)) == ([0, 1], [4, 5], [4, 5])
    again = spmd.plan(Llama(4).step, state, batch, mesh=plan.mesh, pipeline=spmd.Pipeline("pp"))
    assert again.mesh == plan.mesh


def chain(weights, x, marks=()):
    skipped = x = np.tanh(x @ weights[0])
    for index, w in enumerate(weights[1:], 1):
        x = np.tanh((spmd.next_stage(x) if index in marks else x) @ w)
    return ((x + skipped) ** 2).mean() + 0.01 * sum((w * w).sum() for w in weights)


@cache
def chain_plan(schedule, microbatches=8, chunks=1):
    weights, x = [spec("f32[1024,1024]", pp=4)] * 16, spec(f"f32[{1024 * microbatches},1024]", pp=4)
    hardware = spmd.Hardware(
        latency=0, bandwidth=1e18, memory_bandwidth=1e21, kernel_latency=0, matmul_efficiency=1
    )
    fn, pipeline = spmd.grad(chain, (0, 1)), spmd.Pipeline("pp", schedule, chunks)
    return spmd.plan(fn, weights, x, microbatches=microbatches, pipeline=pipeline, hardware=hardware)


@pytest.mark.parametrize(
    ("schedule", "chunks", "bubble"),
    [("gpipe", 1, 3), ("1f1b", 1, 3), ("interleaved", 2, 1.5), ("zero_bubble", 1, 1)],
)
def test_the_time_is_the_end_of_the_timeline(schedule, chunks, bubble):
    plan = chain_plan(schedule, chunks=chunks)
    assert plan.flops == 8 * 4 * 3 * 2 * 1024**3
    assert plan.time == pytest.approx(plan.flops / 67e12 * (8 + bubble) / 8, rel=1e-5)
    assert [ranks(w) for w in plan.inputs[0]] == [[index * chunks // 4 % 4] for index in range(16)]


def test_only_gpipe_keeps_every_microbatch():
    def growth(schedule):  # the batch and its gradient grow in any case
        return (chain_plan(schedule, 16).peak_memory - chain_plan(schedule).peak_memory) / (8 * 4 * 2**20)

    assert growth("1f1b") == 2 and growth("gpipe") >= 5


def test_a_value_that_skips_stages_is_sent_straight():
    sends = [
        (step.stage, step.phase, step.reason) for step in chain_plan("1f1b").steps if step.kind == "send"
    ]
    assert [send for send in sends if send[:2] == (0, "forward")] == [
        (0, "forward", "stage 1 reads it"),
        (0, "forward", "stage 3 reads it"),
    ]


W, X = spec("f64[4,4]", pp=2, dp=2), spec("f64[8@dp,4]", pp=2, dp=2)
PIPELINE = spmd.Pipeline("pp")


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize(
    "fn",
    [
        lambda ws, x: np.tanh(np.tanh(x @ ws[0]) @ ws[1]) @ ws[2],
        lambda ws, x: (chain(ws, x, [2]), spmd.grad(chain)(ws, x, [2])),
        lambda ws, x: spmd.grad(spmd.checkpoint(chain))(ws, x, [2]),
        lambda ws, x: spmd.grad(lambda ws: (spmd.grad(chain, 1)(ws, x, [2]) ** 2).sum())(ws),
        lambda ws, x: spmd.grad(lambda last: chain([*ws[:2], last], x, [2]))(ws[2]),
    ],
    ids=["inference", "called twice", "marks in a checkpoint", "second derivative", "a frozen stage"],
)
def test_programs_of_other_forms(fn, microbatches):
    plan = spmd.plan(fn, [W] * 3, X, microbatches=microbatches, pipeline=PIPELINE)
    assert spmd.check(plan).faults == ()
    assert ranks(plan.inputs[0][0]) == [0, 1] and 2 in ranks(plan.inputs[0][2])


def test_next_stage_is_the_identity_elsewhere():
    x = np.ones((8, 4))
    assert spmd.next_stage(x) is x
    assert spmd.check(spmd.plan(lambda ws, x: chain(ws, x, [1, 2]), [W] * 3, X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spmd.Pipeline("pp", "gpip"), "no schedule 'gpip'.*gpipe"),
        (lambda: spmd.Pipeline("pp", chunks=0), "chunks must be"),
        (lambda: spmd.Pipeline(None), "along a mesh dim"),
        (lambda: spmd.plan(chain, [W] * 3, X, pipeline="pp"), r"spmd.Pipeline\("),
        (lambda: spmd.plan(chain, [W] * 3, X, pipeline=spmd.Pipeline("p")), "has no dim 'p'"),
        (
            lambda: spmd.plan(chain, [W] * 3, X, pipeline=spmd.Pipeline("dp")),
            "x is pinned as .* holds the pipeline",
        ),
        (
            lambda: spmd.plan(chain, [W] * 3, X, [1, 2], pipeline=PIPELINE),
            "into 3 stages, but the pipeline has 2",
        ),
        (lambda: spmd.plan(np.matmul, X, W, pipeline=PIPELINE), "too few for 2 stages"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(spmd.SpmdError, match=message):
        make()
