"""Unsigned integers, float8s and complex numbers in every op that takes them."""

import re

import ml_dtypes
import numpy as np
import pytest
from support import spec

import spmd
from spmd.checking.data import random_inputs
from spmd.checking.gradient_points import floats, point_at
from spmd.checking.trials import repeatable
from spmd.mesh.dtypes import as_dtype, epsilon, float_range, is_float
from spmd.rules.registry import all_ops

E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
MESH = spmd.ProcessMesh.of(x=3)
pytestmark = pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")


def retyped(op, sample, old, new):
    """The sample's call with the dtype `new` wherever `old` holds; None if it has none, or is refused."""
    specs = [text and spmd.TensorSpec.parse(text) for text in sample.operands]
    if not any(x and old(x.dtype) for x in specs):
        return None
    specs = [spmd.TensorSpec(x.shape, dtype=new) if x and old(x.dtype) else x for x in specs]
    try:
        return repeatable(op, specs, sample.attrs)
    except spmd.SpmdError:
        return None


def first_taken(old, new):
    """For each op, the first of its samples that takes the new dtype."""
    found = (next(filter(None, (retyped(op, s, old, new) for s in op.samples)), None) for op in all_ops())
    return list(filter(None, found))


def cut(x):
    return x and spmd.TensorSpec(x.shape, MESH, dims_mapping=["x", *[None] * x.ndim][: x.ndim], dtype=x.dtype)


@pytest.mark.parametrize(
    ("old", "new", "least"),
    [(lambda dtype: dtype.kind == "i", "u64", 100), (is_float, E4M3, 180), (is_float, "c128", 80)],
    ids=["u64", "float8", "complex"],
)
def test_every_op_shards_rightly_or_refuses(old, new, least):
    calls = first_taken(old, new)
    assert len(calls) >= least
    reports = {call.op.name: spmd.check(call.op, *map(cut, call.inputs), **call.attrs) for call in calls}
    assert {name: report.faults for name, report in reports.items() if not report.ok} == {}


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_float8_kernels_round_what_float32_gives(dtype):
    rng, wrong = np.random.default_rng(0), []
    for call in first_taken(is_float, dtype):
        arrays = random_inputs(rng, call)
        wide = [x.astype("f4") if x is not None and x.dtype == dtype else x for x in arrays]
        wanted = repeatable(call.op, wide, call.attrs).run(wide)
        for got, want in zip(call.run(arrays), wanted, strict=True):
            rounded = want.astype(got.dtype).astype(complex)
            if not np.allclose(got.astype(complex), rounded, epsilon(dtype), 2.0**-6, equal_nan=True):
                wrong.append(call.op.name)
    assert wrong == []


def test_gradients_through_complex_values_match_finite_differences():
    calls = [call for call in first_taken(is_float, "c128") if call.op.grad and floats(call.outputs)]
    points = {call.op.name: point_at(call, "normal") for call in calls}
    faults = {name: point.fault(floats(point.call.outputs)) for name, point in points.items()}
    assert list(faults.values()).count(None) > 70
    refusal = re.compile("SpmdError.*(complex.* not supported|not complex128)")
    assert {name: fault for name, fault in faults.items() if fault and not refusal.search(fault.reason)} == {}


def test_a_complex_gradient_is_the_conjugate_of_torchs():
    torch = pytest.importorskip("torch")

    def loss(z, x, lib):
        return abs(lib.exp(z * x) @ z.conj() + 1j).sum() + (lib.angle(z) * z.imag * x).sum()

    z, x = np.array([1 + 2j, -0.5 + 1j, 0.3 - 1j]), np.array([[0.5, -1, 2], [1, 0.2, 0.1]])
    theirs = [torch.tensor(value, requires_grad=True) for value in (z, x)]
    loss(*theirs, torch).backward()
    ours = spmd.grad(loss, (0, 1))(spmd.shard_tensor(z, MESH, [spmd.Shard(0)]), x, np)
    for got, want in zip(ours, theirs, strict=True):
        assert got.dtype == want.grad.numpy().dtype
        np.testing.assert_allclose(got.numpy(), want.grad.numpy().conj())


def test_a_plan_keeps_complex_constants():
    turns = np.exp(1j * np.arange(8.0))[::2]
    plan = spmd.plan(lambda x: np.real(x * turns * turns), spec("f64[6@x,4]", x=3))
    assert np.allclose(plan.run(np.ones((6, 4))).numpy(), np.cos(4 * np.arange(4)))
    assert spmd.check(plan).ok
    large = np.full(2**17, 1j)
    assert spmd.grad(lambda x: np.sum(np.imag(x * large + x * large)))(1.0) == 2**18
    assert spmd.plan(lambda x: np.sum(x * large), spec("f64[]", x=3)).run(1.0).item() == 2**17 * 1j


