"""What each mesh dim does in a plan, in the field's words. It follows from the layouts, never from a name."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias, get_args

from spmd.cost.sources import Kind
from spmd.ir.instructions import Compute, Executable, Instruction, Start
from spmd.ir.nodes import Apply, Output
from spmd.ir.values import Var
from spmd.mesh.blocks import volume
from spmd.mesh.spec import TensorSpec
from spmd.rules.signature import Dims, factors_of

MeshRole: TypeAlias = Literal[
    "pipeline", "data", "fully sharded", "sharded optimizer", "tensor", "sequence", "spatial", "expert"
]
ROLES: tuple[MeshRole, ...] = get_args(MeshRole)

MIN_SHARE = 0.1
"""A role counts if it holds for this share of the work, or of the tensors, that could have it."""
_PARAMETERS: tuple[Kind, ...] = ("weights", "buffers", "optimizer")
"""What an op that reads data takes as its weights, which may be cast from the optimizer's masters."""


def mesh_roles(executable: Executable, kinds: Mapping[Var, Kind]) -> dict[str, list[MeshRole]]:
    """A mesh dim has none if it has one rank, or if it cuts no op."""
    settings, reader = executable.settings, _Reader(executable, kinds)
    assert settings.mesh
    roles: dict[str, list[MeshRole]] = {}
    for axis, (name, size) in enumerate(zip(settings.mesh.dim_names, settings.mesh.shape, strict=True)):
        found = set() if size == 1 else {"pipeline"} if axis == settings.along else set(reader.roles(axis))
        roles[name] = [role for role in ROLES if role in found]
    return roles


class _Reader:
    """Reads each distinct instruction of the forward pass once."""

    def __init__(self, executable: Executable, kinds: Mapping[Var, Kind]) -> None:
        self._kinds = kinds
        self._sources = [(kinds[param.var], param.var.spec) for param in executable.params]
        counts: dict[Instruction, int] = executable.graph.counts()
        forward = {s: n for s, n in counts.items() if isinstance(s, Compute | Start) and _is_forward(s)}
        self._starts = {step: count for step, count in forward.items() if isinstance(step, Start)}
        ops = {
            step: count * (step.node.call.signature.flops or _elements([var.spec for var in step.results]))
            for step, count in forward.items()
            if isinstance(step, Compute) and isinstance(step.node, Apply) and self._dims(step, "activations")
        }
        products = {step: work for step, work in ops.items() if step.node.call.signature.flops}
        layers = {step: work for step, work in products.items() if self._dims(step, *_PARAMETERS)}
        self._evidence = layers, products, ops
        """Ops with their work. The first of these sets that a mesh dim cuts says what it does."""
        self._used = [
            arg.spec
            for step in ops
            for arg in step.args * forward[step]
            if isinstance(arg, Var) and kinds.get(arg) in _PARAMETERS
        ]
        """The weights as ops read them."""

    def roles(self, axis: int) -> Iterator[MeshRole]:
        cuts = next(filter(None, (self._cuts(ops, axis) for ops in self._evidence)), set[MeshRole]())
        yield from cuts
        if "tensor" in cuts and self._scatters_sequence(axis):
            yield "sequence"
        if self._stored_cut("weights", axis) > MIN_SHARE and self._gathers_weights(axis):
            yield "fully sharded"
        elif self._stored_cut("optimizer", axis) > MIN_SHARE + _cut_share(self._used, axis):
            yield "sharded optimizer"

    def _cuts(self, ops: Mapping[Compute, int], axis: int) -> set[MeshRole]:
        work = Counter[MeshRole]()
        for step, amount in ops.items():
            for factor, axes in step.strategy.shards.items():
                if axis in axes:
                    work[self._role_of(step, factor, axis)] += amount
        return {role for role, amount in work.items() if amount >= MIN_SHARE * sum(ops.values())}

    def _role_of(self, step: Compute, factor: str, axis: int) -> MeshRole:
        """That of a mesh dim which cuts this factor of an op."""
        signature = step.node.call.signature
        data, weights = self._dims(step, "activations"), self._dims(step, *_PARAMETERS)
        holders = [dims for dims in data if factor in factors_of(dims)]
        kept = bool(signature.flops) and factor in factors_of(signature.outputs[0])
        if any(factor in factors_of(dims) for dims in weights) or not holders:
            return "expert" if holders and kept else "tensor"
        if factor in signature.haloed:
            return "spatial"
        dims = holders[0]
        if factor in dims[-1] and len(dims) > 1 and not (weights and signature.flops):
            return "tensor"
        if kept and len(holders) == len(data) > 1 and not weights and factor not in dims[0]:
            return "tensor"  # the heads of attention
        return "data" if self._cuts_batch(axis, factor in dims[0] or len(dims) == 2) else "sequence"

    def _cuts_batch(self, axis: int, presumably: bool) -> bool:
        """The data as it is given knows better than an op, for which it may be transposed or flattened."""
        cut = [
            axis in spec.layout.axes[0]
            for kind, spec in self._sources
            if kind == "activations" and axis in spec.layout.sharded
        ]
        return any(cut) and (presumably or all(cut)) if cut else presumably

    def _dims(self, step: Compute, *kinds: Kind) -> list[Dims]:
        """Of the op's tensors of these kinds."""
        pairs = zip(step.args, step.node.call.signature.inputs, strict=False)
        return [
            dims for arg, dims in pairs if dims and isinstance(arg, Var) and self._kinds.get(arg) in kinds
        ]

    def _stored_cut(self, kind: Kind, axis: int) -> float:
        return _cut_share([spec for own, spec in self._sources if own == kind], axis)

    def _gathers_weights(self, axis: int) -> bool:
        gathered = sum(
            count * volume(start.source.spec.shape)
            for start, count in self._starts.items()
            if self._kinds[start.target] == "buffers"
            and axis in start.source.spec.layout.sharded
            and axis not in start.target.spec.layout.sharded
        )
        return gathered > MIN_SHARE * _elements([spec for kind, spec in self._sources if kind == "weights"])

    def _scatters_sequence(self, axis: int) -> bool:
        """Whether the partial sums of activations end up cut between their first dim and their last."""
        reduced = Counter[bool]()
        for start, count in self._starts.items():
            source, target = start.source.spec, start.target.spec
            if axis in source.layout.partial and axis not in target.layout.partial:
                scattered = any(axis in axes for axes in target.layout.axes[1:-1])
                reduced[scattered] += count * volume(source.shape)
        return reduced[True] > MIN_SHARE * reduced.total()


def _is_forward(step: Compute | Start) -> bool:
    return step.node.scope.phase == "forward" and not isinstance(step.node, Output)


def _cut_share(specs: Sequence[TensorSpec], axis: int) -> float:
    return _elements([spec for spec in specs if axis in spec.layout.sharded]) / max(_elements(specs), 1)


def _elements(specs: Sequence[TensorSpec]) -> int:
    return sum([volume(spec.shape) for spec in specs])
