"""Takes a micro-batch of a tensor, and puts the micro-batches' results together."""

from spmd.mesh.dtypes import Block
from spmd.mesh.spec import TensorSpec

from .backends import active
from .dist_tensor import DistTensor
from .microbatches import Microbatch, cut_spec


def take(tensor: DistTensor, dim: int, microbatch: Microbatch) -> DistTensor:
    spec = cut_spec(tensor.spec, dim, microbatch.of)
    blocks = {
        rank: active().copy(_rows(block, tensor.spec, dim, microbatch)).reshape(spec.block_shape(rank))
        for rank, block in tensor.blocks.items()
    }
    return DistTensor(spec, blocks)


def stack(whole: DistTensor | None, piece: DistTensor, dim: int, microbatch: Microbatch) -> DistTensor:
    """`whole` with this micro-batch's rows written into it. It is None for the first."""
    if whole is None:
        sizes = tuple(size * microbatch.of if at == dim else size for at, size in enumerate(piece.spec.sizes))
        spec = piece.spec.with_shape(sizes)
        whole = DistTensor(
            spec, {rank: active().empty(spec.block_shape(rank), spec.dtype) for rank in piece.blocks}
        )
        for block in whole.blocks.values():
            block[...] = 0
    for rank, block in piece.blocks.items():
        rows = _rows(whole.blocks[rank], whole.spec, dim, microbatch)
        rows[...] = block.reshape(rows.shape)
    return whole


def accumulate(total: DistTensor | None, share: DistTensor, kind: str, count: int) -> DistTensor:
    """`total` with one of `count` partial values reduced into it. It is None for the first."""
    backend, blocks = active(), share.blocks
    if kind == "avg":
        blocks, kind = {rank: _divided(block, count) for rank, block in blocks.items()}, "sum"
    if total is None:
        return DistTensor(share.spec, {rank: backend.copy(block) for rank, block in blocks.items()})
    for rank, block in total.blocks.items():
        backend.combine(kind, [block, blocks[rank]], block)
    return total


def _divided(block: Block, count: int) -> Block:
    share = active().empty(block.shape, block.dtype)
    share[...] = block / count
    return share


def _rows(block: Block, whole: TensorSpec, dim: int, microbatch: Microbatch) -> Block:
    """A micro-batch's rows of a block, with a dim for the segments. Of a contiguous block it is a view."""
    segments = microbatch.segments // whole.process_mesh.count(whole.layout.axes[dim])
    rows = block.shape[dim] // segments // microbatch.of
    split = block.reshape(*block.shape[:dim], segments, microbatch.of, rows, *block.shape[dim + 1 :])
    return split[(slice(None),) * (dim + 1) + (microbatch.number,)]
