"""Collectives on raw blocks within groups of ranks. Each starts when it is called."""

from collections.abc import Mapping

from spmd.mesh.blocks import cuts
from spmd.mesh.dtypes import Block
from spmd.transport.base import Blocks, Groups, Pending, Piece, giving
from spmd.transport.traffic import Message

from .backends import active


def trade(
    groups: Groups, held: Mapping[int, object], piece: Piece, landing: Piece, kind: str
) -> Pending[None]:
    """Each rank sends `piece(rank, i)` to its i-th peer, and fills `landing(rank, i)` from it."""
    messages = (
        Message(
            sender,
            receiver,
            piece(sender, j) if sender in held else None,
            landing(receiver, i) if receiver in held else None,
        )
        for group in groups
        for j, receiver in enumerate(group)
        for i, sender in enumerate(group)
        if i != j and (sender in held or receiver in held)
    )
    return active().post(messages, kind, groups)


def places(groups: Groups) -> dict[int, int]:
    """Each rank's index in its group."""
    return {rank: place for group in groups for place, rank in enumerate(group)}


def reduce_scatter(
    groups: Groups, kind: str, piece: Piece, outs: Blocks, even: bool = False
) -> Pending[Blocks]:
    """Fill each rank's `outs` with the reduction of what its peers have for it: `piece(peer, its place)`.

    even: in every group the pieces are of one size.
    """
    backend = active()
    if even and (native := backend.reduce_scatter(groups, kind, piece, outs)):
        return giving(outs, native)
    place, peers = places(groups), len(groups[0])
    parts = {}
    for rank, out in outs.items():
        # The first addend to arrive lands in the result itself, which saves a buffer.
        first = int(place[rank] == 0)
        parts[rank] = [
            piece(rank, i) if i == place[rank] else out if i == first else backend.empty(out.shape, out.dtype)
            for i in range(peers)
        ]
    arrive = trade(groups, outs, piece, lambda rank, i: parts[rank][i], "all_to_all")

    def finish() -> Blocks:
        arrive()
        return {rank: backend.combine(kind, parts[rank], out) for rank, out in outs.items()}

    return finish


def all_reduce(groups: Groups, kind: str, blocks: Blocks) -> Pending[Blocks]:
    """Without a native one it is a reduce-scatter of the flattened blocks, then an all-gather."""
    backend = active()
    if native := backend.all_reduce(groups, kind, blocks):
        return native
    place, peers = places(groups), len(groups[0])
    flat = {rank: block.reshape(-1) for rank, block in blocks.items()}
    outs = {rank: backend.empty(block.shape, block.dtype) for rank, block in flat.items()}
    chunks = {size: [slice(*span) for span in cuts(size, [peers])] for size in set(map(len, flat.values()))}

    def chunk(source: Blocks, rank: int, index: int) -> Block:
        return source[rank][chunks[len(source[rank])][index]]

    own = {rank: chunk(outs, rank, place[rank]) for rank in outs}
    reduced = reduce_scatter(groups, kind, lambda rank, j: chunk(flat, rank, j), own)

    def finish() -> Blocks:
        reduced()
        trade(groups, outs, lambda rank, _: own[rank], lambda rank, i: chunk(outs, rank, i), "all_gather")()
        return {rank: out.reshape(blocks[rank].shape) for rank, out in outs.items()}

    return finish


def all_gather(groups: Groups, blocks: Blocks) -> Pending[Blocks]:
    """Equally shaped blocks, stacked along a new first dim."""
    place, empty = places(groups), active().empty
    outs = {rank: empty((len(groups[0]), *block.shape), block.dtype) for rank, block in blocks.items()}
    for rank, out in outs.items():
        out[place[rank]] = blocks[rank]
    arrive = trade(
        groups, outs, lambda rank, _: blocks[rank], lambda rank, i: outs[rank][i, ...], "all_gather"
    )
    return giving(outs, arrive)
