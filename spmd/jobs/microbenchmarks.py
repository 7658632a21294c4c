"""Measures this machine on the torch backend, and describes it as a `Hardware`.

Each probe is a small plan. It is timed, and then one key of the hardware is set so that the cost model gives
that plan the measured time. All processes of the job measure at once, as they would share the machine.
"""

import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from spmd.cost.hardware import Hardware
from spmd.cost.pricing import Prices
from spmd.mesh.layout import Partial, Placement, Replicate, Shard
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.planning.planners import plan
from spmd.planning.plans import Plan
from spmd.runtime.dist_tensor import reshard, shard_tensor
from spmd.runtime.selection import backend
from spmd.tensor.dispatch import ops
from spmd.tensor.memory import physical_memory
from spmd.transport.transport import current, solo

LONG = 0.02
"""Seconds. A probe of a rate grows until it takes this long, so that latencies count for little."""
REPEATS = 7
DTYPES = ("float32", "bfloat16", "float16", "float64")
_ALONE = ProcessMesh.of(x=1)
_AT_FACE_VALUE: dict[str, Any] = {
    "flops": dict.fromkeys(DTYPES, 1e12),
    "tf32": False,
    **dict.fromkeys(["matmul_efficiency", "memory_efficiency", "attention_efficiency"], 1),
}
"""Where the fit starts. Measured rates are achieved ones, so nothing is taken off them."""
_LINKS_AT_FACE_VALUE: dict[str, Any] = {
    "link_efficiency": 1,
    "switch_reduces": False,
    "latency": 0,
    "bandwidth": 1e12,
}


class _Probe(NamedTuple):
    what: str
    key: str
    """Of the hardware. After a dot comes the entry of its table."""
    function: Callable[..., object]
    specs: Callable[[int], list[TensorSpec]]
    """At a size."""
    sizes: tuple[int, ...] = (1,)


class Reading(NamedTuple):
    what: str
    seconds: float
    key: str
    value: float


class Machine(NamedTuple):
    hardware: Hardware
    readings: list[Reading]
    processes: int
    """With one there was no link to measure, and the links are those of the hardware that was given."""


def measure_machine(device: str = "cpu", start: Hardware | None = None) -> Machine:
    """What is not measured, such as the network between nodes, comes from `start`."""
    with backend("torch", device):
        from spmd.runtime.torch import devices

        own, job = devices.chosen_device(device), current()
        hardware = replace(
            start or Hardware(),
            name=devices.gpu_name(own) or f"{platform.machine()} CPU",
            memory=int(min(job.gather(devices.gpu_memory(own) or physical_memory() / job.neighbours))),
            **_AT_FACE_VALUE | (_LINKS_AT_FACE_VALUE if job.size > 1 else {}),
        )
        timings = [_timed(probe, partial(devices.wait_for, own)) for probe in _probes(own.type == "cuda")]
    for _ in range(4):  # each key depends a little on the others
        for probe, planned, seconds in timings:
            hardware = _fitted(hardware, probe.key, planned, seconds)
    readings = [
        Reading(probe.what.format(planned.input_specs[0]), seconds, probe.key, _value(hardware, probe.key))
        for probe, planned, seconds in timings
    ]
    return Machine(replace(hardware, launch_latency=hardware.kernel_latency), readings, job.size)


def _probes(gpu: bool) -> Iterator[_Probe]:
    def tensors(count: int, dtype: str, *shape: int) -> list[TensorSpec]:
        return [TensorSpec(shape, _ALONE, dtype=dtype)] * count

    def doubling(first: int, last: int) -> tuple[int, ...]:
        return tuple(2**power for power in range(first, last + 1))

    yield _Probe("200 ops on {}", "kernel_latency", partial(_chain, 100), lambda _: tensors(2, "float32", 8))
    elements = 2**26 if gpu else 2**20
    yield _Probe(
        "20 ops on {}", "memory_bandwidth", partial(_chain, 10), lambda _: tensors(2, "float32", elements)
    )
    for dtype in DTYPES:
        square = partial(lambda dtype, n: tensors(2, dtype, n, n), dtype)
        yield _Probe("matmul of {}", f"flops.{dtype}", ops.matmul, square, doubling(7, 13))
    heads = partial(tensors, 3, "bfloat16" if gpu else "float32", 2)
    causal = partial(ops.flash_attention, causal=True)
    yield _Probe(
        "attention on {}", "attention_efficiency", causal, lambda n: heads(n, 16, 64), doubling(8, 14)
    )
    if (size := current().size) > 1:
        mesh = ProcessMesh.of(x=size)

        def vector(length: int) -> list[TensorSpec]:
            return [TensorSpec([length * size], mesh)]

        yield _Probe("40 collectives on {}", "latency", partial(_talk, mesh, 20), vector)
        yield _Probe("4 collectives on {}", "bandwidth", partial(_talk, mesh, 2), vector, doubling(18, 24))


def _chain(pairs: int, x: Any, y: Any) -> Any:
    for _ in range(pairs):
        x = x * y + y
    return x


def _talk(mesh: ProcessMesh, pairs: int, x: Any) -> Any:
    """All-reduces and all-gathers, each of which needs the one before."""
    placements: list[Placement] = [Partial(), Shard(0)]
    for placement in placements * pairs:
        x = reshard(reshard(-reshard(x, mesh, [placement]), mesh, [placement]), mesh, [Replicate()])
    return x


class _Timing(NamedTuple):
    probe: _Probe
    plan: Plan
    seconds: float


def _timed(probe: _Probe, wait: Callable[[], None]) -> _Timing:
    """The median time of the slowest process, at the first size that takes long enough."""
    job, rng = current(), np.random.default_rng(0)
    for size in probe.sizes:
        specs = probe.specs(size)
        scope = solo if specs[0].mesh == _ALONE else nullcontext
        with scope():
            planned = plan(probe.function, *specs)
            values = rng.random(specs[0].sizes, "float32").astype(specs[0].dtype)
            tensors = [shard_tensor(values, spec.process_mesh) for spec in specs]
        times = []
        for _ in range(1 + REPEATS):
            with scope():
                wait()
                started = time.perf_counter()
                planned.run(*tensors)
                wait()
            times.append(max(job.gather(time.perf_counter() - started)))
        if (seconds := statistics.median(times[1:])) >= LONG:
            break
    return _Timing(probe, planned, seconds)


def _value(hardware: Hardware, key: str) -> float:
    name, _, entry = key.partition(".")
    found = getattr(hardware, name)
    return float(found[entry] if isinstance(found, Mapping) else found)


def _with(hardware: Hardware, key: str, value: float) -> Hardware:
    name, _, entry = key.partition(".")
    setting: Any = getattr(hardware, name) | {entry: value} if entry else value
    return replace(hardware, **{name: setting})


def _fitted(hardware: Hardware, key: str, planned: Plan, seconds: float) -> Hardware:
    """By bisection. A plan gets slower with a latency, and faster with anything else."""
    slows = key.endswith("latency")
    low, high = (1e-8, 1.0) if slows else (1e-3, 1.0) if key.endswith("efficiency") else (1e5, 1e18)
    for _ in range(16):
        middle = sqrt(low * high)
        prices = Prices(planned.mesh, _with(hardware, key, middle))
        estimate = Plan(planned.reference, planned.program, planned.executable, prices).nominal_time
        low, high = (middle, high) if (estimate < seconds) == slows else (low, middle)
    return _with(hardware, key, float(f"{high:.3g}"))
