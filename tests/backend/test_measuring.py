"""`spmd calibrate` without runs. No test here depends on how fast this machine is."""

import json
import subprocess
from dataclasses import asdict

import pytest
from support import BIN, DEVICE

import spmd
from spmd.cli import run
from spmd.jobs import microbenchmarks

pytestmark = pytest.mark.torch


def test_it_starts_its_own_job_and_writes_a_file_that_loads(tmp_path):
    path = tmp_path / "machine.toml"
    command = [BIN / "spmd", "calibrate", "--device", DEVICE, "--export", path, "--json"]
    job = subprocess.run(command, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    found, hardware = json.loads(job.stdout), spmd.Hardware.load(path)
    assert found["hardware"] == asdict(hardware)
    keys = {reading["key"] for reading in found["readings"]}
    assert {"kernel_latency", "memory_bandwidth", "flops.bfloat16", "attention_efficiency"} <= keys
    assert DEVICE != "cpu" or (found["processes"] == 2 and {"latency", "bandwidth"} <= keys)


def test_the_keys_of_a_known_machine_are_recovered_from_its_times(monkeypatch):
    rates = {"float32": 3e10, "bfloat16": 9e10, "float16": 1e9, "float64": 1e10}
    keys = {"kernel_latency": 2e-5, "memory_bandwidth": 8e9, "attention_efficiency": 0.6}
    truth = spmd.Hardware(flops=rates, tf32=False, matmul_efficiency=1, memory_efficiency=1, **keys)

    def timed(probe, wait):
        plan = spmd.plan(probe.function, *probe.specs(probe.sizes[-1]), hardware=truth)
        return microbenchmarks._Timing(probe, plan, plan.time)

    monkeypatch.setattr(microbenchmarks, "_timed", timed)
    found = microbenchmarks.measure_machine().hardware
    assert found.flops == pytest.approx(rates, rel=0.02)
    assert {key: getattr(found, key) for key in keys} == pytest.approx(keys, rel=0.02)
    assert found.bandwidth == spmd.Hardware().bandwidth


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--device", "tpu"], "must be cpu, cuda"),
        (["-n", "100000"], "would share cores"),
        (["--export", "missing/machine.toml"], "its folder is missing"),
        (["runs.jsonl", "--device", "cpu"], "for measuring this machine"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(words, complaint, capsys):
    assert run(["calibrate", *words]) == 2
    assert complaint in capsys.readouterr().err
