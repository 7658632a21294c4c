"""A user's op can declare all that a built-in can."""

import dataclasses
import inspect

import numpy as np
import pytest
from support import run_script, spec

import spmd
from spmd import AllGather, AllReduce, BlockContext, Collective, Exchange
from spmd.rules.declaration import Op
from spmd.rules.signature import signature

pytestmark = pytest.mark.usefixtures("own_ops")
MESH = spmd.ProcessMesh.of(x=3)
X = np.random.default_rng(0).normal(size=(4, 7))


def columns(array, mesh=MESH):
    return spmd.shard_tensor(array, mesh, [spmd.Shard(1)] * mesh.ndim)


def distributed(kernel, *kinds, **options):
    collectives = [Collective(kind, "a") for kind in kinds]
    return spmd.register_op("mine", "a n -> a n", spread="n", collectives=collectives, **options)(kernel)


def log_cumsum_exp(x, context: BlockContext):
    totals = yield AllGather(np.logaddexp.reduce(x, axis=1))
    before = np.logaddexp.reduce(totals[: context.place], axis=0)
    return np.logaddexp(before[:, None], np.logaddexp.accumulate(x, axis=1))


def test_register_op_documents_every_field_of_a_built_in():
    fields = [field.name for field in dataclasses.fields(Op)][3:]
    fields[fields.index("takes_tensors")] = "framework"
    assert set(fields) <= set(inspect.signature(spmd.register_op).parameters)
    for name in [*fields, *list(inspect.signature(signature).parameters)[2:]]:
        assert f"{name}:" in spmd.register_op.__doc__ or f"{name}," in spmd.register_op.__doc__


@pytest.mark.parametrize("grid", [{"x": 3}, {"x": 5}, {"x": 2, "y": 3}])
def test_a_distributed_scan_is_right_on_uneven_and_empty_blocks(grid):
    op, x = distributed(log_cumsum_exp, "all_gather"), columns(X, spmd.ProcessMesh.of(**grid))
    with spmd.record_traffic() as traffic:
        out = op(x)
    ranks = x.process_mesh.size
    assert out.spec == x.spec and traffic.bytes == spmd.infer_spmd("mine", x).bytes == 32 * ranks * (
        ranks - 1
    )
    np.testing.assert_allclose(out.numpy(), np.log(np.cumsum(np.exp(X), 1)))


def test_a_distributed_kernel_runs_under_mpi():
    code = f"""
from spmd import AllGather, BlockContext
{inspect.getsource(log_cumsum_exp)}
op = spmd.register_op("mine", "a n -> a n", spread="n", collectives=spmd.Collective("all_gather", "a"))
x = spmd.shard_tensor(np.zeros((2, 7)), spmd.ProcessMesh.of(x=3), [spmd.Shard(1)])
assert np.allclose(np.exp(op(log_cumsum_exp)(x).numpy()), np.arange(1, 8))
"""
    done = run_script(2, code)
    assert done.returncode == 0, done.stderr


def test_neighbours_exchange_a_halo():
    def previous(x, context: BlockContext):
        peers, place = range(context.peers), context.place
        pieces = [x[:, -1] if peer == place + 1 else x[:0, 0] for peer in peers]
        halos = yield Exchange(pieces, [len(x) * (peer == place - 1) for peer in peers])
        return np.column_stack([halos[place - 1] if place else np.zeros(len(x), x.dtype), x[:, :-1]])

    op, x = distributed(previous, "exchange", nonempty="n"), columns(X)
    with spmd.record_traffic() as traffic:
        out = op(x)
    assert traffic.bytes == 2 * 32 and np.array_equal(out.numpy(), np.pad(X, [(0, 0), (1, 0)])[:, :-1])


def test_a_kernel_may_reuse_the_buffer_that_it_sent():
    def centered(x):
        buffer = x.sum(1)
        total = yield AllReduce(buffer)
        buffer[:] = 0
        return x - total[:, None]

    op = distributed(centered, "all_reduce")
    np.testing.assert_allclose([op(X), op(columns(X)).numpy()], [X - X.sum(1, keepdims=True)] * 2)


@pytest.mark.parametrize(
    ("kind", "ask", "words"),
    [
        ("all_reduce", lambda x, place: AllReduce(x.sum(1), "max" if place else "sum"), "for a max"),
        (
            "all_reduce",
            lambda x, place: AllReduce(x.sum(1, "f4" if place else "f8")),
            r"expects float32\[4\]",
        ),
        ("all_gather", lambda x, place: AllGather(x), r"rank 1 sends float64\[4, 3\] where rank 2"),
        ("exchange", lambda x, place: Exchange([x] * 3, [1] * 3), r"expects float64\[1\]"),
        ("exchange", lambda x, place: Exchange([x], [1]), "for each of the 3 peers"),
        ("all_gather", lambda x, place: AllReduce(x.sum(1)), "collectives that it declares"),
        ("all_gather", lambda x, place: x, "yields AllReduce, AllGather or Exchange"),
    ],
)
def test_requests_that_do_not_match_are_refused(kind, ask, words):
    def kernel(x, context: BlockContext):
        yield ask(x, context.place)
        return x

    with pytest.raises(spmd.SpmdError, match=words):
        distributed(kernel, kind)(columns(X))


