import json
from xml.etree import ElementTree

import pytest
from support import BIN, DATA, ROOT, mpiexec

MLP = f"{ROOT}/examples/mlp.py:mlp"
MEGATRON = "f32[64@dp,32] f32[32,128@tp] f32[128@tp,32] --mesh dp=2,tp=2 --output f32[64@dp,32]"
OPEN = "f32[256,64] f32[64,512] f32[512,64]"


@pytest.fixture
def write(tmp_path):
    def file(source, name="model.py"):
        (tmp_path / name).write_text(f"import numpy as np\nimport spmd\n{source}")
        return tmp_path / name

    return file


def test_a_plan_explains_each_collective_within_80_columns(cli):
    done = cli(f"plan {MLP} {MEGATRON} --check")
    assert done.status == 0
    assert "moves 16,384 bytes (16 KiB) in 1 collective" in done.words
    assert "└ mlp.py:12 the result is pinned to this layout" in done.words
    assert "an estimate" in done.words and "✓ ok" in done.words
    assert max(map(len, done.out.splitlines())) <= 80


def test_repeated_layers_are_folded(cli, write):
    model = write("def f(x, w):\n    for _ in range(20):\n        x = np.tanh(x @ w)\n    return x")
    done = cli(f"plan {model}:f f32[8@a,8] f32[8,8] --mesh a=2")
    assert "20 times: steps 1 to 40" in done.words
    assert done.words.count("tanh →") == 1


def test_long_specs_are_not_broken_at_80_columns(cli):
    specs = "bf16[64@data,2048,4096] bf16[4096,16384@tensor] bf16[16384@tensor,4096]"
    done = cli(f"plan {MLP} {specs} --mesh data=8,tensor=4 --steps")
    assert "└ bf16[64@data,2048,4096]{sum:tensor}  mlp.py:12" in done.out
    assert all(word.count("[") == word.count("]") for word in done.out.split())


@pytest.mark.parametrize("fault", ["x @ x", "x if x.sum() else x", "exit(1)"])
def test_a_fault_in_the_function_names_its_line_once(cli, write, fault):
    model = write(f"def f(x):\n    return {fault}".replace("exit", "__import__('sys').exit"))
    done = cli(f"plan {model}:f f32[2,3] --mesh 2 --json")
    assert (done.status, done.json["error"].count(f"{model}:4: ")) == (2, 1)


def test_meshes_are_compared_in_one_table(cli):
    done = cli(f"plan {MLP} {MEGATRON} --mesh dp=4,tp=1 --json").json
    assert [plan["mesh"] for plan in done["plans"]] == ["dp=2,tp=2", "dp=4,tp=1"]
    assert done["best"] == 1
    assert "← fastest" in cli(f"plan {MLP} {MEGATRON} --mesh dp=4,tp=1").words


def test_exports_open_again_and_keep_names_as_text(cli, tmp_path):
    paths = [tmp_path / f"plan.{suffix}" for suffix in ("json", "svg", "html")]
    line = f"plan {MLP} {MEGATRON}".replace("@tp", "@<b>").replace(",tp", ",<b>") + "".join(
        f" --export {path}" for path in paths
    )
    shown = cli(line).out
    assert json.loads(paths[0].read_text())["format"] == 1
    assert cli(f"plan {paths[0]}").out == shown
    assert "<b>" in "".join(ElementTree.parse(paths[1]).getroot().itertext())
    assert "&lt;b&gt;" in paths[2].read_text() and "<b>" not in paths[2].read_text()


def test_a_mismatch_names_the_first_op_that_diverges(cli, write, own_ops):
    model = write(
        '@spmd.register_op("careless", "a n -> a n")\n'
        "def careless(x):\n    return np.cumsum(x, axis=1)\n"
        "def f(x):\n    y = careless(x + 1)\n    return np.exp(y)\n"
    )
    done = cli(f"plan {model}:f f32[4,8@a] --mesh a=2 --check --json")
    assert done.status == 1
    assert done.json["check"]["faults"][0].startswith(f"careless at {model}:7 is the first to diverge")


def test_search_tries_the_meshes_of_a_device_count(cli):
    done = cli(f"search {MLP} {OPEN} --devices 4 --memory-limit 400kB --json").json
    assert [plan["mesh"] for plan in done["plans"]] == ["dp=1,tp=4", "dp=2,tp=2"]
    assert done["plans"][done["best"]]["peak_memory"] <= 400_000


def test_shard_pins_by_glob_and_layouts_come_out_as_code(cli):
    inputs = cli(f"search {MLP} {OPEN} --mesh a=2 --shard [ud]*=_,a --json").json["inputs"]
    assert [(x["spec"], x["pinned"]) for x in inputs[1:]] == [
        ("f32[64,512@a]", True),
        ("f32[512,64@a]", True),
    ]
    code = cli(f"plan {MLP} {MEGATRON} --layouts jax").out
    assert "PartitionSpec" in code and compile(code, "layouts", "exec")


def test_one_process_searches_and_all_of_them_check():
    line = f"search {MLP} {OPEN} --mesh a=2,b=2 --memory-limit 400kB --check --json"
    done = mpiexec(3, BIN / "spmd", *line.split())
    plan = json.loads(done.stdout)
    assert done.returncode == 0
    assert plan["check"]["ok"] and plan["check"]["bytes"] == plan["bytes"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"plan {MLP} {OPEN}", "mesh is missing"),
        (f"plan {MLP}s {OPEN} --mesh 2", "Did you mean 'mlp'"),
        (f"plan {MLP} f32[2,2] --mesh 2", "cannot take 1 arguments"),
        (f"plan {MLP} f32[2,3] f32[2,3] f32[2,3] --mesh 2", "mlp.py:11: matmul"),
        (f"plan {MLP} {OPEN} --mesh a=2 --shard upp=a,_", "Did you mean 'up'"),
        (f"plan {MLP} {OPEN} --mesh a=2 --shard up=a", "for each of its dims"),
        (f"plan {MLP} {OPEN} --mesh a=2 --export plan.pdf", "must end in"),
        (f"plan {MLP} f32[8,8@a] f32[8@a,8] f32[8,8] --mesh a=2 --strict", "needs a reshard"),
        (f"plan {DATA}/programs.json", "not an exported plan"),
        ("plan nowhere.onnx --mesh 2", "nowhere.onnx"),
        (f"search {MLP} {OPEN} --devices 2 --memory-limit 1kB", "least memory found"),
    ],
)
def test_bad_input(cli, line, complaint):
    done = cli(line)
    assert done.status == 2
    assert complaint in done.err


def test_meshes_are_ranked_even_with_unknown_dims(cli):
    specs = "f32[?@dp,32] f32[32,128@tp] f32[128@tp,32]"
    done = cli(f"plan {MLP} {specs} --mesh dp=2,tp=2 --mesh dp=4,tp=1 --json")
    assert done.json["best"] == 1
