"""A program with every layout chosen."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from spmd.cost.kinds import buffer_kinds
from spmd.cost.memory import Memory
from spmd.cost.peak import memory_by_kind
from spmd.cost.pricing import Prices
from spmd.cost.sources import Kind, source_kinds
from spmd.cost.timeline import Breakdown, Timeline
from spmd.ir.instructions import Binding, Executable
from spmd.ir.nodes import Node
from spmd.ir.program import Program
from spmd.ir.tasks import Task
from spmd.ir.values import Var
from spmd.mesh.drawable import Drawable
from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.mesh.steps import describe_bytes, total
from spmd.tensor import trees
from spmd.tensor.memory import require_bytes
from spmd.transport.transport import current

from .arguments import read_arguments
from .bottlenecks import Bottleneck, memory_bottleneck, time_bottleneck
from .listing import Listing, repeats_json, tensor_json
from .roles import MeshRole, mesh_roles
from .running import place_sources, run_executable
from .schedules import breakdown_json, schedule_json
from .steps import PlanStep, Work, Works
from .traces import chrome_trace

FORMAT = 1
"""Of `to_json`."""


class Reference(NamedTuple):
    """What the user wrote: the function, and its trace before any pass."""

    function: Callable[..., object]
    program: Program


class Plan(Drawable):
    """What `plan` and `search` return. A cost that depends on an unknown dim is None.

    `program` is what the graph passes made of the `reference`, and `executable` is what runs.
    """

    def __init__(
        self,
        reference: Reference,
        program: Program,
        executable: Executable,
        prices: Prices,
        gap: float | None = None,
    ) -> None:
        self.reference, self.program, self.name = reference, program, program.name
        self._adopt(executable, prices, gap)

    def _adopt(self, executable: Executable, prices: Prices, gap: float | None = None) -> None:
        self.executable = executable
        self.mesh = executable.settings.mesh_of(range(len(executable.settings.submeshes)))
        self.hardware = prices.hardware
        self.gap = gap
        """After a search, the share of `time` that a better plan might still save."""
        self._prices = prices

    @property
    def inputs(self) -> Any:
        """Specs, nested like the arguments. In a pipeline each is on the stages that use it."""
        return _nested(self.program.arguments, self.input_specs)

    @property
    def input_specs(self) -> list[TensorSpec]:
        """`inputs`, flat."""
        return self.executable.specs(self.executable.params)[: len(self.program.inputs)]

    def sample_arguments(self, rng: np.random.Generator) -> Sequence[object]:
        """What a check runs on if it is given nothing. A spec stands for any random data."""
        return tuple(self.inputs)

    @property
    def outputs(self) -> Any:
        """Specs, nested like the results."""
        return _nested(self.program.results, self.output_specs)

    @property
    def output_specs(self) -> list[TensorSpec]:
        """`outputs`, flat."""
        return self.executable.specs(self.executable.results)

    @property
    def order(self) -> list[list[Task]]:
        """The tasks of each sub-mesh along the pipeline's dim. They print as `2F0`."""
        settings = self.executable.settings
        orders: list[list[Task]] = [[] for _ in settings.submeshes]
        for task in self.executable.order:
            orders[settings.submesh(task.stage)].append(task)
        return orders

    @property
    def steps(self) -> list[PlanStep]:
        return list(self._listing.steps)

    @cached_property
    def bytes(self) -> int | None:
        """Payload received from other ranks, summed over all ranks and all steps."""
        return total(work.bytes and work.bytes * count for works in self._work for work, count in works)

    @cached_property
    def flops(self) -> int | None:
        """Of the busiest rank, in matmul, einsum, attention and convolution; 2 per multiply-add."""
        counts = [total(work.flops and work.flops * count for work, count in works) for works in self._work]
        return None if None in counts else max(count or 0 for count in counts)

    @cached_property
    def time(self) -> float | None:
        """An estimate in seconds, from `hardware`: when the last stage is done."""
        return (
            None if any(work.time is None for works in self._work for work, _ in works) else self.nominal_time
        )

    @property
    def nominal_time(self) -> float:
        """`time` with unknown dims at their nominal size, as they are in every choice."""
        return self._timeline.duration

    @cached_property
    def peak_memory(self) -> int | None:
        """Bytes live on the fullest rank, inputs included."""
        graph = self.executable.graph
        buffers = [*graph.params, *(var for instruction in graph.counts() for var in instruction.results)]
        return None if any(None in var.spec.shape for var in buffers) else self._memory.peak

    @cached_property
    def memory(self) -> dict[Kind, int] | None:
        """`peak_memory` by kind: weights, gradients, optimizer, activations and buffers."""
        if self.peak_memory is None:
            return None
        return memory_by_kind(self.executable, self._memory, self._kinds)

    @property
    def fits(self) -> bool | None:
        """Whether `peak_memory` is within the hardware's."""
        return None if self.peak_memory is None else self.peak_memory <= self.hardware.memory

    @property
    def breakdown(self) -> Breakdown | None:
        """Where the time of the busiest stage goes."""
        return None if self.time is None else self._timeline.breakdown

    @cached_property
    def roles(self) -> dict[str, list[MeshRole]]:
        """What each mesh dim does, such as `{"dp": ["data", "fully sharded"], "tp": ["tensor"]}`."""
        return mesh_roles(self.executable, self._kinds)

    @property
    def bottleneck(self) -> Bottleneck | None:
        """Memory if the plan does not fit, and otherwise what costs the most time."""
        if self.memory and not self.fits:
            return memory_bottleneck(self.memory)
        if not (self.time and self.breakdown):
            return None
        return time_bottleneck(self.breakdown, self.time, chain(*self._work))

    def run(self, *args: Any) -> Any:
        """Run on arrays or DistTensors nested like the planned arguments. The results are DistTensors."""
        given = read_arguments(*self.reference, args)
        self.require_room()
        sources = place_sources(self.program, self.executable, given)
        outputs = enumerate(run_executable(self.program, self.executable, sources).outputs)
        carried = self.executable.settings.carried
        return _nested(self.program.results, [carried.get(number, output) for number, output in outputs])

    def require_room(self) -> None:
        """Refuse a run whose blocks cannot fit in this machine's memory."""
        if self.peak_memory is not None:
            ranks = -(-self.mesh.size // current().size)
            require_bytes(self.peak_memory * ranks, f"the blocks of {self.name} on {ranks:,} ranks")

    def to_json(self) -> dict[str, Any]:
        """All that the views show, as plain data. `spmd plan FILE.json` draws it again."""
        written, executable = self.reference.program, self.executable
        listing, known = self._listing, self.peak_memory is not None
        steps = [step.to_json() | {"memory": step.memory if known else None} for step in listing.steps]
        return {
            **self.summary_json(),
            "inputs": self._ends_json(self.input_specs, written.inputs, executable.params),
            "outputs": self._ends_json(self.output_specs, written.outputs, executable.results),
            "live_at_peak": [held.to_json() for held in listing.live_at_peak] if known else [],
            "steps": steps,
            "repeats": repeats_json(steps, listing.lengths()),
            "schedule": self.schedule_json(),
        }

    def summary_json(self) -> dict[str, Any]:
        """The part of `to_json` whose size depends neither on the layers nor on the micro-batches."""
        return {
            "format": FORMAT,
            "name": self.name,
            **mesh_json(self.mesh),
            "hardware": asdict(self.hardware),
            "bytes": self.bytes,
            "flops": self.flops,
            "time": self.time,
            "peak_memory": self.peak_memory,
            "gap": self.gap,
            "warning": self.hardware.warning(self.mesh.size),
            "fits": self.fits,
            "breakdown": self.breakdown and breakdown_json(self.breakdown),
            "memory": self.memory,
            "roles": self.roles,
            "bottleneck": self.bottleneck and self.bottleneck.to_json(),
            "collectives": self._collectives(),
        }

    def schedule_json(self) -> dict[str, object] | None:
        if self.peak_memory is None:
            return None
        return schedule_json(self.executable, self._timeline, self._memory.peaks)

    def to_trace(self) -> dict[str, object]:
        """The timeline as plain data in Chrome's trace format. Saved as JSON, it opens in Perfetto."""
        if self.time is None:
            raise SpmdError(f"the times of {self.name} depend on an unknown dim; give it a size")
        return chrome_trace(self.name, self.executable, self._timeline)

    @staticmethod
    def _ends_json(
        specs: Sequence[TensorSpec], nodes: Sequence[Node], bindings: Iterable[Binding]
    ) -> list[object]:
        submeshes = defaultdict(list)
        for binding in bindings:
            submeshes[binding.number].append(binding.submesh)
        pairs = enumerate(zip(specs, nodes, strict=True))
        return [tensor_json(spec, node) | {"submeshes": submeshes[number]} for number, (spec, node) in pairs]

    @cached_property
    def _work(self) -> list[list[tuple[Work, int]]]:
        """For each sub-mesh, what each distinct instruction does, and how often."""
        executable, priced = self.executable, self._works.of
        works: list[list[tuple[Work, int]]] = [[] for _ in executable.settings.submeshes]
        for fragment in executable.fragments:
            runs, counts = executable.runs(fragment), fragment.graph.counts().items()
            works[executable.submesh(fragment)] += [(w, runs * n) for step, n in counts for w in priced(step)]
        return works

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self.executable, self._prices)

    @cached_property
    def _works(self) -> Works:
        return Works(self._prices, self._timeline.kernel_seconds)

    @cached_property
    def _memory(self) -> Memory:
        return Memory(self.executable)

    @cached_property
    def _kinds(self) -> Mapping[Var, Kind]:
        return buffer_kinds(source_kinds(self.program), self.executable)

    @cached_property
    def _listing(self) -> Listing:
        return Listing(self.program, self.executable, self._works, self._memory)

    def _collectives(self) -> list[dict[str, object]]:
        groups: dict[tuple[str, tuple[str, ...]], list[tuple[Work, int]]] = defaultdict(list)
        for work, count in chain(*self._work):
            if work.bytes != 0:
                groups[work.kind, work.mesh_dims].append((work.repeated(count), count))
        return [
            {
                "kind": kind,
                "mesh_dims": list(dims),
                "count": sum(count for _, count in works),
                "bytes": total(work.bytes for work, _ in works),
                "time": total(work.time for work, _ in works),
            }
            for (kind, dims), works in groups.items()
        ]

    def __repr__(self) -> str:
        steps = sum(count for _, count in chain(*self._work))
        return f"<plan of {self.name} on {self.mesh}: {steps:,} steps, {describe_bytes(self.bytes)}>"


def mesh_json(mesh: ProcessMesh) -> dict[str, object]:
    return {"mesh": str(mesh), "dim_names": mesh.dim_names, "process_ids": mesh.mesh.tolist()}


def _nested(template: object, values: Iterable[object]) -> object:
    """`template`, with the values in place of its specs."""
    remaining = iter(values)
    return trees.map_leaves(lambda leaf: next(remaining) if isinstance(leaf, TensorSpec) else leaf, template)
