"""Runs the cases of a file, sharded against single-process. An expected answer is only compared with ours."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from spmd.mesh.errors import SpmdError
from spmd.mesh.json_lines import BadLine
from spmd.mesh.resharding import plan_reshard
from spmd.mesh.spec import TensorSpec
from spmd.rules.declaration import Attrs
from spmd.rules.inference import SpmdInfo, infer_spmd_reverse
from spmd.rules.registry import lookup, names
from spmd.runtime.dist_tensor import laid_out
from spmd.tensor.memory import require_room_to_check
from spmd.tensor.seeds import seeded
from spmd.transport.traffic import record_traffic

from .cases import Case, Specs, with_layout
from .checks import check, check_info, materialize
from .comparison import Difference
from .data import generator, random_array, scatter
from .failures import first_failure
from .reports import CheckReport, report
from .results import compare_reshard

RESHARD = "reshard"
"""Not an op, but a case may name it."""

Status = Literal["passed", "failed", "skipped"]


class Outcome(NamedTuple):
    line: int
    op: str
    status: Status
    reason: str = ""
    agrees: bool | None = None
    """Whether our layouts are those of the line's `expect`; None if it has none."""


@dataclass(frozen=True)
class CaseReport:
    path: str
    policy: str
    outcomes: list[Outcome]
    bad_lines: list[BadLine]

    def having(self, status: Status) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    @property
    def skipped_ops(self) -> dict[str, int]:
        return dict(sorted(Counter(outcome.op for outcome in self.having("skipped")).items()))

    @property
    def expected(self) -> int:
        return sum(outcome.agrees is not None for outcome in self.outcomes)

    @property
    def agreed(self) -> int:
        return sum(bool(outcome.agrees) for outcome in self.outcomes)

    def to_json(self) -> dict[str, object]:
        return {
            "file": self.path,
            "policy": self.policy,
            **{status: len(self.having(status)) for status in ("passed", "failed", "skipped")},
            "malformed": len(self.bad_lines),
            "expected": self.expected,
            "agreed": self.agreed,
            "failures": [
                {"line": each.line, "op": each.op, "reason": each.reason} for each in self.having("failed")
            ],
            "skipped_ops": self.skipped_ops,
            "malformed_lines": [bad._asdict() for bad in self.bad_lines],
        }


def run_cases(
    path: str,
    cases: Iterable[Case],
    bad_lines: Sequence[BadLine] = (),
    policy: str = "merge",
    data_seed: int = 0,
) -> CaseReport:
    """Run every case. One whose tensors cannot exist joins the bad lines, unless it asks to be refused."""
    outcomes, bad, known = [], list(bad_lines), {*names(), RESHARD}
    for case in cases:
        try:
            skipped = Outcome(case.line, case.op, "skipped")
            outcome = _run_case(case, policy, data_seed) if case.op in known else skipped
            outcomes.append(first_failure(outcome if outcome.status == "failed" else None) or outcome)
        except SpmdError as error:
            bad.append(BadLine(case.line, str(error)))
    return CaseReport(path, policy, outcomes, sorted(bad))


def check_reshard(src: TensorSpec, dst: TensorSpec, data_seed: int = 0) -> CheckReport:
    """Reshard random data, and compare the values on every replica and the bytes with the plan's."""
    rng, planned = generator(data_seed), plan_reshard(src, dst).bytes
    require_room_to_check("a reshard", [src, dst])
    array = random_array(rng, src.shape, src.dtype)
    tensor = scatter(rng, array, src)
    with record_traffic() as traffic:
        moved = laid_out(tensor, dst.with_shape(array.shape))
    differences = {"the result": compare_reshard(tensor, moved)}
    if planned not in (None, traffic.bytes):
        differences["the traffic"] = Difference(
            0.0, f"was {traffic.bytes:,} bytes, not the planned {planned:,}"
        )
    return report(f"reshard {src} -> {dst}", differences, traffic.bytes)


def check_reverse(
    op: str,
    inputs: Sequence[TensorSpec | float | None],
    outputs: Sequence[TensorSpec | None],
    attrs: Attrs,
    data_seed: int,
    policy: str = "merge",
) -> CheckReport:
    """Run the layouts that reverse inference gives."""
    declared = lookup(op)
    attrs = seeded(declared, attrs)
    given = infer_spmd_reverse(declared, inputs, outputs, policy=policy, **attrs).given
    operands = materialize(declared, given, attrs, generator(data_seed))
    return check_info(infer_spmd_reverse(declared, operands, outputs, **attrs), operands)


def _run_case(case: Case, policy: str, data_seed: int) -> Outcome:
    def outcome(passed: bool, reason: str = "", agrees: bool | None = None) -> Outcome:
        return Outcome(case.line, case.op, "passed" if passed else "failed", "" if passed else reason, agrees)

    try:
        inputs, outputs = case.inputs, _reshard_target(case) if case.op == RESHARD else case.outputs
    except SpmdError:
        if not case.refused:
            raise
        return outcome(True)
    try:
        result = _check(case, inputs, outputs, policy, data_seed)
    except SpmdError as error:
        return outcome(case.refused, str(error))
    except Exception as error:  # a kernel's, which must not hide the other results
        return outcome(False, f"{case.op} raised {type(error).__name__}: {error}")
    if case.refused:
        return outcome(False, f"{result.subject} ran, but the line asks for a refusal")
    return outcome(result.ok, f"{result.subject}: {'; '.join(result.faults)}", _agrees(case, result.info))


def _check(case: Case, inputs: Specs, outputs: Specs, policy: str, data_seed: int) -> CheckReport:
    if case.op == RESHARD:
        src, dst = filter(None, inputs + outputs)
        return check_reshard(src, dst, data_seed)
    if case.reverse:
        return check_reverse(case.op, inputs, outputs, case.attrs, data_seed)
    return check(case.op, *inputs, policy=policy, data_seed=data_seed, **case.attrs)


def _reshard_target(case: Case) -> Specs:
    source = case.inputs[0] if len(case.inputs) == 1 else None
    if source is None:
        raise SpmdError("a reshard has one input, and its target's dims_mapping and partial as attrs")
    try:
        return [with_layout(source, case.attrs)]
    except SpmdError as error:
        raise SpmdError(f"attrs: {error}") from None


def _agrees(case: Case, info: SpmdInfo | None) -> bool | None:
    """An answer may leave out trailing tensors. One that is malformed does not agree."""
    expect = case.record.get("expect")
    if expect is None or info is None:
        return None
    if not isinstance(expect, dict):
        return False
    try:
        return all(
            0 < len(expect[key]) <= len(ours)
            and all(
                spec is None or with_layout(spec, entry) == spec
                for spec, entry in zip(ours, expect[key], strict=False)
            )
            for key, ours in (("inputs", info.inputs), ("outputs", info.outputs))
        )
    except (SpmdError, KeyError, TypeError):
        return False
