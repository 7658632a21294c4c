"""The prices of single ops and reshards, which a solver adds up and the timeline lays side by side."""

from dataclasses import replace
from functools import cache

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
from .software import Software

CONTENTION = 0.15
"""The share of its time that a hidden collective still costs, since it takes processors from compute."""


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
    ) -> None:
        self.hardware, self.software = hardware, software or Software()
        self.mesh = mesh if along is None else mesh.sliced(along, [0])
        self._whole, self._along = mesh, along
        self.network = Network(mesh, hardware)
        self.kernels = Kernels(self.mesh.shape, hardware, self.software)
        self.placed = cache(self._placed)
        self.reshard = cache(self._reshard)
        self.block = cache(self._block)

    def without_memory(self) -> "Prices":
        """The same, where no kernel takes any time to read and write, or to start."""
        hardware = replace(self.hardware, memory_bandwidth=1e30, kernel_latency=0.0)
        return Prices(self._whole, hardware, self._along, self.software)

    def _placed(self, spec: TensorSpec, layout: Layout) -> TensorSpec:
        return spec.with_layout(layout, self.mesh)

    def _block(self, spec: TensorSpec, layout: Layout) -> int:
        return block_bytes(self.placed(spec, layout))

    def _reshard(self, spec: TensorSpec, src: Layout, dst: Layout, roughly: bool = False) -> float:
        steps, scale = model_route(spec.shape, self.mesh, src, dst)
        price = self.network.roughly if roughly else self.network.seconds
        return sum([price(step, scale * spec.dtype.itemsize) for step in steps], 0.0)

    def send(self, spec: TensorSpec, local: bool = False) -> Step:
        """Each rank's block goes to the rank at the same place in another stage, which may be itself."""
        return Step(
            "send",
            spec,
            spec,
            () if self._along is None else (self._along,),
            0 if local else held_bytes(spec),
        )

    def exchanges(self, call: Call, strategy: Strategy) -> list[Step]:
        """The collectives inside an op that take time."""
        if not communicates(call, self.mesh.shape, strategy):
            return []
        steps = collectives(call, self.mesh, strategy)
        if not (self.software.zigzag and strategy.spread):
            return steps
        declared = call.signature.collectives
        balancing = [False] * (len(steps) - len(declared)) + [each.balances for each in declared]
        return [step for step, balances in zip(steps, balancing, strict=True) if not balances]

    def op(self, call: Call, strategy: Strategy) -> float:
        """Seconds for a solver, which knows neither an op's neighbours nor the timeline."""
        computing = self.kernels.alone(call, strategy)
        talking = sum(map(self.network.seconds, self.exchanges(call, strategy)), 0.0)
        return (
            max(computing, talking) + CONTENTION * min(computing, talking)
            if rings(call)
            else computing + talking
        )


def rings(call: Call) -> bool:
    """Whether it computes on one block while the next is on its way."""
    return call.op.priced_as == "attention"
