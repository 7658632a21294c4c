"""The prices of single ops and reshards, which a solver adds up and the timeline lays side by side."""

from functools import cache, cached_property
from typing import NamedTuple

from spmd.mesh.layout import Layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.routes import model_route
from spmd.mesh.spec import TensorSpec, block_bytes, held_bytes
from spmd.mesh.steps import Step
from spmd.rules.calls import Call
from spmd.rules.strategies import Strategy, collectives, communicates

from .hardware import Hardware
from .kernels import Kernels
from .network import Network
from .rough import RoughKernels, RoughNetwork
from .software import Software

CONTENTION = 0.15
"""The share of its time that a hidden collective still costs, since it takes processors from compute."""
UNFUSED = 0.5
"""The share of an elementwise op's time that a solver counts, since it cannot tell which ops will fuse."""


class Exchanges(NamedTuple):
    """The collectives inside an op."""

    blocking: list[Step]
    ring: list[Step]
    """Those that bring the next block while it computes on one."""


class Prices:
    """Estimated seconds and bytes of memory on one mesh and one machine. It remembers its answers.

    With a pipeline along the mesh dim `along`, the attribute `mesh` is the first stage's slice.
    """

    def __init__(
        self,
        mesh: ProcessMesh,
        hardware: Hardware,
        along: int | None = None,
        software: Software | None = None,
        rough: bool = False,
    ) -> None:
        self.hardware, self.software = hardware, software or Software()
        self.mesh = mesh if along is None else mesh.sliced(along, [0])
        self._whole, self._along = mesh, along
        self.network = (RoughNetwork if rough else Network)(mesh, hardware)
        self.kernels = (RoughKernels if rough else Kernels)(self.mesh.shape, hardware, self.software)
        self.placed = cache(self._placed)
        self.reshard = cache(self._reshard)
        self.block = cache(self._block)

    @cached_property
    def rough(self) -> "Prices":
        """Those by which `plan` follows pins, and rewrites are compared."""
        if isinstance(self.network, RoughNetwork):
            return self
        return Prices(self._whole, self.hardware, self._along, self.software, rough=True)

    def _placed(self, spec: TensorSpec, layout: Layout) -> TensorSpec:
        return spec.with_layout(layout, self.mesh)

    def _block(self, spec: TensorSpec, layout: Layout) -> int:
        return block_bytes(self.placed(spec, layout))

    def _reshard(self, spec: TensorSpec, src: Layout, dst: Layout) -> float:
        steps, scale = model_route(spec.shape, self.mesh, src, dst)
        return sum([self.network.seconds(step, scale * spec.dtype.itemsize) for step in steps], 0.0)

    def send(self, spec: TensorSpec, local: bool = False) -> Step:
        """Each rank's block goes to the rank at the same place in another stage, which may be itself."""
        return Step(
            "send",
            spec,
            spec,
            () if self._along is None else (self._along,),
            0 if local else held_bytes(spec),
        )

    def exchanges(self, call: Call, strategy: Strategy) -> Exchanges:
        if not communicates(call, self.mesh.shape, strategy):
            return Exchanges([], [])
        steps = collectives(call, self.mesh, strategy)
        if call.op.priced_as != "attention" or not strategy.spread:
            return Exchanges(steps, [])
        declared = call.signature.collectives
        pairs = list(zip(steps[-len(declared) :], declared, strict=True))
        swaps = [step for step, each in pairs if each.balances and not self.software.zigzag]
        return Exchanges(steps[: -len(declared)] + swaps, [step for step, each in pairs if not each.balances])

    def op(self, call: Call, strategy: Strategy) -> float:
        """Seconds for a solver, which knows neither an op's neighbours nor the timeline."""
        computing = self.kernels.alone(call, strategy) * (1 if call.signature.flops else UNFUSED)
        before, beside = (sum(map(self.network.seconds, own), 0.0) for own in self.exchanges(call, strategy))
        return before + max(computing, beside) + CONTENTION * min(computing, beside)
