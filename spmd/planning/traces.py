"""A plan's timeline in Chrome's trace format, which Perfetto opens."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import TypeAlias

from spmd.cost.streams import COMPUTE, Event
from spmd.cost.timeline import Slot, Timeline
from spmd.ir.instructions import Compute, Executable, Fragment, Start
from spmd.ir.tasks import Task

_Json: TypeAlias = dict[str, object]

MAX_TASKS, MAX_EVENTS = 20_000, 80_000
"""Together they make about 20 MB."""
TASKS = "tasks"
"""The track above the streams."""


def chrome_trace(name: str, executable: Executable, timeline: Timeline) -> _Json:
    """A process for each slice of a pipeline, with a track for its tasks and one for each stream.

    If that is too much, the micro-batches in the middle lose their kernels first, and then their tasks.
    """
    last = executable.settings.microbatches - 1
    slots = [slot for slot in timeline.slots if slot.fragment.instructions]
    slots.sort(key=lambda slot: (min(slot.microbatch, last - slot.microbatch), slot.microbatch))
    events_of, tracks = cache(timeline.events), _Tracks(executable)
    found: list[_Json] = []
    room, left_out = MAX_EVENTS, 0
    for slot in slots[:MAX_TASKS]:
        events = events_of(slot.fragment)
        shown = events[:room] if len(events) <= room or not slot.microbatch else []
        room, left_out = room - len(shown), left_out + len(events) - len(shown)
        task = {"name": _task_name(slot), "cat": slot.fragment.part.phase, **_span(slot.start, slot.end)}
        found.append(task | tracks.of(slot.fragment, TASKS))
        found += [_event(event, slot.start) | tracks.of(slot.fragment, _track(event)) for event in shown]
    omissions = {"tasks_left_out": len(slots[MAX_TASKS:]), "events_left_out_of_tasks": left_out}
    return {
        "traceEvents": [*tracks.names(), *found],
        "displayTimeUnit": "ms",
        "otherData": {"plan": name, "times": "estimated", **omissions},
    }


class _Tracks:
    """Numbers the processes and their threads, from 1 since Perfetto keeps 0 for the kernel."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._numbers: dict[tuple[int, str], int] = {}

    def of(self, fragment: Fragment, stream: str) -> _Json:
        submesh = self._executable.submesh(fragment)
        first = len(self._executable.settings.submeshes) + 1
        thread = self._numbers.setdefault((submesh, stream), first + len(self._numbers))
        return {"pid": submesh + 1, "tid": thread}

    def names(self) -> Iterator[_Json]:
        settings = self._executable.settings
        count = len(settings.submeshes)
        for submesh in range(count):
            name = _stages(range(submesh, settings.stages, count)) if settings.pipeline else "each rank"
            process = {"ph": "M", "pid": submesh + 1}
            yield process | {"name": "process_name", "args": {"name": name}}
            yield process | {"name": "process_sort_index", "args": {"sort_index": submesh}}
        for (submesh, stream), number in self._numbers.items():
            thread = {"ph": "M", "pid": submesh + 1, "tid": number}
            order = {TASKS: 0, COMPUTE: 1}.get(stream, 2)
            yield thread | {"name": "thread_name", "args": {"name": stream}}
            yield thread | {"name": "thread_sort_index", "args": {"sort_index": order}}


def _stages(stages: Sequence[int]) -> str:
    return f"stage{'s' * (len(stages) > 1)} {', '.join(map(str, stages))}"


def _track(event: Event) -> str:
    computes = isinstance(event.instruction, Compute) and event.stream == COMPUTE
    return COMPUTE if computes else f"communication over {event.stream}"


def _task_name(slot: Slot) -> str:
    part = slot.fragment.part
    return str(Task(part.stage, part.phase, slot.microbatch)) if part.looped else part.phase


def _span(start: float, end: float) -> _Json:
    """In microseconds. Both ends are rounded to nanoseconds, so that neighbours never overlap."""
    first, last = round(start * 1e9), round(end * 1e9)
    return {"ph": "X", "ts": first / 1000, "dur": (last - first) / 1000}


def _event(event: Event, offset: float) -> _Json:
    step = event.instruction
    assert isinstance(step, Compute | Start)
    name = step.step.kind if isinstance(step, Start) else step.node.label
    details = {"result": ", ".join([str(var.spec) for var in step.results]), "at": str(step.node.scope)}
    span = _span(offset + event.start, offset + event.end)
    return {"name": name, "cat": step.node.scope.phase, **span, "args": details}
