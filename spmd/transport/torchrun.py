"""The transport under torchrun. The processes' meetings and numpy's arrays travel over gloo."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from math import inf
from typing import NoReturn

import torch
import torch.distributed as dist

from spmd.mesh.errors import SpmdError

from .agreement import Account, Ending
from .base import Parcel
from .exits import announce, quit_now
from .launch_env import LaunchEnv
from .lockstep import LockstepTransport

_PATIENCE = timedelta(days=7)
"""How long a process waits for others that are alive. One that has died is noticed at once."""
_REMINDER_SECONDS = 60
_HERE = b"here"

_groups: dict[tuple[str, tuple[int, ...]], dist.ProcessGroup] = {}
"""The only lasting references to them."""
_in_flight: list[object] = []
"""Not empty after an exception has broken off a transfer: the processes are then out of step for good."""


class TorchTransport(LockstepTransport):
    """It starts torch.distributed unless the script has, and talks in process groups of its own."""

    _world: dist.ProcessGroup | None = None
    """The default group at the time of connecting."""
    _started_it = False

    def __init__(self, env: LaunchEnv) -> None:
        self._received: int | None = None
        """Within `agreed`, this process's count so far."""
        super().__init__(env)

    @staticmethod
    def abort(status: int) -> NoReturn:
        quit_now(status)  # torchrun then ends the others

    @staticmethod
    def closed() -> bool:
        return TorchTransport._world is not None and dist.group.WORLD is not TorchTransport._world

    @staticmethod
    def out_of_step() -> bool:
        return bool(_in_flight)

    @staticmethod
    def excuse(env: LaunchEnv, ending: Ending) -> bool:
        if TorchTransport._world is not None:
            return False
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # any other store ends with process 0
            _roll(env).set(str(env.process), ending.words)
        return True

    @staticmethod
    def release() -> None:
        """Dropping a group joins its threads. One that frees a tensor while Python shuts down aborts it."""
        if _groups and not TorchTransport.closed():
            for group in [None] if TorchTransport._started_it else _groups.values():
                dist.destroy_process_group(group)
        _groups.clear()
        TorchTransport._world = None

    def group(self, purpose: str, processes: tuple[int, ...]) -> dist.ProcessGroup:
        """For "meetings", or for tensors on "cpu" or "cuda". All processes must make the first call."""
        if (purpose, processes) not in _groups:
            library = "nccl" if purpose == "cuda" else "gloo"
            with talking():
                _groups[purpose, processes] = dist.new_group(list(processes), _PATIENCE, library)
        return _groups[purpose, processes]

    def swap(self, sends: Sequence[Parcel], receives: Sequence[Parcel], count: int = 0) -> int:
        with self._turns.take():
            if self._received is None:
                return super().swap(sends, receives, count)
            self._swap(sends, receives)
            self.count(count)
            return 0

    def count(self, received: int) -> None:
        """Add bytes that have arrived within `agreed`."""
        assert self._received is not None
        self._received += received

    @contextmanager
    def agreed(self, backend: str, report: Callable[[int], None]) -> Iterator[None]:
        with self._turns.take():
            if self._received is not None:
                yield
                return
            self._meet(f"exchange blocks of {backend}", 0)
            self._received = 0
            try:
                yield
            except BaseException as error:
                _in_flight.append(type(error))
                raise
            finally:
                received, self._received = self._received, None
            report(sum(self._meet("count the bytes", received)))

    def _connect(self, env: LaunchEnv) -> tuple[int, int]:
        self._roll = _answer_roll_call(env)
        if not dist.is_initialized():
            TorchTransport._started_it = True
            nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
        self.everyone = tuple(range(dist.get_world_size()))
        self.group("meetings", self.everyone)
        TorchTransport._world = dist.group.WORLD
        return dist.get_world_size(), dist.get_rank()

    def _all_gather(self, *row: int) -> list[list[int]]:
        if self.closed() or not _groups:
            raise SpmdError("the process group is gone; call destroy_process_group after the last spmd call")
        mine = torch.tensor(row, dtype=torch.int64, device="cpu")
        table = [torch.empty_like(mine) for _ in range(self.size)]
        with talking():
            dist.all_gather(table, mine, self.group("meetings", self.everyone))
        return list(torch.stack(table, 1).tolist())

    def _transfer(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        group = self.group("meetings", self.everyone)
        outgoing = [(process, data if data.flags.writeable else data.copy()) for process, data in sends]
        with talking():
            works = [dist.irecv(torch.from_numpy(out), process, group) for process, out in receives]
            works += [dist.isend(torch.from_numpy(data), process, group) for process, data in outgoing]
            for work in works:
                work.wait()

    def _stop(self, status: int, accounts: Sequence[Account]) -> NoReturn:
        quit_now(status)


@contextmanager
def talking() -> Iterator[None]:
    """Around calls of torch.distributed, which raise if a peer's end closes its connections."""
    try:
        yield
    except BaseException as error:
        _in_flight.append(type(error))
        if not isinstance(error, RuntimeError) or isinstance(error, torch.OutOfMemoryError):
            raise
        cause = " ".join(str(error).splitlines()[:1])
        raise SpmdError(
            f"a transfer failed, most likely because another process has ended: {cause}"
        ) from error


def _roll(env: LaunchEnv) -> dist.Store:
    """Where each process says that it is here, or how it has ended. It outlives them under torchrun."""
    store, _, _ = next(dist.rendezvous("env://", env.process, env.size or 1))
    return dist.PrefixStore(f"spmd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _answer_roll_call(env: LaunchEnv) -> dist.Store:
    """Wait for all processes. torch.distributed itself would wait half an hour for one that has left."""
    roll, awaited = _roll(env), list(range(env.size or 1))
    roll.set(str(env.process), _HERE)
    due = time.monotonic() + _REMINDER_SECONDS
    while awaited:
        for process in [process for process in awaited if roll.check([str(process)])]:
            if (words := roll.get(str(process))) != _HERE:
                _in_flight.append(process)
                raise SpmdError(f"process {process} {words.decode()} before its first call on a DistTensor")
            awaited.remove(process)
        if awaited and time.monotonic() > due:
            due = inf
            announce(f"{env} is still waiting for process {awaited[0]}; all must make the same spmd calls")
        time.sleep(0.01 if awaited else 0)
    return roll
