import json
import shlex

import pytest
from support import ROOT

from spmd.cli import run

SMALL = (
    "--gpus 4 --sequence 4096 --global-batch 8 --cp 1 --zero 1 --micro-batch 1 --schedule 1f1b --budget 10"
)


@pytest.fixture
def validated_passes():
    """A search makes many plans of the kinds that tests/jobs validates."""


@pytest.fixture
def tune(tmp_path, capsys):
    """Runs the command on a model in a folder with an awkward name, and GPUs of so much memory."""
    folder = tmp_path / "my [red]model's"
    folder.mkdir()

    def tune(more="", memory="23GB", model_type="llama"):
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, "num_hidden_layers": 8}))
        (folder / "gpu.toml").write_text(f'preset = "h100-cluster"\nmemory = "{memory}"\n')
        status = run(
            ["tune", str(folder), "--hardware", str(folder / "gpu.toml"), *f"{SMALL} {more}".split()]
        )
        return status, *capsys.readouterr()

    return tune


def test_the_table_fits_80_columns_and_its_command_estimates_the_winner(tune, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = tune()
    screen, command = out.rsplit("\n\n", 1)
    assert status == 0 and max(map(len, screen.splitlines())) <= 80
    assert "Too large" in screen and "GiB over" in screen
    report = json.loads(tune("--json")[1])
    assert all(row["fits"] for row in report["ranking"])
    assert all(not row["fits"] for row in report["near_misses"])
    assert run([*shlex.split(command.replace("\\\n", ""))[1:], "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert (again["job"], again["step_time"]) == (report["job"], report["ranking"][0]["step_time"])


def test_emit_writes_the_winner(tune):
    report = json.loads(tune("--emit megatron --json")[1])
    arguments = report["emit"]["arguments"]
    assert report["job"]["framework"] == "megatron"
    assert arguments[arguments.index("--tensor-model-parallel-size") + 1] == str(report["job"]["tp"])


def test_an_estimate_can_be_emitted_too(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = (
        "estimate examples/configs/llama-3-8b.json --sequence 8192 --global-batch 8 --dp 8 --emit torchtitan"
    )
    assert run([*words.split(), "--zero", "3"]) == 0
    assert "--config llama3_8b" in capsys.readouterr().out
    assert run([*words.split(), "--zero", "1"]) == 2
    assert "torchtitan cannot run this layout" in capsys.readouterr().err


def test_nothing_fits(tune):
    status, out, err = tune(memory="3GB")
    assert status == 1 and "nothing fits" in out and "GiB over" in out and "the leanest" in err
    assert json.loads(tune("--json", memory="3GB")[1])["ranking"] == []


@pytest.mark.parametrize(
    ("more", "message"),
    [("--emit megatron", "cannot run this model"), ("--emit megatron --framework torchtitan", "give one")],
)
def test_what_cannot_be_emitted_is_refused_before_the_search(tune, more, message):
    status, out, err = tune(more, model_type="gemma2")
    assert (status, out) == (2, "") and message in err


def test_a_winner_that_barely_fits_comes_with_a_layout_that_has_room(tune):
    fixed = "--mesh dp=4,tp=1,pp=1"
    needed = json.loads(tune(f"{fixed} --json", "80GB")[1])["ranking"][0]["needed_memory"]
    assert "Room" not in tune(fixed, "80GB")[1]
    limit = needed + 2**20
    report = json.loads(tune(f"{fixed} --json", limit)[1])
    assert report["ranking"][0]["needed_memory"] == needed
    assert report["with_room"]["needed_memory"] < limit / 1.05
    assert "more time: --mesh dp=4 --zero 1 --recompute full" in " ".join(tune(fixed, limit)[1].split())
