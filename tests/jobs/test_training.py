"""The step computes true gradients, its plan computes the step, and both do what the frameworks do."""

from collections import Counter

import numpy as np
import pytest
from tiny_jobs import CONFIGS, batch_and_tables, keys, training

import spmd
from spmd.jobs import buffer_ops, linear_ops, optimizer
from spmd.jobs.job import read_job
from spmd.jobs.plans import JobPlan
from spmd.jobs.precision import EXACT, Precision
from spmd.tensor import trees
from spmd.tensor.seeds import rewound

MEGATRON, TITAN, HF = ({"framework": name} for name in ("megatron", "torchtitan", "transformers"))
SP = {"tp": 2, "sequence_parallel": True}


@pytest.mark.parametrize(
    "op",
    [
        *[getattr(linear_ops, f"linear{end}") for end in ("", "_input_grad", "_weight_grad")],
        buffer_ops.pack,
        buffer_ops.unpack,
        buffer_ops.touch,
        optimizer.moment,
        optimizer.descend,
    ],
    ids=lambda op: op.__name__,
)
def test_the_rules_of_the_steps_own_ops_hold(op):
    assert spmd.verify(op).ok


@pytest.mark.parametrize(
    ("family", "software"),
    [
        *((family, MEGATRON | {"tp": 2}) for family in ("gpt2", "gemma2", "phi3", "deepseek_v3")),
        *((family, HF | {"zero": 3, "attention": "plain"}) for family in ("gpt2", "gemma3_text", "mixtral")),
        ("llama", {"zero": 2, "recompute": "full", "tp": 2}),
    ],
)
def test_the_gradient_is_the_slope_of_the_loss(family, software):
    step, rng = training(family, **software), np.random.default_rng(0)
    weights, direction = (
        trees.map_leaves(lambda s: rng.normal(0, 0.4, s.shape), step.arguments()[0]) for _ in "wd"
    )
    zeros, data = trees.map_leaves(np.zeros_like, weights), batch_and_tables(step, rng)

    def moved(by):
        pairs = zip(trees.leaves(weights), trees.leaves(direction), strict=True)
        with rewound():
            return step.step(
                trees.rebuild(weights, [w + by * d for w, d in pairs]), zeros, zeros, *data, 0.01
            )

    _, new, means, squares, *_ = moved(0)
    gradient, along = (np.concatenate([x.ravel() for x in trees.leaves(t)]) for t in (means, direction))
    slope = (moved(1e-6)[0] - moved(-1e-6)[0]) / 2e-6
    assert 10 * gradient @ along == pytest.approx(slope, rel=1e-5)
    for name, mean in means[1].items():
        np.testing.assert_allclose(squares[1][name], 0.05 * (10 * mean) ** 2)
        np.testing.assert_allclose(
            new[1][name], weights[1][name] - 0.01 * mean / (squares[1][name] ** 0.5 + 1e-8)
        )


LAYOUTS = [
    keys("llama", 3, dp=2, pp=2, zero=1, overlap_dp=True, **SP, **MEGATRON),
    keys(
        "gpt2",
        5,
        tp=2,
        pp=2,
        chunks=2,
        recompute="full",
        attention="fused_softmax",
        global_batch=2,
        **MEGATRON,
    ),
    keys("gpt2", 3, micro_batch=4, recompute="selective", attention="plain", **SP),
    keys("mistral", 3, dp=4, zero=3, **HF),
    keys("qwen2", 3, dp=2, zero=3, recompute="full", **HF),
    keys("qwen2", dp=2, pp=2, zero=3, schedule="gpipe", **TITAN),
    keys("qwen3", dp=2, cp=2, zero=3, shard_group=2, recompute="selective", global_batch=2, **SP, **TITAN),
    keys("phi3", 3, cp=2, context="all_to_all", zero=2, pp=3, schedule="zero_bubble", global_batch=2),
    keys("gemma2", 3, cp=2, zero=1, compile=True, global_batch=2),
    keys("gemma3_text", 5, tp=2, pp=2, zero=3, global_batch=1, **MEGATRON),
    keys("mixtral", dp=4, ep=2, zero=3, recompute="selective", **TITAN),
    keys("qwen3_moe", global_batch=2, **SP),
    keys("deepseek_v3", 3, dp=2, ep=4, pp=2, zero=1, global_batch=2, **SP, **MEGATRON),
]


def describe(job):
    return "-".join([job["model"]["model_type"], *(f"{key}={job[key]}" for key in list(job)[3:7])])


@pytest.mark.parametrize("job", LAYOUTS, ids=describe)
def test_a_plan_of_repeated_blocks_agrees_with_the_whole_step_in_one_process(job):
    plan = JobPlan(read_job(job), EXACT)
    report = spmd.check(plan)
    assert report.ok, report.faults
    unasked = {step.reason for step in plan.steps if step.work.implicit and step.bytes}
    assert unasked <= {"a result may not stay partial"}


