import ast
import json
import sys

import numpy as np
import pytest
from support import ROOT, example, mpiexec, spec

import spmd
from spmd.tensor import trees

llama = example("llama")
TINY = llama.Config(24, 16, 24, 2, 4, 2, 4)


@pytest.mark.parametrize("strategy", llama.STRATEGIES)
def test_a_llama_step_agrees_with_a_single_process(strategy):
    fn, specs, keywords = llama.training_step(
        TINY, spmd.ProcessMesh.of(dp=2, tp=2), strategy, 4, 6, "float64"
    )
    plan = spmd.plan(fn, *specs, **keywords, hardware=spmd.Hardware(latency=0, flops=1e9, bandwidth=1e9))
    rng = np.random.default_rng(0)
    args = trees.map_leaves(
        lambda x: rng.random(x.shape) if x.dtype.kind == "f" else rng.integers(24, size=x.shape), specs
    )
    for got, want in zip(trees.leaves(plan.run(*args)), trees.leaves(fn(*args)), strict=True):
        np.testing.assert_allclose(got.numpy(), want, atol=1e-9)


def test_the_vocabulary_of_a_real_llama_is_never_gathered():
    config = llama.Config.load(ROOT / "examples/configs/llama-3-8b.json")._replace(num_hidden_layers=2)
    fn, specs, keywords = llama.training_step(config, spmd.ProcessMesh.of(dp=2, tp=4), "tp", 8, 2048)
    made = [x for step in spmd.plan(fn, *specs, **keywords).steps for x in step.outputs]
    assert all("128256@" in str(x) for x in made if 128256 in x.shape)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_people_save_it(tmp_path, encoding):
    sizes = json.loads((ROOT / "examples/configs/llama-3-8b.json").read_text()) | {
        "num_key_value_heads": None,
        "hidden_size": 4096.0,
    }
    path = tmp_path / "config.json"
    path.write_text(json.dumps(sizes, indent=2), encoding, newline="\r\n")
    assert llama.Config.load(path) == (128256, 4096, 14336, 32, 32, 32, 128)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"{}", "vocab_size must be a positive integer, not None"),
        (b"[]", "vocab_size must be"),
        (b'{"model_type": "mixtral"}', "has model_type 'mixtral', which .* use `spmd estimate`"),
        (b'{"num_local_experts": 8}', "has num_local_experts"),
        (b'{"vocab_size": 2.5}', "not 2.5"),
        (b'{"vocab_size": Infinity}', "not inf"),
        (b'{\n"a" 1}', "config.json as JSON: .* line 2"),
        (b"\x89PNG", "config.json as JSON: .* can't decode"),
        (None, "No such file"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, content, complaint):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(spmd.SpmdError, match=complaint):
        llama.Config.load(tmp_path / "config.json")


def private_names(source):
    """What some code takes from spmd beyond `spmd.__all__`, and the attributes that look private."""
    public = {"spmd", *(f"spmd.{name}" for name in spmd.__all__)}
    used = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                used |= {alias.name for alias in names}
            case ast.ImportFrom(module, names):
                used |= {f"{module}.{alias.name}" for alias in names}
            case ast.Attribute(ast.Name("spmd"), name):
                used.add(f"spmd.{name}")
            case ast.Attribute(_, name) if name.startswith("_") and name not in dir(llama.Config):
                used.add(name)  # a named tuple's `_fields` and `_replace` are public
    return {name for name in used if name.startswith(("spmd.", "_"))} - public


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_uses_only_the_public_interface(path):
    assert private_names(path.read_text()) == set()


def test_a_private_name_is_noticed():
    source = "import spmd.ir; from spmd.mesh.files import read_json; spmd.rules; spmd.plan(f)._graph"
    assert private_names(source) == {"spmd.ir", "spmd.mesh.files.read_json", "spmd.rules", "_graph"}


def test_tokens_reach_their_experts_by_two_all_to_alls():
    moe = example("moe").moe
    texts = "f32[4@ep,16,8]", "f32[8,4]", "f32[4@ep,8,256]", "f32[4@ep,256,8]"
    specs = [spec(text, ep=4) for text in texts]
    plan = spmd.plan(moe, *specs, outputs=specs[0], hardware=spmd.Hardware(latency=0))
    assert [step.kind for step in plan.steps if step.bytes] == ["all_to_all", "all_gather", "all_to_all"]

    x, router, up, down = (np.random.default_rng(0).standard_normal(s.shape, np.float32) for s in specs)
    token = x[1, 3]
    best = np.argsort(-token @ router)[:2]
    gates = spmd.ops.softmax((token @ router)[best])
    expected = sum(gate * spmd.ops.gelu(token @ up[e]) @ down[e] for gate, e in zip(gates, best, strict=True))
    np.testing.assert_allclose(plan.run(x, router, up, down).numpy()[1, 3], expected, atol=1e-3)


def test_training_under_mpi_follows_the_single_process_loss():
    done = mpiexec(4, sys.executable, ROOT / "examples/train.py")
    _, sharded, single = np.loadtxt(done.stdout.splitlines(), skiprows=1).T
    np.testing.assert_allclose(sharded, single, atol=2e-5)
    assert sharded[-1] < sharded[0] / 4


def test_minilm_downloads_and_matches_onnxruntime_on_four_processes():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"this test downloads Xenova/all-MiniLM-L6-v2, and could not: {error}")
    done = mpiexec(4, sys.executable, ROOT / "examples/minilm.py", timeout=300)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) < 1e-4
