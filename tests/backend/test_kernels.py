"""Each torch kernel against numpy's, on the op's samples. `scripts/test-cuda` runs all of `verify` too."""

import warnings
from itertools import chain

import numpy as np
import pytest
from support import DEVICE, spec

import spmd
from spmd.checking import coverage
from spmd.checking.trials import bench, repeatable
from spmd.rules.registry import all_ops, lookup
from spmd.runtime.backends import ThroughNumpy

pytestmark = pytest.mark.torch

THROUGH_NUMPY = {
    *["cholesky", "det", "eigh", "full_qr", "full_svd", "inv", "qr", "slogdet", "solve", "svd"],
    *["bernoulli", "poisson", "unique_all"],
    *["cbrt", "heaviside", "polygamma", "label_smooth", "pool2d_double_grad"],
    *["celu", "hardshrink", "softshrink", "stanh", "tanh_shrink", "thresholded_relu"],
}


@pytest.fixture(autouse=True)
def on_torch(monkeypatch):
    """A tensor that is made without naming a device lands on `meta`, where no result survives it."""
    import torch

    from spmd.runtime.torch import blocks

    monkeypatch.setattr(blocks, "_told", set())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with spmd.backend("torch", DEVICE), torch.device("meta"):
        yield


def test_these_ops_alone_lack_a_kernel_and_a_distributed_op_has_a_distributed_one():
    from spmd.runtime.torch.registry import find

    assert {op.name for op in all_ops() if not find(op, distributed=False)} == THROUGH_NUMPY
    assert {op.name for op in all_ops() if op.distributed and not find(op, distributed=True)} <= THROUGH_NUMPY


@pytest.mark.parametrize("name", [op.name for op in all_ops()])
def test_an_op_gives_what_numpy_gives_under_its_strategies(name, monkeypatch):
    monkeypatch.setattr("spmd.runtime.torch.blocks._told", {name})
    op = lookup(name)
    calls = [
        repeatable(op, [text and spmd.TensorSpec.parse(text) for text in sample.operands], sample.attrs)
        for sample in op.samples
    ]
    with bench() as rig:
        families = [
            coverage.on_lines,
            coverage.on_hard_data,
            lambda call: coverage.on_short_factors(rig, call),
        ]
        trials = [t for family in families for t in coverage.some(chain(*map(family, calls)), 16)]
        faults = [(str(trial.call), fault) for trial in trials if (fault := rig.run(trial))]
    assert trials and not faults


def test_verify_and_check_catch_a_wrong_torch_kernel(monkeypatch):
    from spmd.runtime.torch import registry

    x = spec("f32[4,6@tp]", tp=2)
    assert spmd.check("gelu", x).ok
    wrong = registry.find(lookup("gelu"), False)._replace(function=lambda x: x * (1.702 * x).sigmoid())
    monkeypatch.setitem(registry._PLAIN, lookup("gelu"), wrong)
    assert not spmd.check("gelu", x).ok
    assert not spmd.check(spmd.plan(spmd.ops.gelu, x)).ok
    assert "with spmd.backend('torch'" in str(spmd.verify("gelu"))
    with spmd.backend("numpy"):
        assert spmd.check("gelu", x).ok


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("mask", [None, "bool[2@dp,1,1,24]", "f32[24,24]"])
@pytest.mark.parametrize("attrs", [{}, {"causal": True}, {"causal": True, "window": 5}], ids=str)
def test_fused_attention_and_its_gradient_with_grouped_heads(dtype, mask, attrs, monkeypatch):
    from spmd.runtime.torch.attention_tiles import Tile

    def gradients(q, k, v, *masks):
        def loss(q, k, v):
            return spmd.ops.square(spmd.ops.flash_attention(q, k, v, *masks, **attrs)[0]).astype("f4").sum()

        return spmd.grad(loss, argnums=(0, 1, 2))(q, k, v)

    if DEVICE == "cpu":
        monkeypatch.delattr(Tile, "_scores")
    texts = [f"{dtype}[2@dp,24,{heads}@tp,8]" for heads in (4, 2, 2)] + [mask] * bool(mask)
    report = spmd.check(spmd.plan(gradients, *(spec(text, dp=2, tp=2) for text in texts)))
    assert report.ok, report


