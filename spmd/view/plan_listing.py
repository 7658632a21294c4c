"""Lists a plan's steps, with repeated layers folded."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec

from .style import FAINT, NOTE, dims_text, per_rank, spec_text, table

Data: TypeAlias = Mapping[str, Any]

MAX_ROWS = 40
"""A longer listing shows only the collectives, with a line for the ops between them."""


def mesh_of(plan: Data) -> ProcessMesh:
    return ProcessMesh(plan["process_ids"], plan["dim_names"])


def peaks_of(plan: Data) -> list[int]:
    """Of each slice of the mesh along a pipeline."""
    schedule = plan.get("schedule")
    return [row["peak_memory"] for row in schedule["submeshes"]] if schedule else [plan["peak_memory"]]


def is_short(plan: Data) -> bool:
    """Whether all its steps can be listed, once repeats are folded."""
    hidden: int = sum((repeat["times"] - 1) * repeat["period"] for repeat in plan["repeats"])
    return len(plan["steps"]) - hidden <= MAX_ROWS


class Writer:
    """Writes the parts of one plan's JSON."""

    def __init__(self, plan: Data) -> None:
        self.mesh = mesh_of(plan)
        self._ranks = self.mesh.size // len(peaks_of(plan))

    def received(self, step: Data) -> str:
        """By a rank of the step's stage."""
        return per_rank(step["bytes"], self._ranks)

    def spec(self, text: str) -> Text:
        return spec_text(TensorSpec.parse(text, self.mesh))

    def specs(self, texts: Sequence[str]) -> Text:
        return Text(", ").join(map(self.spec, texts))

    def collective(self, step: Data) -> Text:
        dims = dims_text(self.mesh, map(self.mesh.dim, step["mesh_dims"]))
        return Text.assemble((step["kind"], "bold"), " over " * bool(dims), dims)

    @staticmethod
    def place(entry: Data) -> Text:
        where = f"{os.path.basename(entry['file'])}:{entry['line']}" if entry["line"] else entry["file"]
        where += f" ({entry['module']})" if entry.get("module") else ""
        if entry.get("recomputed"):
            return Text.assemble((where, FAINT), (" recomputed", NOTE))
        return Text(where + " backward" * entry["gradient"], FAINT)


def seconds(time: float | None) -> str:
    if time is None:
        return "? s"
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if time >= size:
            return f"{time / size:.3g} {unit}" if time < 1000 * size else f"{time:,.0f} s"
    return "< 1 ns" if time else "0 s"


def draw_steps(plan: Data, writer: Writer, everything: bool) -> RenderableType | None:
    """In a brief listing, a stage that does just what an earlier one does gets one line."""
    steps, grid = plan["steps"], table(">", "", ">")
    brief = not (everything or is_short(plan))
    stages: dict[Hashable, int] = {}
    for (stage, phase), group in groupby(range(len(steps)), key=lambda index: _part(steps[index])):
        own = list(group)
        if phase != "step":
            alike = (phase, *((step["kind"], *step["outputs"]) for step in steps[own[0] : own[-1] + 1]))
            model = stages.setdefault(alike, stage) if brief else stage
            grid.add_row("", _heading(plan, steps[own[0]], model), "")
            if model != stage:
                continue
        for start, shown, times in _folded(steps, plan["repeats"], own[0], own[-1] + 1):
            if times > 1:
                last = start + times * len(shown)
                grid.add_row("", Text(f"── {times} times: steps {start + 1:,} to {last:,} ──", NOTE), "")
            _add_rows(grid, writer, list(enumerate(shown, start + 1)), brief)
            if times > 1:
                grid.add_row("", Text("── end of the repeat ──", NOTE), "")
    return grid if steps else None


def _part(step: Data) -> tuple[int, str]:
    return step.get("stage", 0), step.get("phase", "step")


def _heading(plan: Data, first: Data, model: int) -> Text:
    stage, phase = _part(first)
    name = {"prepare": "before the loop", "weight": "weight gradients"}.get(phase, phase)
    name = f"stage {stage}, {name}" if plan["schedule"]["stages"] > 1 else name
    note = f" as in stage {model}" if model != stage else f" ×{first['times']:,}" * (first["times"] > 1)
    return Text.assemble((name, "bold"), (note, FAINT))


def _folded(
    steps: Sequence[Data], repeats: Sequence[Data], done: int, stop: int
) -> Iterator[tuple[int, Sequence[Data], int]]:
    """Between two steps: where each stretch starts, its steps, and how many times in a row they occur."""
    for repeat in repeats:
        start, period, times = repeat["start"], repeat["period"], repeat["times"]
        if done <= start < stop:
            yield done, steps[done:start], 1
            yield start, steps[start : start + period], times
            done = start + times * period
    yield done, steps[done:stop], 1


def _add_rows(grid: Table, writer: Writer, steps: list[tuple[int, Data]], brief: bool) -> None:
    for local, group in groupby(steps, key=lambda entry: entry[1]["bytes"] == 0):
        run = list(group)
        if local and brief:
            kinds = list(dict.fromkeys(step["kind"] for _, step in run))
            names = ", ".join(kinds[:5]) + ", …" * (len(kinds) > 5)
            if again := sum(step.get("recomputed", False) for _, step in run):
                names += " (recomputed)" if again == len(run) else f" ({again} recomputed)"
            grid.add_row(
                Text(f"{run[0][0]:,}", FAINT),
                Text(f"{len(run)} local steps: {names}" if len(run) > 1 else names, FAINT),
                "",
            )
            continue
        for number, step in run:
            grid.add_row(
                Text(f"{number:,}", FAINT),
                _describe(writer, step),
                "" if local else writer.received(step),
            )


def _describe(writer: Writer, step: Data) -> RenderableType:
    if step["is_op"]:
        return Text.assemble(
            step["kind"], (" → ", FAINT), writer.specs(step["outputs"]), "  ", writer.place(step)
        )
    change = Text(" → ").join(map(writer.spec, step["inputs"] + step["outputs"]))
    heading = Text.assemble(writer.collective(step), "  ", change)
    if step["bytes"] == 0:
        return Text.assemble(heading, "  ", writer.place(step))
    return Group(heading, Text.assemble(("└ ", FAINT), writer.place(step), "  ", (step["reason"], "italic")))
