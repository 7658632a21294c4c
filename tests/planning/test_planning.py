import inspect
import json
import weakref
from functools import partial

import numpy as np
import pytest
from support import DATA, example, spec

import spmd
from spmd import ops
from spmd.cost.pricing import Prices
from spmd.ir.tracing import trace
from spmd.passes.order import run_graph_passes
from spmd.planning.running import place_sources, run_executable
from spmd.sharding import choosing
from spmd.sharding.candidates import options, propagated_roles
from spmd.sharding.distinct import DistinctGraph
from spmd.sharding.problem import Problem
from spmd.sharding.propagation import propagate
from spmd.sharding.rounds import Round
from spmd.tensor import trees

PEERS = json.loads((DATA / "programs.json").read_text())["bytes"]
programs = example("benchmark_programs")
SMALL = programs.Sizes(batch=4, sequence=8, hidden=16, heads=4, ffn=24)


def kinds(plan):
    return [step.kind for step in plan.steps if step.bytes != 0]


def unsharded_flops(name):
    tokens, (_, s, d, _, f) = 8 * 2048, programs.FULL
    forward = 2 * tokens * (8 * d * d if name.startswith("mlp") else 4 * d * d + 2 * s * d + 3 * d * f)
    return forward * (3 if name.endswith("fwdbwd") else 1)


@pytest.mark.parametrize("name", PEERS)
def test_plans_move_no_more_than_those_by_hand(name):
    fn, args, outputs = programs.program(name)
    plan = spmd.plan(fn, *args, outputs=outputs)
    assert plan.bytes <= min(PEERS[name].values())
    assert 8 * plan.flops == unsharded_flops(name)
    assert (plan.inputs, plan.outputs) == (args, outputs)


@pytest.mark.parametrize("name", PEERS)
def test_small_plans_run_and_move_the_predicted_bytes(name):
    fn, args, outputs = programs.program(name, SMALL)
    # Without latency the small plan is as intricate as the large one.
    plan = spmd.plan(fn, *args, outputs=outputs, hardware=spmd.Hardware(latency=0, flops=1e6, bandwidth=1e6))
    rng = np.random.default_rng(0)
    arrays = trees.map_leaves(lambda x: rng.standard_normal(x.shape, np.float32) / 3, args)
    with spmd.record_traffic() as traffic:
        results = plan.run(*arrays)
    assert traffic.bytes == plan.bytes == sum(step.bytes for step in plan.steps)
    for got, want in zip(*map(trees.leaves, (results, fn(*arrays))), strict=True):
        np.testing.assert_allclose(got.numpy(), want, rtol=1e-3, atol=1e-4)


def test_propagation_finds_what_the_integer_program_proves_best():
    fn, args, outputs = programs.program("llama tp fwdbwd")
    plan, best = (planner(fn, *args, outputs=outputs) for planner in (spmd.plan, spmd.search))
    assert plan.bytes <= 1.001 * best.bytes


def test_repeated_layers_are_solved_once_and_cost_no_more_than_by_hand():
    fn, args, outputs = programs.llama_stack(8, "fsdp_tp", True)
    plan = spmd.plan(fn, *args, outputs=outputs)
    assert plan.bytes <= 8 * PEERS["llama fsdp_tp fwdbwd"]["by_hand"]
    assert len(plan.program.graph.counts()) < len(plan.steps) / 4
    assert plan.to_json() == spmd.plan(fn, *args, outputs=outputs).to_json()
    fn, args, outputs = programs.llama_stack(4, "tp_sp", True, SMALL)
    assert spmd.check(spmd.plan(fn, *args, outputs=outputs))


@pytest.mark.parametrize("planner", [spmd.plan, spmd.search])
@pytest.mark.parametrize("depth", [1, 30])
def test_a_loop_over_tensors_that_are_pinned_differently_moves_nothing(planner, depth):
    def update(gradients):
        steps = [0.1 * gradient for gradient in gradients]
        for index in range(len(steps)):
            for power in range(depth):
                steps[index] = steps[index] ** power
        return [np.sqrt(step) for step in steps]

    layouts = [spec("f32[8@a,8]", a=2), spec("f32[8,8@a]", a=2)]
    gradients = [layouts[pick] for pick in np.random.default_rng(0).integers(2, size=120)]
    assert planner(update, gradients, outputs=gradients).bytes == 0


