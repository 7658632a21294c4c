"""Notices that processes have made different calls, or that one has left, and says who did what."""

import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from spmd.mesh.process_mesh import ProcessMesh

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_TENSOR = re.compile(r", tensor [0-9a-f]{8}$")

_OTHER_TENSORS = (
    "the tensors differ: they come from other calls, or from arrays that are not the same on every process. "
    "Loop over sorted(names), not a set; seed random numbers; "
    "and give blocks that only one process has to DistTensor.from_blocks"
)


class Ending(NamedTuple):
    """How a process ends: its exit status, or 0 if that is not known, and words such as "was interrupted"."""

    status: int
    words: str


class Account(NamedTuple):
    """What one process has done since all last agreed. Without an ending it is waiting for the others."""

    calls: list[str]
    ending: Ending | None = None

    def digest(self) -> int:
        return zlib.crc32(repr((self.calls, self.ending and self.ending.status)).encode())


def describe(call: Sequence[object], tensor: int | None = None) -> str:
    """A call in words that are the same on every process that makes it."""
    words = _ADDRESS.sub("", " ".join([_describe(part) for part in call if part != {}]))
    return words if tensor is None else f"{words}, tensor {tensor:08x}"


def _describe(part: object) -> str:
    if not isinstance(part, ProcessMesh):
        return str(part)
    ids = part.mesh.ravel().tolist() if part.size <= 16 else f"#{zlib.crc32(part.mesh.data):08x}"
    return f"on {part}" if ids == list(range(min(part.size, 17))) else f"on {part} with ids {ids}"


def difference(accounts: Sequence[Account]) -> str:
    """The first call in which the processes differ."""
    columns = zip_longest(*(account.calls for account in accounts), fillvalue="no further call")
    first = next(calls for calls in columns if len(set(calls)) > 1)
    lines = [f"  {who}: {call:.400}" for call, who in _grouped(dict(enumerate(first)))]
    if len({_TENSOR.sub("", call) for call in first}) == 1:
        lines.append(_OTHER_TENSORS)
    return "\n".join(["the processes made different calls, but in a job all must make the same ones", *lines])


def verdict(accounts: Sequence[Account]) -> Ending:
    """The job's status and message, given accounts that differ and of which at least one has an ending."""
    endings = {process: account.ending for process, account in enumerate(accounts) if account.ending}
    failed = {process: ending for process, ending in endings.items() if ending.status}
    if not failed and len(endings) == len(accounts):
        return Ending(1, difference(accounts))
    blamed = failed or endings
    words = "; ".join(f"{who} {what}" for what, who in _grouped({p: e.words for p, e in blamed.items()}))
    waiting = {p: account.calls for p, account in enumerate(accounts) if p not in endings}
    for call, who in _grouped({p: calls[-2:][0] for p, calls in waiting.items()}):
        words += f"\n  {who} still had to finish: {call:.400}"
    return Ending(next(iter(blamed.values())).status or 1, words)


def _grouped(deeds: dict[int, str]) -> list[tuple[str, str]]:
    """Each deed, with the processes that did it."""
    doers = defaultdict(list)
    for process, deed in deeds.items():
        doers[deed].append(process)
    return [(deed, _processes(who)) for deed, who in list(doers.items())[:8]]


def _processes(who: list[int]) -> str:
    more = f" and {len(who) - 8} more" if len(who) > 8 else ""
    return f"process{'es' * (len(who) > 1)} {', '.join(map(str, who[:8]))}{more}"
