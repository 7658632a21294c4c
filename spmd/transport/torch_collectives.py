"""Moves torch tensors between mesh ranks with torch.distributed: over gloo on the CPU, and NCCL on GPUs.

A group of ranks that all lie in different processes uses the library's own collective. Anything else goes
from point to point. Every call returns at once, and must be made by all processes in one order, which is
what NCCL needs, and what creating a process group needs. Waiting is up to each.
"""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spmd.mesh.blocks import cut
from spmd.mesh.errors import SpmdError

from .base import Blocks, Groups, Pending, Piece, giving
from .torchrun import TorchTransport, talking
from .traffic import Message
from .transport import current

# torch 2.13 renamed these two.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)

_REDUCTIONS = {
    "sum": "SUM",
    "avg": "SUM",
    "prod": "PRODUCT",
    "max": "MAX",
    "min": "MIN",
    "any": "MAX",
    "all": "MIN",
}
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def collectives(device: torch.device) -> "Collectives | None":
    """None unless torchrun started several processes."""
    transport = current()
    return _collectives(transport, device) if isinstance(transport, TorchTransport) else None


@cache
def _collectives(transport: TorchTransport, device: torch.device) -> "Collectives":
    return Collectives(transport, device)


class _Team(NamedTuple):
    """A group of mesh ranks of which this process holds one."""

    rank: int
    ranks: list[int]
    """In the order of their processes, which is the order within a process group."""
    places: list[int]
    """For each of those, its index in the group as it was given."""
    processes: tuple[int, ...]


class Collectives:
    """Use it within `agreed`."""

    def __init__(self, transport: TorchTransport, device: torch.device) -> None:
        self._transport, self._device = transport, device
        self._known: dict[tuple[tuple[int, ...], ...], list[_Team] | None] = {}
        if device.type == "cuda":
            gpus = transport.gather(str(torch.cuda.get_device_properties(device).uuid))
            if len(set(gpus)) < len(gpus):
                raise SpmdError(
                    "NCCL needs a GPU for each process; start fewer, as any mesh runs on any number"
                )
        with talking():  # NCCL connects in a group's first call, and sends must not be that
            dist.all_reduce(torch.zeros(1, device=device), group=self._group(transport.everyone))

    def post(self, messages: Iterable[Message], kind: str, groups: Groups) -> Pending[None]:
        teams = self._teams(groups) if kind in ("all_gather", "all_to_all") else None
        listed = [m for m in messages if any(x is not None and x.numel() for x in (m.data, m.out))]
        self._transport.count(
            sum(m.out.nbytes for m in listed if m.out is not None and m.sender != m.receiver)
        )
        if teams is None:
            return self._point_to_point(listed)
        pending = []
        for team in teams:
            sent = {m.receiver: m.data for m in listed if m.sender == team.rank}
            landings = {m.sender: m.out for m in listed if m.receiver == team.rank}
            pieces, outs = ([own.get(rank) for rank in team.ranks] for own in (sent, landings))
            pending.append(
                (self._all_gather if kind == "all_gather" else self._all_to_all)(team, pieces, outs)
            )
        return giving(None, *pending)

    def all_reduce(self, groups: Groups, kind: str, blocks: Blocks) -> Pending[Blocks] | None:
        teams = self._teams(groups)
        if teams is None or not all(_reduces(kind, block.dtype) for block in blocks.values()):
            return None
        outs: Blocks = {}
        pending: list[Pending[object]] = []
        for team in teams:
            outs[team.rank] = out = blocks[team.rank].clone(memory_format=torch.contiguous_format)
            start, stop = cut(out.numel(), [len(team.ranks)], [team.ranks.index(team.rank)])
            self._transport.count(2 * (len(team.ranks) - 1) * (stop - start) * out.element_size())
            if out.numel():
                wire = _encoded(kind, out.view(-1))
                with talking():
                    work = dist.all_reduce(wire, _operation(kind), self._group(team.processes), async_op=True)
                pending += [_waiting([work], wire), partial(_decode, kind, wire, out, len(team.ranks))]
        return giving(outs, *pending)

    def reduce_scatter(self, groups: Groups, kind: str, piece: Piece, outs: Blocks) -> Pending[None] | None:
        teams = self._teams(groups)
        if teams is None or not all(_reduces(kind, out.dtype) for out in outs.values()):
            return None
        pending: list[Pending[object]] = []
        for team in (team for team in teams if outs[team.rank].numel()):
            out, pieces = outs[team.rank], [piece(team.rank, place) for place in team.places]
            self._transport.count((len(pieces) - 1) * out.nbytes)
            source = _joined(pieces)
            source = _encoded(kind, torch.stack(pieces).view(-1) if source is None else source)
            wire = out.view(-1).view(source.dtype)
            with talking():
                work = getattr(dist, _REDUCE_SCATTER)(
                    wire, source, _operation(kind), self._group(team.processes), async_op=True
                )
            pending += [_waiting([work], source), partial(_decode, kind, wire, out, len(pieces))]
        return giving(None, *pending)

    def _all_gather(
        self, team: _Team, pieces: list[Tensor | None], outs: list[Tensor | None]
    ) -> Pending[None]:
        """The library's own takes only blocks of one size, and padding them would move needless bytes."""
        own = team.ranks.index(team.rank)
        block = next((piece for piece in pieces if piece is not None), None)
        sizes = {_nbytes(block), *(_nbytes(out) for place, out in enumerate(outs) if place != own)}
        if block is None or len(sizes) > 1:
            return self._all_to_all(team, pieces, outs)
        source, direct = _as_bytes(block), _joined(outs)
        landing = self._buffer(len(outs) * len(source)) if direct is None else direct.view(torch.uint8)
        with talking():
            work = getattr(dist, _ALL_GATHER)(landing, source, self._group(team.processes), async_op=True)
        unpacking = [] if direct is not None else [partial(_unpack, landing, outs, [len(source)] * len(outs))]
        return giving(None, _waiting([work], source), *unpacking)

    def _all_to_all(
        self, team: _Team, pieces: list[Tensor | None], outs: list[Tensor | None]
    ) -> Pending[None]:
        """A rank's piece for itself does not travel."""
        own = team.ranks.index(team.rank)
        if (out := outs[own]) is not None:
            out.copy_(pieces[own])
        pieces, outs = ([*each[:own], None, *each[own + 1 :]] for each in (pieces, outs))
        sent, expected = list(map(_nbytes, pieces)), list(map(_nbytes, outs))
        source, landing = self._buffer(sum(sent)), self._buffer(sum(expected))
        for part, piece in zip(source.split(sent), pieces, strict=True):
            if piece is not None:
                _shaped(part, piece).copy_(piece)
        with talking():
            work = dist.all_to_all_single(
                landing, source, expected, sent, self._group(team.processes), async_op=True
            )
        return giving(None, _waiting([work], source), partial(_unpack, landing, outs, expected))

    def _point_to_point(self, messages: Sequence[Message]) -> Pending[None]:
        """Between two processes, sends meet receives in the order of the messages."""
        transfers, unpacking, process_of = [], [], self._transport.process_of
        everyone = self._group(self._transport.everyone)
        for sender, receiver, data, out in messages:
            if out is None:
                transfers.append(dist.P2POp(dist.isend, _as_bytes(data), process_of(receiver), everyone))
            elif data is not None:
                out.copy_(data)
            else:
                landing = _as_bytes(out) if out.is_contiguous() else self._buffer(out.nbytes)
                transfers.append(dist.P2POp(dist.irecv, landing, process_of(sender), everyone))
                if not out.is_contiguous():
                    unpacking.append(partial(_unpack, landing, [out], [out.nbytes]))
        with talking():
            works = dist.batch_isend_irecv(transfers) if transfers else []
        return giving(None, _waiting(works, transfers), *unpacking)

    def _teams(self, groups: Groups) -> list[_Team] | None:
        """Those with a rank of this process. None if in any group two ranks share a process."""
        key, transport = tuple(map(tuple, groups)), self._transport
        if key not in self._known:
            teams: list[_Team] = []
            apart = all(1 < len(group) == len(set(map(transport.process_of, group))) for group in groups)
            for group in groups if apart else ():
                ranks = sorted(group, key=transport.process_of)
                processes = tuple(map(transport.process_of, ranks))
                self._group(processes)
                places = list(map(group.index, ranks))
                teams += [_Team(rank, ranks, places, processes) for rank in ranks if transport.holds(rank)]
            self._known[key] = teams if apart else None
        return self._known[key]

    def _group(self, processes: tuple[int, ...]) -> dist.ProcessGroup:
        return self._transport.group(self._device.type, processes)

    def _buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)


