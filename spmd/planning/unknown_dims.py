"""Runs an op that was planned with unknown dims, at the sizes that it has in this run."""

from collections.abc import Sequence

from spmd.ir.instructions import Compute
from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.calls import Call
from spmd.rules.patterns import fits
from spmd.rules.strategies import build
from spmd.runtime.dist_tensor import DistTensor, laid_out, run_strategy
from spmd.tensor.dispatch import apply

from .prepared import on_mesh


def has_unknown_dims(call: Call) -> bool:
    return any(spec and None in spec.shape for spec in call.inputs + call.outputs)


def run_at_size(
    instruction: Compute, call: Call, mesh: ProcessMesh, operands: Sequence[DistTensor | Array | None]
) -> list[DistTensor]:
    """At some sizes the signature is another, or blocks no longer line up. The op then finds its own way."""
    planned, strategy = instruction.node.call, instruction.strategy
    same = all(
        getattr(planned.signature, part) == getattr(call.signature, part)
        for part in ("inputs", "outputs", "whole", "spread", "linear")
    )
    if same and build(call, mesh.shape, strategy.shards, strategy.passing):
        results = run_strategy(call, mesh, strategy, operands)
    else:
        outputs = apply(call.op, operands, call.attrs)
        results = list(outputs) if isinstance(outputs, tuple) else [outputs]
    specs = [on_mesh(mesh, var.spec) for var in instruction.results]
    for result, spec in zip(results, specs, strict=True):
        if not fits(result.shape, spec.shape):
            raise SpmdError(
                f"{call} gives shape {list(result.shape)} where {spec} was planned; plan at this size"
            )
    return [laid_out(out, spec.with_shape(out.shape)) for out, spec in zip(results, specs, strict=True)]


def refuse_stretching(planned: Call, actual: Call) -> None:
    """A gradient sums over the dims that were broadcast, so the plan has to know which they are."""
    lengths: dict[str, set[int | None]] = {}
    for dims, spec in zip(planned.signature.inputs, actual.inputs, strict=True):
        for dim, size in zip(dims or (), spec.shape if spec else (), strict=True):
            if len(dim) == 1 and dim[0] not in planned.signature.whole | planned.signature.haloed:
                lengths.setdefault(dim[0], set()).add(size)
    if any(len(sizes) > 1 for sizes in lengths.values()):
        raise SpmdError(
            f"{actual} broadcasts a dim that was planned as unknown; give that dim the size 1 in the plan"
        )
