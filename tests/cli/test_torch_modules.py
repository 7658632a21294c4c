"""`spmd plan` and `spmd search` on a Python file's PyTorch module."""

import json
import subprocess

import pytest
from support import BIN

from spmd.cli import run

pytestmark = pytest.mark.torch

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 4)
        self.shift = torch.nn.Buffer(torch.ones(4))

    def forward(self, x, mask=None, scale=1):
        return (self.down(self.norm(self.up(x))) + self.shift) * mask * scale

net = Net()
with torch.device("meta"):
    weightless = Net()
"""
WORDS = ["f32[6@dp,4]", "mask=bool[6@dp,4]", "scale=2", "--shard", "down.weight=_,tp", "--mesh", "dp=2,tp=2"]


@pytest.fixture(autouse=True)
def model_file(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("command", "name"), [("plan", "net"), ("search", "weightless")])
def test_a_module_is_planned_and_checked(command, name, capsys):
    assert run([command, f"model.py:{name}", *WORDS, "--check", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["check"]["ok"] and found["bytes"] > 0
    assert ("model.py", 11, "down") in {
        (step["file"], step["line"], step["module"]) for step in found["steps"]
    }


def test_processes_agree_on_weights_that_each_has_drawn():
    done = subprocess.run(
        [BIN / "spmd", "plan", "model.py:net", *WORDS, "--check", "-n", "2"], capture_output=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.py:Net", *WORDS], "Net is a class"),
        (["model.py:net", "--mesh", "2"], "cannot take 0 arguments"),
        (["model.py:net", "f32[?,4]", "--mesh", "2"], "unknown size"),
        (["model.py:net", "f32[6,5]", "--mesh", "2"], "model.py:11"),
    ],
)
def test_bad_input_is_refused(words, message, capsys):
    assert run(["plan", *words]) == 2
    assert message in capsys.readouterr().err
