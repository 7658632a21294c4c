"""Runs the steps of a reshard on blocks."""

import numpy as np

from spmd.mesh.dtypes import Block
from spmd.mesh.reductions import identity
from spmd.mesh.spec import TensorSpec
from spmd.mesh.steps import Step
from spmd.mesh.transfers import Box, extent, transfers, within
from spmd.transport.base import Blocks, Pending, done, giving
from spmd.transport.traffic import Message, agreed
from spmd.transport.transport import current

from .backends import active
from .groups import all_reduce, reduce_scatter


def held_ranks(spec: TensorSpec) -> list[int]:
    transport = current()
    return [rank for rank in spec.process_mesh.process_ids if transport.holds(rank)]


def view(block: Block, box: Box) -> Block:
    """`block[box]`, which stays an array even with no dims."""
    return block[box] if box else block


def run_step(step: Step, blocks: Blocks) -> Blocks:
    if step.kind == "slice":
        return start_step(step, blocks)()
    with agreed(active().name):
        return start_step(step, blocks)()


def start_step(step: Step, blocks: Blocks) -> Pending[Blocks]:
    """Call it within `agreed`, unless the step is a slice."""
    if step.kind == "all_reduce":
        return all_reduce(step.src.process_mesh.groups(step.axes), step.src.layout.kind, blocks)
    if step.kind == "reduce_scatter":
        return _reduce_scatter(step, blocks)
    if step.src.layout.partial != step.dst.layout.partial:
        return done(_become_partial(step.src, step.dst, blocks))
    return done(_sliced(step, blocks)) if step.kind == "slice" else _move(step, blocks)


def _empty(spec: TensorSpec) -> Blocks:
    empty = active().empty
    return {rank: empty(spec.block_shape(rank), spec.dtype) for rank in held_ranks(spec)}


def _sliced(step: Step, blocks: Blocks) -> Blocks:
    """A part of a block is copied, so that the rest can be freed."""
    backend, outs = active(), {}
    for rank in held_ranks(step.dst):
        if 0 in (shape := step.dst.block_shape(rank)):
            outs[rank] = backend.empty(shape, step.dst.dtype)
        elif shape == blocks[rank].shape:
            outs[rank] = blocks[rank]
        else:
            outs[rank] = backend.copy(blocks[rank][within(step.dst.block(rank), step.src.block(rank))])
    return outs


def _move(step: Step, blocks: Blocks) -> Pending[Blocks]:
    outs = _empty(step.dst)
    messages = (
        Message(
            sender,
            receiver,
            view(blocks[sender], source) if sender in blocks else None,
            view(outs[receiver], target) if receiver in outs else None,
        )
        for sender, receiver, source, target in transfers(step)
    )
    return giving(outs, active().post(messages, step.kind, step.src.process_mesh.groups(step.axes)))


def _reduce_scatter(step: Step, blocks: Blocks) -> Pending[Blocks]:
    groups, even = step.src.process_mesh.groups(step.axes), True
    boxes: dict[int, list[Box]] = {}
    for group in groups:
        wanted = [within(step.dst.block(peer), step.src.block(peer)) for peer in group]
        boxes |= dict.fromkeys(group, wanted)
        even &= len(set(map(extent, wanted))) == 1

    def piece(rank: int, peer: int) -> Block:
        return view(blocks[rank], boxes[rank][peer])

    return reduce_scatter(groups, step.src.layout.kind, piece, _empty(step.dst), even)


def _become_partial(src: TensorSpec, dst: TensorSpec, blocks: Blocks) -> Blocks:
    """One rank of a group keeps each value, and the others hold the identity. An average keeps copies."""
    if dst.layout.kind == "avg":
        return blocks
    copied = [axis for axis in dst.layout.partial if axis not in src.layout.partial + src.layout.sharded]
    outs, neutral = _empty(dst), active().adopt(np.asarray(identity(dst.layout.kind, dst.dtype), dst.dtype))
    for rank, out in outs.items():
        out[...] = neutral
        if not any(src.process_mesh.coords(rank)[axis] for axis in copied):
            view(out, within(src.block(rank), dst.block(rank)))[...] = blocks[rank]
    return outs
