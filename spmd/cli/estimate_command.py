"""`spmd estimate`."""

from typing import Any

import click

from spmd.checking.job_checks import check_job
from spmd.jobs.accuracy import compare, errors_by_source, overall
from spmd.jobs.estimates import estimate_job
from spmd.jobs.job import read_job
from spmd.jobs.launch.frameworks import emit
from spmd.jobs.runs import read_runs
from spmd.mesh.errors import SpmdError
from spmd.mesh.json_lines import BadLine
from spmd.view.estimates import draw_estimate, draw_job_check
from spmd.view.runs import draw_runs

from .documents import check_json
from .emitting import emit_option, keys_for, show_script
from .job_options import job_keys, job_options, require_batch
from .options import Command, json_option, processes_option
from .output import on_first, progress, show, show_file_report, show_json, status


def _require_check(context: click.Context, option: click.Parameter, checked: bool) -> bool:
    if isinstance(context.params.get("processes"), int) and not checked:
        raise SpmdError(
            "-n is the number of processes for --check; add that, or give the job's GPUs by --mesh"
        )
    return checked


@click.command(
    "estimate",
    cls=Command,
    examples="""
        spmd estimate config.json --sequence 8192 --global-batch 128 --mesh dp=8,tp=8 --zero 3
        spmd estimate config.json --sequence 4096 --global-batch 8 --mesh pp=2,tp=2 --check -n 4
        spmd estimate runs.jsonl --hardware cluster.toml
    """,
)
@click.argument("subject", metavar="MODEL|RUNS.jsonl")
@job_options
@click.option(
    "--check",
    "checked",
    is_flag=True,
    callback=_require_check,
    help="Run this layout on a small model, and compare.",
)
@processes_option
@emit_option
@json_option
def command(subject: str, checked: bool, target: str | None, as_json: bool, **options: Any) -> int:
    """Plan a training step of MODEL, and say how long it takes, whether it fits, and what would help.

    MODEL is a Hugging Face config.json, its folder, or a name on the hub. RUNS.jsonl has a job and its
    measurement on each line, which are shown beside their estimates; options replace the keys of every job.
    """
    keys = keys_for(target, job_keys(options))
    if subject.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        if checked or target:
            raise SpmdError("--check and --emit take one job; give its model, and not a file of runs")
        return _compare_runs(subject, keys, as_json)
    require_batch(keys)
    job = on_first(lambda: read_job(keys | {"model": subject}))
    launch = emit(job, target) if target else None
    found = estimate_job(job)
    if not as_json:
        show(draw_estimate(found))
    with status("Checking"):
        check = check_job(job) if checked else None
    if as_json:
        emitted = {"emit": launch.to_json()} if launch else {}
        show_json(found.to_json() | emitted | ({"check": check_json(check.report)} if check else {}))
    elif check:
        show(draw_job_check(job, check))
    if launch and not as_json:
        show_script(str(launch))
    return int(check is not None and not check.report.ok)


def _compare_runs(path: str, keys: dict[str, Any], as_json: bool) -> int:
    runs, bad_lines = on_first(lambda: read_runs(path, keys))
    compared = []
    for run in progress(runs, "Estimating"):
        try:
            compared.append(compare(run))
        except SpmdError as error:
            bad_lines = sorted([*bad_lines, BadLine(run.line, str(error))])
    if not as_json:
        return show_file_report(draw_runs(path, compared), path, bad_lines, ok=True)
    report: dict[str, object] = {
        "runs": [each.to_json() for each in compared],
        "sources": {source: errors._asdict() for source, errors in errors_by_source(compared).items()},
        "overall": overall(compared)._asdict(),
        "bad_lines": [bad._asdict() for bad in bad_lines],
    }
    return show_file_report(report, path, bad_lines, ok=True)
