"""Draws the outcome of a check, and of a file of cases."""

from collections import Counter
from collections.abc import Iterator

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.text import Text

from spmd.checking.case_runs import CaseReport, Status
from spmd.checking.reports import CheckReport
from spmd.runtime.backends import NUMPY, active
from spmd.transport.launch_env import TORCHRUN, launch_env
from spmd.transport.transport import current

from .escaping import printable
from .inference import draw_info
from .style import BAD, FAINT, GOOD, NOTE, counted, exact_bytes, facts, indented, verdict_text

MAX_FAILURES = 20


def draw_report(report: CheckReport) -> RenderableType:
    heading = draw_info(report.info) if report.info else Text(report.subject, "bold")
    return Group(heading, Text(), draw_verdict(report))


def draw_verdict(report: CheckReport) -> RenderableType:
    agrees = "agrees with" if report.ok else "differs from"
    verdict = Text.assemble(verdict_text(report.ok), f"  The sharded run {agrees} the single-process one.")
    predicted = ", as predicted" if report.info and report.info.bytes == report.bytes else ""
    if report.imbalance:
        predicted = f", of which {report.imbalance:+,} as the routing is not balanced"
    rows = [
        *(("fault", fault) for fault in report.faults),
        ("max error", f"{report.max_error:.3g}"),
        ("counted", exact_bytes(report.bytes) + predicted),
        ("ran on", _processes()),
    ]
    return Group(verdict, indented(facts(rows)))


def draw_cases(report: CaseReport) -> RenderableType:
    lines = counted(len(report.outcomes) + len(report.bad_lines), "case")
    title = Text.assemble(
        (printable(report.path), "bold"), (f"  {lines}, policy {report.policy}, on {_processes()}", FAINT)
    )
    return Group(title, *_by_op(report), *_failures(report), Text(), *_summary(report))


def _processes() -> str:
    size, env, backend = current().size, launch_env(), active()
    launcher = TORCHRUN if env and env.launcher == TORCHRUN else "MPI"
    processes = "1 process" if size == 1 else f"{size} {launcher} processes"
    return processes if backend is NUMPY else f"{processes}, with {backend.name}"


def _by_op(report: CaseReport) -> Iterator[RenderableType]:
    ran = Counter(outcome.op for outcome in report.outcomes if outcome.status != "skipped")
    failed = Counter(outcome.op for outcome in report.having("failed"))
    if ran:
        cells = [
            Text.assemble(("✗ ", BAD), name, (f" {count - failed[name]}/{count}", BAD))
            if failed[name]
            else Text.assemble(("✓ ", GOOD), name, (f" {count}", FAINT))
            for name, count in sorted(ran.items())
        ]
        yield Text()
        yield indented(Columns(cells, padding=(0, 2), column_first=True))


def _failures(report: CaseReport) -> Iterator[RenderableType]:
    failed = report.having("failed")
    if failed:
        yield Text()
    for outcome in failed[:MAX_FAILURES]:
        yield Text.assemble(("✗ ", BAD), (f"line {outcome.line}", "bold"), f": {outcome.reason}")
    if len(failed) > MAX_FAILURES:
        yield Text(f"… and {len(failed) - MAX_FAILURES:,} more; --json lists them all.", FAINT)


def _summary(report: CaseReport) -> Iterator[Text]:
    counts: list[tuple[int, str, str]] = [
        (len(report.having(status)), status, style) for status, style in _STYLES.items()
    ]
    counts += [(len(report.bad_lines), "malformed", BAD)] * bool(report.bad_lines)
    yield Text(", ").join(
        Text(f"{count:,} {word}", style if count else FAINT) for count, word, style in counts
    )
    if skipped := report.skipped_ops:
        names = ", ".join(f"{printable(name)} ({count:,})" for name, count in skipped.items())
        yield Text(f"Skipped, as there is no such op: {names}.", NOTE)
    if report.expected:
        agreement = f"{report.agreed:,} of {counted(report.expected, 'expected answer')}"
        yield Text(f"{agreement} agree with ours. That decides nothing; `spmd audit` judges them.", FAINT)


_STYLES: dict[Status, str] = {"passed": GOOD, "failed": BAD, "skipped": NOTE}