@pytest.mark.usefixtures("own_ops")
def test_verify_finds_what_is_wrong_only_in_the_imaginary_parts():
    def verified(kernel, **options):
        spmd.register_op("mine", "n -> n", samples="c64[4]", takes_complex=True, **options)(kernel)
        return spmd.verify("mine")

    assert verified(lambda z: z * z, grad=lambda ops, g, out, z: 2 * g * z)
    assert not verified(lambda z: z * z, grad=lambda ops, g, out, z: 2 * g * ops.conj(z))
    report = verified(lambda z: z.real + 1j * np.cumsum(z.imag))
    assert np.shape(report.to_json()["counterexample"]["values"][0]) == (2, 2)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda z: z.max(), "a complex x is not supported"),
        (lambda z: z < 1, "a complex x is not supported"),
        (lambda z: spmd.ops.softmax(z), "must hold float"),
        (lambda z: spmd.ops.sum(z, dtype="f32"), "a complex x is not supported"),
        (lambda z: z.astype("float32"), "drop the imaginary parts"),
        (lambda z: float(z.sum()), "needs a real number"),
        (lambda z: spmd.grad(np.sum)(z), "needs a real scalar"),
        (lambda z: spec("c64[4]{max:x}", x=2), "have no order"),
        (lambda z: np.full_like(z.real, 1000, E4M3), "does not fit"),
        (lambda z: np.pad(z.real.astype(E4M3), 1, constant_values=np.inf), "does not fit"),
    ],
)
def test_what_has_no_right_answer_is_refused(action, message):
    with pytest.raises(spmd.SpmdError, match=message):
        action(spmd.shard_tensor(np.array([1j, 2, 3]), MESH, [spmd.Shard(0)]))


@pytest.mark.parametrize("name", ["bf16", "f8e4m3fn", "f8e5m2"])
def test_limits_are_those_of_ml_dtypes(name):
    dtype = as_dtype(name)
    limits = ml_dtypes.finfo(dtype)
    assert (epsilon(dtype), *float_range(dtype)) == tuple(map(float, (limits.eps, limits.tiny, limits.max)))
    assert str(spmd.TensorSpec((2,), dtype=dtype.name)) == f"{name}[2]"


def test_float8_is_kept_where_it_is_moved_and_widened_where_it_would_overflow():
    x = spmd.shard_tensor(np.array([448, -448, 448, 448], E4M3), MESH, [spmd.Shard(0)])
    assert [y.dtype for y in (x[::-1], -x, x.max(), np.concatenate([x, x]))] == [E4M3] * 4
    results = x.sum(), x @ x, (x * 1000)[0], x[:2].min(), x[1:2].max(), (x < 1000).sum()
    assert list(map(float, results)) == [896, 4 * 448**2, 448000, -448, -448, 4]


def test_a_scaled_float8_product_gathers_single_bytes_and_runs_at_the_float8_rate():
    def product(x, w, dtype):
        scale = 448 / abs(w).max()
        whole = spmd.reshard((w * scale).astype(dtype), MESH, dims_mapping=[None, None])
        return x.astype(dtype) @ whole / scale

    specs = [spec("bf16[6@x,12]", x=3), spec("bf16[12@x,5]", x=3)]
    links = spmd.Hardware(latency=0)
    eight, sixteen = (
        spmd.plan(lambda x, w, d=d: product(x, w, d), *specs, hardware=links) for d in (E4M3, "bfloat16")
    )
    assert (eight.bytes, sixteen.bytes) == (2 * 12 * 5 + 8, 2 * 12 * 5 * 2)  # 8 for the maximum
    assert spmd.check(eight).ok
    square = (spec(f"{name}[8192,8192]", x=1) for name in ("f8e4m3fn", "bf16"))
    fast, slow = (spmd.plan(lambda x: x @ x, x).time for x in square)
    assert 1.6 < slow / fast < 2


def test_rates_that_a_table_lacks():
    hardware = spmd.Hardware(flops={"bf16": 300e12, "f32": 20e12})
    assert [hardware.rate(as_dtype(name)) for name in ("f8e5m2", "c64", "u32")] == [300e12, 5e12, 20e12]


@pytest.mark.usefixtures("own_ops")
@pytest.mark.parametrize("dtype", [E4M3, E5M2, "complex64", "uint32"])
def test_a_torch_kernel_gets_the_same_dtype(dtype):
    pytest.importorskip("torch")
    seen = set()

    @spmd.register_op("mine", "n -> n", framework="torch", takes_complex=True)
    def mine(x):
        seen.add(str(x.dtype))
        return x.clone()

    x = np.array([1, 2, 96], dtype)
    assert mine(x).tobytes() == x.tobytes() and seen == {f"torch.{x.dtype}"}