@pytest.mark.parametrize(
    ("written", "shapes", "options", "flops"),
    [
        ("... m k, k n -> ... m n", ["2,6@x,5", "5,7"], {}, 2 * 2 * 2 * 5 * 7),
        ("b q d, b k d, b k e -> b q e", ["3@x,5,7", "3,11,7", "3,11,13"], {}, 2 * 5 * 11 * (7 + 13)),
        ("a n, a n -> a n", ["3@x,5", "3,5"], {}, 0),
        ("a n -> a n", ["3@x,5"], {"flops": lambda x: 10 * x.shape[0] * x.shape[1]}, 50),
    ],
)
def test_flops_are_those_of_the_busiest_rank(written, shapes, options, flops):
    op = spmd.register_op("mine", written, dtypes=["f32"], **options)(lambda *arrays: None)
    assert spmd.plan(op, *(spec(f"f32[{shape}]", x=3) for shape in shapes)).flops == flops


def test_each_output_has_its_own_reduction():
    op = spmd.register_op("mine", "a n -> a, a", reduce=["min", "sum"])(lambda x: (x.min(1), x.sum(1)))
    least, total = op(columns(X))
    assert [str(least.spec), str(total.spec)] == ["f64[4]{min:x}", "f64[4]{sum:x}"]
    np.testing.assert_allclose([least.numpy(), total.numpy()], [X.min(1), X.sum(1)])


@pytest.mark.parametrize(("size", "cut"), [(2, False), (4, False), (5, True), ("?", False)])
def test_a_nonempty_factor_is_cut_only_if_every_rank_gets_some(size, cut):
    spmd.register_op("mine", "a n -> a", reduce="max", nonempty="n")(lambda x: x.max(1))
    needed = spmd.infer_spmd("mine", spec(f"f32[4,{size}@x]", x=3)).inputs[0]
    assert (needed.dims_mapping[1] == 0) == cut


def test_an_optional_tensor_goes_with_a_signature_given_as_a_function():
    samples = [("f32[4]", "f32[4]"), "f32[4]"]
    declare = spmd.register_op("mine", lambda x, b: "a, a -> a" if b else "a -> a", samples=samples)
    op = declare(lambda x, b=None: x if b is None else x + b)
    assert np.array_equal(op(X[0]), X[0]) and np.array_equal(op(X[0], X[1]), X[0] + X[1])
    assert spmd.verify("mine").ok


def noise(x, context: BlockContext, seed=None):
    return x + spmd.uniform(seed, context.inputs[0])


def test_draws_differ_between_calls_but_not_between_layouts():
    op = spmd.register_op("mine", "... -> ...", random=True)(noise)
    assert np.array_equal(op(columns(X), seed=3).numpy(), op(X, seed=3))
    assert spmd.plan(lambda x: op(x) - op(x), columns(X)).run(X).numpy().all()


def test_aliases_numbers_and_listed_outputs():
    spmd.register_op("mine", "..., ... -> ...", promotes=True, listed=True, aliases="too")(np.multiply)
    (out,) = spmd.ops.too(columns(X.astype("f2")), 2.5)
    assert str(out.spec) == "f16[4,7@x]"


@pytest.mark.parametrize(
    ("kernel", "options", "words"),
    [
        (log_cumsum_exp, {}, "needs spread="),
        (log_cumsum_exp, {"spread": "n"}, "needs collectives="),
        (log_cumsum_exp, {"spread": "n", "collectives": Collective("all_gather", "n")}, "equal buffers"),
        (log_cumsum_exp, {"spread": "n", "collectives": Collective("allgather")}, "Did you mean"),
        (np.sin, {"spread": "n"}, "needs a distributed kernel"),
        (np.sin, {"reduce": ["max", "min"]}, "one for each output"),
        (np.sin, {"flops": -1}, "flops is a whole number"),
        (np.sin, {"framework": "jax"}, "no framework"),
        (np.sin, {"aliases": "softmax"}, "names another op"),
        (lambda x: x, {"random": True}, "needs a parameter seed"),
        (noise, {"random": "yes"}, "True or False, or a function"),
    ],
)
def test_refusals(kernel, options, words):
    with pytest.raises(spmd.SpmdError, match=words):
        spmd.register_op("mine", "a n -> a n", **options)(kernel)


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["f64", "bf16"])
def test_a_torch_kernel_and_its_collectives_see_tensors(dtype):
    import torch

    def shifted(x: torch.Tensor):
        peaks = yield AllGather(x.amax(dim=1))
        return x.sub(peaks.amax(dim=0).unsqueeze(1))

    x = X.astype(spmd.TensorSpec.parse(f"{dtype}[]").dtype)[::-1]
    op, expected = distributed(shifted, "all_gather", nonempty=True), x - x.max(1, keepdims=True)
    assert np.array_equal(op(x), expected) and np.array_equal(op(columns(x)).numpy(), expected)


@pytest.mark.torch
def test_a_torch_kernel_is_recognized_or_told_how_to_be():
    import torch

    product = spmd.register_op("mine", "m k, k n -> m n")(torch.ops.aten.mm.default)
    np.testing.assert_allclose(product(columns(X), X.T).numpy(), X @ X.T)
    for kernel in (lambda x: torch.relu(x), lambda x: x.relu()):
        with pytest.raises(spmd.SpmdError, match="framework='torch'"):
            spmd.register_op("mine", "a n -> a n")(kernel)(X)
        assert np.array_equal(spmd.register_op("mine", "a n -> a n", framework="torch")(kernel)(X), X.clip(0))
