"""How a layout divides a job's sizes, and whether it can. Nothing here traces or plans."""

from collections.abc import Iterator
from typing import NamedTuple

from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import MAX_RANKS
from spmd.planning.settings import MAX_TASKS

from .job import MATERIALIZED, Job


class _Division(NamedTuple):
    parts: int
    parts_name: str
    size: int
    size_name: str


def require_workable(job: Job) -> None:
    """Refuse a layout that cannot work, with all that is wrong with it."""
    if found := faults(job):
        raise SpmdError(f"this layout cannot work: {'; '.join(found)}")


def faults(job: Job) -> list[str]:
    found = [
        f"{parts_name} = {parts:,} does not divide {size_name}, {size:,}"
        for parts, parts_name, size, size_name in _divisions(job)
        if size % parts
    ]
    model = job.architecture
    if job.stages > len(model.layers):
        found.append(f"pp × chunks = {job.stages:,} stages are more than the {len(model.layers)} layers")
    if job.ep > 1 and not any(layer.routed for layer in model.layers):
        found.append(f"ep = {job.ep:,}, but the model has no experts")
    if job.cp > 1 and job.context == "ring" and job.attention in MATERIALIZED:
        found.append(f"{job.attention} attention has no ring; choose another, or the context all_to_all")
    if job.gpus > MAX_RANKS:
        found.append(f"{job.gpus:,} GPUs are above the limit of {MAX_RANKS:,}")
    if job.stages * job.microbatches > MAX_TASKS:
        found.append(
            f"{job.stages:,} stages of {job.microbatches:,} micro-batches "
            f"are above the limit of {MAX_TASKS:,} tasks"
        )
    return found


def _divisions(job: Job) -> Iterator[_Division]:
    """The vocabulary may be cut unevenly: frameworks pad it."""
    model, tp, cp = job.architecture, job.tp, job.cp
    yield _Division(job.dp * job.micro_batch, "dp × micro_batch", job.global_batch, "global_batch")
    yield _Division(job.shards, "shard_group", job.dp * cp, "dp × cp")
    parts, name = (tp * cp, "tp × cp") if cp > 1 and job.context == "all_to_all" else (tp, "tp")
    yield _Division(parts, name, model.heads, "the attention heads")
    if model.kv_heads != model.heads:
        yield _Division(parts, name, model.kv_heads, "the key-value heads")
    if not all(layer.routed for layer in model.layers):
        yield _Division(tp, "tp", model.mlp_width, "the MLP's width")
    if tp > 1 and (job.sequence_parallel or job.ep > 1):
        yield _Division(tp * cp, "tp × cp" if cp > 1 else "tp", job.sequence, "the sequence")
    else:
        yield _Division(cp, "cp", job.sequence, "the sequence")
    if model.experts and any(layer.routed for layer in model.layers):
        yield _Division(job.ep, "ep", model.experts.count, "the experts")
        yield _Division(job.ep, "ep", job.dp * cp * tp, "a stage's ranks")
        picks = job.sequence // (cp * tp) * model.experts.per_token
        yield _Division(job.ep, "ep", picks, "the experts that a rank's part of a sequence picks")
        if job.ep == 1 or model.experts.shared:
            yield _Division(tp, "tp", model.experts.width, "an expert's width")


def layers_per_stage(job: Job) -> list[int]:
    """As evenly as can be. The last stage, which has the head, is the first to get fewer; then the first."""
    least, longer = divmod(len(job.architecture.layers), job.stages)
    shorter = [job.stages - 1, 0, *range(1, job.stages - 1)][: job.stages - longer]
    return [least + (stage not in shorter) for stage in range(job.stages)]
