"""Helpers shared by the tests."""

import gzip
import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import spmd
from spmd.transport.launching import under_torchrun

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
BIN = Path(sys.executable).parent


@cache
def recorded(name):
    """The lines of tests/data/NAME.jsonl.gz."""
    with gzip.open(DATA / f"{name}.jsonl.gz", "rt") as lines:
        return [json.loads(line) for line in lines]


def spec(text, **mesh):
    return spmd.TensorSpec.parse(text, spmd.ProcessMesh.of(**mesh))


def launch_command(processes, *command):
    launcher = os.environ.get("SPMD_TEST_MPIEXEC", str(BIN / "mpiexec")).split()
    return [*launcher, "-n", str(processes), *map(str, command)]


def mpiexec(processes, *command, timeout=120, **options):
    """Run a command under the real launcher, and return the finished process."""
    arguments = launch_command(processes, *command)
    return subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, **options)


def torchrun(processes, *command, timeout=300):
    """Run a script under the real torchrun, on this host's loopback, and return the finished process."""
    launcher, defaults = under_torchrun(processes)
    arguments = [*launcher, *map(str, command)]
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    env = {**defaults, **os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    return subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, env=env)


DEVICE = os.environ.get("SPMD_TEST_DEVICE", "cpu")
"""Where the torch backend's tests run."""

PRELUDE = """
import os, sys, time, numpy as np, spmd
me = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
mesh, array = spmd.ProcessMesh.of(x=4), np.arange(32, dtype="float32").reshape(8, 4)
tensor = spmd.shard_tensor(array, mesh, [spmd.Shard(0)])
"""


def run_script(processes, code, prelude=PRELUDE, **options):
    """`mpiexec` for a user's script, given as text."""
    return mpiexec(processes, sys.executable, "-c", prelude + textwrap.dedent(code), **options)


def random_spec(rng, shape, mesh, dtype="float32", kind=None):
    """Any layout, with partial values of `kind` if one is given."""
    mapping, partial = [[] for _ in shape], {}
    for axis in rng.permutation(mesh.ndim).tolist():
        role = rng.integers(-2, len(shape))
        if role >= 0:
            mapping[role].append(axis)
        elif role == -2 and kind:
            partial[axis] = kind
    return spmd.TensorSpec(shape, mesh, dims_mapping=mapping, partial=partial, dtype=dtype)


@cache
def example(name):
    """examples/NAME.py as a module."""
    found = importlib.util.spec_from_file_location(f"example_{name}", ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module