def test_float8_is_multiplied_and_gathered_as_such():
    job = read_job(keys("deepseek_v3", dp=2, ep=2, zero=1, dtype="fp8", global_batch=2, **MEGATRON))
    plan = JobPlan(job, Precision("float32", "float32", float8=True))
    assert spmd.check(plan).ok
    products = [step for step in plan.steps if step.kind.startswith(("linear", "grouped"))]
    wide = [step for step in products if not step.inputs[1].dtype.name.startswith("float8")]
    assert len(wide) == 2 * 3 < len(products)  # the router and the head
    assert {"float8_e4m3fn"} <= {
        step.inputs[0].dtype.name for step in plan.steps if step.kind == "all_gather"
    }


def test_the_estimates_own_plan_runs_and_loops():
    plan = spmd.estimate(**keys("llama", dp=2, tp=2, zero=1, global_batch=2)).plan
    report = spmd.check(plan)
    assert report.ok and report.max_error < 0.05
    assert list(plan.outputs[1:4]) == list(plan.inputs[:3])


def per_layer(family, **others):
    """How many more of each collective a step has with one more layer: its kind, mesh dims and dtype."""

    def count(layers):
        found = Counter()
        for step in spmd.estimate(**keys(family, layers, **others)).plan.steps:
            if step.bytes:
                found[step.kind, *step.mesh_dims, step.inputs[0].dtype.name] += step.times
        return found

    return dict(count(4) - count(3))


BF16, F32 = "bfloat16", "float32"


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({"dp": 2}, {("all_reduce", "dp", F32): 1}),
        ({"dp": 2, "gradient_dtype": "bf16"}, {("all_reduce", "dp", BF16): 1}),
        ({"dp": 2, "zero": 1}, {("all_gather", "dp", BF16): 1, ("reduce_scatter", "dp", F32): 1}),
        ({"dp": 2, "zero": 2}, {("all_gather", "dp", BF16): 1, ("reduce_scatter", "dp", F32): 2}),
        ({"dp": 2, "zero": 3}, {("all_gather", "dp", BF16): 4, ("reduce_scatter", "dp", F32): 2}),
        (
            {"dp": 2, "zero": 3, "recompute": "full", **TITAN},
            {("all_gather", "dp", BF16): 4, ("reduce_scatter", "dp", F32): 2},
        ),
        (
            {"dp": 2, "pp": 2, "zero": 3, **TITAN},
            {("all_gather", "dp", BF16): 1, ("reduce_scatter", "dp", F32): 1},
        ),
        (
            {"dp": 4, "global_batch": 8, "zero": 3, "shard_group": 2},
            {
                ("all_gather", "dp_shard", BF16): 4,
                ("reduce_scatter", "dp_shard", F32): 2,
                ("all_reduce", "dp", F32): 1,
            },
        ),
        ({"tp": 2, "global_batch": 1}, {("all_reduce", "tp", BF16): 4}),
        ({"tp": 2, "global_batch": 1, "recompute": "full", **MEGATRON}, {("all_reduce", "tp", BF16): 6}),
        ({"tp": 2, "global_batch": 1, "recompute": "full", **HF}, {("all_reduce", "tp", BF16): 5}),
        (
            {"global_batch": 1, **SP, **MEGATRON},
            {("all_gather", "tp", BF16): 6, ("reduce_scatter", "tp", BF16): 4, ("all_reduce", "tp", F32): 2},
        ),
        (
            {"cp": 2, "global_batch": 1, "context": "all_to_all"},
            {("all_to_all", "cp", BF16): 8, ("all_reduce", "cp", F32): 1},
        ),
    ],
    ids=str,
)
def test_a_layer_has_the_collectives_that_the_framework_makes(job, expected):
    """With dp there are two micro-batches."""
    assert per_layer("mistral", **job) == expected


def test_tokens_go_to_their_experts_and_back_in_both_passes():
    found = per_layer("mixtral", dp=4, ep=4)
    assert found["all_to_all", "dp", BF16] == 4 + 2  # the routing's shares go with the tokens
    assert found["all_reduce", "dp", F32] == 1  # and no expert's gradient is reduced


GPT = {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "vocab_size": 512, "n_positions": 2048}
S, B, H, A, T = 2048, 2, 1024, 16, 4


@pytest.mark.parametrize(
    ("software", "expected"),
    [
        ({}, S * B * H * (34 + 5 * A * S / H)),
        ({"tp": T}, S * B * H * (10 + 24 / T + 5 * A * S / H / T)),
        ({"tp": T, "sequence_parallel": True}, S * B * H * (34 + 5 * A * S / H) / T),
        ({"tp": T, "sequence_parallel": True, "recompute": "selective"}, S * B * H * 34 / T),
        ({"tp": T, "recompute": "full"}, S * B * H * 2),
    ],
    ids=str,
)
def test_a_layer_keeps_what_korthikanti_et_al_count(software, expected):
    """Table 2 of "Reducing Activation Recomputation in Large Transformer Models"."""
    job = (
        {"sequence": S, "global_batch": B, "micro_batch": B, "attention": "fused_softmax"}
        | MEGATRON
        | software
    )
    few, more = (spmd.estimate(GPT | {"n_layer": n}, **job).memory["activations"] for n in (8, 9))
    assert more - few == pytest.approx(expected, rel=0.005)


def test_every_family_is_covered():
    from spmd.jobs.families import FAMILIES

    assert set(CONFIGS) == set(FAMILIES)
