"""How long a kernel takes: the longer of its arithmetic and its memory traffic, after a floor."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from math import inf, prod

from spmd.mesh.blocks import Sizes, largest_block, nominal
from spmd.mesh.dtypes import DType, is_float8
from spmd.mesh.layout import Layout
from spmd.mesh.spec import TensorSpec
from spmd.rules.calls import Call
from spmd.rules.strategies import Strategy, flops, work

from .hardware import Hardware
from .pipes import piped
from .software import AttentionKernel, Software

FLOAT8 = 0.87
"""float8 matmuls reach this much of the share of their peak that wider ones do."""
IRREGULAR = 0.7
"""The share of a copy's bandwidth that a kernel reaches which sums, broadcasts, strides or draws numbers."""
IDLE_KEYS: dict[AttentionKernel, int] = {"flash2": 250, "cudnn": 250, "flash1": 125}
"""Loading a tile of queries, masking its edge and writing it back take as long as attending so many keys."""


class Kernels:
    """The kernels of one rank of a mesh."""

    def __init__(self, grid: Sizes, hardware: Hardware, software: Software) -> None:
        self._grid, self._hardware, self._attention = grid, hardware, software.attention
        self._share = hardware.matmul_efficiency * (hardware.sustained_clock if software.sustained else 1)
        self.floor = hardware.kernel_latency
        self.bandwidth = hardware.memory_bandwidth * hardware.memory_efficiency
        """What a large kernel reads and writes a second."""

    def rate(self, dtype: DType) -> float:
        """The FLOPs a second of a large matmul."""
        return self._hardware.rate(dtype) * self._share * (FLOAT8 if is_float8(dtype) else 1)

    def seconds(self, call: Call, strategy: Strategy, moved: int) -> float:
        """Of the busiest rank, if the kernel reads and writes so many bytes."""
        if not call.signature.flops:
            return self.floor + self.moving(call, moved)
        arithmetic, moving = self._busy(call, strategy, moved)
        return max(piped(self.floor, arithmetic), self.floor + moving)

    def _busy(self, call: Call, strategy: Strategy, moved: int) -> tuple[float, float]:
        """The seconds of its arithmetic and of its memory traffic, each at the full rate."""
        rate, done, moving = (
            self.rate(call.flops_dtype),
            work(call, self._grid, strategy),
            self.moving(call, moved),
        )
        if call.op.priced_as == "attention":
            queries, keys = (self._length(call, strategy, position) for position in (0, 1))
            moving *= (
                min(done * queries, 1) if done else 0
            )  # a few queries leave the keys behind a window unread
            rate *= self._hardware.attention_share(self._attention)
            done += IDLE_KEYS[self._attention] / keys
        return flops(call, self._grid, strategy) * done / rate, moving

    def moving(self, call: Call, moved: int) -> float:
        """Seconds to read and write so many bytes."""
        return moved / self.bandwidth / (1 if _streams(call) else IRREGULAR)

    def alone(self, call: Call, strategy: Strategy) -> float:
        """Seconds where the op's neighbours are not known: it fuses with none, and a view stays one."""
        if call.op.priced_as in ("alias", "view"):
            return 0.0
        loads, stores = (
            self._blocks(call.inputs, strategy.inputs),
            sum(self._blocks(call.outputs, strategy.outputs)),
        )
        for position in call.signature.shape_only:
            loads[position] = 0
        return self.seconds(call, strategy, loaded(call, loads, stores) + stores)

    def _blocks(self, specs: Sequence[TensorSpec | None], layouts: Sequence[Layout | None]) -> list[int]:
        return [
            prod(largest_block(nominal(spec.shape), layout.axes, self._grid)) * spec.dtype.itemsize
            if spec and layout
            else 0
            for spec, layout in zip(specs, layouts, strict=True)
        ]

    def _length(self, call: Call, strategy: Strategy, position: int) -> float:
        """Of the sequence, which is dim 1, in a rank's block of an input. A user's op may have none."""
        spec, layout = next(
            islice(zip(call.inputs, strategy.inputs, strict=True), position, None), (None, None)
        )
        if not spec or not layout or spec.ndim < 2:
            return inf
        return max(largest_block(nominal(spec.shape), layout.axes, self._grid)[1], 1)


@lru_cache(maxsize=4096)
def _streams(call: Call) -> bool:
    """Whether it goes straight through memory: element by element, or as a matmul does through a weight."""
    signature = call.signature
    if signature.flops:
        return True
    alike = len({dims for dims in signature.inputs + signature.outputs if dims}) < 2
    return alike and not (
        signature.whole or signature.spread or call.op.random or call.op.priced_as != "kernel"
    )


def loaded(call: Call, inputs: Sequence[int], returned: int) -> int:
    """How many bytes it reads of inputs of these sizes."""
    return sum(
        [min(size, returned) for size in inputs] if call.op.priced_as in ("view", "lookup") else inputs
    )