def test_the_calls_of_the_gpus_flash_kernels_fit_their_signatures():
    import torch

    from spmd.runtime.torch.fused_attention import Fused

    class OnGpu(torch.Tensor):
        is_cuda = True

    fused = Fused(causal=True, bias=None, scale=0.125)
    q, k = (torch.empty(2, 32, heads, 64, dtype=torch.bfloat16).as_subclass(OnGpu) for heads in (8, 2))
    out, lse = fused.forward(q, k, k)
    assert (out.shape, lse.shape) == (q.shape, (2, 8, 32))
    assert [x.shape for x in fused.backward(q, k, k, out, lse, out)] == [q.shape, k.shape, k.shape]


def test_an_op_without_a_kernel_says_once_that_it_goes_through_numpy():
    import torch

    array = np.arange(1.0, 9.0).reshape(2, 4)
    x = spmd.shard_tensor(array, spmd.ProcessMesh.of(dp=2), [spmd.Shard(0)])
    with warnings.catch_warnings(record=True, action="always") as said:
        results = [
            spmd.ops.cbrt(x),
            spmd.ops.cbrt(x),
            x.astype("uint32") + x.astype("uint32"),
            spmd.ops.exp(x),
        ]
    assert [str(each.message) for each in said if each.category is ThroughNumpy] == [
        "cbrt has no torch kernel, so it runs through numpy",
        "add has no torch kernel for uint32, so it runs through numpy",
    ]
    assert all(isinstance(result.blocks[0], torch.Tensor) for result in results)
    assert (results[1].numpy() == np.cbrt(array)).all() and (results[2].numpy() == 2 * array).all()


def test_a_users_kernel_gets_the_library_that_it_is_written_with(own_ops):
    import torch

    seen = []

    @spmd.register_op("mine", "a n -> a n", whole="n", framework="torch", samples=[("f32[4,6]",)])
    def mine(x):
        seen.append(x)
        return x.cumsum(1)

    @spmd.register_op(
        "centred", "a n -> a n", whole="n", spread="n", collectives=[spmd.Collective("all_reduce", "a")]
    )
    def centred(x):
        return x - (yield spmd.AllReduce(np.sum(x, 1)))[:, None]

    x = spmd.shard_tensor(np.ones((4, 6), "f4"), spmd.ProcessMesh.of(dp=2), [spmd.Shard(0)])
    assert isinstance(mine(x).blocks[1], torch.Tensor) and seen[-1] is x.blocks[1]
    with pytest.warns(ThroughNumpy, match="centred"):
        report = spmd.check("centred", spec("f32[2,60@tp]", tp=2), policy="cheapest")
    assert report.ok and report.info.collectives


@pytest.mark.parametrize(
    ("name", "arrays", "attrs"),
    [
        ("embedding", [[0, 9], np.ones((4, 2))], {}),
        ("take_along_axis", [np.ones((2, 2)), [[0, -3], [0, 0]]], {}),
        ("cross_entropy_with_softmax", [np.ones((2, 3)), [-100, 3]], {}),
        ("one_hot", [[0, 4]], {"num_classes": 4}),
        ("bincount", [[0, -1]], {"length": 4}),
        ("topk_grad", [np.ones((2, 3)), [[0], [3]], np.ones((2, 1))], {}),
        ("grouped_matmul", [np.ones((4, 2)), np.ones((2, 2, 2)), [1, 1]], {}),
    ],
)
def test_bad_values_are_refused_in_numpys_words(name, arrays, attrs):
    function = getattr(spmd.ops, name)
    with pytest.raises(spmd.SpmdError) as plain:
        function(*map(np.asarray, arrays), **attrs)
    with pytest.raises(spmd.SpmdError) as sharded:
        function(*(spmd.shard_tensor(x, spmd.ProcessMesh.of(x=2)) for x in arrays), **attrs)
    assert str(sharded.value) == str(plain.value)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float16"])
def test_a_cast_overflows_as_numpys_does(dtype):
    array = np.array([1e6, -1e6, 460, 464, 470, np.inf, np.nan, 1e-9], "float32")
    assert spmd.check("cast", spmd.shard_tensor(array, spmd.ProcessMesh.of(x=2)), dtype=dtype).ok