def _waiting(works: Sequence[dist.Work], in_use: object) -> Pending[object]:
    """It keeps the buffers `in_use` alive. On a GPU it is the current stream that waits, and not the host."""

    def wait() -> object:
        with talking():
            for work in works:
                work.wait()
        return in_use

    return wait


def _nbytes(piece: Tensor | None) -> int:
    return 0 if piece is None else int(piece.nbytes)


def _as_bytes(piece: Tensor) -> Tensor:
    """A view of a tensor that is contiguous, and a copy of any other."""
    return piece.contiguous().as_strided((piece.numel(),), (1,)).view(torch.uint8)


def _shaped(data: Tensor, like: Tensor) -> Tensor:
    return data.view(like.dtype).view(like.shape)


def _unpack(landing: Tensor, outs: Sequence[Tensor | None], sizes: Sequence[int]) -> None:
    for part, out in zip(landing.split(list(sizes)), outs, strict=True):
        if out is not None:
            out.copy_(_shaped(part, out))


def _joined(pieces: Sequence[Tensor | None]) -> Tensor | None:
    """Views of one block as one flat view, if they follow each other in its memory."""
    views = [piece for piece in pieces if piece is not None and piece.is_contiguous()]
    if len(views) < len(pieces):
        return None
    *starts, end = accumulate((view.numel() for view in views), initial=views[0].storage_offset())
    if starts != [view.storage_offset() for view in views]:
        return None
    return views[0].as_strided((end - starts[0],), (1,))


def _reduces(kind: str, dtype: torch.dtype) -> bool:
    """Whether gloo and NCCL both reduce these values as numpy does, but for rounding."""
    if kind in ("any", "all"):
        return True
    return dtype in _INTEGERS or dtype in (_BITS if kind in ("max", "min") else _FLOATS)


def _operation(kind: str) -> dist.ReduceOp:
    return getattr(dist.ReduceOp, _REDUCTIONS[kind])


def _encoded(kind: str, values: Tensor) -> Tensor:
    """The libraries' extremes lose NaN, so floats travel as integers of the same order, in which NaN wins."""
    if kind in ("any", "all"):
        return values.view(torch.uint8)
    if kind not in ("max", "min") or values.dtype not in _BITS:
        return values
    bits = values.view(_BITS[values.dtype])
    limits = torch.iinfo(bits.dtype)
    return _reordered(bits).masked_fill_(values.isnan(), limits.max if kind == "max" else limits.min)


def _decode(kind: str, wire: Tensor, out: Tensor, peers: int) -> None:
    if kind == "avg":
        out /= peers
    elif kind in ("max", "min") and out.dtype in _BITS:
        out.view(-1).copy_(_reordered(wire).view(out.dtype))


def _reordered(bits: Tensor) -> Tensor:
    """Turns round the order of the negative numbers. It undoes itself."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
