"""Makes a failed trial as small as it will go, and writes the line of code that repeats it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import numpy as np

from spmd.mesh.blocks import Sizes, volume
from spmd.mesh.drawable import Drawable
from spmd.mesh.dtypes import Array, is_complex, is_float
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.rules.calls import Call, given_attrs
from spmd.rules.declaration import Attrs
from spmd.rules.inference import POLICIES, infer_spmd
from spmd.runtime.backends import active
from spmd.runtime.execution import run_sharded
from spmd.transport.base import Blocks

from .checks import check
from .coverage import all_strategies, mesh_of
from .diagnoses import diagnosed
from .flavours import ORDINARY, SCALES, Data, hard, mixed_signs, ordinary
from .trials import Bench, Fault, Trial
from .variants import places_of, resized

_SEEDS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Counterexample(Drawable):
    """Layouts and values on which a rule fails. Lists have None where an optional input is absent."""

    op: str
    kind: str
    reason: str
    code: str
    """An expression that needs only `spmd` and the op, and gives a report that is not ok."""
    attrs: Attrs
    inputs: list[TensorSpec | None]
    outputs: list[TensorSpec] = field(default_factory=list)
    """The layouts that the rule promises."""
    mesh: ProcessMesh | None = None
    values: list[Array | None] = field(default_factory=list)
    """The whole inputs."""
    expected: list[Array] = field(default_factory=list)
    """The single-process outputs, if the kernel gave any."""
    input_blocks: list[Blocks | None] = field(default_factory=list)
    output_blocks: list[Blocks] = field(default_factory=list)
    """What each rank computed, if the kernel ran to its end."""

    def to_json(self) -> dict[str, Any]:
        def listed(array: Array | None) -> Any:
            if array is not None and is_complex(array.dtype):
                array = np.stack([array.real, array.imag], -1)
            return (
                array if array is None else (array.astype(float) if is_float(array.dtype) else array).tolist()
            )

        return {
            "kind": self.kind,
            "reason": self.reason,
            "mesh": self.mesh and str(self.mesh),
            "inputs": written(self.inputs),
            "outputs": written(self.outputs),
            "attrs": dict(self.attrs),
            "values": list(map(listed, self.values)),
            "expected": list(map(listed, self.expected)),
            "output_blocks": [
                {rank: listed(b) for rank, b in blocks.items()} for blocks in self.output_blocks
            ],
            "code": self.code,
        }

    def __repr__(self) -> str:
        return f"<counterexample {self.op}({', '.join(map(str, self.inputs))}): {self.reason}>"

    def __str__(self) -> str:
        layouts = f"{self.op}({', '.join(map(str, self.inputs))})"
        if self.outputs:
            layouts += f" -> {', '.join(map(str, self.outputs))} on {self.mesh}"
        values = [f"input {i} = {array.tolist()}" for i, array in enumerate(self.values) if array is not None]
        return "\n".join([layouts, *values, self.reason, self.code])


def every_data(call: Call) -> list[Data]:
    """All that any trial draws. A small example often passes by luck, so each flavour comes several times."""
    plain = [Data(flavour, seed) for flavour in ORDINARY for seed in range(_SEEDS)]
    rare = [data for seed in range(_SEEDS) for data in hard(call, seed=seed)]
    return list(dict.fromkeys([*plain, *map(ordinary, range(len(ORDINARY))), *rare, *hard(call, SCALES)]))


def smallest(bench: Bench, trial: Trial, fault: Fault) -> tuple[Trial, Fault]:
    """Take ranks and elements away for as long as some strategy still fails in the same way."""
    while True:
        for call, grid in _smaller(bench, trial):
            if found := _failure(bench, call, grid, trial.data, fault.kind):
                trial, fault = found
                break
        else:
            return _failure(bench, trial.call, trial.mesh.shape, trial.data, fault.kind) or (trial, fault)


def counterexample(bench: Bench, trial: Trial, fault: Fault) -> Counterexample:
    call, mesh, strategy, data = trial
    seen: dict[str, Any] = {}
    with suppress(Exception):  # the fault has already told of it; keep what there is
        draw = bench.draw(call, data)
        seen["values"], seen["input_blocks"] = draw.arrays, draw.cut(trial.inputs)
        seen["expected"] = draw.expected
        outputs = run_sharded(call, mesh, strategy, draw.cut(trial.inputs))
        seen["output_blocks"] = [blocks for _, blocks in outputs]
    fault = diagnosed(bench, trial, fault)
    return Counterexample(
        call.op.name, *fault, _code(trial), given_attrs(call), trial.inputs, trial.outputs, mesh, **seen
    )


def of_whole_call(call: Call, fault: Fault, values: list[Array | None]) -> Counterexample:
    """For a fault that belongs to no strategy."""
    inputs, attrs = list(call.inputs), given_attrs(call)
    code = write_call("verify", call.op.name, inputs, attrs)
    return Counterexample(call.op.name, *fault, code, attrs, inputs, values=values)


def written(specs: Sequence[TensorSpec | None]) -> list[str | None]:
    return [None if spec is None else str(spec) for spec in specs]


def write_call(function: str, op: str, inputs: list[TensorSpec | None], attrs: Attrs) -> str:
    def source(spec: TensorSpec | None) -> str:
        on = f", spmd.{spec.mesh!r}" if spec and spec.mesh else ""
        return f"spmd.TensorSpec.parse({str(spec)!r}{on})" if spec else "None"

    keywords = [f"{name}={_literal(value)}" for name, value in attrs.items()]
    return active().enclosing(f"spmd.{function}({', '.join([repr(op), *map(source, inputs), *keywords])})")


def _literal(value: object) -> str:
    return f"float('{value}')" if isinstance(value, float) and not isfinite(value) else repr(value)


def _code(trial: Trial) -> str:
    """A call of `check` if that takes the same strategy and fails on the same data; else one of `verify`."""
    op, inputs, attrs = trial.call.op, trial.inputs, given_attrs(trial.call)
    for policy in POLICIES if trial.data.flavour is mixed_signs else ():
        options: dict[str, Any] = {"policy": policy} if policy != POLICIES[0] else {}
        with suppress(Exception):
            if infer_spmd(op, *inputs, **attrs, **options).strategy == trial.strategy:
                options |= {"data_seed": trial.data.seed} if trial.data.seed else {}
                if not check(op, *inputs, **attrs, **options).ok:
                    return write_call("check", op.name, inputs, attrs | options)
    return write_call("verify", op.name, inputs, attrs)


def _smaller(bench: Bench, trial: Trial) -> Iterator[tuple[Call, Sizes]]:
    """A kernel that raises on the whole arrays is shown on the shapes that were given for it."""
    call, grid = trial.call, trial.mesh.shape
    for other in [(2,), (3,), (2, 2)]:
        if mesh_of(other).size < trial.mesh.size:
            yield call, other
    if bench.refuses(call):
        return
    lengths = {(i, j): size for i, x in enumerate(call.inputs) if x for j, size in enumerate(x.sizes)}
    groups = list(filter(None, (places_of(call, factor) for factor in call.signature.factors)))
    groups += [[dim] for dim in lengths if not any(dim in places for places in groups)]
    shorter = [(size, places) for size in (1, 2, 3, 4) for places in groups]
    shorter += [(half, places) for places in groups if (half := lengths[places[0]] // 2) > 4]
    for size, places in shorter:
        variant = resized(call, places, size)
        if variant and _volume(variant) < _volume(call) and not bench.refuses(variant):
            yield from ((variant, other) for other in dict.fromkeys([(2,), grid]))


def _volume(call: Call) -> int:
    return sum(volume(spec.shape) for spec in call.inputs if spec)


def _failure(bench: Bench, call: Call, grid: Sizes, like: Data, kind: str) -> tuple[Trial, Fault] | None:
    """Plain data is tried before the kind that failed, and first that of `check`."""
    found, every = all_strategies(call, grid), every_data(call)
    alike = [data for data in every if data.flavour == like.flavour]
    for data in dict.fromkeys([*every[: _SEEDS if len(grid) == 1 else 1], *alike]):
        for strategy in found:
            trial = Trial(call, mesh_of(grid), strategy, data)
            if (fault := bench.run(trial)) and fault.kind == kind:
                return trial, fault
    return None
