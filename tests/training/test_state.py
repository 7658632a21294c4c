"""Donated state, and fully sharded weights."""

import numpy as np
import pytest
from support import spec

import spmd
from spmd import ops

MiB = 2**20


def loss_of(weights, x):
    for w in weights:
        x = np.tanh(x @ w.astype(x.dtype))
    return x.sum()


def step(weights, x):
    loss, gradients = spmd.value_and_grad(loss_of)(weights, x)
    return loss, [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]


def test_value_and_grad_runs_the_function_once():
    calls = []

    def fn(x, y):
        calls.append(1)
        return (x * y).sum(), {"twice": 2 * x}

    x, y = np.arange(3.0), np.arange(3.0, 6.0)
    (value, aux), (dx, dy) = spmd.value_and_grad(fn, (0, 1), has_aux=True)(x, y)
    assert (value, len(calls)) == (14, 1)
    assert (aux["twice"] == 2 * x).all() and (dx == y).all() and (dy == x).all()
    with pytest.raises(spmd.SpmdError, match="must return a pair"):
        spmd.value_and_grad(np.sum, has_aux=True)(x)


@pytest.mark.parametrize("planner", [spmd.plan, spmd.search])
@pytest.mark.parametrize("pinned", [True, False])
def test_donated_state_comes_back_as_it_lay_and_its_gather_is_paid(planner, pinned):
    w = spec("f32[512,512]", dp=4) if pinned else spmd.TensorSpec((512, 512))
    plan = planner(step, [w] * 2, spec("f32[16384@dp,512]", dp=4), donate={0: 1})
    assert plan.outputs[1] == plan.inputs[0]
    assert plan.bytes >= 2 * (2 * 3 * MiB)  # as much as an all-reduce of each gradient


def test_results_feed_the_next_run_and_the_arguments_stay():
    plan = spmd.plan(step, [spec("f64[8@dp,8]", dp=2)] * 2, spec("f64[4@dp,8]", dp=2), donate={0: 1})
    rng = np.random.default_rng(0)
    plain, x = list(rng.normal(size=(2, 8, 8))), rng.normal(size=(4, 8))
    weights = plan.run(plain, x)[1]
    before = [w.numpy() for w in weights]
    with spmd.record_traffic() as traffic:
        after = plan.run(weights, x)[1]
    assert traffic.bytes == plan.bytes
    np.testing.assert_array_equal([w.numpy() for w in weights], before)
    np.testing.assert_allclose([w.numpy() for w in after], step(step(plain, x)[1], x)[1])


@pytest.mark.parametrize(
    "update",
    [
        lambda cache, key: np.where(np.arange(256)[:, None] == 5, key, cache),
        lambda cache, key: ops.put_along_axis(cache, np.full(key.shape, 5), key, axis=1),
        lambda cache, key: 0.5 * cache + key,
    ],
)
def test_a_cache_counts_once(update):
    cache, key = spec("f32[4@a,256,16]", a=2), spec("f32[4@a,1,16]", a=2)
    plan = spmd.plan(update, cache, key, donate={0: 0})
    assert plan.peak_memory < 1.02 * 4 * 2 * 256 * 16 and spmd.check(plan)
    assert spmd.plan(update, cache, key).peak_memory > 1.9 * plan.peak_memory


def test_a_matmul_cannot_overwrite_its_operand():
    x = spec("f32[8,8]", a=2)
    assert spmd.plan(lambda x, y: x @ y, x, x, donate={0: 0}).peak_memory == 3 * 256


def test_state_that_is_unused_unchanged_or_swapped():
    x = spec("f32[8@a]", a=2)
    plan = spmd.plan(
        lambda s: {"c": s["c"], "b": s["a"], "a": s["a"] + 1}, dict.fromkeys("abc", x), donate={0: 0}
    )
    assert spmd.check(plan)


X = spec("f32[8@a,4]", a=2)


@pytest.mark.parametrize(
    ("fn", "keywords", "message"),
    [
        (np.exp, {"donate": [0]}, "donate maps an argument's position to a result's"),
        (np.exp, {"donate": {1: 0}}, "the arguments are numbered from 0 to 0"),
        (np.exp, {"donate": {0: 1}}, "the results are numbered from 0 to 0"),
        (lambda x: (x, x), {"donate": {0: 0, -1: 1}}, "twice"),
        (np.sum, {"donate": {0: 0}}, r"result is f32\[\], so it cannot take the place of the donated a"),
        (lambda x: ops.cast(x, dtype="float64"), {"donate": {0: 0}}, r"f64\[8,4\], so it cannot"),
        (lambda x: [x, x], {"donate": {0: 0}}, "has no tensor in its place"),
        (np.exp, {"donate": {0: 0}, "outputs": spec("f32[8,4]", a=2)}, "drop one of the pins"),
    ],
)
def test_donations_that_cannot_be(fn, keywords, message):
    with pytest.raises(spmd.SpmdError, match=message):
        spmd.plan(fn, X, **keywords)