@pytest.mark.parametrize("strict", [False, True])
def test_many_mesh_dims_are_settled_one_at_a_time(monkeypatch, strict):
    monkeypatch.setattr(choosing, "MAX_RESHARDS", 0)
    on = partial(spec, a=2, b=2, one=1, c=2, d=2)
    x, up, down = on("f32[4@(b,a),4@c,8]"), on("f32[8,8@d]"), spmd.TensorSpec((8, 8))
    out = on("f32[4@(b,a),4@c,8]{sum:d}")
    plan = spmd.plan(lambda x, up, down: np.tanh(x @ up) @ down, x, up, down, outputs=out, strict=strict)
    assert (plan.inputs, plan.outputs) == ((x, up, on("f32[8@d,8]")), out)
    assert (plan.bytes, 16 * plan.flops) == (0, 2 * 2 * 16 * 8 * 8)
    assert spmd.check(plan)


@pytest.mark.parametrize("layers", [1, 4])
def test_peak_memory_is_what_is_really_live(layers):
    fn, args, outputs = programs.llama_stack(layers, "fsdp_tp", True, SMALL._replace(sequence=7, ffn=22))
    plan = spmd.plan(fn, *args, outputs=outputs, overlap=False)
    inputs = trees.map_leaves(
        lambda x: spmd.shard_tensor(np.ones(x.shape, "float32"), x.mesh, dims_mapping=x.dims_mapping), args
    )
    alive, peaks = weakref.WeakSet(), []

    def observe(executed):
        alive.update(executed.results)
        held = [*alive, *trees.leaves(inputs)]
        peaks.append(max(sum(tensor.blocks[rank].nbytes for tensor in held) for rank in range(8)))

    sources = place_sources(plan.program, plan.executable, trees.leaves(inputs))
    run_executable(plan.program, plan.executable, sources, observe)
    assert peaks == [step.memory for step in plan.steps if step.outputs]
    assert max(peaks) == plan.peak_memory


def test_sums_stay_partial_and_end_in_a_reduce_scatter():
    x, w = spec("f32[512,512@a]", a=4), spec("f32[512@a,512]", a=4)
    plan = spmd.plan(lambda x, w, y, v: np.tanh(2 * (x @ w) + y @ v), x, w, x, w)
    assert kinds(plan) == ["reduce_scatter"]
    assert not plan.outputs.partial


def test_a_reshard_that_several_ops_need_is_done_once():
    x, w = spec("f32[64@a,512]", a=4), spec("f32[512,4096@a]", a=4)
    plan = spmd.plan(lambda x, q, k: (x @ q, x @ k), x, w, w)
    assert kinds(plan) == ["all_gather"]
    assert "shared with 1 more use" in plan.steps[0].reason


def test_layouts_spread_backwards_to_open_inputs():
    out = spec("f32[8,6@a]", a=2)
    plan = spmd.plan(lambda x: np.exp(x).T, np.ones((6, 8), "float32"), outputs=out)
    assert plan.inputs == (spec("f32[6@a,8]", a=2),)
    assert plan.bytes == 0


def test_dead_ops_are_dropped():
    def fn(x):
        np.sort(x, axis=0)
        return np.zeros_like(np.cumsum(x, axis=0)) + x

    plan = spmd.plan(fn, spec("f32[8@a,4]", a=2))
    assert [step.kind for step in plan.steps] == ["full_like", "add"]
    assert spmd.check(plan)


def test_a_collective_names_its_line_and_its_reason():
    def fn(x):
        y = x + 1
        return ops.argsort(y, axis=0)[0]

    (step,) = [step for step in spmd.plan(fn, spec("f32[8@a]", a=2)).steps if step.bytes]
    first = inspect.getsourcelines(fn)[1]
    assert (step.file, step.kind) == (__file__, "all_gather")
    assert step.line in (first + 1, first + 2)
    assert step.reason


def test_strict_refuses_only_reshards_that_nobody_asked_for():
    x = spec("f32[8@a]", a=2)
    with pytest.raises(spmd.SpmdError, match=r"test_planning.py:\d+: f32\[8@a\] needs a reshard"):
        spmd.plan(lambda x: np.sort(x), x, strict=True)
    plan = spmd.plan(lambda x: np.sort(spmd.reshard(x, X.mesh, dims_mapping=[-1])), x, strict=True)
    assert kinds(plan) == ["all_gather"]


