"""This process's transport, which its launcher decides. Without a launcher there is only one process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from spmd.mesh.errors import SpmdError

from .base import Transport
from .exits import announce
from .launch_env import TORCHRUN, LaunchEnv, launch_env
from .lockstep import LockstepTransport

_solo: ContextVar[Transport | None] = ContextVar("solo", default=None)
_job: Transport | None = None
_connecting = threading.Lock()


def current() -> Transport:
    return _solo.get() or _job or _connect()


def process_index() -> int:
    """Which process of the job this is: 0 without a launcher. It says who should print."""
    return current().index


def launched_size() -> int | None:
    """How many processes a launcher started; None without a launcher."""
    env = launch_env()
    return None if env is None or env.alone else env.size or current().size


@contextmanager
def solo() -> Iterator[None]:
    """Inside the block this thread holds every mesh rank, and talks to no other. The verifier runs so."""
    token = _solo.set(Transport())
    try:
        yield
    finally:
        _solo.reset(token)


def transport_class() -> type[LockstepTransport]:
    """What connects the processes of a job. This loads its library, but does not start it."""
    if (env := launch_env()) and env.launcher == TORCHRUN:
        from .torchrun import TorchTransport

        return TorchTransport
    try:
        from .mpi import MpiTransport
    except (ImportError, RuntimeError) as error:
        from .launching import HOW_TO_INSTALL

        cause = " ".join(str(error).splitlines()[:1])
        if chosen := os.environ.get("MPI4PY_LIBMPI"):
            cause += f", and MPI4PY_LIBMPI is {chosen}"
        raise SpmdError(
            f"a launcher started several processes, but MPI is missing ({cause}); {HOW_TO_INSTALL}"
        ) from None
    return MpiTransport


def _connect() -> Transport:
    """Under a launcher this waits for all processes."""
    global _job
    with _connecting:
        _job = _job or _transport_for(launch_env())
        return _job


def _transport_for(env: LaunchEnv | None) -> Transport:
    if env is None or env.size == 1:
        return Transport()
    if not env.alone:
        return transport_class()(env)
    announce(
        f"warning: {env.launcher} started this as {env}, but spmd cannot reach the others, so it runs alone: "
        "it holds every mesh rank, and its process_index() is 0. To share the work, start Python directly "
        "with mpiexec, with srun --mpi=pmi2 or --mpi=pmix, or, where PyTorch is installed, with torchrun"
    )
    return Transport()


def _forget_job() -> None:
    global _job, _connecting
    _job, _connecting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_job)