def fully_sharded(layers, **keywords):
    weights, x = [spec("f32[1024@dp,1024]", dp=4)] * layers, spec("bf16[8192@dp,1024]", dp=4)
    return spmd.plan(step, weights, x, donate={0: 1}, **keywords)


def count(plan, kind):
    return sum(step.times for step in plan.steps if step.kind == kind)


@pytest.mark.parametrize("layers", [4, 64])
def test_a_gradient_is_scattered_as_soon_as_it_is_complete(layers):
    steps = fully_sharded(layers, overlap=False).steps
    scatters = [index for index, step in enumerate(steps) if step.kind == "reduce_scatter"]
    assert len(scatters) == layers
    assert all(steps[index - 1].kind == "matmul" for index in scatters)


@pytest.mark.parametrize("layers", [4, 64])
def test_a_regathered_weight_is_whole_only_while_it_is_used(layers):
    kept, regathered = (fully_sharded(layers, regather=again, overlap=False) for again in (False, True))
    # The first layer's input needs no gradient.
    assert (count(kept, "all_gather"), count(regathered, "all_gather")) == (layers, 2 * layers - 1)
    assert regathered.bytes - kept.bytes == (layers - 1) * 3 * 2 * MiB  # they travel in 16 bits
    assert kept.peak_memory - regathered.peak_memory >= (layers - 2) * 1.5 * MiB
    steps = regathered.steps
    assert all(steps[i + 1].kind == "matmul" for i, step in enumerate(steps) if step.kind == "all_gather")


def test_with_microbatches_weights_are_gathered_and_gradients_scattered_once_unless_regathered():
    once, each = fully_sharded(4, microbatches=2), fully_sharded(4, microbatches=2, regather=True)
    assert (count(once, "all_gather"), count(once, "reduce_scatter")) == (4, 4)
    assert (count(each, "all_gather"), count(each, "reduce_scatter")) == (14, 8)
    assert each.peak_memory < once.peak_memory


def test_a_number_among_donated_state_comes_back_as_it_is():
    def decay(state):
        return {"w": state["w"] * state["rate"], "rate": state["rate"]}

    state = {"w": np.ones(4), "rate": 0.5}
    plan = spmd.plan(decay, state, mesh=spmd.ProcessMesh.of(dp=2), donate={0: 0})
    assert (plan.run(plan.run(state))["w"].numpy() == 0.25).all()
    with pytest.raises(spmd.SpmdError, match=r"rate.* is donated and changes"):
        spmd.plan(lambda state: state | {"rate": 0.25}, state, mesh=plan.mesh, donate={0: 0})


def test_a_donated_argument_that_takes_the_place_of_another_lies_where_both_do():
    def swap(weights, x):
        return weights[::-1], np.tanh(x @ weights[0]) @ weights[1]

    weights, x = [np.eye(4), np.ones((4, 4))], np.ones((2, 4))
    plan = spmd.plan(
        swap, weights, x, mesh=spmd.ProcessMesh.of(pp=2), donate={0: 0}, pipeline=spmd.Pipeline()
    )
    assert plan.outputs[0] == plan.inputs[0]
    assert spmd.check(plan).ok


@pytest.mark.parametrize("layers", [2, 48])
def test_microbatches_write_to_a_donated_cache_in_place(layers):
    def decode(weights, caches, x):
        written = []
        for w, cache in zip(weights, caches, strict=True):
            written.append(np.where(np.arange(64)[:, None] == 3, (x @ w)[:, None], cache))
            x = np.tanh(written[-1].mean(1))
        return x, written

    w, cache, x = (spec(text, pp=2, dp=2) for text in ("f64[2,2]", "f64[8@dp,64,2]", "f64[8@dp,2]"))
    keywords = {"microbatches": 2, "pipeline": spmd.Pipeline()}
    kept, donated = (
        spmd.plan(decode, [w] * layers, [cache] * layers, x, donate=donate, **keywords)
        for donate in (None, {1: 1})
    )
    one = 4 * 64 * 2 * 8
    assert kept.peak_memory >= layers * one and donated.peak_memory < (layers // 2 + 2) * one
    assert sum(held["bytes"] for held in donated.to_json()["live_at_peak"]) == donated.peak_memory
    assert spmd.check(donated).ok


def test_a_pipeline_is_planned_again_from_its_own_results_given_the_whole_mesh():
    mesh, x = spmd.ProcessMesh.of(pp=2), np.ones((2, 4))
    keywords = {"donate": {0: 1}, "pipeline": spmd.Pipeline()}
    _, weights = spmd.plan(step, [np.eye(4)] * 2, x, mesh=mesh, **keywords).run([np.eye(4)] * 2, x)
    with pytest.raises(spmd.SpmdError, match="pass its whole mesh"):
        spmd.plan(step, weights, x, **keywords)
    assert spmd.plan(step, weights, x, mesh=mesh, **keywords).inputs[0] == [w.spec for w in weights]
