"""Runs one op's kernel on every rank's blocks."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, permutations
from math import prod
from typing import NamedTuple

import numpy as np

from spmd.mesh.blocks import Shape, Sizes, block_at
from spmd.mesh.dtypes import Block, DType
from spmd.mesh.layout import Axes, Layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.rules.block_context import AllGather, AllReduce, BlockContext, Exchange, Region, Request
from spmd.rules.calls import Call
from spmd.rules.halos import fetches
from spmd.rules.strategies import Strategy
from spmd.tensor.kernels import BlockMismatch, check_outputs
from spmd.tensor.memory import require_room
from spmd.transport.base import Blocks, Groups
from spmd.transport.traffic import agreed
from spmd.transport.transport import current

from .backends import Arguments, Kernel, active, as_arrays
from .groups import all_gather, all_reduce, places, trade
from .halos import fetch_halo
from .microbatches import MicrobatchCall


class ShardedCall:
    """An op under one strategy, made ready for this process's ranks and the active backend.

    All that does not depend on the data is worked out here, once, so that a plan's steps cost little.
    """

    def __init__(self, call: Call, mesh: ProcessMesh, strategy: Strategy) -> None:
        self.call, self._mesh, self._spread, self._backend = call, mesh, strategy.spread, active()
        pairs = zip(call.outputs, strategy.outputs, strict=True)
        self._specs = [spec.with_layout(layout, mesh) for spec, layout in pairs]
        self._sized = not any(None in spec.shape for spec in self._specs)
        require_room(self._specs)
        held = filter(current().holds, mesh.process_ids)
        self._contexts = {rank: context_of(call, mesh, strategy, rank) for rank in held}
        self._fetches = fetches(call, mesh.shape, strategy.shards)
        self._kernels: dict[int, Kernel] = {}
        self._blanks = {rank: self._blanks_at(context) for rank, context in self._contexts.items()}

    def run(self, inputs: Sequence[Blocks | None]) -> list[tuple[TensorSpec, Blocks]]:
        """The inputs already lie as the strategy needs them. Of one whose shape alone counts, pass None."""
        contexts, backend = self._contexts, self._backend
        for fetch in self._fetches:
            fetched, contexts = fetch_halo(fetch, self._mesh, inputs[fetch.input] or {}, contexts)
            inputs = [fetched if index == fetch.input else x for index, x in enumerate(inputs)]
        arguments: dict[int, Arguments] = {
            rank: [blanks.get(index) if x is None else x[rank] for index, x in enumerate(inputs)]
            for rank, blanks in self._blanks.items()
        }
        with backend.computing():
            if self._spread:
                results = self._run_stages(arguments, contexts)
            else:
                results = {rank: self._kernel(rank, own)(arguments[rank]) for rank, own in contexts.items()}
        tensors: list[tuple[TensorSpec, Blocks]] = [(spec, {}) for spec in self._specs]
        for rank, outputs in results.items():
            check_outputs(self.call, outputs, contexts[rank].outputs, f" on rank {rank}", backend.dtype_of)
            for (_, blocks), block in zip(tensors, outputs, strict=True):
                blocks[rank] = block
        return tensors if self._sized else [(_measured(spec, blocks), blocks) for spec, blocks in tensors]

    def _blanks_at(self, context: BlockContext) -> dict[int, Block]:
        """Stand-ins that take no memory, for the inputs whose values are never read."""
        return {
            index: self._backend.adopt(np.broadcast_to(np.zeros((), spec.dtype), context.inputs[index].shape))
            for index in self.call.signature.shape_only
            if (spec := self.call.inputs[index])
        }

    def _kernel(self, rank: int, context: BlockContext) -> Kernel:
        if rank not in self._kernels:
            call, backend = self.call, self._backend
            cut = isinstance(call, MicrobatchCall) and call.kernel_on(backend, context)
            self._kernels[rank] = cut or backend.kernel(call, context)
        return self._kernels[rank]

    def _run_stages(
        self, arguments: Mapping[int, Arguments], contexts: Mapping[int, BlockContext]
    ) -> dict[int, list[Block]]:
        """Advance every rank's distributed kernel in step, serving each collective that the rule declares."""
        call, backend, groups = self.call, self._backend, self._mesh.groups(self._spread)
        if call.op.distributed is None:
            raise BlockMismatch(f"{call}: its rule spreads a factor, but it has no distributed kernel")
        stages = {
            rank: call.stages_on(backend, arguments[rank], context)
            if isinstance(call, MicrobatchCall)
            else backend.stages(call, arguments[rank], context)
            for rank, context in contexts.items()
        }
        replies: Mapping[int, object] = dict.fromkeys(stages)
        results, parts = {}, tuple(self._mesh.shape[axis] for axis in self._spread)
        yields = [
            each for each in call.signature.collectives for _ in (each.rounds(parts) if each.rounds else [1])
        ]
        for declared in (*yields, None):
            requests = {}
            for rank, stage in stages.items():
                try:
                    requests[rank] = stage.send(replies[rank])
                except StopIteration as finished:
                    results[rank] = finished.value
            kind = None if declared is None else "exchange" if declared.arriving else declared.kind
            if any(_KINDS.get(type(requests.get(rank))) != kind for rank in stages):
                raise BlockMismatch(
                    f"{call}: its distributed kernel does not make the collectives that it declares"
                )
            if declared:
                _require_matching(call, groups, requests)
                with agreed(backend.name):
                    replies = _serve("all_to_all" if declared.arriving else declared.kind, groups, requests)
        return results


