"""Runs an op on one micro-batch.

The batch dim is `segments` equal stretches, and each micro-batch has an equal piece of each. Every rank's
block is whole segments, so it holds its own share of every micro-batch, and nothing has to move.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array, Block
from spmd.mesh.spec import TensorSpec
from spmd.rules.block_context import BlockContext, Region, Stages
from spmd.rules.calls import Call
from spmd.rules.declaration import wants_context
from spmd.rules.signature import Dims
from spmd.rules.stages import together

from .backends import NUMPY, Arguments, Backend, Kernel


class Microbatch(NamedTuple):
    number: int
    of: int
    segments: int


def cut_spec(spec: TensorSpec, dim: int | None, count: int) -> TensorSpec:
    if dim is None:
        return spec
    return spec.with_shape(tuple(size // count if at == dim else size for at, size in enumerate(spec.sizes)))


def dim_of(factor: str, dims: Dims | None) -> int | None:
    return next((index for index, dim in enumerate(dims or ()) if factor in dim), None)


@lru_cache(maxsize=4096)
def cut_call(whole: Call, factor: str, count: int) -> Call:
    """The call on one micro-batch, for choosing and pricing its strategy."""
    signature = whole.signature
    if factor in signature.follows:  # a piece of it no longer goes with a block of its leader
        signature = replace(signature, whole=signature.whole | {*signature.spread}, spread=(), follows={})
    inputs = zip(whole.inputs, signature.inputs, strict=True)
    outputs = zip(whole.outputs, signature.outputs, strict=True)
    return replace(
        whole,
        signature=replace(signature, flops=signature.flops // count),
        inputs=tuple(spec and cut_spec(spec, dim_of(factor, dims), count) for spec, dims in inputs),
        outputs=tuple(cut_spec(spec, dim_of(factor, dims), count) for spec, dims in outputs),
        sizes=whole.sizes | {factor: (whole.sizes[factor] or 0) // count},
    )


class _Segment(NamedTuple):
    """A rank's rows of one segment."""

    keys: dict[int, tuple[slice, ...]]
    """Where they lie in each input that has the batch dim."""
    context: BlockContext

    def of(self, blocks: Arguments) -> Arguments:
        keys = self.keys
        return [x[keys[index]] if x is not None and index in keys else x for index, x in enumerate(blocks)]


@dataclass(frozen=True, eq=False, repr=False)
class MicrobatchCall(Call):
    """Runs on one micro-batch. A kernel that asks where it runs is told its place in the whole batch."""

    whole: Call
    factor: str
    microbatch: Microbatch

    @classmethod
    def of(cls, whole: Call, factor: str, microbatch: Microbatch) -> "MicrobatchCall":
        cut = cut_call(whole, factor, microbatch.of)
        own = {field.name: getattr(cut, field.name) for field in fields(Call)}
        return cls(**own, whole=whole, factor=factor, microbatch=microbatch)

    def run(self, arrays: Sequence[Array | None], context: BlockContext | None = None) -> list[Array]:
        return self.kernel_on(NUMPY, context or self.entire(arrays))(arrays)

    def kernel_on(self, backend: Backend, context: BlockContext) -> Kernel:
        if not wants_context(self.op.kernel):
            return backend.kernel(self.whole, context)
        kernels = [(own, backend.kernel(self.whole, own.context)) for own in self._segments(context)]
        return lambda blocks: self._joined(backend, [kernel(own.of(blocks)) for own, kernel in kernels])

    def stages_on(self, backend: Backend, blocks: Arguments, context: BlockContext) -> Stages[list[Block]]:
        kernels = [backend.stages(self.whole, own.of(blocks), own.context) for own in self._segments(context)]
        return self._joined(backend, (yield from together(kernels, backend.concat)))

    def _segments(self, context: BlockContext) -> Iterator[_Segment]:
        """Only within one do rows follow each other in the batch."""
        signature, (number, count, segments) = self.signature, self.microbatch
        regions = [*context.inputs, *context.outputs]
        dims = [dim_of(self.factor, own) for own in signature.inputs + signature.outputs]
        cut = [(region, dim) for region, dim in zip(regions, dims, strict=True) if dim is not None]
        touched = sorted(
            {int(at) for r, dim in cut for at in np.unique(r.indices(dim) * segments // r.whole[dim])}
        )
        addends = context.addends * (count * max(len(touched), 1) if self.factor in signature.reduced else 1)
        for segment in touched or [0]:
            own, keys = list(regions), {}
            for index, (region, dim) in enumerate(zip(regions, dims, strict=True)):
                if dim is None:
                    continue
                length, first = region.whole[dim] // segments, region.start[dim]
                start, stop = np.clip(
                    [first, first + region.shape[dim]], segment * length, (segment + 1) * length
                ).tolist()
                own[index] = _moved(
                    region, dim, count, start + (segment * (count - 1) + number) * length, stop - start
                )
                keys[index] = (slice(None),) * dim + (slice(start - first, stop - first),)
            inputs, outputs = tuple(own[: len(context.inputs)]), tuple(own[len(context.inputs) :])
            yield _Segment(keys, context._replace(inputs=inputs, outputs=outputs, addends=addends))

    def _joined(self, backend: Backend, results: Sequence[Sequence[Block]]) -> list[Block]:
        signature, joined = self.signature, []
        for index, parts in enumerate(zip(*results, strict=True)):
            dim = dim_of(self.factor, signature.outputs[index])
            if len(parts) == 1 or (dim is None and index in signature.constant):
                joined.append(parts[0])
            elif dim is None:
                joined.append(backend.combine(signature.reduction(index), parts))
            else:
                joined.append(backend.concat(parts, dim))
        return joined


def _moved(region: Region, dim: int, count: int, start: int, length: int) -> Region:
    """A stretch of a block, within a tensor that is `count` times as long on this dim."""
    values = (region.whole[dim] * count, start, length)
    return Region(
        *((*sizes[:dim], value, *sizes[dim + 1 :]) for sizes, value in zip(region, values, strict=True))
    )
