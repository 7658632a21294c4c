"""What is live at a plan's peak, by kind."""

import numpy as np
import pytest
from support import spec
from tiny_llama import Llama

import spmd
from spmd import ops

WIDTH, LAYERS, ROWS = 256, 4, 64
MATRIX = WIDTH * WIDTH * 4


def loss_of(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return x.sum()


def momentum(weights, moments, x):
    loss, gradients = spmd.value_and_grad(loss_of)(weights, x)
    moments = [0.9 * m + g for m, g in zip(moments, gradients, strict=True)]
    return loss, [w - m for w, m in zip(weights, moments, strict=True)], moments


def matrices(layout=""):
    return [spec(f"f32[{WIDTH}{layout},{WIDTH}]", dp=4)] * LAYERS


def rows(count):
    return spec(f"f32[{4 * count}@dp,{WIDTH}]", dp=4)


@pytest.mark.parametrize("keywords", [{}, {"donate": {0: 1, 1: 2}}, {"batch_argnums": 2}])
def test_a_long_batch_peaks_in_its_activations_with_or_without_hints(keywords):
    memory = spmd.plan(momentum, matrices(), matrices(), rows(4096), **keywords).memory
    assert memory["weights"] == memory["optimizer"] == LAYERS * MATRIX
    assert memory["activations"] >= (LAYERS + 1) * 4096 * WIDTH * 4
    assert memory["gradients"] < LAYERS * MATRIX


def test_gradients_are_held_while_micro_batches_add_to_them():
    plan = spmd.plan(momentum, matrices(), matrices(), rows(4096), donate={0: 1, 1: 2}, microbatches=4)
    assert plan.memory["gradients"] == LAYERS * MATRIX


def test_gathered_weights_are_buffers_and_regathering_frees_them():
    args = matrices("@dp"), matrices("@dp"), rows(4096)
    kept, freed = (
        spmd.plan(momentum, *args, donate={0: 1, 1: 2}, regather=on).memory for on in (False, True)
    )
    assert kept["weights"] == kept["optimizer"] == freed["weights"] == LAYERS * MATRIX // 4
    assert kept["buffers"] >= (LAYERS - 1) * MATRIX > freed["buffers"]


def test_master_weights_are_the_optimizers_if_a_copy_is_differentiated_and_donated():
    def step(weights, masters, x):
        loss, gradients = spmd.value_and_grad(loss_of)(weights, x)
        masters = [w - g.astype("float32") for w, g in zip(masters, gradients, strict=True)]
        return loss, [w.astype("float16") for w in masters], masters

    halves, x = [spec(f"f16[{WIDTH},{WIDTH}]", dp=4)] * LAYERS, spec(f"f16[16384@dp,{WIDTH}]", dp=4)
    memory = spmd.plan(step, halves, matrices(), x, donate={0: 1, 1: 2}, microbatches=2).memory
    assert (memory["weights"], memory["optimizer"]) == (LAYERS * MATRIX // 2, LAYERS * MATRIX)


def test_weights_that_are_cast_before_they_are_differentiated_stay_weights():
    def step(weights, x):
        gradients = spmd.grad(loss_of)([w.astype("float16") for w in weights], x.astype("float16"))
        return [w - g for w, g in zip(weights, gradients, strict=True)]

    memory = spmd.plan(step, matrices(), rows(4096), donate={0: 0}).memory
    assert memory["weights"] >= LAYERS * MATRIX and memory["optimizer"] == 0


def test_frozen_weights_are_weights():
    def step(frozen, trained, x):
        return spmd.grad(lambda trained: loss_of([*frozen, *trained], x))(trained)

    assert spmd.plan(step, matrices(), matrices(), rows(4096)).memory["weights"] == 2 * LAYERS * MATRIX


def test_a_forward_pass_tells_data_from_weights_in_any_order_of_arguments():
    for plan in (
        spmd.plan(loss_of, matrices(), rows(ROWS)),
        spmd.plan(lambda x, weights: loss_of(weights, x), rows(ROWS), matrices()),
    ):
        assert plan.memory["weights"] == LAYERS * MATRIX
        assert plan.memory["activations"] == 3 * ROWS * WIDTH * 4


def test_attention_has_no_weights():
    plan = spmd.plan(ops.flash_attention, *[spec("f32[4@dp,16,2,8]", dp=4)] * 3)
    assert plan.memory["activations"] == plan.peak_memory


def test_an_unknown_dim_leaves_it_unknown():
    assert spmd.plan(np.tanh, spec("f32[?,8@dp]", dp=4)).memory is None


@pytest.mark.parametrize("parallel", ["fsdp", "tp"])
@pytest.mark.parametrize(
    ("stages", "schedule", "chunks", "microbatches"),
    [
        (1, "1f1b", 1, 1),
        (1, "1f1b", 1, 2),
        (2, "gpipe", 1, 4),
        (2, "interleaved", 2, 4),
        (4, "zero_bubble", 1, 4),
    ],
)
def test_the_kinds_add_up_to_the_peak(parallel, stages, schedule, chunks, microbatches):
    model, mesh = Llama(layers=8, recompute=parallel == "tp"), spmd.ProcessMesh.of(pp=stages, dp=2, tp=2)
    pipeline = spmd.Pipeline("pp", schedule, chunks) if stages > 1 else None
    keywords = {"microbatches": microbatches, "pipeline": pipeline, "regather": chunks > 1}
    plan = spmd.plan(model.step, *model.specs(mesh, parallel), donate={0: 1}, **keywords)
    assert sum(plan.memory.values()) == plan.peak_memory
    assert min(plan.memory.values()) >= 0
    assert 0 < plan.memory["optimizer"] <= plan.memory["weights"]
