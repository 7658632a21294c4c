"""A tensor whose blocks lie on the ranks of a mesh."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from spmd.mesh.drawable import Drawable
from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError
from spmd.mesh.layout import DimsMapping, PartialDims, Placement
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.reductions import combine
from spmd.mesh.resharding import plan_reshard
from spmd.mesh.spec import TensorSpec, checked_mesh, replicated
from spmd.rules.calls import Call
from spmd.rules.declaration import Attrs, Op
from spmd.rules.inference import infer_spmd
from spmd.rules.strategies import Strategy, communicates
from spmd.rules.torch_arrays import host_array
from spmd.tensor.dispatch import Operand
from spmd.tensor.memory import require_room
from spmd.tensor.numpy.protocol import refuse
from spmd.tensor.seeds import seeded
from spmd.tensor.tensor import Tensor
from spmd.transport.base import Blocks
from spmd.transport.transport import current

from . import fingerprints
from .backends import active, as_arrays
from .execution import ShardedCall
from .moving import held_ranks, run_step, view

Ours = TypeVar("Ours", bound=Operand)
Value = TypeVar("Value", bound=Operand | ArrayLike)


class DistTensor(Tensor, Drawable):
    """A `spec`, and the `blocks` of the mesh ranks that this process holds.

    Make one with `shard_tensor` or `from_blocks`. Under a launcher every process makes the same calls.
    """

    __slots__ = ("__weakref__", "_fingerprint", "blocks", "spec")
    _level = 0

    def __init__(self, spec: TensorSpec, blocks: Blocks, _fingerprint: int | None = None) -> None:
        self.spec, self.blocks = spec, blocks
        self._fingerprint = _fingerprint
        """Tells this tensor from others of its spec. It is None if a single process made it."""
        if _fingerprint is None and (transport := current()).size > 1:
            self._fingerprint = transport.new_fingerprint()

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        for name, value in {"_fingerprint": 0, **state[1]}.items():  # version 0.1 saved none
            setattr(self, name, value)

    @classmethod
    def from_blocks(cls, spec: TensorSpec, block: Callable[[int], ArrayLike]) -> "DistTensor":
        """Build a tensor without ever holding all of it: `block(rank)` is called for the ranks held here.

        Each block is copied, so `block` may return a view, or fill one buffer again and again.
        """
        if not isinstance(spec, TensorSpec) or not callable(block):
            raise SpmdError("from_blocks takes a TensorSpec and a function from a rank to its block")
        current().note("make", spec.with_shape(spec.sizes), spec.process_mesh)
        require_room([spec])
        blocks, backend = {}, active()
        for rank in held_ranks(spec):
            shape = spec.block_shape(rank)
            blocks[rank] = own = backend.copy(block(rank))
            if own.shape != shape or backend.dtype_of(own) != spec.dtype:
                raise SpmdError(
                    f"rank {rank}'s block of {spec} must be {spec.dtype}{list(shape)}, "
                    f"not {backend.dtype_of(own)}{list(own.shape)}; spec.block(rank) gives its slices"
                )
        return cls(spec, blocks)

    @property
    def process_mesh(self) -> ProcessMesh:
        return self.spec.process_mesh

    @property
    def dims_mapping(self) -> list[int | list[int]]:
        return self.spec.dims_mapping

    @property
    def placements(self) -> list[Placement]:
        return self.spec.placements

    @property
    def partial(self) -> dict[int, str]:
        return self.spec.partial

    def numpy(self) -> Array:
        """The whole array, with partial values reduced, on every process."""
        spec, layout = self.spec, self.spec.layout
        require_room([replicated(spec.shape, spec.dtype)])
        first_copy = spec.process_mesh.groups(layout.sharded + layout.partial)[0]
        blocks, addends = collect(self, first_copy), spec.process_mesh.count(layout.partial)
        whole = np.empty(spec.sizes, spec.dtype)
        for start in range(0, len(first_copy), addends):
            group = first_copy[start : start + addends]
            combine(layout.kind, [blocks[rank] for rank in group], view(whole, spec.block(group[0])))
        return whole

    def _read(self, reader: str) -> float:
        if self.size != 1:
            refuse(f"{reader} needs one element, not {self.spec}; reduce it, or gather it with .numpy()")
        number: float = self.numpy().item()
        return number

    def _apply(self, op: Op, operands: list[Any], attrs: Attrs, policy: str) -> Any:
        info = infer_spmd(op, *operands, policy=policy, **seeded(op, attrs))
        return info.call.pack(_runner.get()(info.call, info.mesh, info.strategy, op.complete(operands)))

    def _reshard(self, target: TensorSpec) -> "DistTensor":
        src, (blocks, fingerprint) = self.spec, _held(self)
        if src == target:
            return DistTensor(target, blocks, fingerprint)
        require_room([target])
        plan = plan_reshard(src, target)
        sent = None if plan.bytes == 0 else fingerprint
        call = current().note("reshard", src, src.mesh, "to", target, target.mesh, tensor=sent)
        for step in plan.steps:
            blocks = run_step(step, blocks)
        return DistTensor(target, blocks, fingerprints.of_result(call, fingerprint))

    def __repr__(self) -> str:
        return f"DistTensor({self.spec} on {self.spec.mesh})"


@overload
def shard_tensor(
    array: Ours,
    mesh: ProcessMesh,
    placements: Sequence[Placement] | None = None,
    *,
    dims_mapping: DimsMapping | None = None,
    partial: PartialDims | None = None,
) -> Ours: ...
@overload
def shard_tensor(
    array: ArrayLike,
    mesh: ProcessMesh,
    placements: Sequence[Placement] | None = None,
    *,
    dims_mapping: DimsMapping | None = None,
    partial: PartialDims | None = None,
) -> DistTensor: ...
def shard_tensor(
    array: Operand | ArrayLike,
    mesh: ProcessMesh,
    placements: Sequence[Placement] | None = None,
    *,
    dims_mapping: DimsMapping | None = None,
    partial: PartialDims | None = None,
) -> Operand:
    """Cut up an array that every process has. Each rank gets a copy of its block, and nothing moves.

    Of a partial sum, the first rank gets the values and the others zeros.
    """
    if isinstance(array, Operand):
        return reshard(array, mesh, placements, dims_mapping=dims_mapping, partial=partial)
    whole = host_array(array)
    return distribute(whole, _target(whole, mesh, placements, dims_mapping, partial))


def reshard(
    tensor: Value,
    mesh: ProcessMesh,
    placements: Sequence[Placement] | None = None,
    *,
    dims_mapping: DimsMapping | None = None,
    partial: PartialDims | None = None,
) -> Value:
    """The same values in another layout, on the same mesh or another.

    In a program this pins the layout. A plain array is returned as it is.
    """
    if isinstance(tensor, Operand):
        return cast(Value, tensor._reshard(_target(tensor, mesh, placements, dims_mapping, partial)))
    _target(host_array(tensor), mesh, placements, dims_mapping, partial)
    return tensor


def distribute(array: Array, spec: TensorSpec) -> DistTensor:
    """`shard_tensor`, given a spec."""
    plain = spec.with_layout(spec.layout.with_partial(()))
    tensor = DistTensor.from_blocks(plain, lambda rank: view(array, plain.block(rank)))
    if current().size > 1:
        tensor._fingerprint = fingerprints.of_array(array)
    return tensor._reshard(spec)


def laid_out(value: DistTensor | Array, spec: TensorSpec) -> DistTensor:
    """A DistTensor or a replicated array in the layout `spec`, which all processes must agree on."""
    tensor = _in_layout(value, spec)
    current().note("take", spec, spec.mesh, tensor=fingerprint_of(tensor))
    return tensor


def run_strategy(
    call: Call, mesh: ProcessMesh, strategy: Strategy, operands: Sequence[DistTensor | Array | None]
) -> list[DistTensor]:
    """Bring DistTensors and arrays to the layouts of `strategy`, and run the op."""
    transport = current()
    if transport.size > 1:
        numbers = [x for x in operands if x is not None and not isinstance(x, DistTensor) and not np.ndim(x)]
        if numbers:
            transport.note(call.op.name, "with", *numbers)
    specs = [
        spec.with_layout(layout, mesh) if spec and layout else None
        for spec, layout in zip(call.inputs, strategy.inputs, strict=True)
    ]
    inputs = [
        None if spec is None or x is None or index in call.signature.shape_only else _in_layout(x, spec)
        for index, (x, spec) in enumerate(zip(operands, specs, strict=True))
    ]
    noted = source = None
    if transport.size > 1:
        source = fingerprints.combined(*(fingerprint_of(x) for x in inputs if x is not None))
        talks = communicates(call, mesh.shape, strategy) or any(None in spec.shape for spec in call.outputs)
        noted = transport.note(call.op.name, *specs, call.attrs, mesh, tensor=source if talks else None)
    outputs = ShardedCall(call, mesh, strategy).run([None if x is None else x.blocks for x in inputs])
    return [
        DistTensor(spec, blocks, fingerprints.of_result(noted, source, index))
        for index, (spec, blocks) in enumerate(outputs)
    ]


Runner = Callable[[Call, ProcessMesh, Strategy, Sequence[Any]], list[DistTensor]]
_runner: ContextVar[Runner] = ContextVar("runner", default=run_strategy)


@contextmanager
def running_ops_with(runner: Runner) -> Iterator[None]:
    """Inside the block, ops on DistTensors call `runner` in place of `run_strategy`. Checks watch them so."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def collect(tensor: DistTensor, ranks: Sequence[int]) -> Blocks:
    """These ranks' blocks as arrays, on every process. This is for inspection, and is not counted."""
    transport, spec = current(), tensor.spec
    held, fingerprint = _share(tensor, ranks)
    held = as_arrays(held)
    transport.note("read", spec, spec.mesh, tensor=fingerprint)
    fetched = {
        rank: np.empty(spec.block_shape(rank), spec.dtype) for rank in ranks if not transport.holds(rank)
    }
    others = [process for process in range(transport.size) if process != transport.index]
    transport.swap(
        [(process, block) for block in held.values() for process in others],
        [(transport.process_of(rank), block) for rank, block in fetched.items()],
    )
    return fetched | held


