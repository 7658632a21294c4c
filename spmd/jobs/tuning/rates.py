"""The cost model's rates, in the form that bounds need."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from spmd.cost.hardware import Hardware
from spmd.cost.kernels import Kernels
from spmd.cost.network import Network
from spmd.mesh.dtypes import as_dtype
from spmd.mesh.layout import Layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import make_spec
from spmd.mesh.steps import Step

from ..frameworks import software_of
from ..job import Job
from ..precision import FORWARD_FLOAT8, Precision

KERNELS, MATMULS = 40, 14
"""About as many run in the two passes of a layer. No bound uses them."""


class Rates:
    """They hold for every layout of the job."""

    def __init__(self, job: Job) -> None:
        precision, software = Precision.of(job), software_of(job)
        kernels = Kernels((), job.hardware, software)
        self.wide = kernels.rate(as_dtype(precision.compute))
        self.linear = kernels.rate(as_dtype(FORWARD_FLOAT8)) if precision.float8 else self.wide
        self.attention = self.wide * job.hardware.attention_share(software.attention)
        """FLOPs a second: of a 16-bit matmul, of one in a layer, and of flash attention."""
        self.bandwidth, self.floor = kernels.bandwidth, kernels.floor
        self.host = (KERNELS + MATMULS * (software.matmul_launches - 1)) * job.hardware.launch_latency
        """About how long the host takes to launch a layer's two passes."""
        self._hardware = _without_tables(job.hardware)
        self._unit = cache(self._one_byte)
        self.collective = cache(self._collective)

    def send(self, ranks: int, stride: int, size: float) -> float:
        """Seconds for each of these ranks to pass so many bytes to the next."""
        return self.collective("send", ranks, stride, size * ranks / max(ranks - 1, 1))

    def _collective(self, kind: str, ranks: int, stride: int, size: float) -> float:
        """Seconds on a buffer of `size` bytes, gathered, among `ranks` that lie `stride` apart."""
        if ranks == 1 or size < ranks:
            return 0.0
        network, step = self._unit(kind, ranks, stride)
        return network.seconds(step, int(size) // ranks)

    def _one_byte(self, kind: str, ranks: int, stride: int) -> tuple[Network, Step]:
        """The collective in which each rank receives a byte from each other."""
        mesh = ProcessMesh.of(group=ranks, beside=stride)
        spec = make_spec((), as_dtype("uint8"), mesh, Layout(()))
        received = (ranks - 1) * (2 if kind == "all_reduce" else 1)
        return Network(mesh, self._hardware), Step(kind, spec, spec, (0,), received * mesh.size)


def _without_tables(hardware: Hardware) -> Hardware:
    """Where links go by the names of mesh dims, every link is taken to be the best."""
    tables = [hardware.latency, hardware.bandwidth]
    if not any(isinstance(table, Mapping) for table in tables):
        return hardware
    latencies, bandwidths = (table.values() if isinstance(table, Mapping) else [table] for table in tables)
    return replace(
        hardware,
        latency=min(*latencies, hardware.network_latency),
        bandwidth=max(*bandwidths, hardware.network_bandwidth),
        node_size=None,
    )
