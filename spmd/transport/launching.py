"""Starts the command line under the launcher that belongs to the MPI library which mpi4py will load."""

import os
import shutil
import signal
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

from spmd.mesh.errors import SpmdError

from .launch_env import LaunchEnv

MAX_PROCESSES = 4096

HOW_TO_INSTALL = (
    "run `pip install mpi4py mpich` (the extra `mpich`), or load your cluster's MPI module; "
    "a single process runs any mesh without MPI"
)

_RELAUNCHED = "SPMD_RELAUNCHED"
"""Names the launched command line, so that a copy that seems to be alone does not launch it again."""

_OVERSUBSCRIBE = {  # MPICH always allows it; these are for Open MPI 4 and 5
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def relaunch(processes: int, argv: Sequence[str], defaults: Mapping[str, str] | None = None) -> int:
    """Run `spmd ARGV` on this many MPI processes, with `defaults` for its environment. Return its status."""
    if not 1 <= processes <= MAX_PROCESSES:
        raise SpmdError(f"-n takes 1 to {MAX_PROCESSES} processes, not {processes}; any mesh runs on a few")
    mark = str(crc32(ascii(list(argv)).encode()))
    if os.environ.get(_RELAUNCHED) == mark:
        raise SpmdError(
            f"-n {processes} started this process, but {find_launcher()} did not tell it of the others; "
            "start the job with your MPI's own launcher, and leave out -n"
        )
    command = [sys.executable, "-P", "-m", "spmd", *argv]
    if processes > 1:
        launcher = find_launcher()
        if launcher is None or find_spec("mpi4py") is None:
            missing = "mpi4py" if launcher else "mpiexec"
            raise SpmdError(f"{processes} processes need MPI, but there is no {missing}; {HOW_TO_INSTALL}")
        command = [launcher, "-n", str(processes), *command]
    return _run(command, {**_OVERSUBSCRIBE, **(defaults or {}), **os.environ, _RELAUNCHED: mark})


def under_torchrun(processes: int) -> tuple[list[str], dict[str, str]]:
    """The start of a command line that runs a Python program on this host alone, and its environment."""
    launcher = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
    return [*launcher, f"--nproc-per-node={processes}"], defaults


def relaunch_with_torchrun(processes: int, argv: Sequence[str], defaults: Mapping[str, str]) -> int:
    """As `relaunch`, for a command that talks through torch.distributed."""
    launcher, own = under_torchrun(processes)
    return _run([*launcher, "-m", "--", "spmd", *argv], {**own, **defaults, **os.environ})


def find_launcher() -> str | None:
    """The mpiexec beside the first library in mpi4py's search order, or else the one on the path."""
    folders = [str(library.parent.parent / "bin") for library in _libraries()[:1]]
    for folder in (*folders, None):
        for name in ("mpiexec", "mpirun"):
            if found := shutil.which(name, path=folder):
                return found
    return None


def mismatch(env: LaunchEnv, library: str) -> SpmdError:
    """The error for a launcher that the loaded library cannot talk to."""
    if env.launcher == "Slurm":
        remedy = f"pass --mpi={'pmix' if library == 'Open MPI' else 'pmi2'} to srun"
    else:
        remedy = f"start the job with {find_launcher() or 'the mpiexec of ' + library}"
    return SpmdError(
        f"the launcher ({env.launcher}) does not match the MPI library that mpi4py loaded ({library}), so "
        f"{env} cannot reach the others; {remedy}, or set MPI4PY_LIBMPI to the launcher's own libmpi"
    )


def _libraries() -> list[Path]:
    if chosen := os.environ.get("MPI4PY_LIBMPI"):
        places = [Path(os.path.expandvars(entry)).expanduser() for entry in chosen.split(os.pathsep)]
    else:
        user = site.getuserbase() if site.ENABLE_USER_SITE else None
        base = sys.base_exec_prefix if sys.base_exec_prefix in site.PREFIXES else None
        places = [Path(prefix, "lib") for prefix in (sys.exec_prefix, user, base) if prefix]
    return [found for place in places for found in ([place] if place.is_file() else place.glob("libmpi.*"))]


def _run(command: list[str], environment: dict[str, str]) -> int:
    sys.stdout.flush()
    job = subprocess.Popen(command, env=environment)
    caught: list[int] = []

    def forward(number: int, _: object) -> None:
        caught.append(number)
        if number != signal.SIGINT or not _in_foreground():
            job.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    handlers = {number: signal.signal(number, forward) for number in heeded}
    try:
        status = job.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 128 + caught[0] if caught else 128 - status if status < 0 else status


def _in_foreground() -> bool:
    """Whether the terminal sends its Ctrl-C to the launcher too, which takes a second one as a kill."""
    for descriptor in range(3):
        with suppress(OSError, AttributeError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
