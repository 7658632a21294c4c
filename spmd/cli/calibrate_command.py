"""`spmd calibrate`."""

from collections.abc import Sequence
from pathlib import Path

import click

from spmd.cost.hardware import Hardware
from spmd.cost.hardware_files import hardware_toml
from spmd.cost.presets import PRESETS
from spmd.jobs.calibration import calibrate_on
from spmd.jobs.runs import Run, read_runs
from spmd.mesh.errors import SpmdError
from spmd.mesh.files import write_atomically
from spmd.view.style import counted

from .measuring import measure
from .options import Command, Integer, json_option
from .output import on_first, progress, show, show_json


@click.command(
    cls=Command,
    examples="""
        spmd calibrate runs.jsonl --export cluster.toml
        spmd calibrate runs.jsonl --hardware a100-cluster --json
        spmd calibrate --device cuda --export machine.toml
    """,
)
@click.argument("path", metavar="[RUNS.jsonl]", required=False)
@click.option(
    "--hardware",
    metavar="NAME|FILE.toml",
    help=f"Start from this, whatever the jobs name: {', '.join(PRESETS)}, or your own.",
)
@click.option("--export", metavar="FILE.toml", help="Write the hardware file, for --hardware.")
@click.option("--device", metavar="DEVICE", help="Without runs, what to measure: cpu (the default) or cuda.")
@click.option(
    "-n",
    "processes",
    type=Integer(min=1),
    metavar="P",
    help="Without runs, on how many processes: by default 2, or one for each GPU.",
)
@json_option
def command(
    path: str | None,
    hardware: str | None,
    export: str | None,
    device: str | None,
    processes: int | None,
    as_json: bool,
) -> int:
    """Fit five constants of the hardware to about ten of your runs, and report the error on runs left out.

    Each line of RUNS.jsonl is {"job": {...}, "measured": {"step_time": SECONDS}}.
    Without runs, it measures this machine's kernels and collectives with PyTorch.
    """
    if export is not None and Path(export).suffix.lower() != ".toml":
        raise SpmdError(f"cannot export to {export}; its name must end in .toml")
    if path is None:
        return measure(hardware, device or "cpu", processes, export, as_json)
    if device or processes:
        raise SpmdError(
            "--device and -n are for measuring this machine; leave them out, or leave out the runs"
        )
    found = calibrate_on(on_first(lambda: _read(path, hardware)), progress)
    if export is not None:
        remarks = [
            f"Fitted by spmd calibrate to {counted(len(found.outcomes), 'run')} of {Path(path).name}.",
            f"Mean error of the step time on runs left out: {found.error:.1%}.",
        ]
        _export(export, found.hardware, remarks)
    if as_json:
        show_json(found.to_json())
    else:
        use = (
            f"Wrote {export}; pass it as --hardware." if export else "To keep it, add --export cluster.toml."
        )
        show(found, "", use)
    return 0


def _read(path: str, hardware: str | None) -> list[Run]:
    """A fit to some of the lines would pass for one to all, so any bad line stops it."""
    runs, bad_lines = read_runs(path, {} if hardware is None else {"hardware": Hardware.load(hardware)})
    if bad_lines:
        (line, reason), more = bad_lines[0], len(bad_lines) - 1
        raise SpmdError(f"{path}:{line}: {reason}" + f" (and {counted(more, 'more bad line')})" * bool(more))
    return runs


def _export(path: str, hardware: Hardware, remarks: Sequence[str]) -> None:
    on_first(lambda: write_atomically(path, hardware_toml(hardware, remarks)))
