"""Keeps the processes of a job in step, whichever library carries their bytes."""

import pickle
import platform
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import zip_longest
from typing import NoReturn

import numpy as np

from spmd.mesh.errors import SpmdError

from .agreement import Account, Ending, describe, difference, verdict
from .base import Parcel, Transport, Value
from .batches import as_bytes, rounds
from .blas import share_cores
from .exits import announce
from .launch_env import LaunchEnv
from .turns import Turns, side_thread, whose_turn

MAX_UNCOMPARED_CALLS = 1024


class LockstepTransport(Transport, ABC):
    """Before any bytes move, the processes meet and compare the calls that they have made since last time.

    A subclass supplies the library. Its static methods work even while the job has not connected.
    """

    def __init__(self, env: LaunchEnv) -> None:
        self._require_in_step()
        self.size, self.index = self._connect(env)
        self._calls: list[str] = []
        self._meetings = 0
        self._made = 0
        """How many fingerprints have been handed out since the last call."""
        self._turns = Turns()
        self._left = False
        hosts = self._meet("start", zlib.crc32(platform.node().encode()))
        self.neighbours = hosts.count(hosts[self.index])
        share_cores(self.neighbours)

    @staticmethod
    @abstractmethod
    def abort(status: int) -> NoReturn:
        """End all processes, whatever they are doing."""

    @staticmethod
    @abstractmethod
    def closed() -> bool:
        """Whether the script has shut the library down."""

    @staticmethod
    @abstractmethod
    def out_of_step() -> bool:
        """Whether a collective has been broken off, after which the processes cannot meet again."""

    @staticmethod
    def excuse(env: LaunchEnv, ending: Ending) -> bool:
        """Let a process that has not connected end without doing so, if the library allows that."""
        return False

    @staticmethod
    def release() -> None:
        """Let go of the library, as the process's last act."""
        return None

    @abstractmethod
    def _connect(self, env: LaunchEnv) -> tuple[int, int]:
        """Wait for all processes. Return their number, and this one's index."""

    @abstractmethod
    def _all_gather(self, *row: int) -> list[list[int]]:
        """For each of these numbers, its value on every process. The others may be long in coming."""

    @abstractmethod
    def _transfer(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        """Send and receive one round of contiguous bytes."""

    @abstractmethod
    def _stop(self, status: int, accounts: Sequence[Account]) -> NoReturn:
        """Exit in good order. All processes do so together."""

    def note(self, *call: object, tensor: int | None = None) -> int:
        with self._turns.take():
            words = whose_turn() + describe(call, tensor)
            self._calls.append(words)
            self._made = 0
            if len(self._calls) >= MAX_UNCOMPARED_CALLS:
                self._meet("compare calls", 0)
        return zlib.crc32(words.encode(errors="replace"))

    def new_fingerprint(self) -> int:
        self._made += 1
        return zlib.crc32(repr((self._meetings, len(self._calls), self._made, side_thread())).encode())

    def swap(self, sends: Sequence[Parcel], receives: Sequence[Parcel], count: int = 0) -> int:
        with self._turns.take():
            total = sum(self._meet("exchange blocks", count))
            self._swap(sends, receives)
        return total

    def gather(self, value: Value) -> list[Value]:
        data = pickle.dumps(value)
        with self._turns.take():
            shared = self._share(data, self._meet("share a result", len(data)))
        return [value if process == self.index else pickle.loads(part) for process, part in enumerate(shared)]

    def leave(self, ending: Ending) -> None:
        with self._turns.lock:
            if not self._left:
                self._left = True
                if accounts := self._compare(Account(self._calls, ending), 0)[1]:
                    self._end(accounts)

    def _require_in_step(self) -> None:
        if self.out_of_step():
            raise SpmdError(
                "a collective was interrupted, so the processes are out of step; start the job again"
            )

    def _meet(self, purpose: str, number: int) -> list[int]:
        """Trade one number with every process, having made sure that all have made the same calls."""
        self._require_in_step()
        calls, self._calls = [*self._calls, whose_turn() + purpose], []
        self._meetings, self._made = self._meetings + 1, 0
        numbers, accounts = self._compare(Account(calls), number)
        if any(account.ending for account in accounts):
            self._end(accounts)
        if accounts:
            raise SpmdError(difference(accounts))
        return numbers

    def _compare(self, account: Account, number: int) -> tuple[list[int], list[Account]]:
        """Every process's number, and every account if they are not all alike."""
        digests, numbers = self._all_gather(account.digest(), number)
        if len(set(digests)) == 1:
            return numbers, []
        data = pickle.dumps(account)
        return numbers, [pickle.loads(part) for part in self._share(data, self._all_gather(len(data))[0])]

    def _share(self, data: bytes, lengths: list[int]) -> list[memoryview]:
        """Every process's `data`."""
        mine = np.frombuffer(data, np.uint8)
        buffers = {p: np.empty(length, np.uint8) for p, length in enumerate(lengths) if p != self.index}
        self._swap([(process, mine) for process in buffers], list(buffers.items()))
        return [buffers.get(process, mine).data for process in range(self.size)]

    def _swap(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        for outgoing, incoming in zip_longest(rounds(sends), rounds(receives), fillvalue=()):
            landings = [
                (process, out if out.flags.c_contiguous else np.empty(out.shape, out.dtype))
                for process, out in incoming
            ]
            self._transfer(
                [(process, as_bytes(data)) for process, data in outgoing],
                [(process, as_bytes(landing)) for process, landing in landings],
            )
            for (_, out), (_, landing) in zip(incoming, landings, strict=True):
                if landing is not out:
                    out[...] = landing

    def _end(self, accounts: list[Account]) -> None:
        """Every process knows that the job has gone wrong, so all can stop in good order."""
        self._left = True
        status, words = verdict(accounts)
        endings = [account.ending for account in accounts]
        if self.index == 0 and any(ending is None or ending.status != status for ending in endings):
            announce(words)
        if all(endings) and any(ending and ending.status for ending in endings):
            return  # each is about to exit with its own status
        self._all_gather(0)  # none stops before the first has spoken
        self._stop(status, accounts)
