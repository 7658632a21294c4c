"""Draws an estimate: the first screen of its plan, with the job above it and what would help below."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.table import Column
from rich.text import Text

from spmd.jobs.advice import Change
from spmd.jobs.estimates import Estimate
from spmd.jobs.job import SWITCHES, Job

from .bars import rows, section
from .checks import draw_verdict
from .plan_listing import seconds
from .style import FAINT, GOOD, NOTE, counted, human_bytes, verdict_text
from .summaries import bottleneck_section, memory_section, mesh_section, time_section, warning_section

if TYPE_CHECKING:
    from spmd.checking.job_checks import JobCheck


def draw_estimate(found: Estimate) -> RenderableType:
    job = found.record
    plan = found.plan.summary_json() | {"bottleneck": found.bottleneck.to_json()}
    speed = f"a step, {found.tokens_per_gpu_second:,.0f} tokens a second on each GPU, MFU {found.mfu:.1%}"
    first, *others = found.trust
    return Group(
        title_text(job),
        *section("Job", Text("\n").join([_batch(job), _layout(job), software_text(job)])),
        *warning_section(plan),
        *time_section(plan, speed),
        *memory_section(plan, found.overheads),
        *mesh_section(plan),
        *bottleneck_section(plan),
        *_advice(found),
        *section("Trust", Text("\n").join([Text(first, FAINT), *[Text(line, NOTE) for line in others]])),
    )


def draw_job_check(job: Job, check: "JobCheck") -> RenderableType:
    small = check.job
    narrowed = [f"{key}={size}" for key in ("dp", "ep") if (size := getattr(small, key)) != getattr(job, key)]
    layout = f"this layout, but with {' and '.join(narrowed)}," if narrowed else "this layout"
    model = counted(len(small.architecture.layers), "small layer")
    batches = counted(small.microbatches, "micro-batch", "micro-batches")
    ran = Text(f"a step of {layout} on {model} and {batches}, in float64")
    return Group(*section("Check", ran, draw_verdict(check.report)))


def as_flags(keys: Mapping[str, Any]) -> str:
    """`--zero 3 --sequence-parallel`."""
    words = []
    for key, value in keys.items():
        flag = key.replace("_", "-")
        if value is not None:
            words.append(f"--{'no-' * (not value)}{flag}" if key in SWITCHES else f"--{flag} {value}")
    return " ".join(words)


def _change_flags(job: Job, keys: Mapping[str, Any]) -> str:
    """Other mesh dims are written as a whole mesh, which takes the place of the one that was given."""
    if "dp" not in keys:
        return as_flags(keys)
    sizes = {dim: keys.get(dim, getattr(job, dim)) for dim in ("dp", "tp", "pp", "cp")}
    mesh = ",".join(f"{dim}={size}" for dim, size in sizes.items() if size > 1)
    return as_flags({"mesh": mesh} | {key: value for key, value in keys.items() if key not in sizes})


def title_text(job: Job) -> Text:
    model = job.architecture
    active = f", {_count(model.active_parameters)} active" * (model.active_parameters < model.parameters)
    return Text.assemble(
        (model.model_type.removesuffix("_text"), "bold"),
        f"  {_count(model.parameters)} parameters{active}",
        ("  on  ", FAINT),
        (counted(job.gpus, "GPU"), "bold"),
        (f" of {job.hardware.name}", FAINT),
    )


def _count(number: int) -> str:
    power = min((len(str(number)) - 1) // 3, 4)
    return f"{number / 1000**power:.3g}{' KMBT'[power].strip()}"


def _batch(job: Job) -> Text:
    batches = counted(job.microbatches, "micro-batch", "micro-batches")
    sequences = counted(job.global_batch, "sequence")
    return Text(f"{sequences} of {job.sequence:,} tokens, in {batches} of {job.micro_batch}")


def _layout(job: Job) -> Text:
    hybrid = f" in groups of {job.shards}" * (job.shards < job.dp * job.cp)
    chunks = f" with {job.chunks} chunks" * (job.chunks > 1)
    notes = {
        f"ZeRO-{job.zero}{hybrid}": job.zero,
        f"experts over {job.ep}": job.ep > 1,
        f"{job.schedule}{chunks}": job.pp > 1,
        "sequence parallel": job.sequence_parallel and job.tp > 1,
        f"context by {job.context.replace('_', '-')}": job.cp > 1,
        f"{job.recompute.replace('none', 'no')} recomputation": True,
    }
    return Text(", ".join(note for note, applies in notes.items() if applies))


def software_text(job: Job) -> Text:
    notes = [job.framework or "PyTorch", *["compiled"] * job.compile, job.dtype]
    return Text(", ".join([*notes, f"{job.gradient_dtype} gradients", f"{job.attention} attention"]), FAINT)


def _advice(found: Estimate) -> list[RenderableType]:
    if not found.advice:
        answer = "no single change is much faster" if found.fits else "no single change saves much memory"
        return section("Try", Text(f"{answer}; `spmd tune` tries them together", FAINT))
    grid = rows(Column(), Column(justify="right"), Column(justify="right"), Column(justify="right"), Column())
    for change in found.advice:
        grid.add_row(*_change_row(found, change))
    if any(change.fits for change in found.advice):
        answer = "to make it faster" if found.fits else "to make it fit"
    else:
        answer = "no single change makes it fit; `spmd tune` tries them together"
    return section("Try", Text(answer, FAINT), grid)


def _change_row(found: Estimate, change: Change) -> list[Text]:
    more = change.step_time / found.step_time - 1
    return [
        Text(_change_flags(found.record, change.keys), "bold"),
        Text(seconds(change.step_time)),
        Text(f"{more:+.0%}", GOOD if more < 0 else FAINT),
        Text(human_bytes(change.needed_memory)),
        verdict_text(change.fits, "fits" if change.fits else "too much"),
    ]
