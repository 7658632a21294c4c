"""Delivers pieces between mesh ranks, and counts the bytes that arrive."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from spmd.mesh.dtypes import Block

from .base import Parcel
from .transport import current


@dataclass(eq=False)
class Traffic:
    """`bytes` is the payload received from other mesh ranks so far, summed over the whole job."""

    bytes: int = 0


_recording: dict[Traffic, threading.Thread] = {}
"""Each count that is open, and the thread that opened it."""


@contextmanager
def record_traffic() -> Iterator[Traffic]:
    """Count what ops and reshards move inside the block. Reading a tensor with `numpy()` is not counted.

    A block in the main thread counts for all threads, and a block in another for that thread alone.
    """
    traffic = Traffic()
    _recording[traffic] = threading.current_thread()
    try:
        yield traffic
    finally:
        del _recording[traffic]


class Message(NamedTuple):
    """`data` is None unless this process holds the sender, and `out` unless it holds the receiver."""

    sender: int
    receiver: int
    data: Block | None
    out: Block | None


def deliver(messages: Iterable[Message]) -> None:
    """Fill each `out` with its `data`. All processes list the messages that concern them in one order."""
    transport = current()
    sends: list[Parcel] = []
    receives: list[Parcel] = []
    received = 0
    for sender, receiver, data, out in messages:
        if out is not None:
            received += out.nbytes if sender != receiver else 0
            if data is None:
                receives.append((transport.process_of(sender), out))
            else:
                out[...] = data
        elif data is not None:
            sends.append((transport.process_of(receiver), data))
    _record(transport.swap(sends, receives, received))


def agreed(backend: str) -> AbstractContextManager[object]:
    """Around transfers that all processes make alike. Their bytes are counted by its end."""
    return current().agreed(backend, _record)


def _record(received: int) -> None:
    for traffic, thread in list(_recording.items()):
        if thread in (threading.current_thread(), threading.main_thread()):
            traffic.bytes += received
