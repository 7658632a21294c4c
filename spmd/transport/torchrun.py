"""The transport under torchrun. The processes' meetings and numpy's arrays travel over gloo."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from spmd.mesh.errors import SpmdError

from .agreement import Account, Ending
from .base import Parcel
from .exits import quit_now
from .launch_env import LaunchEnv
from .lockstep import LockstepTransport

PATIENCE = timedelta(days=7)
"""How long a process waits for others that are alive. One that has died is noticed at once."""
_HERE = b"here"

_in_flight: list[object] = []
"""Not empty after an exception has broken off a transfer: the processes are then out of step for good."""


class TorchTransport(LockstepTransport):
    """It starts torch.distributed unless the script has, and talks in process groups of its own."""

    _world: dist.ProcessGroup | None = None
    """The default group at the time of connecting."""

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

    def leave(self, ending: Ending) -> None:
        super().leave(ending)
        if self._started_it and not self.closed():
            dist.destroy_process_group()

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
        self._started_it = not dist.is_initialized()
        if self._started_it:
            nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
        self._group = dist.new_group(backend="gloo", timeout=PATIENCE)
        TorchTransport._world = dist.group.WORLD
        return dist.get_world_size(), dist.get_rank()

    def _all_gather(self, *row: int) -> list[list[int]]:
        if self.closed():
            raise SpmdError("the process group is gone; call destroy_process_group after the last spmd call")
        mine = torch.tensor(row, dtype=torch.int64, device="cpu")
        table = [torch.empty_like(mine) for _ in range(self.size)]
        with talking():
            dist.all_gather(table, mine, self._group)
        return list(torch.stack(table, 1).tolist())

    def _transfer(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        outgoing = [(process, data if data.flags.writeable else data.copy()) for process, data in sends]
        with talking():
            works = [dist.irecv(torch.from_numpy(out), process, self._group) for process, out in receives]
            works += [dist.isend(torch.from_numpy(data), process, self._group) for process, data in outgoing]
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
    while awaited:
        for process in [process for process in awaited if roll.check([str(process)])]:
            if (words := roll.get(str(process))) != _HERE:
                _in_flight.append(process)
                raise SpmdError(f"process {process} {words.decode()} before its first call on a DistTensor")
            awaited.remove(process)
        time.sleep(0.01 if awaited else 0)
    return roll
