"""What every transport offers: how bytes get from one process to another."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias, TypeVar

from spmd.mesh.dtypes import Array, Block

from .agreement import Ending

Value = TypeVar("Value")

Parcel: TypeAlias = tuple[int, Array]
"""A process, and an array to send to it or to fill from it. Both sides give the same shape."""
Blocks: TypeAlias = dict[int, Block]
"""A block for each mesh rank that this process holds."""
Groups: TypeAlias = Sequence[Sequence[int]]
"""Of mesh ranks."""
Piece: TypeAlias = Callable[[int, int], Block]
"""Of a rank, the part that belongs to its i-th peer."""
Pending: TypeAlias = Callable[[], Value]
"""A transfer that has started. Calling it, once, waits for its result."""


def done(value: Value) -> Pending[Value]:
    return lambda: value


def giving(value: Value, *transfers: Pending[object]) -> Pending[Value]:
    """What gives `value` once these have filled it."""

    def finish() -> Value:
        for transfer in transfers:
            transfer()
        return value

    return finish


class Transport:
    """The job of a single process, and the interface that a job of several fills in.

    `swap` and `gather` are collective: every process calls them in the same order.
    """

    size = 1
    index = 0
    neighbours = 1
    """How many of the job's processes share this host."""

    def process_of(self, rank: int) -> int:
        """Mesh ranks are dealt out over the processes like cards."""
        return rank % self.size

    def holds(self, rank: int) -> bool:
        return rank % self.size == self.index

    def note(self, *call: object, tensor: int | None = None) -> int:
        """Record a call that all processes must make alike. The next collective compares the records.

        `tensor` is the fingerprint of what the call sends. The result is a checksum of the record.
        """
        return 0

    def new_fingerprint(self) -> int:
        """A number that stands for this point among the calls, on every process."""
        return 0

    def swap(self, sends: Sequence[Parcel], receives: Sequence[Parcel], count: int = 0) -> int:
        """Exchange arrays with other processes, and return the sum of every process's `count`.

        Between two processes the arrays arrive in the order given.
        """
        return count

    def agreed(self, backend: str, report: Callable[[int], None]) -> AbstractContextManager[object]:
        """A stretch in which all processes make the same transfers, if their calls so far are alike.

        A transport may then spare them their meetings, and `report` the sum of the counts at its end.
        """
        return nullcontext()

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, for bookkeeping: it is pickled, and not counted as traffic."""
        return [value]

    def leave(self, ending: Ending) -> None:
        """Wait until all processes are done. If one still needs this one, the job ends with an error."""
