"""A plan's tasks in time, and where the time goes, as plain data."""

from collections.abc import Sequence

from spmd.cost.timeline import Breakdown, Slot, Timeline
from spmd.ir.instructions import Executable


def schedule_json(
    executable: Executable, timeline: Timeline, peaks: Sequence[int]
) -> dict[str, object] | None:
    """None for a program that is neither cut into micro-batches nor into stages."""
    settings = executable.settings
    if settings.stages == 1 and settings.microbatches == 1:
        return None
    own: list[list[Slot]] = [[] for _ in settings.submeshes]
    for slot in timeline.slots:
        own[executable.submesh(slot.fragment)].append(slot)
    return {
        "name": settings.schedule,
        "mesh_dim": None if settings.along is None else settings.submeshes[0].dim_names[settings.along],
        "stages": settings.stages,
        "microbatches": settings.microbatches,
        "submeshes": [
            _submesh_json(tasks, timeline.duration, peak) for tasks, peak in zip(own, peaks, strict=True)
        ],
    }


def _submesh_json(slots: Sequence[Slot], end: float, peak: int) -> dict[str, object]:
    busy = sum(slot.end - slot.start for slot in slots)
    return {
        "peak_memory": peak,
        "bubble": max(1 - busy / end, 0.0) if end else 0.0,
        "tasks": [
            {
                "stage": fragment.part.stage,
                "phase": fragment.part.phase,
                "microbatch": microbatch if fragment.part.looped else None,
                "start": start,
                "end": stop,
            }
            for fragment, microbatch, start, stop in slots
            if fragment.instructions
        ],
    }


def breakdown_json(breakdown: Breakdown) -> dict[str, object]:
    by_dims = {
        key: [{"mesh_dims": list(dims), "time": time} for dims, time in seconds.items() if time]
        for key, seconds in (("exposed", breakdown.exposed), ("hidden", breakdown.hidden))
    }
    return breakdown._asdict() | by_dims