def fingerprint_of(tensor: DistTensor) -> int | None:
    return _share(tensor).fingerprint


class _Held(NamedTuple):
    blocks: Blocks
    fingerprint: int | None
    """None in a single process."""


def _held(tensor: DistTensor) -> _Held:
    """This process's share of a tensor, in blocks of the active backend."""
    (blocks, fingerprint), adopt = _share(tensor), active().adopt
    return _Held({rank: adopt(block) for rank, block in blocks.items()}, fingerprint)


def _share(tensor: DistTensor, ranks: Sequence[int] | None = None) -> _Held:
    """This process's share of a tensor, or of some of its ranks. The tensor may come from another job."""
    transport, blocks = current(), tensor.blocks
    if transport.size == 1 and ranks is None and len(blocks) == tensor.process_mesh.size:
        return _Held(blocks, None)
    mine = held_ranks(tensor.spec) if ranks is None else list(filter(transport.holds, ranks))
    if missing := [rank for rank in mine if rank not in blocks]:
        raise SpmdError(
            f"{tensor!r} lacks the block of rank {missing[0]}: a DistTensor has only the blocks of the "
            "process that made it, also when it is pickled or inherited by a fork; "
            "call .numpy() on every process, and save or pass on that array"
        )
    share = {rank: blocks[rank] for rank in mine}
    if transport.size == 1:
        return _Held(share, None)
    if tensor._fingerprint is None:
        return _Held(
            share,
            fingerprints.combined(*(fingerprints.of_array(host_array(blocks[r])) for r in sorted(blocks))),
        )
    return _Held(share, tensor._fingerprint)


def _in_layout(value: DistTensor | Array, spec: TensorSpec) -> DistTensor:
    return value._reshard(spec) if isinstance(value, DistTensor) else distribute(value, spec)


def _target(
    value: Operand | Array,
    mesh: ProcessMesh,
    placements: Sequence[Placement] | None,
    dims_mapping: DimsMapping | None,
    partial: PartialDims | None,
) -> TensorSpec:
    return TensorSpec(
        value.shape,
        checked_mesh(mesh),
        placements=placements,
        dims_mapping=dims_mapping,
        partial=partial,
        dtype=value.dtype,
    )
