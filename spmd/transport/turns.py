"""Which threads of a process may talk to the other processes.

A thread must meet its own counterpart there. Of threads, only the main one can be recognised everywhere,
so beside it there may be one at a time.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from spmd.mesh.errors import SpmdError


class Turns:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._barred: WeakSet[threading.Thread] = WeakSet()
        """The threads that were alive while another than the main one took its turn."""

    @contextmanager
    def take(self) -> Iterator[None]:
        with self.lock:
            thread = threading.current_thread()
            if thread is not threading.main_thread():
                if thread in self._barred:
                    raise SpmdError(
                        "several threads use DistTensors, but in a job they could get each other's blocks; "
                        "make these calls in one thread"
                    )
                self._barred.update(other for other in threading.enumerate() if other is not thread)
            yield


def side_thread() -> str | None:
    """The name of this thread, unless it is the main one."""
    thread = threading.current_thread()
    return None if thread is threading.main_thread() else thread.name


def whose_turn() -> str:
    """Words to put before a call, which tell the main thread's from the other's."""
    return "" if side_thread() is None else "in a second thread, "
