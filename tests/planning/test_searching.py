import re
from itertools import product

import numpy as np
import pytest
from support import example, spec

import spmd
from spmd.cost.memory import Memory
from spmd.cost.pricing import Prices
from spmd.cost.software import Software
from spmd.cost.timeline import Timeline
from spmd.ir.tracing import trace
from spmd.passes.order import to_instructions
from spmd.planning import searching
from spmd.planning.settings import configured
from spmd.sharding import solver
from spmd.sharding.candidates import options, searched_roles
from spmd.sharding.distinct import DistinctGraph
from spmd.sharding.problem import Decision
from spmd.sharding.rounds import Round

programs = example("benchmark_programs")
MESH = spmd.ProcessMesh.of(a=4)


def mlp(x, up, down):
    return np.tanh(x @ up) @ down


def fork(x, w):
    return np.cumsum(x @ w, axis=1) + x


def open_specs(*shapes):
    return [spmd.TensorSpec(shape) for shape in shapes]


def every_plan(fn, args, outputs, mesh):
    """The time and the peak of every combination of strategies."""
    program = configured(trace(fn, args, outputs), mesh, None, 1, None, None)
    graph, prices = (
        DistinctGraph(program),
        Prices(mesh, spmd.Hardware(), software=Software(overlap=frozenset())),
    )
    for chosen in product(*options(graph, mesh.shape, searched_roles(graph, mesh.shape), Round([(0,)]))):
        executable = to_instructions(graph, prices, Decision(list(chosen), [None] * len(graph.classes)))
        yield Timeline(executable, prices).duration, Memory(executable).peak


@pytest.mark.parametrize(
    ("fn", "args", "outputs"),
    [
        (
            mlp,
            [spec("f32[4096@a,512]", a=4), *open_specs((512, 2048), (2048, 512))],
            spec("f32[4096@a,512]", a=4),
        ),
        (mlp, [spec("f32[64,2048@a]", a=4), *open_specs((2048, 1000), (1000, 64))], spec("f32[64,64]", a=4)),
        (fork, [spec("f32[2048@a,1024]", a=4), *open_specs((1024, 1024))], None),
    ],
)
def test_search_agrees_with_brute_force_at_every_memory_limit(fn, args, outputs):
    plans = sorted(set(every_plan(fn, args, outputs, MESH)))
    least = min(peak for _, peak in plans)
    frontier = [peak for i, (_, peak) in enumerate(plans) if all(peak < other for _, other in plans[:i])]
    for limit in [None, *frontier]:
        found = spmd.search(fn, *args, outputs=outputs, memory_limit=limit, overlap=False)
        assert found.time == pytest.approx(min(t for t, peak in plans if peak <= (limit or peak)), rel=2e-3)
        assert found.peak_memory <= (limit or found.peak_memory)
    with pytest.raises(spmd.SpmdError, match=f"least memory found is {least:,} bytes"):
        spmd.search(fn, *args, outputs=outputs, memory_limit=least - 1)


@pytest.mark.parametrize("name", ["mlp tp fwdbwd", "llama fsdp_tp fwd", "llama tp fwdbwd"])
def test_search_is_no_slower_than_propagation_and_splits_the_work_evenly(name):
    fn, args, outputs = programs.program(name)
    found, propagated = (planner(fn, *args, outputs=outputs) for planner in (spmd.search, spmd.plan))
    assert found.time <= propagated.time
    assert found.bytes <= 1.001 * propagated.bytes
    assert (found.flops, found.inputs, found.outputs) == (propagated.flops, args, outputs)
    assert found.gap < 1e-3


def test_a_small_search_may_leave_ranks_empty():
    plan = spmd.search(np.exp, spmd.TensorSpec((2, 1)), mesh=MESH, memory_limit=8)
    assert plan.outputs == spec("f32[2@a,1]", a=4)


def test_deep_stacks_are_searched_within_a_memory_limit():
    fn, (x, weights, *tables), _ = programs.llama_stack(8, "tp", False)
    weights = [{name: spmd.TensorSpec(w.shape) for name, w in layer.items()} for layer in weights]
    limit = 0.7 * spmd.search(fn, x, weights, *tables, outputs=x).peak_memory
    plan = spmd.search(fn, x, weights, *tables, outputs=x, memory_limit=limit)
    assert plan.peak_memory <= limit
    assert plan.gap < 0.02
    assert plan.inputs[1][2] == plan.inputs[1][5]


