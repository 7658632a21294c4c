"""A plan's summary, what lies below it, and its trace."""

import json
import re
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from support import DATA, ROOT, spec

import spmd
from spmd.planning import traces

MODEL = """
import numpy as np
import spmd

def loss_of(up, down, x):
    for number in range(1, 9):
        x = spmd.checkpoint(lambda x: x + np.tanh(x @ up) ** number @ down)(x)
    return x.sum()

def step(up, down, x):
    gradients = spmd.grad(loss_of, (0, 1))(up, down, x)
    return up - gradients[0], down - gradients[1]
"""
SPECS = "bf16[4096,16384@tp] bf16[16384@tp,4096] bf16[65536@dp,4096]"
MLP = f"{ROOT}/examples/mlp.py:mlp bf16[8@dp,2048,4096] bf16[4096,16384@tp] bf16[16384@tp,4096]"


@pytest.fixture
def step(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return f"plan {tmp_path}/model.py:step {SPECS} --mesh pp=2,dp=2,tp=2 --pipeline pp --microbatches 8"


@pytest.mark.parametrize("columns", [40, 80, 120])
def test_a_long_plan_fits_on_a_screen_and_says_where_its_steps_are(cli, step, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    done = cli(step)
    lines = done.out.splitlines()
    assert max(map(len, lines)) <= columns and (columns < 80 or len(lines) <= 40)
    assert re.findall(r"^([A-Z]\w+)  ", done.out, re.MULTILINE) == [
        "Time",
        "Memory",
        "Mesh",
        "Bottleneck",
        "Schedule",
    ]
    assert "--steps" in done.words and "model.py" not in done.words
    assert all(word in done.words for word in ("recomputation", "bubble", "gradients", "✓ fits", "data"))


def test_steps_are_listed_on_request(cli, step):
    brief, listed, whole = (cli(f"{step} {flag}").out for flag in ("", "--steps", "--all"))
    assert listed.startswith(brief[: brief.index("In all")]) and "Costliest collectives" in listed
    assert "local steps" in listed and "local steps" not in whole


def test_a_page_holds_the_steps_below_the_fold(cli, step, tmp_path):
    cli(f"{step} --export {tmp_path}/plan.html")
    above, below = (tmp_path / "plan.html").read_text().split("<details>")
    assert "Bottleneck" in above and "model.py" not in above and "model.py" in below


def test_the_parts_add_up(cli, step):
    plan = cli(f"{step} --json").json
    parts = plan["breakdown"]
    exposed = sum(entry["time"] for entry in parts["exposed"])
    others = sum(parts[key] for key in ("compute", "recomputation", "launching", "bubble"))
    assert exposed + others == pytest.approx(plan["time"])
    assert sum(plan["memory"].values()) == plan["peak_memory"] and plan["fits"]


def test_bytes_are_given_for_one_rank_first(cli):
    done = cli(f"plan {MLP} --mesh dp=2,tp=4 --output bf16[8@dp,2048,4096]")
    ring = 2 * 3 / 4 * (4 * 2048 * 4096 * 2)
    assert f"Mesh {ring / 2**20:.0f} MiB received by a rank" in done.words
    assert done.words.index("96 MiB") < done.words.index(f"{int(8 * ring):,} bytes")


def test_a_plan_that_does_not_fit_has_memory_as_its_bottleneck(cli, tmp_path):
    (tmp_path / "small.toml").write_text('memory = "200MiB"')
    done = cli(f"plan {MLP} --mesh dp=2,tp=4 --hardware {tmp_path}/small.toml")
    assert "✗ does not fit in 200 MiB" in done.words and "╳" in done.words
    assert "Bottleneck memory: it does not fit, and the largest part is the activations" in done.words


def test_the_bottleneck_follows_the_hardware():
    x, w = spec("bf16[8192,65536@a]", a=2), spec("bf16[65536@a,8192]", a=2)
    slow, fast = (spmd.plan(np.matmul, x, w, hardware=spmd.Hardware(bandwidth=b)) for b in (1e9, 1e13))
    assert (slow.bottleneck.cause, slow.bottleneck.mesh_dims) == ("communication", ("a",))
    assert (fast.bottleneck.cause, fast.bottleneck.largest) == ("compute", "matmul")


def test_two_micro_batches_on_four_stages_are_held_back_by_the_bubble():
    def layers(w, x):
        for _ in range(4):
            x = x @ w
        return x

    args = spec("bf16[8192,8192]", pp=4), spec("bf16[16384,8192]", pp=4)
    found = spmd.plan(layers, *args, microbatches=2, pipeline=spmd.Pipeline("pp")).bottleneck
    assert found.cause == "bubble" and found.share == pytest.approx(3 / 5, abs=0.1)


def test_too_many_ranks_for_a_node_are_flagged(cli):
    assert "use h100-cluster" in cli(f"plan {MLP} --mesh dp=4,tp=4").words
    assert "Warning" not in cli(f"plan {MLP} --mesh dp=4,tp=4 --hardware h100-cluster").words


def test_an_unknown_dim_leaves_the_figures_open_and_has_no_trace(cli, tmp_path):
    line = f"plan {MLP} --mesh dp=2,tp=4".replace("2048", "?")
    assert cli(line).words.count("depends on an unknown dim") == 2
    done = cli(f"{line} --trace {tmp_path}/t.json")
    assert done.status == 2 and "give it a size" in done.err


def test_show_lists_the_steps_of_a_plan_alone(capsys):
    plan = spmd.plan(np.matmul, spec("f32[8,8@a]", a=2), spec("f32[8@a,8]", a=2))
    spmd.show(plan)
    assert "Costliest" not in capsys.readouterr().out
    spmd.show(plan, steps=True)
    assert "Costliest" in capsys.readouterr().out
    with pytest.raises(spmd.SpmdError, match="only a plan has steps"):
        spmd.show(plan.mesh, steps=True)


def test_a_saved_plan_with_damaged_figures_is_refused(cli, tmp_path):
    plan = cli(f"plan {MLP} --mesh dp=2,tp=4 --json").json
    plan["hardware"]["memory"] = 0
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert "damaged plan" in cli(f"plan {tmp_path}/plan.json").err


def tracks_of(trace):
    """The spans of each track, under the name of its process and its own."""
    events = trace["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["name"].endswith("_name")}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["pid"], None], names[event["pid"], event["tid"]], event["tid"]].append(event)
    return tracks


def test_the_trace_has_a_process_for_each_stage_and_agrees_with_the_plan(cli, step, tmp_path):
    plan = cli(f"{step} --json --trace {tmp_path}/trace.json").json
    tracks = tracks_of(json.loads((tmp_path / "trace.json").read_text()))
    wanted = {(f"stage {n}", track) for n in (0, 1) for track in ("tasks", "compute", "traffic over tp")}
    assert wanted <= {key[:2] for key in tracks}
    for spans in tracks.values():
        assert spans[0]["ts"] >= 0
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(spans))
    end = max(span["ts"] + span["dur"] for spans in tracks.values() for span in spans)
    assert end == pytest.approx(plan["time"] * 1e6, rel=1e-3)
    computing = [sum(span["dur"] for span in spans) for key, spans in tracks.items() if key[1] == "compute"]
    busiest = 1e6 * (plan["breakdown"]["compute"] + plan["breakdown"]["recomputation"])
    assert any(seconds == pytest.approx(busiest, rel=1e-3) for seconds in computing)


def test_a_large_trace_keeps_the_first_and_the_last_micro_batches(cli, step, tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MAX_TASKS", 16)
    monkeypatch.setattr(traces, "MAX_EVENTS", 300)
    cli(f"{step} --trace {tmp_path}/trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    names = [event["name"] for event in trace["traceEvents"] if event["ph"] == "X"]
    assert len(names) <= 316 and {"0F0", "0B7", "update"} <= set(names) and "0F4" not in names
    assert trace["otherData"]["tasks_left_out"] > 0 < trace["otherData"]["events_left_out"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"plan {DATA}/release-0.1.0/plan.json --trace t.json", "give the program"),
        (f"plan {MLP} --mesh dp=2,tp=4 --trace t.json --export ./t.json", "its own file"),
        (f"plan {MLP} --mesh dp=2,tp=4 --trace nowhere/t.json", "cannot write"),
    ],
)
def test_a_trace_that_cannot_be_written(cli, line, complaint):
    done = cli(line)
    assert done.status == 2 and complaint in done.err
