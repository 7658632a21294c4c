"""What lies below a plan's first screen: its collectives, and its memory step by step."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from .plan_listing import Data, Writer, peaks_of, seconds
from .style import FAINT, Either, bytes_text, human_bytes, per_rank, table

TOP = 5
PLOT_WIDTH, PLOT_HEIGHT = 60, 5


class _Row(NamedTuple):
    name: Text
    bytes: int
    spec: Text
    place: Text


def draw_collectives(plan: Data, writer: Writer) -> RenderableType | None:
    """A rank's figures are means over all ranks."""
    grid, slices = (
        table("collective", ">bytes a rank", ">time a rank", ">count", ">bytes in all"),
        len(peaks_of(plan)),
    )
    for entry in sorted(plan["collectives"], key=lambda entry: -(entry["bytes"] or 0)):
        grid.add_row(
            writer.collective(entry),
            per_rank(entry["bytes"], writer.mesh.size),
            seconds(entry["time"] and entry["time"] / slices),
            f"{entry['count']:,}",
            bytes_text(entry["bytes"]),
        )
    return grid if plan["collectives"] else None


def draw_costliest(plan: Data, writer: Writer) -> RenderableType | None:
    """The same collective in every layer counts as one."""
    alike = defaultdict(list)
    for step in plan["steps"]:
        if step["bytes"]:
            alike[step["kind"], *step["inputs"], *step["outputs"], step["line"], step["gradient"]].append(
                step
            )
    rows = []
    for steps in sorted(alike.values(), key=lambda steps: -len(steps) * steps[0]["bytes"])[:TOP]:
        step = steps[0]
        times = len(steps) * step.get("times", 1)
        what = Text.assemble(writer.collective(step), (f" ×{times:,}" * (times > 1), FAINT))
        received = -(-len(steps) * step["bytes"] // writer.mesh.size)
        rows.append(_Row(what, received, writer.spec(step["inputs"][0]), writer.place(step)))
    return _ranking(rows) if rows else None


def draw_memory(plan: Data, writer: Writer) -> RenderableType | None:
    if not plan["peak_memory"] or not plan["steps"]:
        return None
    alike = defaultdict(list)
    for tensor in plan["live_at_peak"]:
        alike[tensor["spec"], tensor["line"], tensor["gradient"]].append(tensor)
    rows = []
    for tensors in alike.values():
        first, more = tensors[0], sum(tensor.get("copies", 1) for tensor in tensors) - 1
        name = Text.assemble(first["name"], (f" and {more:,} more" * bool(more), FAINT))
        size = sum(tensor["bytes"] for tensor in tensors)
        rows.append(_Row(name, size, writer.spec(first["spec"]), writer.place(first)))
    rows = sorted(rows, key=lambda row: -row.bytes)[:TOP]
    peaks = peaks_of(plan)
    own = [step for step in plan["steps"] if step.get("stage", 0) % len(peaks) == peaks.index(max(peaks))]
    plot = _plot([step["memory"] for step in own] or peaks)
    return Group(plot, Text(), Text("largest live at the peak", FAINT), _ranking(rows))


def _ranking(rows: Sequence[_Row]) -> RenderableType:
    """One line for each row, or else two, so that no spec is broken."""
    wide, narrow = table(">", "", "", ""), table(">", "")
    for name, count, spec, place in rows:
        wide.add_row(bytes_text(count), name, spec, place)
        narrow.add_row(bytes_text(count), Text.assemble(name, "\n", ("└ ", FAINT), spec, "  ", place))
    return Either(wide, narrow)


def _plot(values: Sequence[int]) -> RenderableType:
    """Each column is as high as the highest of its steps."""
    count, peak = len(values), max(values)
    width = min(count * min(max(PLOT_WIDTH // count, 1), 4), PLOT_WIDTH)
    starts = [column * count // width for column in range(width + 1)]
    heights = [round(8 * PLOT_HEIGHT * max(values[a : max(b, a + 1)]) / peak) for a, b in pairwise(starts)]
    grid = table(">", "")
    for row in reversed(range(PLOT_HEIGHT)):
        bars = "".join(" ▁▂▃▄▅▆▇█"[min(max(height - 8 * row, 0), 8)] for height in heights)
        label = human_bytes(peak) if row == PLOT_HEIGHT - 1 else "0" * (row == 0)
        grid.add_row(Text(label, FAINT), Text(bars, "blue", no_wrap=True, overflow="crop"))
    grid.add_row("", Text("step 1" + f"{count:,}".rjust(width - 6) * (width > 9), FAINT))
    return grid