def test_the_shortlist_finds_what_the_whole_program_does(monkeypatch):
    args = [spec("f32[8192@a,512]", a=2, b=2), *open_specs((512, 4096), (4096, 512))]
    fn = spmd.grad(lambda *args: mlp(*args).sum(), argnums=(1, 2))
    limit = 0.97 * spmd.search(fn, *args).peak_memory
    whole = spmd.search(fn, *args, memory_limit=limit)
    monkeypatch.setattr(solver, "SMALL", 0)
    shortlisted = spmd.search(fn, *args, memory_limit=limit)
    assert shortlisted.peak_memory <= limit
    assert shortlisted.time * (1 - shortlisted.gap) <= whole.time * 1.001
    assert shortlisted.time <= whole.time * 1.05


def test_a_tight_limit_gathers_a_weight_again_rather_than_keep_it():
    def loss(weights, x):
        for w in weights:
            x = np.tanh(x @ w)
        return x.sum()

    x, weights = spec("f32[512@a,32]", a=4), [spec("f32[32@a,32]", a=4)] * 4
    options = {"outputs": weights, "hardware": spmd.Hardware(latency=0, flops=1e9)}
    roomy = spmd.search(spmd.grad(loss), weights, x, **options)
    tight = spmd.search(spmd.grad(loss), weights, x, memory_limit=roomy.peak_memory - 2**12, **options)
    assert tight.peak_memory <= roomy.peak_memory - 2**12
    assert tight.bytes > roomy.bytes
    report = spmd.check(tight)
    assert report.ok and report.bytes == tight.bytes


def test_a_large_mesh_is_searched_two_dims_at_a_time(monkeypatch):
    monkeypatch.setattr(searching, "QUICK", 0)
    monkeypatch.setattr(searching, "SLOW", 0)
    args, mesh = open_specs((64, 32), (32, 64), (64, 32)), spmd.ProcessMesh.of(a=2, b=2, c=2)
    plan = spmd.search(mlp, *args, mesh=mesh, memory_limit=12000)
    assert plan.peak_memory <= 12000
    assert spmd.check(plan)


def test_out_of_time_the_best_plan_so_far_is_returned():
    fn, args, outputs = programs.program("llama tp fwd")
    stages = []
    plan = spmd.search(fn, *args, outputs=outputs, time_limit=0, progress=stages.append)
    assert plan.bytes == spmd.plan(fn, *args, outputs=outputs).bytes
    assert 0 < plan.gap < 1
    assert not stages


def test_time_may_run_out_while_strategies_are_priced(monkeypatch):
    stages = []
    monkeypatch.setattr(searching, "monotonic", lambda: np.inf if stages else 0.0)
    args = open_specs((64, 32), (32, 64), (64, 32))
    plan = spmd.search(mlp, *args, mesh=MESH, progress=stages.append)
    assert [stage.split(";")[0] for stage in stages] == ["pricing every strategy"]
    assert plan.time == spmd.plan(mlp, *args, mesh=MESH).time


def test_the_least_memory_in_the_error_is_enough():
    args, stages = open_specs((64, 32), (32, 64), (64, 32)), []
    with pytest.raises(spmd.SpmdError) as refusal:
        spmd.search(mlp, *args, mesh=MESH, memory_limit="1kB", progress=stages.append)
    least = re.search(r"found is ([\d,]+)", str(refusal.value))[1]
    assert spmd.search(mlp, *args, mesh=MESH, memory_limit=least).peak_memory == int(least.replace(",", ""))
    assert "nothing fits yet" in stages[-1]


@pytest.mark.parametrize("mesh", ["a=16", "a=4,b=4", "a=2,b=2,c=2,d=2"])
def test_with_no_time_at_all_a_simple_sharding_that_fits_is_found(mesh):
    args, mesh = open_specs((64, 1024), (1024, 8192), (8192, 1024)), spmd.ProcessMesh.parse(mesh)
    assert spmd.search(mlp, *args, mesh=mesh, memory_limit="5MB", time_limit=0).peak_memory <= 5e6
