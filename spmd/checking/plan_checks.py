"""Checks a plan: each step against the single-process kernel, and the whole against what the user wrote."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from spmd.ir.instructions import Compute
from spmd.ir.validator import InvalidProgram, validate, validate_memory
from spmd.mesh.dtypes import Array
from spmd.mesh.spec import held_bytes
from spmd.planning.arguments import read_arguments
from spmd.planning.plans import Plan, Reference
from spmd.planning.running import Executed, place_sources, run_executable
from spmd.runtime.dist_tensor import DistTensor
from spmd.tensor.kernels import BlockMismatch
from spmd.tensor.memory import require_bytes
from spmd.tensor.seeds import rewound
from spmd.transport.traffic import record_traffic
from spmd.transport.transport import current

from .comparison import Difference
from .plan_data import filled
from .reference import call_function, evaluate, has_changed, tolerance_of
from .reports import CheckReport, report, traffic_fault
from .results import Watcher, compare_all, whole
from .tolerance import Tolerance


def check_plan(plan: Plan, args: Sequence[object], rng: np.random.Generator) -> CheckReport:
    """Run on `args`, in which a spec stands for random data; with none, all the data is random."""
    written = plan.reference.program
    try:
        validate(plan.executable)
        validate_memory(plan.executable)
    except InvalidProgram as invalid:
        return report(written.name, {"the plan is malformed:": Difference(np.inf, str(invalid))}, 0)
    plan.require_room()
    held = sum(held_bytes(source.results[0].spec) for source in written.inputs)
    require_bytes(2 * held, f"the inputs of {written.name}")
    given = read_arguments(*plan.reference, filled(plan, args or plan.sample_arguments(rng), rng))
    arrays = [whole(value) for value in given]
    expected = evaluate(written, arrays)
    tolerance, watcher = tolerance_of(written, given, expected), Watcher()
    differences = dict(_tracing_faults(plan.reference, arrays, expected, tolerance))
    with rewound(), record_traffic() as traffic:
        sources = place_sources(plan.program, plan.executable, given)
        placing = traffic.bytes  # of arguments that did not lie as planned
        try:
            outputs, peak = run_executable(plan.program, plan.executable, sources, partial(_watch, watcher))
        except BlockMismatch as mismatch:
            stop = {"the run stopped at": Difference(np.inf, str(mismatch))}
            return report(written.name, watcher.first | stop, traffic.bytes)
    differences |= watcher.first
    for output, difference in zip(written.outputs, compare_all(outputs, expected, tolerance), strict=True):
        differences[output.name] = difference
    differences.update(_broken_pins(plan))
    if plan.peak_memory is not None:  # with unknown dims, a reshape at some sizes moves unlisted bytes
        differences |= traffic_fault(traffic.bytes - placing, plan.bytes, watcher.imbalance)
        if (peak := max(current().gather(peak))) != plan.peak_memory:
            wrong = f"was {peak:,} bytes, not the predicted {plan.peak_memory:,}"
            differences["the peak memory"] = Difference(0.0, wrong)
    return report(written.name, differences, traffic.bytes, imbalance=watcher.imbalance)


def _tracing_faults(
    reference: Reference, arrays: Sequence[Array], traced: Sequence[Array], tolerance: Tolerance
) -> Iterator[tuple[str, Difference]]:
    """Where the trace differs from the function itself, unless that is no longer the one that was traced."""
    called = call_function(reference, arrays)
    if called is None:
        return
    for output, difference in zip(
        reference.program.outputs, compare_all(traced, called, tolerance), strict=True
    ):
        if difference.fault:
            if not has_changed(reference, arrays, traced):
                yield (
                    f"{reference.program.name} does not do when traced what it does on arrays: {output.name}",
                    difference,
                )
            return


def _broken_pins(plan: Plan) -> Iterator[tuple[str, Difference]]:
    written, inputs, outputs = plan.reference.program, plan.input_specs, plan.output_specs
    for node, spec in zip([*written.inputs, *written.outputs], inputs + outputs, strict=True):
        if node.pinned and node.pinned.layout != spec.layout:
            yield f"the layout of {node.label}", Difference(0.0, f"is {spec}, not the pinned {node.pinned}")
    for heir, donor in plan.executable.settings.donations.items():
        if outputs[heir] != inputs[donor]:
            wrong = f"is {outputs[heir]!r}, not the donated {inputs[donor]!r}"
            yield f"the layout of {written.outputs[heir].label}", Difference(0.0, wrong)


def _watch(watcher: Watcher, executed: Executed) -> None:
    instruction, scope, call, operands, results = executed
    if isinstance(instruction, Compute):
        watcher.op(scope, call, instruction.strategy, operands, results)
    elif isinstance(source := operands[0], DistTensor):
        watcher.reshard(scope, instruction.step.kind, source, results[0])
