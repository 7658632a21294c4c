"""Runs an op's single-process kernel on each rank's blocks, as if they were whole tensors."""

from collections.abc import Sequence

from spmd.mesh.blocks import Sizes
from spmd.mesh.dtypes import Array
from spmd.mesh.layout import Layout
from spmd.mesh.spec import TensorSpec, make_spec
from spmd.rules.block_context import BlockContext, Region
from spmd.rules.calls import Call, bind, given_attrs
from spmd.rules.patterns import write_shape
from spmd.transport.base import Blocks

from .trials import Draw, Fault


class PlainRun:
    """One draw of data, under the layouts that someone claims."""

    def __init__(
        self, draw: Draw, inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec]
    ) -> None:
        call, blocks, mesh = draw.call, draw.cut(inputs), outputs[0].process_mesh
        unclaimed = [Layout.replicated(x.ndim) for x in call.outputs[len(outputs) :]]
        pairs = zip(draw.expected, [x.layout for x in outputs] + unclaimed, strict=True)
        self._draw, self._specs = draw, [make_spec(x.shape, x.dtype, mesh, layout) for x, layout in pairs]
        self._tolerance = draw.tolerance(inputs, blocks, any(x.partial for x in outputs))
        self._found: list[Blocks] = [{} for _ in outputs]
        stops = (self._run(rank, [x[rank] if x else None for x in blocks]) for rank in mesh.process_ids)
        self.stop = next(filter(None, stops), None)
        """Why there are no outputs to compare."""

    def _run(self, rank: int, arrays: Sequence[Array | None]) -> Fault | None:
        shapes = [spec.block_shape(rank) for spec in self._specs]
        try:
            results = _run_plainly(self._draw.call, arrays, shapes)
        except Exception as error:
            held = ", ".join(write_shape(array.shape) for array in arrays if array is not None)
            return Fault(
                "kernel cannot run", f"the kernel fails on rank {rank}'s blocks {held}: {error}".strip()
            )
        if len(results) < len(self._found):
            counts = f"{len(results)} of {len(self._found)}"
            return Fault("wrong block shape", f"rank {rank} computes {counts} outputs")
        for index, (array, shape, kept) in enumerate(zip(results, shapes, self._found, strict=False)):
            if array.shape != shape:
                got = f"rank {rank} computes a block of {write_shape(array.shape)} for output {index}"
                claimed = f"{self._specs[index]} has {write_shape(shape)} there"
                return Fault("wrong block shape", f"{got}, but {claimed}")
            kept[rank] = array
        return None

    def difference(self, index: int, layout: Layout) -> str | None:
        """Where an output differs from the single process's, if its blocks are read in this layout."""
        spec = self._specs[index].with_layout(layout)
        return self._draw.difference(index, spec, self._found[index], self._tolerance)


def _run_plainly(call: Call, arrays: Sequence[Array | None], shapes: Sequence[Sizes]) -> list[Array]:
    """The op on blocks, with the attributes unchanged. A shape op is told the claimed `shapes`.

    So is a rank with an empty block, which a rule may refuse as a whole tensor.
    """
    if not call.op.shaping and all(array is None or array.size for array in arrays):
        return bind(call.op, arrays, given_attrs(call)).run(arrays)
    inputs = tuple(Region.entire(() if array is None else array.shape) for array in arrays)
    return call.run(arrays, BlockContext(inputs, tuple(map(Region.entire, shapes))))
