"""`spmd estimate`."""

import json
import subprocess

import pytest
from support import BIN, ROOT
from tiny_jobs import keys

import spmd

MODEL = ROOT / "examples/configs/llama-3-8b.json"
JOB = f"estimate {MODEL} --sequence 4096 --global-batch 16"


@pytest.mark.parametrize("columns", [80, 120])
def test_the_first_screen_answers_the_question(cli, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    done = cli(f"{JOB} --mesh dp=8")
    assert done.status == 0 and max(map(len, done.out.splitlines())) <= columns
    for words in (
        "8.03B parameters",
        "8 GPUs",
        "MFU",
        "does not fit",
        "optimizer",
        "to make it fit",
        "Trust",
    ):
        assert words in done.words


def test_json_has_the_estimate_of_the_same_job(cli):
    found = cli(f"{JOB} --mesh dp=2,tp=2 --pp 2 --zero 1 --sequence-parallel --no-fused-norms --json").json
    again = spmd.estimate(**found["job"])
    assert [found["job"][key] for key in ("pp", "sequence_parallel", "fused_norms")] == [2, True, False]
    for name in ("step_time", "tokens_per_gpu_second", "mfu", "parameters", "peak_memory", "memory", "fits"):
        assert found[name] == getattr(again, name)


def test_a_check_runs_on_real_processes():
    line = f"{JOB} --mesh dp=2,pp=2 --zero 3 --check -n 2 --json".split()
    done = subprocess.run([BIN / "spmd", *line], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    check = json.loads(done.stdout)["check"]
    assert check["ok"] and check["processes"] == 2 and check["bytes"] > 0


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (f"estimate {MODEL}", "give --sequence and --global-batch"),
        (f"{JOB} --mesh dp=2,xp=2", "no dim 'xp'"),
        (f"{JOB} --mesh dp=2,ep=2", "give --ep 2"),
        (f"{JOB} --mesh dp=2 --dp 4", "give one"),
        (f"{JOB} --mesh tp=3", "does not divide the attention heads, 32"),
        (f"{JOB} --recompute some", "choose from none, selective, full"),
        (f"{JOB} -n 2", "processes for --check"),
        ("estimate nowhere.jsonl", "cannot read nowhere.jsonl"),
        ("estimate runs.jsonl --check", "one job; give its model"),
    ],
)
def test_bad_input_is_refused(cli, line, complaint):
    done = cli(line)
    assert done.status == 2 and complaint in " ".join(done.err.split())


@pytest.fixture
def runs(tmp_path):
    """Source a has two runs that took a quarter longer than estimated, and b one that took half as long."""
    job = keys("llama", sequence=4096)
    found = spmd.estimate(**job)
    slow = {"source": "a", "job": job, "measured": {"step_time": 1.25 * found.step_time, "fits": False}}
    measured = {"step_time": found.step_time / 2, "peak_memory": 2 * found.peak_memory, "fits": True}
    lines = [slow, slow, {"id": "[b]1", "source": "b", "job": job, "measured": measured}]
    path = tmp_path / "runs.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)) + "\n\n", "utf-8-sig", newline="\r\n")
    return path


def test_runs_are_shown_beside_their_estimates(cli, runs):
    found = cli("estimate --json", runs).json
    assert [run["time_error"] for run in found["runs"]] == pytest.approx([-0.2, -0.2, 1])
    wanted = {"runs": 3, "time_error": 0.6, "time_bias": 0.4, "memory_error": 0.5, "fits_right": 1 / 3}
    assert found["overall"] == pytest.approx(wanted)
    done = cli("estimate", runs)
    assert done.status == 0 and "[b]1" in done.out and "a 2 20.0% -20.0% 0.0%" in done.words
    assert cli("estimate --json --tp 2", runs).json["overall"] != found["overall"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("{", "not valid JSON"),
        ("[1]", "a run is an object"),
        (json.dumps({"job": keys("llama", tp=3), "measured": {}}), "does not divide"),
        (json.dumps({"job": keys("llama"), "measured": {"step_time": "2s"}}), "positive number of seconds"),
        (json.dumps({"job": keys("llama"), "measured": {"steptime": 2}}), "Did you mean 'step_time'"),
        (json.dumps({"job": keys("llama"), "measured": {"peak_memory": 61.5}}), "counts bytes"),
        (json.dumps({"job": keys("llama"), "measured": {"step_time": 10**400}}), "step_time must be"),
        (json.dumps({"job": keys("llama", sequence=10**14), "measured": {}}), "sequence is above the limit"),
        (json.dumps({"job": keys("llama", sequence=2**31, attention="plain"), "measured": {}}), "limit"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named_and_loses_no_other(cli, runs, line, complaint):
    runs.write_text(runs.read_text("utf-8-sig") + line)
    done = cli("estimate", runs)
    assert (
        done.status == 2 and "runs.jsonl:5: " in done.err and complaint in done.err and "3 runs" in done.out
    )


def test_a_newline_in_a_name_stays_on_its_row(cli, runs):
    runs.write_text(runs.read_text("utf-8-sig").replace("[b]1", r"x\ny").replace('"b"', r'"u\nv"'))
    out = cli("estimate", runs).out
    assert r"x\ny" in out and r"u\nv" in out