def run_sharded(
    call: Call, mesh: ProcessMesh, strategy: Strategy, inputs: Sequence[Blocks | None]
) -> list[tuple[TensorSpec, Blocks]]:
    """Run the op on the active backend, from numpy's blocks to numpy's."""
    adopt, unread = active().adopt, call.signature.shape_only
    adopted = [
        None if blocks is None or index in unread else {rank: adopt(x) for rank, x in blocks.items()}
        for index, blocks in enumerate(inputs)
    ]
    return [(spec, as_arrays(blocks)) for spec, blocks in ShardedCall(call, mesh, strategy).run(adopted)]


def context_of(call: Call, mesh: ProcessMesh, strategy: Strategy, rank: int) -> BlockContext:
    coords, grid = mesh.coords(rank), mesh.shape

    def region(spec: TensorSpec | None, layout: Layout | None) -> Region:
        return _region(spec.shape, layout.axes, grid, coords) if spec and layout else _ABSENT

    place = 0
    for axis in strategy.spread:
        place = place * grid[axis] + coords[axis]
    reduced = {axis for layout in strategy.outputs for axis in layout.partial if axis not in strategy.passing}
    return BlockContext(
        tuple(map(region, call.inputs, strategy.inputs)),
        tuple(map(region, call.outputs, strategy.outputs)),
        mesh.count(reduced),
        tuple(grid[axis] for axis in strategy.spread),
        place,
    )


_ABSENT = Region.entire(())


@lru_cache(maxsize=4096)
def _region(shape: Shape, axes: tuple[Axes, ...], grid: Sizes, coords: Sizes) -> Region:
    block = block_at(shape, axes, grid, coords)
    lengths = tuple(-1 if part.stop is None else part.stop - part.start for part in block)
    return Region(Region.entire(shape).whole, tuple(part.start for part in block), lengths)


_KINDS: dict[type, str] = {AllReduce: "all_reduce", AllGather: "all_gather", Exchange: "exchange"}


def _require_matching(call: Call, groups: Groups, requests: dict[int, Request]) -> None:
    """Of the peers that this process holds, each must send what the others expect."""
    for group in groups:
        held = [(place, rank) for place, rank in enumerate(group) if rank in requests]
        exchanges = any(isinstance(requests[rank], Exchange) for _, rank in held)
        for (i, sender), (j, receiver) in permutations(held, 2) if exchanges else pairwise(held):
            sent, expected = _sent(requests[sender], j), _expected(requests[receiver], i)
            if sent != expected:
                raise BlockMismatch(
                    f"{call}: in its distributed kernel, rank {sender} sends {sent} "
                    f"where rank {receiver} expects {expected}"
                )


class _Buffer(NamedTuple):
    dtype: DType
    shape: Sizes
    reduction: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + (f" for a {self.reduction}" if self.reduction else "")


def _sent(request: Request, peer: int) -> _Buffer:
    if isinstance(request, Exchange):
        return _Buffer(request.pieces[peer].dtype, (prod(request.pieces[peer].shape),))
    array = request.array
    return _Buffer(array.dtype, array.shape, request.kind if isinstance(request, AllReduce) else None)


def _expected(request: Request, peer: int) -> _Buffer:
    if isinstance(request, Exchange):
        return _Buffer(request.pieces[peer].dtype, (request.counts[peer],))
    return _sent(request, peer)


def _serve(kind: str, groups: Groups, requests: dict[int, Request]) -> Mapping[int, Block | list[Block]]:
    if kind not in ("all_gather", "all_reduce"):
        return _exchange(kind, groups, {rank: r for rank, r in requests.items() if isinstance(r, Exchange)})
    blocks: Blocks = {rank: request[0] for rank, request in requests.items()}
    if kind == "all_gather":
        return all_gather(groups, blocks)()
    reduction = next((r.kind for r in requests.values() if isinstance(r, AllReduce)), "sum")
    return all_reduce(groups, reduction, blocks)()


def _exchange(kind: str, groups: Groups, requests: dict[int, Exchange]) -> dict[int, list[Block]]:
    place, empty = places(groups), active().empty
    replies = {
        rank: [pieces[i] if i == place[rank] else empty((n,), pieces[i].dtype) for i, n in enumerate(counts)]
        for rank, (pieces, counts) in requests.items()
    }
    trade(groups, replies, lambda rank, j: requests[rank].pieces[j], lambda rank, i: replies[rank][i], kind)()
    return replies


def _measured(spec: TensorSpec, blocks: Blocks) -> TensorSpec:
    """`spec`, with the lengths that the data gave to its unknown dims."""
    if None not in spec.shape:
        return spec
    shapes: dict[int, tuple[int, ...]] = {}
    for found in current().gather({rank: tuple(block.shape) for rank, block in blocks.items()}):
        shapes |= found
    return spec.with_shape(
        tuple(
            sum(shapes[rank][dim] for rank in spec.process_mesh.groups(axes)[0]) if size is None else size
            for dim, (size, axes) in enumerate(zip(spec.shape, spec.layout.axes, strict=True))
        )
    )
