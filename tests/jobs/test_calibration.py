"""Calibration finds a machine that it is not told of, from runs that are estimated on it."""

import json
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

import spmd
from spmd.cli import run
from spmd.jobs import plans, regression

MODEL = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 2048, "intermediate_size": 8192}
MODEL |= {"num_attention_heads": 16, "vocab_size": 32000}
PRESET = spmd.Hardware.load("h100-cluster")
TRUE = replace(PRESET, matmul_efficiency=0.6, link_efficiency=0.6, launch_latency=2.5 * PRESET.launch_latency)
LAYOUTS = [
    {"sequence": 8192, "dp": 8, "micro_batch": 2},
    {"sequence": 8192, "tp": 8, "micro_batch": 4},
    {"sequence": 256, "dp": 4},
    {"sequence": 4096, "dp": 16, "zero": 3, "micro_batch": 2},
    {"sequence": 4096, "tp": 4, "pp": 2, "micro_batch": 4},
    {"sequence": 512, "tp": 2, "recompute": "full"},
    {"sequence": 2048, "dp": 2, "tp": 2, "micro_batch": 8, "attention": "plain"},
    {"sequence": 4096, "dp": 2, "tp": 8, "micro_batch": 2, "sequence_parallel": True},
    {"sequence": 384, "dp": 2, "pp": 2},
]
JOBS = [{"model": MODEL, "global_batch": 32, **layout} for layout in LAYOUTS]


@cache
def seconds(number):
    return spmd.estimate(**JOBS[number], hardware=TRUE).step_time


def runs(*numbers, times=1):
    return [{"job": JOBS[n], "measured": {"step_time": times * seconds(n)}} for n in numbers]


def errors(hardware, *numbers):
    return [abs(spmd.estimate(**JOBS[n], hardware=hardware).step_time / seconds(n) - 1) for n in numbers]


def test_it_predicts_other_runs_plans_each_job_once_and_shrugs_off_a_wrong_run(monkeypatch):
    given, reports, planned = runs(*range(7)) + runs(0, times=3), [], []
    build = plans.build_executable
    monkeypatch.setattr(plans, "build_executable", lambda *job: planned.append(job) or build(*job))
    hardware = spmd.calibrate(given, report=reports.append)
    assert len(planned) == 8
    assert max(errors(hardware, 7, 8)) < 0.05 < 0.15 < min(errors(PRESET, 7, 8))
    assert hardware.matmul_efficiency == pytest.approx(0.6, rel=0.1)
    assert hardware.launch_latency == pytest.approx(TRUE.launch_latency, rel=0.15)
    assert reports[0].outcomes[7].left_out == pytest.approx(seconds(0), rel=0.1)


def test_a_run_that_is_left_out_has_no_say_in_its_own_prediction():
    reports = []
    spmd.calibrate(runs(0), report=reports.append)
    ((_, _, before, left_out),) = reports[0].outcomes
    assert left_out == before != seconds(0)


@pytest.mark.parametrize("times", [0.2, 5])
def test_two_strange_runs_leave_a_machine_that_could_exist(times):
    hardware = spmd.calibrate(runs(0, 1, times=times))
    for key in ("matmul", "memory", "link"):
        assert 0.2 < getattr(hardware, f"{key}_efficiency") <= 1
    assert hardware.network_efficiency == PRESET.network_efficiency  # neither run leaves its node
    assert max(errors(hardware, 3, 4)) < 2


def test_the_fit_is_as_good_as_any_point_of_a_grid():
    rng = np.random.default_rng(0)
    tangents, measured = rng.uniform(0.1, 1, (8, 2, 3)), rng.uniform(1.5, 3, 8)
    prior = regression.Prior(np.array([0.2, 0.5]), np.array([0.8, 0.3]), np.array([1.2, 3]))

    def loss(slowdowns):
        misses = np.log((tangents @ [*slowdowns, 1]).max(axis=1) / measured) / regression.NOISE
        tails = regression.TAILS
        return (tails + 1) * np.log1p(misses**2 / tails).sum() + (
            (np.log(slowdowns) / prior.spreads) ** 2
        ).sum()

    found = regression.fit(tangents, measured, prior, [np.ones(2), np.array([1, 3.0])])
    assert loss(found) <= min(map(loss, product(np.linspace(0.8, 1.2, 21), np.linspace(0.3, 3, 55)))) + 0.05


def test_a_run_without_a_time_is_skipped_with_a_warning():
    with pytest.warns(UserWarning, match=r"step_time: runs\[1\]"):
        spmd.calibrate([*runs(2), {"job": JOBS[0] | {"hardware": "a100"}, "measured": {"fits": False}}])


def timed(job, step_time=1.0):
    return {"job": job, "measured": {"step_time": step_time}}


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("runs.jsonl", "must be a list"),
        ([], "no run with a step time"),
        ([3], r"runs\[0\]: a run is an object"),
        ([timed(JOBS[0]), timed(JOBS[0], -1)], r"runs\[1\]: step_time must be a positive"),
        (
            [timed(JOBS[0]), timed(JOBS[0] | {"hardware": "a100"})],
            r"runs\[1\] on a100, which differ in flops",
        ),
        ([timed(JOBS[2], 250.0)], "must be the seconds of one step"),
    ],
)
def test_refusals(given, complaint):
    with pytest.raises(spmd.SpmdError, match=complaint):
        spmd.calibrate(given)


@pytest.fixture
def path(tmp_path):
    lines = [*runs(0, 2), {"id": "[b]oom", "job": JOBS[1], "measured": {"fits": False}}]
    (tmp_path / "runs.jsonl").write_text("\r\n".join(map(json.dumps, lines)) + "\r\n\r\n", encoding="utf-16")
    return tmp_path / "runs.jsonl"


def test_the_command_writes_the_hardware_that_it_reports(path, capsys):
    exported = path.with_name("cluster.toml")
    assert run(["calibrate", str(path), "--export", str(exported), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert spmd.Hardware.load(exported) == spmd.Hardware(**report["hardware"]) == spmd.calibrate(runs(0, 2))
    assert report["skipped"] == ["[b]oom"] and [own["run"] for own in report["runs"]] == ["line 1", "line 2"]


def test_the_command_says_what_it_skipped_and_that_two_runs_are_few(path, capsys):
    assert run(["calibrate", str(path), "--hardware", "h200-cluster"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert words.startswith("h200-cluster") and "on runs left out" in words
    assert "step_time: [b]oom" in words and "give about ten" in words


def test_a_bad_line_or_a_bad_name_stops_the_command_and_nothing_is_written(path, capsys):
    before = path.read_bytes()
    assert run(["calibrate", str(path), "--export", str(path)]) == 2 and path.read_bytes() == before
    path.write_text(json.dumps(runs(0)[0]) + '\n{"job": {}}\n')
    assert run(["calibrate", str(path), "--export", str(path.with_name("c.toml"))]) == 2
    assert "runs.jsonl:2: " in capsys.readouterr().err and not path.with_name("c.toml").exists()
