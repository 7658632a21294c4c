"""This process's place in a job, as its launcher's environment gives it. Reading it starts no MPI.

A launcher's variables are inherited: by the children of a rank, by a job started inside another, and by a
batch script submitted from one. So the innermost launcher counts, and only for the first Python under it.
"""

import os
import stat
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_CLAIM = "SPMD_CLAIM"
"""Set by the process that a launcher started, so that its children do not take its place."""

TORCHRUN = "torchrun"
"""It stands for any launcher that sets the variables which torch.distributed reads."""

_WITHOUT_MPI = (
    ("torchrun, or a launcher like it,", "WORLD_SIZE", "RANK"),
    ("paddle.distributed.launch", "PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ID"),
    ("horovodrun", "HOROVOD_SIZE", "HOROVOD_RANK"),
    ("mpirun_rsh", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("Flux", "FLUX_JOB_SIZE", "FLUX_TASK_RANK"),
    ("jsrun", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"),
    ("PALS", "", "PALS_RANKID"),
    ("aprun", "", "ALPS_APP_PE"),
    ("a PMI launcher", "", "PMI_RANK"),
)
"""Launchers that may offer no way in that spmd knows, with their variables for the size and the process."""


class LaunchEnv(NamedTuple):
    launcher: str
    """torchrun, Open MPI, Slurm, or the protocol of another MPI launcher: PMI (as MPICH's) or PMIx."""
    size: int | None
    process: int
    wired: bool = True
    """Whether the launcher is known to offer a way to reach the other processes."""
    alone: bool = False
    """Whether there is no way worth trying, so that this process runs by itself."""

    def __str__(self) -> str:
        return f"process {self.process}" + (f" of {self.size}" if self.size else "")


def launch_env() -> LaunchEnv | None:
    """None for a process that no launcher started, such as the child of a rank."""
    found, owner = _claim()
    return found if owner == os.getpid() else None


def pmi_socket() -> int | None:
    """The descriptor through which a PMI launcher talks to this process, if it is open."""
    descriptor = _number("PMI_FD")
    try:
        return descriptor if descriptor is not None and stat.S_ISSOCK(os.fstat(descriptor).st_mode) else None
    except OSError:
        return None


@cache
def _claim() -> tuple[LaunchEnv | None, int]:
    """The place on offer, and the pid of the process that has taken it."""
    found = _offered()
    if found is None:
        return None, 0
    names = "PMIX_NAMESPACE", "PMI_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID"
    place = repr([found.process, *map(os.environ.get, names)])
    socket = pmi_socket()
    inode = "" if socket is None else str(os.fstat(socket).st_ino)
    match os.environ.get(_CLAIM, "").split(" ", 2):
        case [owner, its_inode, its_place] if its_place == place and inode in ("", its_inode):
            if owner.isdecimal():
                return found, int(owner)
    os.environ[_CLAIM] = f"{os.getpid()} {inode} {place}"
    return found, os.getpid()


def _offered() -> LaunchEnv | None:
    mpi, other = _by_mpiexec() or _by_slurm() or _by_pmix(), _by_torchrun() or _without_mpi()
    if mpi is None or other is None:
        return mpi or other
    # Scripts copy a task's place to RANK and WORLD_SIZE, so those alone do not show a launcher inside it.
    torchrun_inside = "TORCHELASTIC_RUN_ID" in os.environ and other.size != mpi.size and pmi_socket() is None
    return other if mpi.size == 1 or torchrun_inside else mpi


def _by_mpiexec() -> LaunchEnv | None:
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        return LaunchEnv("Open MPI", size, _number("OMPI_COMM_WORLD_RANK") or 0)
    if "PMI_PORT" in os.environ and (process := _number("PMI_ID")) is not None:
        return LaunchEnv("PMI", None, process)
    if (size := _number("PMI_SIZE")) and not _pmi_is_slurms():
        return LaunchEnv("PMI", size, _number("PMI_RANK") or 0, alone=_pmi_is_closed())
    return None


def _by_slurm() -> LaunchEnv | None:
    tasks = _number("SLURM_STEP_NUM_TASKS")  # a batch script has SLURM_NTASKS too, but it is no step
    process = _number("SLURM_PROCID") or 0
    if not tasks or (process == 0 and _beside_a_step(tasks)):
        return None
    if "PMI_SIZE" in os.environ and not _pmi_is_closed():
        return LaunchEnv("Slurm", _number("PMI_SIZE"), _number("PMI_RANK") or 0)
    if "PMIX_RANK" in os.environ:
        return LaunchEnv("Slurm", tasks, process)
    return LaunchEnv("Slurm", tasks, process, wired=False, alone=_pmi_is_closed())


def _by_pmix() -> LaunchEnv | None:
    process = _number("PMIX_RANK")
    return None if process is None or _number("SLURM_STEP_NUM_TASKS") else LaunchEnv("PMIx", None, process)


def _by_torchrun() -> LaunchEnv | None:
    size, process = _number("WORLD_SIZE") or 0, _number("RANK")
    if size < 2 or process is None or not (os.environ.get("MASTER_ADDR") and _number("MASTER_PORT")):
        return None
    return LaunchEnv(TORCHRUN, size, process) if "torch" in sys.modules or find_spec("torch") else None


def _without_mpi() -> LaunchEnv | None:
    for launcher, size_name, process_name in _WITHOUT_MPI:
        size, process = _number(size_name), _number(process_name)
        if process is not None and ((size or 0) > 1 or (process and not size_name)):
            return LaunchEnv(launcher, size, process, wired=False, alone=True)
    return None


def _pmi_is_slurms() -> bool:
    """MPICH's own launcher, which may run inside a step, sets MPI_LOCALNRANKS."""
    return bool(_number("SLURM_STEP_NUM_TASKS")) and "MPI_LOCALNRANKS" not in os.environ


def _pmi_is_closed() -> bool:
    """Whether a program between the launcher and this one has closed the launcher's socket."""
    return "PMI_FD" in os.environ and pmi_socket() is None


def _beside_a_step(tasks: int) -> bool:
    """Whether this runs from the shell of `srun --pty` or `salloc`, or from a batch script submitted there.

    Every step started from that shell inherits SLURM_PTY_PORT, so only Slurm's own child can tell.
    """
    task = _number("SLURM_TASK_PID") or 0
    try:
        on_a_terminal = os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
        command = Path(f"/proc/{task}/cmdline").read_text(errors="replace").split("\0")[:-1]
        typed = os.getpgid(task) != os.getpgrp()  # only a shell with a prompt starts process groups
    except OSError:  # in a container with pids of its own
        on_a_terminal, command, typed = os.isatty(0), [], True
    if any(word.endswith("/slurm_script") for word in command):
        return True
    at_a_prompt = typed or hasattr(sys, "ps1") or all(word.startswith("-") for word in command[1:])
    return "SLURM_PTY_PORT" in os.environ and (tasks == 1 or (on_a_terminal and at_a_prompt))


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
