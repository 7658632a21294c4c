"""Runs an op's kernel on whole arrays, and holds a kernel's results against its rule."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from spmd.mesh.dtypes import Array, Block, DType
from spmd.mesh.errors import SpmdError
from spmd.rules.block_context import Region
from spmd.rules.calls import Call

from .memory import require_room


class BlockMismatch(SpmdError):
    """A kernel's result does not have the shape or the dtype that its rule promised."""


def run_whole(call: Call, arrays: Sequence[Array | None]) -> list[Array]:
    """The single-process result."""
    require_room(call.outputs)
    outputs = call.run(arrays)
    check_outputs(call, outputs, [Region.entire(spec.shape) for spec in call.outputs], "")
    return outputs


def check_outputs(
    call: Call,
    outputs: list[Block],
    regions: Sequence[Region],
    where: str,
    dtype_of: Callable[[Block], DType] = attrgetter("dtype"),
) -> None:
    if len(outputs) != len(regions):
        raise BlockMismatch(
            f"{call}: its kernel gave {len(outputs)} outputs, but its rule has {len(regions)}"
        )
    for index, (array, region, spec) in enumerate(zip(outputs, regions, call.outputs, strict=True)):
        fitting = array.shape == region.shape or (
            array.ndim == len(region.shape)
            and all(b in (a, -1) for a, b in zip(array.shape, region.shape, strict=True))
        )
        if not fitting or dtype_of(array) != spec.dtype:
            raise BlockMismatch(
                f"{call}: output {index}{where} is {dtype_of(array)}{list(array.shape)}, but by the "
                f"rule {call.signature} it is {spec.dtype}{list(region.shape)}; "
                "`spmd verify` finds what is wrong"
            )