@pytest.mark.parametrize("shape", [(4, 3, 50), (1, 1, 50), (5, 0, 50), (7, 2, 50)])
def test_a_plan_with_unknown_dims_runs_at_any_size(shape):
    def fn(x, dy):
        y, pullback = spmd.vjp(lambda x: ops.dropout(x, p=0.3, seed=5)[0] * x.mean(axis=0), x)
        return y, pullback(dy)[0]

    x = spec("f32[?@a,?,50@b]", a=2, b=3)
    plan = spmd.plan(fn, x, x)
    assert (plan.bytes, plan.peak_memory, plan.time) == (None, None, None)
    arrays = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    for got, want in zip(plan.run(*arrays), fn(*arrays), strict=True):
        np.testing.assert_allclose(got.numpy(), want, atol=1e-5)


def test_a_length_that_depends_on_the_data_flows_through_a_gradient():
    fn = spmd.grad(lambda x: np.sum(x[x > 0] ** 2))
    array = np.random.default_rng(0).standard_normal((9, 4))
    result = spmd.plan(fn, spec("f64[9@a,4]", a=4)).run(array)
    np.testing.assert_allclose(result.numpy(), 2 * np.maximum(array, 0))


def test_each_run_draws_a_new_seed():
    plan = spmd.plan(lambda x: ops.dropout(x, p=0.5)[1], spec("f32[64@a]", a=2))
    first, second = (plan.run(np.ones(64, "float32")).numpy() for _ in range(2))
    assert (first != second).any()
    assert spmd.check(plan)


def test_nesting_constants_and_plain_values_come_through():
    mesh, table = spmd.ProcessMesh.of(a=2), np.arange(4.0)
    captured = spmd.shard_tensor(table, mesh, dims_mapping=[0])

    def fn(tree, power):
        return {"y": [tree["x"] ** power + table * captured], "same": tree["x"], "none": None, "one": 1.0}

    plan = spmd.plan(fn, {"x": spmd.TensorSpec((4,), dtype="float64")}, 2)
    result = plan.run({"x": table}, 2)
    assert result["y"][0].numpy().tolist() == [0, 2, 8, 18]
    assert (result["same"].numpy().tolist(), result["none"], result["one"].numpy()) == ([0, 1, 2, 3], None, 1)
    with pytest.raises(spmd.SpmdError, match="was 2 when the plan was made"):
        plan.run({"x": table}, 3)


def test_equal_views_of_a_captured_array_are_one_constant():
    table, x = np.arange(256.0 * 256).reshape(256, 256), spec("f64[128,128]", a=1)
    views = spmd.plan(lambda x: x + table[:128, :128] + table[:128, :128] + table.T[:128, :128], x)
    assert views.peak_memory == (1 + 2 + 2) * 128 * 128 * 8  # x, two constants, and two sums
    assert views.run(np.zeros((128, 128))).numpy()[0, 1] == 1 + 1 + 256


def test_a_slow_mesh_dim_costs_more_time():
    x = spec("f32[1024@a,1024@b]", a=2, b=8)

    def time(layout, hardware):
        return spmd.plan(lambda x: x, x, outputs=spec(layout, a=2, b=8), hardware=hardware).time

    over_a, over_b = "f32[1024,1024@b]", "f32[1024@a,1024]"
    assert time(over_a, "h100-cluster") > 3 * time(over_a, "h100")
    assert time(over_b, "h100-cluster") == time(over_b, "h100")
    assert 1 < time(over_a, spmd.Hardware(latency=0, bandwidth={"a": "1GB/s", "b": 1})) / (2**18 / 1e9) < 2


