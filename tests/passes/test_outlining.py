"""Repeated layers are written once, and still do what each of them did."""

import numpy as np
import pytest
from support import example, random_spec, spec

import spmd
from spmd import ops
from spmd.ir.graph import Invoke
from spmd.ir.tracing import trace
from spmd.passes import outlining
from spmd.passes.order import run_graph_passes
from spmd.tensor.seeds import rewound

programs = example("benchmark_programs")
X = spec("f64[6@a,6]", a=2)


def is_outlined(plan):
    return any(isinstance(step, Invoke) for step in plan.executable.graph.steps)


def test_more_layers_add_no_node_and_no_lowered_body():
    sizes = []
    for layers in (6, 30):
        fn, args, outputs = programs.llama_stack(layers, "fsdp_tp", True)
        plan = spmd.plan(fn, *args, outputs=outputs, overlap=False)
        bodies = {step.body for step in plan.executable.graph.steps if isinstance(step, Invoke)}
        sizes.append((len(plan.program.graph.counts()), len(bodies)))
        assert plan.bytes == sum(step.bytes for step in plan.steps)
        assert plan.time == pytest.approx(sum(step.time for step in plan.steps), rel=1e-3)
        assert plan.peak_memory == max(step.memory for step in plan.steps)
    assert sizes[0] == sizes[1]


def test_unrolling_gives_back_each_node_with_its_scope():
    traced = trace(*programs.llama_stack(5, "tp", True))
    unrolled = run_graph_passes(traced).graph.unrolled()
    assert [(o.step.call.op, o.step.call.attrs, o.overrides.scope(o.step)) for o in unrolled] == [
        (s.call.op, s.call.attrs, s.scope) for s in traced.steps
    ]


def test_each_layer_keeps_its_own_line():
    source = "def model(x):\n" + "    x = np.sin(x) * 2\n" * 160 + "    return x"
    names = {"np": np}
    exec(compile(source, "model.py", "exec"), names)
    plan = spmd.plan(names["model"], X)
    assert is_outlined(plan)
    assert [step.line for step in plan.steps] == np.repeat(np.arange(2, 162), 2).tolist()


def test_the_listing_folds_the_outlined_layers():
    fn, args, outputs = programs.llama_stack(12, "fsdp_tp", True)
    data = spmd.plan(fn, *args, outputs=outputs).to_json()
    kinds = [step["kind"] for step in data["steps"]]
    assert sum(repeat["period"] * repeat["times"] for repeat in data["repeats"]) > 0.85 * len(kinds)
    for start, period, times in map(dict.values, data["repeats"]):
        assert kinds[start : start + period * times] == kinds[start : start + period] * times


LAYERS = {
    "literals differ": lambda x, w, i, past: np.tanh(x @ w) * (1 + i / 100) + i,
    "seeds are given": lambda x, w, i, past: ops.dropout(np.tanh(x @ w), p=0.1, seed=i)[0],
    "seeds are drawn": lambda x, w, i, past: ops.dropout(np.tanh(x @ w), p=0.1)[0],
    "a pin is the result": lambda x, w, i, past: spmd.reshard(np.tanh(x @ w), X.mesh, dims_mapping=[-1, 0]),
    "an argument is pinned": lambda x, w, i, past: np.tanh(x @ spmd.reshard(w, X.mesh, dims_mapping=[0, -1])),
    "arguments coincide at first": lambda x, w, i, past: np.tanh(x @ w + past[0]),
    "layers are skipped": lambda x, w, i, past: np.tanh(x @ w + past[i // 2]),
    "only a shape is read": lambda x, w, i, past: np.tanh(x @ w) + np.ones_like(past[i // 2]),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("known", [True, False])
def test_layers_that_differ_in_more_than_their_weights(monkeypatch, name, known):
    def loss(x, weights):
        past = [x]
        for index, w in enumerate(weights):
            past.append(LAYERS[name](past[-1], w, index, past))
        return past[-1].sum() + past[7].mean()

    monkeypatch.setattr(outlining, "MIN_STEPS", 0)
    rng, fn = np.random.default_rng(0), spmd.grad(loss, (0, 1))
    x, weights = rng.standard_normal((6, 6)), list(rng.standard_normal((37, 6, 6)) / 3)
    hardware = spmd.Hardware(latency=0, flops=1e3, bandwidth=1e3)
    given = X if known else X.with_shape((None, 6))
    plan = spmd.plan(fn, given, [random_spec(rng, (6, 6), X.mesh, "float64")] * 37, hardware=hardware)
    assert is_outlined(plan)
    with rewound():
        expected = fn(x, weights)
    with spmd.record_traffic() as traffic:
        dx, dw = plan.run(x, weights)
    np.testing.assert_allclose([dx.numpy(), *(w.numpy() for w in dw)], [expected[0], *expected[1]], atol=1e-9)
    assert traffic.bytes == plan.bytes or not known
    assert spmd.check(plan, x, weights)


def test_a_tight_search_regathers_inside_bodies(monkeypatch):
    def loss(weights, x):
        for w in weights:
            x = np.tanh(x @ w)
        return x.sum()

    monkeypatch.setattr(outlining, "MIN_STEPS", 0)
    x, weights = spec("f32[64@a,16]", a=4), [spec("f32[16@a,16]", a=4)] * 40
    options = {"outputs": weights, "hardware": spmd.Hardware(latency=0, flops=1e6, bandwidth=1e7)}
    roomy = spmd.search(spmd.grad(loss), weights, x, **options)
    tight = spmd.search(spmd.grad(loss), weights, x, memory_limit=0.8 * roomy.peak_memory, **options)
    assert is_outlined(tight) and tight.bytes > roomy.bytes
    assert spmd.check(tight)


def test_flops_count_every_use_of_a_body_of_which_some_free_more():
    def fn(x, w):
        for shared in (np.exp(w), np.exp(w + 1), np.exp(w + 2)):
            for _ in range(96):
                x = np.tanh(x @ shared)
        return x

    plan = spmd.plan(fn, X, spec("f64[6,6]", a=2))
    assert is_outlined(plan) and plan.flops == 3 * 96 * (2 * 3 * 6 * 6)
