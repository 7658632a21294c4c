"""One experiment on a rule: draw data, run a kernel on its blocks, and compare with the whole result."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.rules.calls import Call, bind
from spmd.rules.declaration import Attrs, Op
from spmd.rules.strategies import Strategy, collectives
from spmd.runtime.backends import ThroughNumpy
from spmd.runtime.execution import run_sharded
from spmd.runtime.groups import places
from spmd.runtime.moving import view
from spmd.tensor.kernels import BlockMismatch, run_whole
from spmd.transport.base import Blocks
from spmd.transport.blas import one_thread
from spmd.transport.traffic import record_traffic
from spmd.transport.transport import solo

from .comparison import compare
from .data import split_value
from .flavours import FIRST, Data, arrays_of
from .imbalance import imbalance
from .results import call_probes, regroups
from .tolerance import Tolerance

RAISES, WRONG_VALUES = "kernel raises", "wrong values"


class Fault(NamedTuple):
    """What went wrong: a few words to group by, and a sentence."""

    kind: str
    reason: str


class InputModified(Exception):
    """A kernel wrote to an array that it was given."""


class Draw:
    """Random inputs for a call, and the single-process result. Every strategy is tried on the same ones."""

    def __init__(self, call: Call, data: Data) -> None:
        self.call = call
        self._rng = rng = np.random.default_rng(data.seed)
        self.arrays = arrays_of(rng, call, data)
        self._state = rng.bit_generator.state
        self._tolerances: dict[bool, Tolerance] = {}

    @cached_property
    def expected(self) -> list[Array]:
        copies = [None if array is None else array.copy() for array in self.arrays]
        with _unmodified(self.call, [None if array is None else {0: array} for array in copies]):
            return [array.copy() for array in run_whole(self.call, copies)]  # a kernel may reuse its buffers

    def cut(self, specs: Sequence[TensorSpec | None]) -> list[Blocks | None]:
        """Every rank's own copy of its block of each input. Partial values are unequal parts."""
        self._rng.bit_generator.state = self._state
        return [
            None if spec is None or array is None else self._blocks(array, spec)
            for array, spec in zip(self.arrays, specs, strict=True)
        ]

    def _blocks(self, array: Array, spec: TensorSpec) -> Blocks:
        if not spec.layout.partial:
            return {rank: view(array, spec.block(rank)).copy() for rank in spec.process_mesh.process_ids}
        groups = spec.process_mesh.groups(spec.layout.partial)
        parts = split_value(self._rng, array, spec.layout.kind, len(groups[0]))
        return {rank: view(parts[i], spec.block(rank)).copy() for rank, i in places(groups).items()}

    def tolerance(
        self, specs: Sequence[TensorSpec | None], blocks: Sequence[Blocks | None], regrouped: bool
    ) -> Tolerance:
        """For a run on these blocks of the inputs, in which ranks combine their values or do not."""
        partials = [
            (x, cut) if x and cut and x.partial else None for x, cut in zip(specs, blocks, strict=True)
        ]
        probes = call_probes(self.call, self.arrays, partials, regrouped)
        return (
            Tolerance(probes) if any(partials) else self._tolerances.setdefault(regrouped, Tolerance(probes))
        )

    def difference(
        self, index: int, spec: TensorSpec, blocks: Blocks, tolerance: Tolerance, probes: int | None = None
    ) -> str | None:
        """Where these blocks differ from an output of the single process, if they do."""
        return compare(spec, blocks, self.expected[index], islice(tolerance.widening(index), probes)).fault


class Trial(NamedTuple):
    """One strategy of one call, on one mesh and one draw of data."""

    call: Call
    mesh: ProcessMesh
    strategy: Strategy
    data: Data

    @property
    def inputs(self) -> list[TensorSpec | None]:
        pairs = zip(self.call.inputs, self.strategy.inputs, strict=True)
        return [spec.with_layout(layout, self.mesh) if spec and layout else None for spec, layout in pairs]

    @property
    def outputs(self) -> list[TensorSpec]:
        pairs = zip(self.call.outputs, self.strategy.outputs, strict=True)
        return [spec.with_layout(layout, self.mesh) for spec, layout in pairs]


class Bench:
    """Runs trials, and keeps their data for the next ones."""

    def __init__(self) -> None:
        self._draws = lru_cache(maxsize=256)(Draw)

    def draw(self, call: Call, data: Data = FIRST) -> Draw:
        return self._draws(call, data)

    def alone(self, call: Call, data: Data = FIRST) -> Fault | None:
        """What goes wrong before anything is sharded."""
        try:
            _ = self.draw(call, data).expected
        except Exception as error:
            return fault_of(error, call, "on whole arrays")
        return None

    def refuses(self, call: Call, data: Data = FIRST) -> bool:
        """Whether the op does not take these inputs even in a single process, as a singular matrix."""
        fault = self.alone(call, data)
        return fault is not None and fault.kind == RAISES

    def run(self, trial: Trial, probes: int | None = None) -> Fault | None:
        """A kernel may refuse any data but the first. With a limit on `probes`, rounding may be a fault."""
        call, mesh, strategy, data = trial
        if fault := self.alone(call, data):
            return None if fault.kind == RAISES and data != FIRST else fault
        draw = self.draw(call, data)
        specs = trial.inputs
        inputs = draw.cut(specs)
        try:
            with record_traffic() as traffic, _unmodified(call, inputs):
                outputs = run_sharded(call, mesh, strategy, inputs)
        except Exception as error:
            return fault_of(error, call, "on blocks")
        tolerance = draw.tolerance(specs, inputs, regroups(strategy))
        for index, (spec, blocks) in enumerate(outputs):
            if difference := draw.difference(index, spec, blocks, tolerance, probes):
                return Fault(WRONG_VALUES, f"output {index} {difference}")
        steps = collectives(call, mesh, strategy)
        predicted = [step.bytes for step in steps if step.bytes is not None]
        due = sum(predicted) + imbalance(call, mesh, strategy, draw.arrays)
        if len(predicted) == len(steps) and due != traffic.bytes:
            moved = f"{traffic.bytes:,} bytes, but its rule predicts {due:,}"
            return Fault("wrong traffic", f"the distributed kernel moves {moved}")
        return None


@contextmanager
def bench() -> Iterator[Bench]:
    """A bench on which this process holds every rank, so that under MPI each comes to the same result."""
    with solo(), one_thread(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", ThroughNumpy)
        yield Bench()


def repeatable(op: Op, operands: Sequence[Any], attrs: Attrs) -> Call:
    """`bind`, with a fixed seed for a random op."""
    fixed = {"seed": attrs.get("seed") or 1, "fix_seed": True} if op.random else {}
    return bind(op, operands, {**attrs, **fixed})


def fault_of(error: Exception, call: Call, where: str) -> Fault:
    if isinstance(error, InputModified):
        return Fault("kernel modifies its input", str(error))
    if isinstance(error, BlockMismatch):
        return Fault("wrong shape or dtype", str(error).removeprefix(f"{call}: ").split("; `spmd verify`")[0])
    return Fault(RAISES, f"the kernel raises {where}: {type(error).__name__}: {error}")


@contextmanager
def _unmodified(call: Call, inputs: Sequence[Blocks | None]) -> Iterator[None]:
    def contents() -> list[list[bytes]]:
        return [[block.tobytes() for block in (blocks or {}).values()] for blocks in inputs]

    before = contents()
    yield
    for index, (old, new) in enumerate(zip(before, contents(), strict=True)):
        if old != new:
            raise InputModified(f"the kernel writes to {call.op.input_name(index)}; it must work on a copy")