X = spec("f32[8@a,4]", a=2)


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda: spmd.plan(np.exp, np.ones(3)), "pass mesh="),
        (lambda: spmd.plan(lambda x, y: x, X), "cannot take 1 arguments"),
        (lambda: spmd.plan(lambda x: None, X), "returns no tensor"),
        (lambda: spmd.plan(lambda x: (x, "name"), X), r"result\[1\] of <lambda>: expected a tensor"),
        (lambda: spmd.plan(spmd.plan(np.exp, X).run, X), "call exp itself"),
        (lambda: spmd.plan(lambda x: x @ x, X), r"test_planning.py:\d+: matmul"),
        (lambda: spmd.plan(lambda x: x if x.sum() > 0 else -x, X), r"test_planning.py:\d+"),
        (lambda: spmd.plan(np.exp, X, outputs=spec("f32[4]", a=2)), "correct the shape"),
        (lambda: spmd.plan(lambda x: (x, x), X, outputs=X), "tuple or a list of 2"),
        (lambda: spmd.plan(np.exp, X, mesh=spmd.ProcessMesh.of(b=4)), "one mesh"),
        (lambda: spmd.plan(np.exp, X, hardware="h10"), "Did you mean 'h100'"),
        (lambda: spmd.plan(np.exp, X).run(np.ones((8, 4))), r"is f64\[8,4\], but the plan"),
        (lambda: spmd.plan(np.exp, X).run(X), "needs data"),
        (lambda: spmd.plan(lambda x: x.numpy(), X), r"test_planning.py:\d+: .numpy"),
        (lambda: spmd.plan(lambda x: x.compress([True]), X), r"test_planning.py:\d+: np.compress"),
        (lambda: spmd.plan(lambda x: x[: x.argmax()], X), r"test_planning.py:\d+: indexing"),
        (lambda: spmd.check(spmd.plan(np.add, X, X), X), "takes 2 arguments, not 1"),
        (lambda: spmd.search(np.exp, X, progress=True), "such as print"),
        (lambda: spmd.check(spmd.plan(np.exp, spec("f32[1000000@a,1000000]", a=2))), "this machine has"),
    ],
)
def test_refusals(attempt, complaint):
    with pytest.raises(spmd.SpmdError, match=complaint):
        attempt()


def test_propagation_proves_its_answer_for_a_deep_stack():
    fn, args, outputs = programs.llama_stack(4, "fsdp_tp", backward=True)
    graph, grid = DistinctGraph(run_graph_passes(trace(fn, args, outputs))), programs.MESH.shape
    choices = options(graph, grid, propagated_roles(graph, grid), Round([(0,), (1,)]))
    problem = Problem(graph, Prices(programs.MESH, spmd.Hardware()), choices)
    picks, bound = propagate(problem)
    total = sum(costs[pick] for costs, pick in zip(problem.costs, picks, strict=True)) + sum(
        costs[tail.choice[picks[tail.variable]], head.choice[picks[head.variable]]]
        for _, tail, head, costs in problem.edges
    )
    assert total * (1 - 1e-4) < bound < total * (1 + 1e-9)


def test_a_python_number_adapts_to_a_planned_scalar():
    plan = spmd.plan(partial(np.multiply), X, spmd.TensorSpec(()))
    result = plan.run(np.ones((8, 4), "float32"), 0.5).numpy()
    assert (result.dtype, result.max()) == ("float32", 0.5)
    assert "plan of multiply" in repr(plan)


def test_limits_may_be_infinite_or_numpy_numbers():
    assert spmd.search(np.exp, X, memory_limit=np.inf, time_limit=np.int64(5)).outputs == X


def test_the_same_program_gives_equal_steps():
    first, second, other = [spmd.plan(fn, X).steps for fn in (np.sum, np.sum, np.max)]
    assert first == second != other
    assert set(first) == set(second)


@pytest.mark.parametrize("given", ["f32[6@b,6]", "f32[6@a,6]{sum:b}", "f32[?@b,6]"])
def test_a_pin_keeps_its_mesh_dims_of_size_one(given):
    x = spec(given, a=1, b=4)
    pin = spmd.TensorSpec(x.shape, x.mesh, dims_mapping=["a", "b"])
    plan = spmd.plan(lambda x: x, x, outputs=pin)
    assert (plan.steps[0].inputs, plan.outputs) == ([x], pin)
    assert plan.run(np.ones((6, 6), "float32")).dims_mapping == [0, 1]


def test_mesh_dims_that_play_one_role_cost_what_one_dim_does():
    def plan(text, rows, wide):
        mesh = spmd.ProcessMesh.parse(text)
        texts = f"f32[8192@({rows}),1024]", f"f32[1024@({rows}),4096@({wide})]", f"f32[4096@({wide}),1024]"
        args = [spmd.TensorSpec.parse(text, mesh) for text in texts]
        gradient = spmd.grad(lambda x, up, down: (np.tanh(x @ up) @ down).sum(), (0, 1, 2))
        return spmd.plan(gradient, *args, outputs=args)

    many, two = plan("a=2,b=2,c=2,d=2,e=2", "a,b,c", "d,e"), plan("dp=8,tp=4", "dp", "tp")
    assert many.time == pytest.approx(two.time) and many.peak_memory == two.peak_memory
