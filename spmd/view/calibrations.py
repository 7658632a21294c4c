"""Draws what a calibration changed, and how far to trust it."""

from rich.console import Group, RenderableType
from rich.text import Text

from spmd.jobs.calibration import Calibration, describe_skipped

from .bars import percent, section
from .escaping import printable
from .plan_listing import seconds
from .style import BAD, FAINT, GOOD, NOTE, counted, table

MAX_RUNS = 12
FAR_OFF = 0.2
"""A run with a larger error is flagged."""
FEW_RUNS = 5


def draw_calibration(found: Calibration) -> RenderableType:
    runs = counted(len(found.outcomes), "run")
    notes = [describe_skipped(found.skipped)] if found.skipped else []
    if len(found.outcomes) < FEW_RUNS:
        notes.append(f"{runs} cannot tell the constants apart; give about ten, with different layouts")
    elif found.error > found.error_before:
        notes.append("the fit predicts these runs no better than the hardware as given")
    error = Text.assemble(
        (f"{found.error:.1%}", GOOD if found.error < found.error_before else "bold"),
        " on runs left out of the fit",
        (f"  {found.error_before:.1%} without calibration", FAINT),
    )
    return Group(
        Text.assemble((found.given.name, "bold"), (f"  calibrated on {runs}", FAINT)),
        *section("Error", error),
        *section("Constants", Text(), _constants(found)),
        *section("Runs", Text("the furthest off" * (len(found.outcomes) > MAX_RUNS), FAINT), _runs(found)),
        *(part for note in notes for part in section("Note", Text(note, NOTE))),
    )


def _constants(found: Calibration) -> RenderableType:
    grid = table("key", ">given", ">fitted", ">change", ">share of the time")
    for key, share in found.shares.items():
        before, after = getattr(found.given, key), getattr(found.hardware, key)
        values = (seconds(value) if key.endswith("latency") else f"{value:.3f}" for value in (before, after))
        change = after / before - 1 if before else 0.0
        moved = Text(f"{change:+.0%}") if abs(change) >= 0.005 else Text("none", FAINT)
        grid.add_row(key, *values, moved, Text(percent(share), FAINT))
    return grid


def _runs(found: Calibration) -> RenderableType:
    outcomes, grid = found.outcomes, table("run", ">measured", ">error before", ">when left out")
    if len(outcomes) > MAX_RUNS:
        outcomes = sorted(outcomes, key=lambda own: -abs(own.left_out / own.measured - 1))[:MAX_RUNS]
    for run, measured, before, left_out in outcomes:
        error = left_out / measured - 1
        after = Text(f"✗ {error:+.1%}", BAD) if abs(error) > FAR_OFF else Text(f"{error:+.1%}")
        grid.add_row(
            Text(printable(run)), seconds(measured), Text(f"{before / measured - 1:+.1%}", FAINT), after
        )
    return grid
