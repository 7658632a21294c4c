"""Draws when each stage of a pipeline does what."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from .plan_listing import Data, seconds
from .style import BAD, FAINT, counted, human_bytes, table

_PHASES = {
    "forward": ("F", "blue", "forward"),
    "backward": ("B", "green", "backward"),
    "weight": ("W", "magenta", "weight gradient"),
    "prepare": ("P", "yellow", "before the loop"),
    "update": ("U", "yellow", "update"),
}
"""A letter, a colour and a meaning."""
_IDLE = "·"
MAX_WIDTH = 160


def describe_schedule(schedule: Data) -> Text:
    """`1f1b, 4 stages, 8 micro-batches, 27% idle`."""
    microbatches = counted(schedule["microbatches"], "micro-batch", "micro-batches")
    if schedule["stages"] == 1:
        return Text(microbatches, "bold")
    idle = sum(row["bubble"] for row in schedule["submeshes"]) / len(schedule["submeshes"])
    return Text.assemble(
        (schedule["name"], "bold"), f", {schedule['stages']} stages, {microbatches}, {idle:.0%} idle"
    )


def draw_schedule(schedule: Data, capacity: int) -> RenderableType:
    """A row for each slice of the mesh. Memory above `capacity` is flagged."""
    rows = schedule["submeshes"]
    phases = {task["phase"] for row in rows for task in row["tasks"] if task["end"] > task["start"]}
    keys = [
        Text.assemble((letter, colour), (f" {meaning}", FAINT))
        for phase, (letter, colour, meaning) in _PHASES.items()
        if phase in phases
    ]
    return Group(_Chart(schedule, capacity), Text("  ").join([*keys, Text(f"{_IDLE} idle", FAINT)]))


@dataclass(frozen=True)
class _Chart:
    schedule: Data
    capacity: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows, stages = self.schedule["submeshes"], self.schedule["stages"]
        end = max((task["end"] for row in rows for task in row["tasks"]), default=0)
        labels = [_stages(range(index, stages, len(rows))) for index in range(len(rows))]
        memories = [self._memory(row["peak_memory"]) for row in rows]
        taken = (
            max(map(len, ["stage", *labels])) + len("idle") + max(map(len, [Text("memory"), *memories])) + 9
        )
        width = min(max(options.max_width - taken, 10), MAX_WIDTH)
        grid = table(">stage", "0" + seconds(end).rjust(width - 1), ">idle", ">memory")
        for label, row, memory in zip(labels, rows, memories, strict=True):
            bar = _bar(row["tasks"], end, width, stages > len(rows))
            grid.add_row(label, bar, f"{row['bubble']:.0%}", memory)
        yield grid

    def _memory(self, peak: int) -> Text:
        return Text(f"✗ {human_bytes(peak)}", BAD) if peak > self.capacity else Text(human_bytes(peak))


def _stages(own: range) -> str:
    return ",".join(map(str, own)) if len(own) <= 2 else f"{own[0]},{own[1]},…"


def _bar(tasks: Sequence[Data], end: float, width: int, with_stage: bool) -> Text:
    """Each column shows the task that runs at its middle."""
    columns: list[int | None] = [None] * width
    for index, timed in enumerate(tasks if end else ()):
        start, stop = (round(timed[key] / end * width) for key in ("start", "end"))
        columns[start:stop] = [index] * (stop - start)
    runs = [(None if index is None else tasks[index], len(list(run))) for index, run in groupby(columns)]
    bar = Text(no_wrap=True, overflow="crop")
    for task, length in runs:
        if task is None:
            bar.append(_IDLE * length, FAINT)
            continue
        room = min(other for own, other in runs if own and own["phase"] == task["phase"])
        shade = "bright_" * ((task["microbatch"] or 0) % 2)
        bar.append(
            _label(task, room, with_stage).ljust(length, "─"), f"reverse {shade}{_PHASES[task['phase']][1]}"
        )
    return bar


def _label(task: Data, room: int, with_stage: bool) -> str:
    """As much of `2F0` as there is room for."""
    letter = _PHASES[task["phase"]][0]
    short = letter if task["microbatch"] is None else f"{letter}{task['microbatch']}"
    names = [f"{task['stage']}{short} "] * with_stage + [short, letter]
    return next(name for name in names if len(name) <= room)
