"""`spmd tune`."""

import shlex
from typing import Any

import click

from spmd.jobs.job import KEYS, LAYOUT_KEYS, Job, read_job
from spmd.jobs.launch.frameworks import emit, require_model
from spmd.jobs.tuning.tuner import BUDGET, MAX_BUDGET, tune_job
from spmd.mesh.process_mesh import MAX_RANKS
from spmd.view.estimates import as_flags
from spmd.view.tuning import draw_tuning, layout_options

from .emitting import emit_option, keys_for, show_script
from .job_options import job_keys, job_options, require_batch
from .options import Command, Integer, json_option
from .output import complain, on_first, progress_bar, show, show_json


@click.command(
    "tune",
    cls=Command,
    examples="""
        spmd tune config.json --gpus 64 --sequence 8192 --global-batch 128
        spmd tune config.json --gpus 64 --sequence 8192 --global-batch 128 --mesh tp=8 --emit megatron
    """,
)
@click.argument("model")
@click.option("--gpus", type=Integer(1, MAX_RANKS), required=True, metavar="N", help="How many there are.")
@job_options
@click.option(
    "--budget",
    type=Integer(1, MAX_BUDGET),
    metavar="N",
    help=f"The most layouts to estimate; by default {BUDGET}, or all that a small space needs.",
)
@emit_option
@json_option
def command(
    model: str, gpus: int, budget: int | None, target: str | None, as_json: bool, **options: Any
) -> int:
    """Rank the layouts that train MODEL on so many GPUs, with the near misses that run out of memory.

    MODEL is a Hugging Face config.json, its folder, or a name on the hub. A layout option that is given stays
    fixed, and the others are chosen, whatever their defaults. With a framework, only layouts that it can run
    are tried. The exit status is 1 if nothing fits.
    """
    keys = keys_for(target, job_keys(options))
    require_batch(keys)
    job = on_first(lambda: read_job(keys | {"model": model}))
    if target:
        require_model(job, target)
    with progress_bar("Tuning") as advance:
        tuning = tune_job(job, keys, gpus, budget, advance)
    best = tuning.fitting[0].record if tuning.fitting else None
    launch = emit(best, target) if best and target else None
    if as_json:
        show_json(tuning.to_json() | ({"emit": launch.to_json()} if launch else {}))
    else:
        show(draw_tuning(tuning))
    if best is None:
        complain(tuning.why_nothing_fits)
    elif not as_json:
        show_script(str(launch or _estimate_command(model, keys, best)))
    return int(best is None)


def _estimate_command(model: str, keys: dict[str, Any], best: Job) -> str:
    """The command that shows the winner in full."""
    given = {key: keys[key] for key in KEYS if key in keys and key not in LAYOUT_KEYS}
    if "hardware" in given:
        given["hardware"] = shlex.quote(given["hardware"])
    flags = [
        as_flags({key: value}) for key, value in (given | layout_options(best)).items() if value is not None
    ]
    lines = [f"spmd estimate {shlex.quote(model)}"]
    for flag in flags:
        lines[-1:] = [f"{lines[-1]} {flag}"] if len(lines[-1]) + len(flag) < 76 else [lines[-1], flag]
    return " \\\n  ".join(lines)
