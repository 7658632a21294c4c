"""Real jobs of torchrun."""

import json
import os
import re
import sys

import numpy as np
import pytest
from support import DEVICE, ROOT, example, mpiexec, torchrun

pytestmark = pytest.mark.torch
JOBS = ROOT / "tests" / "backend" / "jobs"


def done(job):
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout)


def require_devices(processes):
    import torch

    if DEVICE != "cpu" and torch.cuda.device_count() < processes:
        pytest.skip(f"NCCL needs {processes} GPUs for this")


def test_two_processes_use_native_collectives_run_pipelines_and_save_checkpoints():
    require_devices(2)
    found = done(torchrun(2, JOBS / "collectives.py", "named", "reshards", "plans", "checkpoints"))
    named = {kind: {kind: 1} for kind in ("all_gather", "all_to_all", "all_reduce", "reduce_scatter")}
    assert found["named"] == named | {"uneven all_gather": {"all_to_all": 1}}
    assert found["checkpoints"] == {"rows": "f32[7,5@x]", "whole": "f32[7@x,5]", "stage": "f32[7,5]"}


def test_three_processes_run_any_mesh_and_distributed_kernels_and_notice_that_their_plans_differ():
    require_devices(3)
    found = done(torchrun(3, JOBS / "collectives.py", "reshards", "kernels", "on_numpy", "disagreement"))
    assert found["on_numpy"]
    assert re.search(
        "different calls.*\n  processes 0, 2: run the plan of .*\n  process 1: run", found["disagreement"]
    )


def test_under_mpi_tensors_travel_as_arrays():
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    assert done(mpiexec(2, sys.executable, JOBS / "collectives.py", "reshards", "kernels", env=env))[
        "kernels"
    ]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raises in a plan", "process 1 of 2 raised SpmdError: .*the index 9 is out of range"),
        ("leaves", "process 1 exited\n  process 0 still had to finish: run the plan"),
        ("leaves at once", "process 1 exited before its first call"),
        ("vanishes", "another process has ended"),
    ],
)
def test_a_fault_ends_the_job(fault, words):
    job = torchrun(2, JOBS / "faults.py", fault, timeout=120)
    assert job.returncode and re.search(words, job.stderr), job.stderr


def test_the_example_follows_pytorchs_own_loss_curve():
    import torch

    require_devices(2 * torch.cuda.is_available())
    job = torchrun(2, ROOT / "examples" / "train_torch.py")
    assert job.returncode == 0 and "numpy" not in job.stderr, job.stderr
    assert re.search(r"the plan moves [1-9]", job.stdout)
    script, expected = example("train_torch"), []
    optimizer = torch.optim.SGD(script.model.parameters(), lr=0.1, momentum=0.9)
    for tokens in script.batches:
        loss = script.model(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    losses = list(map(float, re.findall(r"^step \d+: loss (\S+)$", job.stdout, re.MULTILINE)))
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert losses[-1] < losses[0] / 10
