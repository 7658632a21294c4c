"""Judges many answers, and groups the faults by op and kind."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from spmd.mesh.blocks import volume
from spmd.mesh.drawable import Drawable
from spmd.mesh.errors import SpmdError
from spmd.mesh.json_lines import BadLine
from spmd.mesh.spec import TensorSpec
from spmd.rules.registry import lookup, names

from .cases import Case, with_layout
from .judging import Judgement, judge
from .trials import repeatable

Item = TypeVar("Item")

VERDICTS = ("right", "needs_collective", "wrong", "crashed")
_QUESTION = ("op", "direction", "mesh", "inputs", "outputs", "attrs", "expect")


class Judged(NamedTuple):
    """An answer about one of our ops, judged by its kernel."""

    case: Case
    judgement: Judgement

    @property
    def op(self) -> str:
        return self.case.op

    @property
    def line(self) -> int:
        return self.case.line

    @property
    def kind(self) -> str:
        return self.judgement.kind

    @property
    def size(self) -> tuple[int, ...]:
        """Forward questions on few mesh dims are the easiest to read."""
        case = self.case
        return case.reverse, case.mesh.ndim, sum(volume(x.shape) for x in case.inputs if x), case.mesh.size

    def to_json(self) -> dict[str, object]:
        record, judgement = self.case.record, self.judgement
        question = {key: record[key] for key in _QUESTION if key in record}
        return {"line": self.line, "claim": judgement.claim, "reason": judgement.reason, "case": question}


class Replay(NamedTuple):
    """An answer about a framework's own op, with a script that was seen to fail in that framework."""

    op: str
    line: int
    kind: str
    claim: str
    reason: str
    case: dict[str, Any]
    script: str

    @property
    def size(self) -> tuple[int, ...]:
        return (len(self.script),)

    def to_json(self) -> dict[str, object]:
        return {key: value for key, value in self._asdict().items() if key not in ("op", "kind")}


class Finding(NamedTuple):
    """All the answers of one op that share a verdict and a kind of fault, and the smallest of them."""

    verdict: str
    lines: list[int]
    example: Judged | Replay

    def to_json(self) -> dict[str, object]:
        return {
            "op": self.example.op,
            "verdict": self.verdict,
            "kind": self.example.kind,
            "count": len(self.lines),
            "lines": self.lines,
            "example": self.example.to_json(),
        }


class Skip(NamedTuple):
    """The answers that were not judged for one reason."""

    lines: list[int]
    ops: Counter[str]


@dataclass(repr=False)
class AuditReport(Drawable):
    source: str
    numbered: bool = True
    """Whether the answers are the lines of a file."""
    counts: Counter[str] = field(default_factory=Counter)
    asked: Counter[str] = field(default_factory=Counter)
    """How many answers of each op were judged."""
    skipped: dict[str, Skip] = field(default_factory=dict)
    """By the reason, such as that a line has no answer, or an op that is not known."""
    bad_lines: list[BadLine] = field(default_factory=list)
    """The lines whose question is at fault."""
    _findings: dict[tuple[str, str, str], Finding] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.counts["wrong"] and not self.counts["crashed"]

    @property
    def findings(self) -> list[Finding]:
        """The wrong answers last, where a terminal leaves them in view; for each op the commonest first."""
        return sorted(
            self._findings.values(), key=lambda f: (VERDICTS.index(f.verdict), f.example.op, -len(f.lines))
        )

    def judge(self, case: Case) -> None:
        if case.record.get("expect") is None:
            self.skip(case.line, 'there is no "expect" to judge', case.op)
        elif case.op not in names():
            self.skip(case.line, f"there is no op {case.op!r}", case.op)
        else:
            try:
                judgement = judge_case(case)
            except SpmdError as error:
                self.bad_lines.append(BadLine(case.line, str(error)))
            else:
                self.add(judgement.verdict, Judged(case, judgement))

    def crash(self, case: Case, cause: str) -> None:
        reason = f"the rule ends its process with {cause}"
        self.add("crashed", Judged(case, Judgement(case.op, case.inputs, [], "wrong", "crash", reason)))

    def skip(self, line: int, reason: str, op: str) -> None:
        skip = self.skipped.setdefault(reason, Skip([], Counter()))
        skip.lines.append(line)
        skip.ops[op] += 1

    def count(self, op: str, verdict: str) -> None:
        self.counts[verdict] += 1
        self.asked[op] += 1

    def add(self, verdict: str, answer: Judged | Replay) -> None:
        self.count(answer.op, verdict)
        if verdict != "right":
            key = answer.op, verdict, answer.kind
            found = self._findings.setdefault(key, Finding(verdict, [], answer))
            found.lines.append(answer.line)
            if answer.size < found.example.size:
                self._findings[key] = found._replace(example=answer)

    def to_json(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            **{verdict: self.counts[verdict] for verdict in VERDICTS},
            "skipped": sum(len(skip.lines) for skip in self.skipped.values()),
            "source": self.source,
            "ops": dict(self.asked),
            "faults": [finding.to_json() for finding in self.findings],
            "skips": [
                {"reason": why, "lines": lines, "ops": [*ops]} for why, (lines, ops) in self.skipped.items()
            ],
            "malformed_lines": [bad._asdict() for bad in self.bad_lines],
        }

    def __repr__(self) -> str:
        return f"<audit {self.source}: {', '.join(f'{self.counts[v]} {v}' for v in VERDICTS)}>"


class Track(Protocol):
    """Passes items on, and shows how far the work on them has come."""

    def __call__(self, items: Iterable[Item], description: str, total: int, /) -> Iterator[Item]: ...


class Framework(Protocol):
    """An installed framework whose sharding rules can be questioned."""

    def audit(self, ops: Sequence[str], track: Track) -> AuditReport:
        """Ask about the ops of these names, or about all, and judge the answers."""


def audit(source: str, cases: Iterable[Case]) -> AuditReport:
    report = AuditReport(source)
    for case in cases:
        report.judge(case)
    return report


def judge_case(case: Case) -> Judgement:
    """Judge a case's `expect`. A question that is at fault raises; an answer that is malformed is wrong."""
    op, answer = lookup(case.op), case.record.get("expect")
    given = case.inputs
    call = repeatable(op, given, case.attrs)
    results = [spec.with_layout(spec.layout, case.mesh) for spec in call.outputs]
    try:
        inputs, outputs = _claimed(answer, "input", given), _claimed(answer, "output", results)
    except SpmdError as error:
        return Judgement(op.name, given, [], "wrong", "malformed", str(error))
    return judge(op, inputs, outputs, **case.attrs)


def _claimed(answer: object, side: str, specs: Sequence[TensorSpec | None]) -> list[TensorSpec | None]:
    entries = answer.get(f"{side}s") if isinstance(answer, dict) else None
    if not isinstance(entries, list) or not entries:
        raise SpmdError(f"the answer has no list of {side}s")
    if len(entries) > len(specs) or (side == "input" and any(specs[len(entries) :])):
        raise SpmdError(f"the answer has {len(entries)} {side}s, but the call has {len(specs)}")
    claimed = []
    for index, (spec, entry) in enumerate(zip(specs, entries, strict=False)):
        try:
            claimed.append(spec and with_layout(spec, entry))
        except SpmdError as error:
            raise SpmdError(f"{side} {index} of the answer: {error}") from None
    return claimed
