"""A plan's timeline in Chrome's trace format, which Perfetto opens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple, TypeAlias

from spmd.cost.streams import COMPUTE, Event
from spmd.cost.timeline import Slot, Timeline
from spmd.ir.instructions import Compute, Executable, Start
from spmd.ir.settings import Settings
from spmd.ir.tasks import Task

_Json: TypeAlias = dict[str, object]

MAX_TASKS, MAX_EVENTS = 20_000, 80_000
"""Together they make about 20 MB."""
TASKS = "tasks"
"""The track above the streams."""


class _Span(NamedTuple):
    """In whole nanoseconds, so that no rounding makes neighbours overlap."""

    start: int
    end: int
    label: _Json

    @classmethod
    def between(cls, start: float, end: float, label: _Json) -> "_Span":
        return cls(round(start * 1e9), round(end * 1e9), label)

    def to_json(self) -> _Json:
        return self.label | {"ph": "X", "ts": self.start / 1000, "dur": (self.end - self.start) / 1000}


def chrome_trace(name: str, executable: Executable, timeline: Timeline) -> _Json:
    """A process for each slice of a pipeline, with a track for its tasks and one for each stream.

    If that is too much, the micro-batches in the middle lose their kernels first, and then their tasks.
    """
    settings = executable.settings
    slots = [slot for slot in timeline.slots if slot.fragment.instructions]
    slots.sort(key=lambda slot: min(slot.microbatch, settings.microbatches - 0.5 - slot.microbatch))
    tracks: list[dict[str, list[_Span]]] = [defaultdict(list) for _ in settings.submeshes]
    events_of, label_of = cache(timeline.events), cache(_label)
    room, left_out = MAX_EVENTS, 0
    for slot in slots[:MAX_TASKS]:
        own, events = tracks[executable.submesh(slot.fragment)], events_of(slot.fragment)
        own[TASKS].append(_Span.between(slot.start, slot.end, {"name": _task_name(slot)}))
        shown = events[:room] if len(events) <= room or not slot.microbatch else []
        room, left_out = room - len(shown), left_out + len(events) - len(shown)
        for event in shown:
            start, end = slot.start + event.start, slot.start + event.end
            own[_track(event)].append(_Span.between(start, end, label_of(event.instruction)))
    omissions = {"tasks_left_out": len(slots[MAX_TASKS:]), "events_left_out": left_out}
    return {
        "traceEvents": list(_processes(settings, tracks)),
        "displayTimeUnit": "ms",
        "otherData": {"plan": name, "times": "estimated", **omissions},
    }


def _processes(settings: Settings, tracks: Sequence[dict[str, list[_Span]]]) -> Iterator[_Json]:
    """Numbers start at 1, and no thread has that of a process, as Perfetto takes them to be Linux's."""
    threads = count(len(tracks) + 1)
    for submesh, own in enumerate(tracks):
        stages = range(submesh, settings.stages, len(tracks))
        name = f"stage{'s' * (len(stages) > 1)} {', '.join(map(str, stages))}"
        process: _Json = {"pid": submesh + 1}
        yield from _named(process, "process", name if settings.pipeline else "each rank", submesh)
        for track in sorted(own, key=lambda track: (track != TASKS, track != COMPUTE, track)):
            for lane in _lanes(own[track]):
                thread = process | {"tid": (number := next(threads))}
                yield from _named(thread, "thread", track, number)
                yield from (span.to_json() | thread for span in lane)


def _named(owner: _Json, kind: str, name: str, position: int) -> Iterator[_Json]:
    yield owner | {"ph": "M", "name": f"{kind}_name", "args": {"name": name}}
    yield owner | {"ph": "M", "name": f"{kind}_sort_index", "args": {"sort_index": position}}


def _lanes(spans: Iterable[_Span]) -> list[list[_Span]]:
    """Perfetto drops what overlaps on one track, as a collective may that runs on into another task."""
    lanes: list[list[_Span]] = []
    for span in sorted(spans, key=lambda span: (span.start, span.end)):
        if free := next((lane for lane in lanes if lane[-1].end <= span.start + 1), None):
            start = max(span.start, free[-1].end)
            free.append(_Span(start, max(span.end, start), span.label))
        else:
            lanes.append([span])
    return lanes


def _track(event: Event) -> str:
    computes = isinstance(event.instruction, Compute) and event.stream == COMPUTE
    return COMPUTE if computes else f"traffic over {event.stream}"


def _task_name(slot: Slot) -> str:
    part = slot.fragment.part
    return str(Task(part.stage, part.phase, slot.microbatch)) if part.looped else part.phase


def _label(step: Compute | Start) -> _Json:
    details = {"result": ", ".join([str(var.spec) for var in step.results]), "at": str(step.node.scope)}
    name = step.step.kind if isinstance(step, Start) else step.node.label
    return {"name": name, "cat": step.node.scope.phase, "args": details}
