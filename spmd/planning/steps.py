"""A plan's instructions as users read them: priced steps, one after another."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from spmd.cost.pricing import Prices
from spmd.ir.instructions import Compute, Instruction, Start
from spmd.ir.tasks import WHOLE, Part
from spmd.mesh.spec import TensorSpec
from spmd.mesh.steps import Step, describe_bytes
from spmd.rules.strategies import collectives, flops, purposes
from spmd.tensor.scopes import Scope


class Work(NamedTuple):
    """What a step does, in whichever layer. A figure that depends on an unknown dim is None."""

    kind: str
    is_op: bool
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    time: float | None
    flops: int | None = 0
    bytes: int | None = 0
    mesh_dims: tuple[str, ...] = ()
    reason: str = ""
    implicit: bool = False
    """Whether it belongs to a reshard that no pin asks for."""

    def repeated(self, times: int) -> "Work":
        time, flops, count = self.time, self.flops, self.bytes
        return self._replace(
            time=time and time * times, flops=flops and flops * times, bytes=count and count * times
        )


class Works:
    """Instructions that differ only in their buffers are priced once."""

    def __init__(self, prices: Prices, kernel_seconds: Mapping[Compute, float]) -> None:
        self._prices, self._kernel_seconds = prices, kernel_seconds
        self._known: dict[Hashable, list[Work]] = {}

    def of(self, instruction: Instruction) -> list[Work]:
        """The collectives of a distributed kernel come before their op. Waiting and freeing are no steps."""
        if isinstance(instruction, Compute):
            seconds = self._kernel_seconds[instruction]
            key: Hashable = instruction.node.call, id(instruction.strategy), seconds
        elif isinstance(instruction, Start):
            seconds = self._prices.network.seconds(instruction.step)
            key = instruction.reshard, id(instruction.step)
        else:
            return []
        if key not in self._known:
            self._known[key] = _work_of(instruction, seconds, self._prices)
        return self._known[key]


def _work_of(instruction: Compute | Start, seconds: float, prices: Prices) -> list[Work]:
    if isinstance(instruction, Start):
        reshard = instruction.reshard
        work = _collective(instruction.step, instruction.source.spec, seconds, reshard.reason)
        return [work._replace(outputs=(instruction.target.spec,), implicit=not reshard.asked)]
    call, strategy = instruction.node.call, instruction.strategy
    works: list[Work] = []
    for step, purpose in zip(
        collectives(call, prices.mesh, strategy), purposes(call, prices.mesh, strategy), strict=True
    ):
        why = f"{call.op.name} keeps its own axis sharded, and exchanges {purpose or 'a summary'}"
        if step.rounds:
            works.append(_collective(step, step.src, prices.network.seconds(step), why))
    pairs = zip(call.inputs, strategy.inputs, strict=True)
    inputs = tuple([prices.placed(spec, layout) for spec, layout in pairs if spec and layout])
    outputs = tuple([var.spec for var in instruction.results])
    count = flops(call, prices.mesh.shape, strategy)
    known = not any(None in spec.shape for spec in inputs + outputs)
    time, counted = (seconds if known or not seconds else None), (count if known or not count else None)
    return [*works, Work(call.op.name, True, inputs, outputs, time, counted)]


def _collective(step: Step, src: TensorSpec, seconds: float, why: str) -> Work:
    time = None if seconds and None in src.shape else seconds
    return Work(step.kind, False, (src,), (), time, 0, step.bytes, step.mesh_dims, why)


def scope_json(scope: Scope) -> dict[str, object]:
    phase = {"gradient": scope.phase != "forward", "recomputed": scope.phase == "recompute"}
    return {"file": scope.source, "line": scope.line, "module": scope.module, **phase}


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class PlanStep:
    """An op, or a collective with its reason. A figure that depends on an unknown dim is None.

    A step of the loop over micro-batches stands once, with the bytes, FLOPs and time of all its runs.
    """

    work: Work
    scope: Scope
    """That of the op itself, or of the one that needs the reshard."""
    memory: int
    """Bytes live on the fullest rank during the step, with unknown dims at their nominal size."""
    part: Part = WHOLE
    times: int = 1
    """How often it runs."""

    @property
    def stage(self) -> int:
        return self.part.stage

    @property
    def phase(self) -> str:
        return self.part.phase

    @property
    def recomputed(self) -> bool:
        return self.scope.phase == "recompute"

    @property
    def kind(self) -> str:
        """The name of the op or of the collective."""
        return self.work.kind

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(self.work.inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self.work.outputs)

    @property
    def mesh_dims(self) -> tuple[str, ...]:
        return self.work.mesh_dims

    @property
    def bytes(self) -> int | None:
        return self.work.bytes

    @property
    def flops(self) -> int | None:
        return self.work.flops

    @property
    def time(self) -> float | None:
        return self.work.time

    @property
    def reason(self) -> str:
        return self.work.reason

    @property
    def file(self) -> str:
        return self.scope.source

    @property
    def line(self) -> int:
        return self.scope.line

    @property
    def module(self) -> str:
        """Of an imported PyTorch model, the module's name; or else empty."""
        return self.scope.module

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "is_op": self.work.is_op,
            "inputs": list(map(str, self.inputs)),
            "outputs": list(map(str, self.outputs)),
            "mesh_dims": list(self.mesh_dims),
            "bytes": self.bytes,
            "flops": self.flops,
            "time": self.time,
            "reason": self.reason,
            **scope_json(self.scope),
            "stage": self.stage,
            "phase": self.phase,
            "times": self.times,
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlanStep) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash((self.kind, self.file, self.line))

    def __repr__(self) -> str:
        change = " -> ".join(", ".join(map(str, specs)) for specs in (self.inputs, self.outputs) if specs)
        if self.work.is_op:
            return f"<{self.kind}: {change}, at {self.scope}>"
        over = f" over {','.join(self.mesh_dims)}" if self.mesh_dims else ""
        return f"<{self.kind}{over}: {change}, {describe_bytes(self.bytes)}, at {self.scope}: {self.reason}>"
