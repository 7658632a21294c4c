"""Training steps on the command line, and the drawing of their schedules."""

import pytest

MODEL = """import numpy as np
import spmd

def loss(a, b, x):
    layer = spmd.checkpoint(lambda x, w: np.tanh(x @ w))
    return (layer(layer(x, a), b) ** 2).mean()

def step(a, b, x):
    value, (da, db) = spmd.value_and_grad(loss, (0, 1))(a, b, x)
    return value, a - da, b - db
"""
SPECS = "f32[64@dp,64] f32[64@dp,64] f32[64@dp,64] --mesh pp=2,dp=2 --donate 0=1,1=2"
PIPELINE = "--microbatches 4 --pipeline pp"


@pytest.fixture
def step(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return f"{tmp_path}/model.py:step {SPECS}"


def test_the_options_reach_the_planner(cli, step):
    found = cli(f"plan {step} {PIPELINE} --schedule gpipe --regather --batch-argnums 2 --check --json").json
    assert found["check"]["ok"] and found["check"]["bytes"] == found["bytes"]
    schedule = found["schedule"]
    assert (schedule["name"], schedule["stages"], schedule["microbatches"]) == ("gpipe", 2, 4)
    assert [tensor["submeshes"] for tensor in found["inputs"]] == [[0], [1], [0]]
    assert max(own["peak_memory"] for own in schedule["submeshes"]) == found["peak_memory"]
    assert max(task["end"] for own in schedule["submeshes"] for task in own["tasks"]) == found["time"]
    assert any(step["recomputed"] for step in found["steps"])


@pytest.mark.parametrize("columns", [80, 120])
def test_the_schedule_has_a_row_for_each_stage_with_its_bubble_and_memory(cli, step, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    found, lines = cli(f"plan {step} {PIPELINE} --json").json, cli(f"plan {step} {PIPELINE}").out.splitlines()
    assert max(map(len, lines)) <= columns
    rows = [line for line in lines if line.endswith("iB") and "%" in line and "·" in line]
    assert len(rows) == 2
    for row, own in zip(rows, found["schedule"]["submeshes"], strict=True):
        assert f"{own['bubble']:.0%}" in row
    assert "model.py:5 recomputed" in " ".join(lines)


def test_a_saved_pipeline_is_shown_as_it_was(cli, step, tmp_path):
    shown = cli(f"plan {step} {PIPELINE} --export {tmp_path}/plan.json").out
    assert cli(f"plan {tmp_path}/plan.json").out in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--schedule gpipe", "need a pipeline"),
        ("--pipeline pp --schedule 1f2b", "1f1b"),
        ("--pipeline stages", "stages"),
        ("--pipeline dp", "holds the pipeline's stages"),
        ("--microbatches 3", "cannot be cut into 3"),
        ("--microbatches 2 --batch-argnums x", "it takes positions"),
        ("--donate 2", "pairs each argument with one result"),
        ("--pipeline pp --layouts jax", "mesh"),
    ],
)
def test_refusals(cli, step, options, message):
    done = cli(f"plan {step} {options}")
    assert done.status == 2 and message in " ".join(done.err.split())
