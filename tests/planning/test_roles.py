"""What each mesh dim does. No dim has a name that would give it away."""

import numpy as np
import pytest
from support import example, spec

import spmd
from spmd import ops


def roles(fn, texts, **mesh):
    return spmd.plan(fn, *[spec(text, **mesh) for text in texts.split()]).roles


def mlp(x, up, down):
    return np.tanh(x @ up) @ down


def attention(q, k, v):
    return ops.flash_attention(q, k, v, causal=True)[0]


@pytest.mark.parametrize(
    ("fn", "texts", "expected"),
    [
        (mlp, "f32[4096@a,64] f32[64,128] f32[128,64]", ["data"]),
        (mlp, "f32[8,64] f32[64,1024@a] f32[1024@a,64]", ["tensor"]),
        (mlp, "f32[65536@a,64] f32[64@a,128] f32[128@a,64]", ["data", "fully sharded"]),
        (mlp, "f32[1,4096@a,64] f32[64,128] f32[128,64]", ["sequence"]),
        (lambda w, x: w @ x, "f32[64,64] f32[8@a,64,512]", ["data"]),
        (attention, "f32[8@a,64,4,8] " * 3, ["data"]),
        (attention, "f32[1,64,4@a,8] " * 3, ["tensor"]),
        (attention, "f32[1,65536@a,1,8] " * 3, ["sequence"]),
        (ops.conv2d, "f32[1,8,512@a,512] f32[8,8,3,3]", ["spatial"]),
        (lambda x, w: np.einsum("etd,edf->etf", x, w) * 2, "f32[4@a,64,8] f32[4@a,8,8]", ["data"]),
        (np.tanh, "f32[64@a,8]", ["data"]),
        (np.tanh, "f32[64,8]", []),
    ],
)
def test_one_mesh_dim(fn, texts, expected):
    assert roles(fn, texts, a=4, b=1) == {"a": expected, "b": []}


def test_tensor_parallelism_that_scatters_the_sequence_between_layers():
    def blocks(x, up, down):
        for _ in range(2):
            x = spmd.reshard(x + mlp(x, up, down), spmd.ProcessMesh.of(a=4), dims_mapping=[None, "a", None])
        return x

    assert roles(blocks, "f32[2,64@a,256] f32[256,4096@a] f32[4096@a,256]", a=4)["a"] == [
        "tensor",
        "sequence",
    ]


def test_experts():
    texts = "bf16[8@a,1024,4096] bf16[4096,8] bf16[8@a,4096,14336] bf16[8@a,14336,4096]"
    assert roles(example("moe").moe, texts, a=8) == {"a": ["expert"]}


def test_an_optimizer_that_alone_is_sharded():
    def step(w, moment, x):
        moment = 0.9 * moment + spmd.grad(lambda w: np.tanh(x @ w).sum())(w)
        return w - moment, moment

    specs = [spec(text, a=4) for text in ("f32[64,64]", "f32[64@a,64]", "f32[4096@a,64]")]
    assert spmd.plan(step, *specs, donate={0: 0, 1: 1}).roles == {"a": ["data", "sharded optimizer"]}


def test_a_training_step_whose_dims_have_each_others_names():
    mesh = spmd.ProcessMesh.of(dp=2, tp=2, pp=2)

    def loss_of(layers, x):
        for up, down in layers:
            x = x + spmd.reshard(np.tanh(x @ up), mesh, dims_mapping=["tp", "pp"]) @ down
        return x.sum()

    def step(layers, x):
        gradients = spmd.grad(loss_of)(layers, x)
        return [[w - g for w, g in zip(*pair, strict=True)] for pair in zip(layers, gradients, strict=True)]

    texts = "f32[1024@tp,65536@pp]", "f32[65536@pp,1024@tp]", "f32[32768@tp,1024]"
    *layer, x = (spmd.TensorSpec.parse(text, mesh) for text in texts)
    plan = spmd.plan(step, [layer] * 4, x, donate={0: 0}, microbatches=2, pipeline=spmd.Pipeline("dp"))
    assert plan.roles == {"dp": ["pipeline"], "tp": ["data", "fully sharded"], "pp": ["tensor"]}


@pytest.mark.parametrize(
    ("family", "layout", "expected"),
    [
        ("llama", {"dp": 2, "tp": 2, "zero": 1}, {"dp": ["data", "sharded optimizer"], "tp": ["tensor"]}),
        ("llama", {"cp": 2, "zero": 3}, {"cp": ["fully sharded", "sequence"]}),
        ("llama", {"cp": 2, "context": "all_to_all"}, {"cp": ["sequence"]}),
        ("mixtral", {"dp": 8, "ep": 8}, {"dp": ["data", "expert"]}),
    ],
)
def test_a_job_has_the_roles_that_its_layout_asks_for(family, layout, expected):
    found = spmd.estimate(
        {"model_type": family, "num_hidden_layers": 4}, sequence=4096, global_batch=8, **layout
    )
    assert {name: own for name, own in found.plan.roles.items() if own} == expected
