"""Draws measured runs beside their estimates."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from spmd.jobs.accuracy import Compared, Errors, errors_by_source, overall

from .escaping import printable
from .plan_listing import seconds
from .style import BAD, FAINT, NOTE, Either, counted, human_bytes, table

NEAR, FAR = 0.1, 0.25
"""Errors above these are marked."""


def draw_runs(path: str, compared: Sequence[Compared]) -> RenderableType:
    title = Text.assemble((printable(path), "bold"), (f"  {counted(len(compared), 'run')}", FAINT))
    if not compared:
        return title
    headers = ">time", ">estimate", ">error", ">memory", ">estimate", ">error", "fits"
    wide, narrow = table("run", "layout", *headers), table("run", *headers[:3], ">memory error", "fits")
    for each in compared:
        name, cells = Text(printable(each.run.id)), _cells(each)
        wide.add_row(name, Text(_layout(each), FAINT), *cells)
        narrow.add_row(name, *cells[:3], *cells[5:])
    summary = table("source", ">runs", ">time error", ">bias", ">memory error", ">fits right")
    sources = errors_by_source(compared)
    for source, errors in sources.items() if len(sources) > 1 else ():
        summary.add_row(Text(printable(source) or "none"), *_error_cells(errors))
    summary.add_row(Text("all"), *_error_cells(overall(compared)), style="bold")
    note = "Errors are means. For the times of all, each source counts once."
    return Group(title, Text(), Either(wide, narrow), Text(), summary, Text(), Text(note, FAINT))


def _layout(each: Compared) -> str:
    job = each.run.job
    sizes = [f"{dim}={getattr(job, dim)}" for dim in ("dp", "tp", "pp", "cp", "ep") if getattr(job, dim) > 1]
    return ",".join(sizes)


def _cells(each: Compared) -> list[Text]:
    measured = each.run.measured
    fits = Text("yes" if each.fits else "no", FAINT)
    if each.fits_right is False:
        fits = Text("✗ it did not" if each.fits else "✗ it did", BAD)
    return [
        Text(seconds(measured.step_time) if measured.step_time else ""),
        Text(seconds(each.step_time)),
        _error(each.time_error),
        Text(human_bytes(measured.peak_memory) if measured.peak_memory else ""),
        Text(human_bytes(each.peak_memory)),
        _error(each.memory_error),
        fits,
    ]


def _error(error: float | None) -> Text:
    if error is None:
        return Text()
    return Text(f"{error:+.1%}", BAD if abs(error) > FAR else NOTE if abs(error) > NEAR else "")


def _error_cells(errors: Errors) -> list[Text]:
    shares = errors.time_error, errors.time_bias, errors.memory_error, errors.fits_right
    signs = "", "+", "", ""
    cells = ["" if share is None else f"{share:{sign}.1%}" for share, sign in zip(shares, signs, strict=True)]
    return [Text(cell) for cell in (f"{errors.runs:,}", *cells)]
