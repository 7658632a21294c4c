"""Draws a plan from its JSON, so that a saved one looks just like a fresh one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from rich.console import Group, RenderableType
from rich.text import Text

from spmd.mesh.words import write_name
from spmd.planning.plans import Plan

from .bars import section
from .plan_details import draw_collectives, draw_costliest, draw_memory
from .plan_listing import Data, Writer, draw_steps, is_short, mesh_of, peaks_of, seconds
from .style import (
    BAD,
    FAINT,
    GOOD,
    Either,
    bytes_text,
    counted,
    exact_bytes,
    indented,
    mesh_text,
    per_rank,
    table,
)
from .summaries import (
    bottleneck_section,
    memory_section,
    mesh_section,
    schedule_section,
    time_section,
    warning_section,
)

Detail: TypeAlias = Literal["summary", "steps", "all"]
"""Even the summary lists the steps of a short plan. With "all", no op and no tensor is left out."""

MAX_TENSORS = 12
_REMARKS = {
    "Costliest collectives": "  with the bytes that the average rank receives",
    "Steps": "  with the bytes that a rank receives",
}


def draw_plan(plan: Plan, detail: Detail = "summary") -> RenderableType:
    return draw_plan_data(plan.to_json(), detail)


def draw_plan_data(plan: Data, detail: Detail = "summary") -> RenderableType:
    """The first screen, and below it as much as is asked for."""
    writer, short = Writer(plan), is_short(plan)
    if detail != "summary":
        return Group(draw_first_screen(plan), draw_details(plan, detail == "all"))
    if short:
        below = {"Layouts": _layouts(plan, writer, _ends(plan)), "Steps": draw_steps(plan, writer, False)}
        return Group(draw_first_screen(plan), *_headed(below), Text(), _footer(plan, ""))
    chosen = [tensor for tensor in plan["inputs"] if not tensor["pinned"]]
    layouts = _headed({"Chosen layouts": _layouts(plan, writer, {"": chosen}) if chosen else None})
    hint = f"\nTo list its {len(plan['steps']):,} steps: --steps, or spmd.show(plan, steps=True)."
    return Group(draw_first_screen(plan), *layouts, Text(), _footer(plan, hint))


def draw_first_screen(plan: Data) -> RenderableType:
    mesh = mesh_of(plan)
    machine = f"  {counted(mesh.size, 'rank')} of {plan['hardware']['name']}"
    return Group(
        Text.assemble((plan["name"], "bold"), (" on ", FAINT), mesh_text(mesh), (machine, FAINT)),
        *warning_section(plan),
        *time_section(plan, _about_time(plan)),
        *memory_section(plan),
        *mesh_section(plan),
        *bottleneck_section(plan),
        *(section("Search", Text(_gap(plan["gap"]))) if plan["gap"] is not None else ()),
        *schedule_section(plan),
    )


def draw_details(plan: Data, everything: bool) -> RenderableType:
    writer = Writer(plan)
    sections = {
        "Layouts": _layouts(plan, writer, _ends(plan), everything),
        "Collectives": draw_collectives(plan, writer),
        "Costliest collectives": draw_costliest(plan, writer),
        "Memory of the fullest rank": draw_memory(plan, writer),
        "Steps": draw_steps(plan, writer, everything),
    }
    return Group(*_headed(sections), Text(), _footer(plan, ""))


def draw_comparison(plans: Sequence[Data], best: int | None) -> RenderableType:
    """A row for each mesh. An entry with an "error" has no plan, only its least memory."""
    grid = table("mesh", ">est. time", ">peak memory", ">bytes a rank", ">FLOPs a rank", "")
    for index, plan in enumerate(plans):
        mesh = mesh_of(plan)
        if "error" in plan:
            grid.add_row(
                mesh_text(mesh), "", bytes_text(plan["least_memory"]), "", "", Text(plan["error"], BAD)
            )
            continue
        memory = bytes_text(plan["peak_memory"])
        if (plan["peak_memory"] or 0) > plan["hardware"]["memory"]:
            memory = Text.assemble("✗ ", memory, style=BAD)
        figures = seconds(plan["time"]), memory, per_rank(plan["bytes"], mesh.size), _flops(plan["flops"])
        grid.add_row(mesh_text(mesh), *figures, Text("← fastest" * (index == best), GOOD))
    return grid


def _headed(sections: Mapping[str, RenderableType | None]) -> Iterator[RenderableType]:
    for heading, content in sections.items():
        if content is not None:
            yield from (
                Text(),
                Text.assemble((heading, "bold"), (_REMARKS.get(heading, ""), FAINT)),
                indented(content),
            )


def _about_time(plan: Data) -> str:
    if plan["time"] is None:
        return "it depends on an unknown dim"
    flops = f", for {_flops(plan['flops'])} on the busiest rank" * bool(plan["flops"])
    return f"an estimate{flops}"


def _footer(plan: Data, hint: str) -> Text:
    count = sum(entry["count"] for entry in plan["collectives"])
    collectives = f" in {counted(count, 'collective')}" * bool(count)
    return Text(f"In all, the plan moves {exact_bytes(plan['bytes'])}{collectives}.{hint}", FAINT)


def _flops(count: int | None) -> str:
    if count is None:
        return "? FLOP"
    power = min((len(str(count)) - 1) // 3, 6)
    return f"{count / 1000**power:.4g} {' kMGTPE'[power].strip()}FLOP"


def _ends(plan: Data) -> dict[str, Sequence[Data]]:
    return {"in": plan["inputs"], "out": plan["outputs"]}


def _layouts(
    plan: Data, writer: Writer, ends: Mapping[str, Sequence[Data]], everything: bool = False
) -> RenderableType:
    """One line for each tensor or set of like ones, or else two, so that no name is broken."""
    wide, narrow = table("", "", "", ""), table("", "")
    for label, tensors in ends.items():
        alike = defaultdict(list)
        for index, tensor in enumerate(tensors):
            folded = not everything and len(tensors) > MAX_TENSORS
            alike[(tensor["spec"], tensor["pinned"]) if folded else index].append(tensor)
        groups = list(alike.values())
        shown = groups if everything else groups[:MAX_TENSORS]
        for row, (first, *rest) in enumerate(shown):
            name = Text.assemble(first["name"], (f" and {len(rest):,} more" * bool(rest), FAINT))
            how = Text("pinned" if first["pinned"] else "chosen", FAINT)
            if len(peaks_of(plan)) > 1:
                how.append(_slices(plan, [first, *rest]))
            side, spec = Text(label * (row == 0), FAINT), writer.spec(first["spec"])
            wide.add_row(side, name, spec, how)
            narrow.add_row(side, Text.assemble(name, "\n", ("└ ", FAINT), spec, "  ", how))
        if hidden := sum(map(len, groups[len(shown) :])):
            for grid in (wide, narrow):
                grid.add_row("", Text(f"… and {hidden:,} others", FAINT))
    return Either(wide, narrow)


def _slices(plan: Data, tensors: Sequence[Data]) -> str:
    """`, on pp 0,3`."""
    own = sorted({submesh for tensor in tensors for submesh in tensor["submeshes"]})
    listed = f"{own[0]}-{own[-1]}" if 2 < len(own) == own[-1] - own[0] + 1 else ",".join(map(str, own))
    return f", on {write_name(plan['schedule']['mesh_dim'])} {listed}"


def _gap(gap: float) -> str:
    if gap > 0.1:
        return f"gap to the optimum unknown: the lower bound, {gap:.0%} below, is too loose to tell"
    return "optimal" if gap < 5e-5 else f"within {gap:.2%} of the optimum"
