"""Compares the results of a sharded run with those of a single process."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from spmd.mesh.dtypes import Array, as_array, is_inexact
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec, replicated
from spmd.rules.calls import Call
from spmd.rules.strategies import Strategy
from spmd.runtime.backends import NUMPY, active, as_arrays
from spmd.runtime.dist_tensor import DistTensor, collect
from spmd.runtime.moving import view
from spmd.tensor.kernels import run_whole
from spmd.tensor.scopes import Scope

from .comparison import Difference, compare
from .imbalance import imbalance
from .kernel_probes import fused_probes, kernel_probes, terms_of
from .tolerance import Arrays, Probes, Run, Tolerance, added, sizes

Other = TypeVar("Other")
Value: TypeAlias = DistTensor | Array | None
Laid: TypeAlias = tuple[TensorSpec, Mapping[int, Array]]
"""A tensor's spec, and the blocks of all ranks."""


class Watcher:
    """Holds each step of a program against its own inputs, so that earlier rounding plays no part."""

    def __init__(self) -> None:
        self.first: dict[str, Difference] = {}
        self.imbalance = 0
        """The bytes that the routing of the steps so far adds to the predicted ones."""

    def op(
        self,
        scope: Scope,
        call: Call,
        strategy: Strategy,
        operands: Sequence[Value],
        outputs: Sequence[DistTensor],
    ) -> None:
        if strategy.spread and any(declared.arriving for declared in call.signature.collectives):
            self.imbalance += imbalance(call, outputs[0].process_mesh, strategy, list(map(whole, operands)))
        if not self.first:
            self._note(f"{call.op.name} at {scope}", compare_op(call, strategy, operands, outputs))

    def reshard(self, scope: Scope, kind: str, source: DistTensor, result: DistTensor) -> None:
        if not self.first:
            self._note(f"{kind} at {scope}", [compare_reshard(source, result)])

    def _note(self, step: str, differences: Sequence[Difference]) -> None:
        for index, difference in enumerate(differences):
            if difference.fault and not self.first:
                self.first = {f"{step} is the first to diverge: its output {index}": difference}


def compare_op(
    call: Call,
    strategy: Strategy,
    operands: Sequence[Value],
    outputs: Sequence[DistTensor],
    expected: Sequence[Array] | None = None,
) -> list[Difference]:
    """Each output of an op that has run, against the single-process kernel on the same operands."""
    arrays = [whole(x) for x in operands]
    partials = [_laid(x) if isinstance(x, DistTensor) and x.partial else None for x in operands]
    tolerance = Tolerance(call_probes(call, arrays, partials, regroups(strategy)))
    return compare_all(outputs, run_whole(call, arrays) if expected is None else expected, tolerance)


def regroups(strategy: Strategy) -> bool:
    """Whether ranks combine their values, so that the arithmetic is not the single process's."""
    return bool(strategy.spread) or any(layout.partial for layout in strategy.outputs)


def compare_reshard(source: DistTensor, result: DistTensor) -> Difference:
    array, partials = source.numpy(), [_laid(source) if source.partial else None]
    probes = op_probes(lambda arrays: [np.asarray(arrays[0])], [array], partials, 1, True)
    return compare_all([result], [array], Tolerance(probes))[0]


def compare_all(found: Sequence[object], expected: Sequence[Array], tolerance: Tolerance) -> list[Difference]:
    """`compare`, for DistTensors or arrays."""
    return [
        compare(*_laid(got), want, tolerance.widening(index))
        for index, (got, want) in enumerate(zip(found, expected, strict=True))
    ]


def call_probes(call: Call, arrays: Arrays, partials: Sequence[Laid | None], regrouped: bool) -> Probes:
    """Another backend's arithmetic is never the single process's, which is numpy's."""
    backend = active()
    probes = op_probes(call.run, arrays, partials, terms_of(call), regrouped or backend is not NUMPY)
    return added(probes, fused_probes(call.run, arrays)) if backend.rounds_inside(call) else probes


def op_probes(
    run: Run, arrays: Arrays, partials: Sequence[Laid | None], terms: int, regrouped: bool
) -> Probes:
    """The probes of a kernel. Where inputs are partial sums, the errors go by their addends too."""
    sources = [kernel_probes(run, arrays, terms, regrouped=regrouped)]
    sums = [
        x
        if x and x[0].layout.partial and x[0].layout.kind in ("sum", "avg") and is_inexact(x[0].dtype)
        else None
        for x in partials
    ]
    if counts := [spec.process_mesh.count(spec.layout.partial) for spec, _ in filter(None, sums)]:
        addends = [_largest_addends(*x) if x else array for x, array in zip(sums, arrays, strict=True)]
        sources.append(kernel_probes(run, addends, terms, regrouped=True, addends=max(counts)))
    yield from added(*sources)


def _largest_addends(spec: TensorSpec, blocks: Mapping[int, Array]) -> Array:
    largest = np.zeros(spec.sizes, spec.dtype)
    for rank, block in blocks.items():
        kept = view(largest, spec.block(rank))
        kept[...] = np.where(sizes(block) > sizes(kept), block, kept)
    return largest


def _laid(value: object) -> Laid:
    if isinstance(value, DistTensor):
        return value.spec, collect(value, value.process_mesh.process_ids)
    array = as_array(value)
    return replicated(array.shape, array.dtype, ProcessMesh([0])), {0: array}


def whole(value: DistTensor | Other) -> Array | Other:
    return value.numpy() if isinstance(value, DistTensor) else value


def map_blocks(function: Callable[[Array], Array], value: Other) -> Other | DistTensor | Array:
    """A tensor with `function` applied to each of its blocks. Anything else stays as it is."""
    if isinstance(value, DistTensor):
        return DistTensor(value.spec, {rank: function(x) for rank, x in as_arrays(value.blocks).items()})
    return function(value) if isinstance(value, np.ndarray) else value


def longest_sum(values: Sequence[object]) -> int:
    """A program's sums are not known, but one may run over its largest tensor."""
    return max([1, *(value.size for value in values if isinstance(value, np.ndarray))])
