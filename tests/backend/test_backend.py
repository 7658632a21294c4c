"""Choosing a backend, and plans on torch in one process."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support import DEVICE, spec
from tiny_llama import Llama, data

import spmd
from spmd.cli import run
from spmd.ir.graph import Invoke
from spmd.runtime.backends import Backend, using
from spmd.tensor import trees

MESH = spmd.ProcessMesh.of(dp=2, tp=2)
SLOW = spmd.Hardware(latency=0, flops=1e9, bandwidth=1e9)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["troch"], "Did you mean 'torch'"),
        ([None], "there is no backend"),
        (["numpy", "cuda"], "numpy runs on the CPU only"),
        pytest.param(["torch", "gpu"], "must be cpu, cuda", marks=pytest.mark.torch),
        pytest.param(["torch", "meta"], "must be cpu, cuda", marks=pytest.mark.torch),
        pytest.param(["torch", "cuda:99"], "cuda:99", marks=pytest.mark.torch),
    ],
)
def test_a_backend_that_cannot_be_had_is_refused_at_once(arguments, words):
    with pytest.raises(spmd.SpmdError, match=words):
        spmd.backend(*arguments)


def test_without_torch_it_says_how_to_get_it():
    code = "import sys; sys.modules['torch'] = None; import spmd; spmd.backend('torch')"
    assert (
        "pip install" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.torch
@pytest.mark.parametrize(("local", "count", "index"), [("3", 8, 3), ("3", 1, 0), (None, 8, 5)])
def test_cuda_is_the_gpu_that_the_launcher_gives(local, count, index, monkeypatch):
    import torch

    from spmd.runtime.torch import devices

    for name, value in {"is_available": True, "device_count": count, "current_device": 5}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(devices, "launch_env", lambda: local)
    monkeypatch.setenv("LOCAL_RANK", local or "1")
    assert devices.chosen_device("cuda") == torch.device("cuda", index)


def test_a_collective_is_posted_at_its_start_and_a_send_is_awaited_when_it_is_read():
    """On a backend whose data arrives only when it is waited for."""
    flying, most = set(), []

    class Late(Backend):
        def post(self, messages, kind="exchange", groups=()):
            listed, key = list(messages), object()
            flying.add(key)
            return lambda: (flying.remove(key), Backend.post(self, listed)())

        def kernel(self, call, context):
            plain = super().kernel(call, context)
            return lambda blocks: (most.append(len(flying)), plain(blocks))[1]

    model = Llama(layers=2)
    specs = model.specs(spmd.ProcessMesh.of(pp=2, tp=2))
    plan = spmd.plan(model.step, *specs, microbatches=4, pipeline=spmd.Pipeline("pp"), hardware=SLOW)
    with using(Late()):
        found = plan.run(*data(*specs))
    assert max(most) > 0 and not flying
    for late, prompt in zip(trees.leaves(found), trees.leaves(plan.run(*data(*specs))), strict=True):
        assert (late.numpy() == prompt.numpy()).all()


@pytest.mark.torch
def test_tensors_pass_between_backends_and_torchs_own_are_taken():
    import torch

    weight = torch.nn.Parameter(torch.arange(24, dtype=torch.bfloat16, device=DEVICE).reshape(4, 6))
    outside = spmd.shard_tensor(weight, MESH, dims_mapping=["dp", None])
    with spmd.backend("torch", DEVICE):
        inside = outside + spmd.DistTensor.from_blocks(
            outside.spec, lambda rank: weight[outside.spec.block(rank)]
        )
        assert isinstance(spmd.ops.add(np.ones(2), np.ones(2)), np.ndarray)
        (result,) = spmd.plan(lambda x: [x * 2], outside.spec).run(weight)
    for tensor in (inside, result):
        assert {(x.dtype, x.requires_grad) for x in tensor.blocks.values()} == {(torch.bfloat16, False)}
        assert (tensor.numpy() == 2 * outside.numpy()).all()
    assert isinstance(outside.blocks[0], np.ndarray) and isinstance((inside + 1).blocks[0], np.ndarray)


@pytest.mark.torch
@pytest.mark.parametrize("keywords", [{"regather": True}, {"microbatches": 2}], ids=str)
def test_a_training_step_passes_its_check_and_leaves_its_arguments_alone(keywords):
    model = Llama(layers=2, recompute=True, dropout=0.25)
    specs = model.specs(MESH, "fsdp_tp")
    plan = spmd.plan(model.step, *specs, donate={0: 1}, hardware=SLOW, **keywords)
    state, batch = data(*specs)
    with spmd.backend("torch", DEVICE):
        report = spmd.check(plan, state, batch)
        _, state = plan.run(state, batch)
        before = [tensor.numpy() for tensor in trees.leaves(state)]
        plan.run(state, batch)
    assert report.ok and report.bytes == plan.bytes > 0, report
    assert all((tensor.numpy() == old).all() for tensor, old in zip(trees.leaves(state), before, strict=True))


@pytest.mark.torch
def test_a_plan_with_an_unknown_dim_and_a_function_pass_their_checks():
    def selected(x):
        return spmd.ops.masked_select(x, x > 0).sum()

    x = spec("f32[8@dp,6]", dp=2)
    with spmd.backend("torch", DEVICE):
        assert spmd.check(spmd.plan(spmd.grad(selected), x)).ok and spmd.check(spmd.grad(selected), x).ok


@pytest.mark.torch
def test_the_command_line_checks_and_verifies_on_torch(capfd, monkeypatch):
    from spmd.runtime.torch import blocks

    monkeypatch.setattr(blocks, "_told", set())
    on_torch = ["--backend", "torch", "--device", DEVICE]
    assert run(["check", "cummax", "f32[4,60@tp]", "--mesh", "tp=3", "--policy", "cheapest", *on_torch]) == 0
    assert run(["check", "cbrt", "f32[4@tp]", "--mesh", "tp=3", *on_torch]) == 0
    assert capfd.readouterr().err == "spmd: warning: cbrt has no torch kernel, so it runs through numpy\n"
    assert run(["verify", "reduce_as", "--json", *on_torch]) == 0
    assert json.loads(capfd.readouterr().out)["ok"]
    assert run(["verify", "relu", "--device", "cuda"]) == 2


@pytest.mark.torch
def test_a_tensor_that_dtensor_cannot_hold_is_refused_by_name():
    tensor = spmd.shard_tensor(np.ones((4, 4)), MESH)
    with pytest.raises(spmd.SpmdError, match=r"tensors\['w'\].*a process for each rank of dp=2,tp=2"):
        spmd.to_dtensor({"w": tensor})
    with pytest.raises(spmd.SpmdError, match="start the job with torchrun"):
        spmd.to_dtensor(spmd.shard_tensor(np.ones(4), spmd.ProcessMesh.of(x=1)))


def test_each_use_of_a_layer_gets_its_own_numbers_in_every_run():
    def layers(x, *weights):
        for depth, w in enumerate(weights):
            x = np.tanh(x @ w) / (depth + 2.0) + x
        return x

    plan = spmd.plan(layers, spec("f64[4@dp,4]", dp=2), *[spec("f64[4,4]", dp=2)] * 80)
    assert any(isinstance(step, Invoke) for step in plan.executable.graph.steps)
    for arrays in np.random.default_rng(0).normal(size=(2, 81, 4, 4)):
        assert np.allclose(plan.run(*arrays).numpy(), layers(*arrays))
