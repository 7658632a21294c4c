"""Gives each rank the part of a cut dim that its kernel reads, in place of its own block."""

from collections.abc import Iterator

import numpy as np

from spmd.mesh.dtypes import Block
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.block_context import BlockContext
from spmd.rules.halos import Fetch
from spmd.transport.base import Blocks, Groups
from spmd.transport.traffic import Message, agreed

from .backends import active
from .groups import places


def fetch_halo(
    fetch: Fetch, mesh: ProcessMesh, blocks: Blocks, contexts: dict[int, BlockContext]
) -> tuple[Blocks, dict[int, BlockContext]]:
    """The new blocks of the input, and contexts that say where they lie."""
    groups = mesh.groups(fetch.axes)
    place, outs, moved = places(groups), {}, {}
    for rank, block in blocks.items():
        start, stop = fetch.wanted[place[rank]]
        shape = (*block.shape[: fetch.dim], stop - start, *block.shape[fetch.dim + 1 :])
        outs[rank] = active().empty(shape, block.dtype)
        regions = list(contexts[rank].inputs)
        regions[fetch.input] = regions[fetch.input].along(fetch.dim, start, stop)
        moved[rank] = contexts[rank]._replace(inputs=tuple(regions))
    with agreed(active().name):
        active().post(_messages(fetch, groups, blocks, outs))()
    return outs, moved


def _messages(fetch: Fetch, groups: Groups, blocks: Blocks, outs: Blocks) -> Iterator[Message]:
    def part(arrays: Blocks, rank: int, span: slice) -> Block | None:
        return arrays[rank][(*[slice(None)] * fetch.dim, span)] if rank in arrays else None

    for i, j in np.ndindex(len(fetch.held), len(fetch.held)):
        for source, target in fetch.pieces(i, j):
            for group in groups:
                yield Message(
                    group[i], group[j], part(blocks, group[i], source), part(outs, group[j], target)
                )
