"""The first screen of a plan or of an estimate, in sections. Each is drawn from a plan's JSON."""

from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.text import Text

from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.steps import total
from spmd.mesh.words import write_name

from .bars import Bars, Part, labelled, percent, section
from .plan_listing import Data, mesh_of, peaks_of, seconds
from .schedules import describe_schedule, draw_schedule
from .style import BAD, FAINT, NOTE, dims_text, human_bytes, mesh_style, per_rank, verdict_text

MIN_SHARE = 0.005
"""A smaller share of the time or of the traffic is not worth a row."""

_MEMORY_STYLES = {
    "weights": "bright_blue",
    "gradients": "cyan",
    "optimizer": "magenta",
    "activations": "green",
    "buffers": "yellow",
}


def time_section(plan: Data, remark: str) -> list[RenderableType]:
    """How long it takes, and where the busiest stage's time goes."""
    answer = Text.assemble((seconds(plan["time"]), "bold"), "  ", (remark, FAINT))
    if not (plan["time"] and (breakdown := plan.get("breakdown"))):
        return section("Time", answer)
    parts = [
        part for part in _time_parts(breakdown, mesh_of(plan)) if part.amount >= MIN_SHARE * plan["time"]
    ]
    return section("Time", answer, Bars(parts, plan["time"], seconds))


def _time_parts(breakdown: Data, mesh: ProcessMesh) -> Iterator[Part]:
    yield Part(Text("compute"), breakdown["compute"], "bright_blue")
    yield Part(Text("recomputation"), breakdown["recomputation"], "yellow")
    yield Part(Text("launching"), breakdown["launching"], "red")
    for entry in sorted(breakdown["exposed"], key=lambda entry: -entry["time"]):
        dims = list(map(mesh.dim, entry["mesh_dims"]))
        label = Text.assemble("exposed ", dims_text(mesh, dims), " traffic")
        yield Part(label, entry["time"], mesh_style(dims[0]) if dims else "white")
    yield Part(Text("bubble"), breakdown["bubble"], FAINT)


def memory_section(plan: Data, overheads: Mapping[str, int] | None = None) -> list[RenderableType]:
    """Whether it fits, and what the fullest rank holds at its peak.

    `overheads` names the bytes that are not the plan's but take room too, such as a CUDA context.
    """
    peak, capacity, overheads = plan["peak_memory"], plan["hardware"]["memory"], overheads or {}
    if peak is None:
        return section("Memory", Text.assemble(("? B", "bold"), ("  it depends on an unknown dim", FAINT)))
    taken = peak + sum(overheads.values())
    fits = taken <= capacity
    verdict = verdict_text(fits, f"{'fits' if fits else 'does not fit'} in {human_bytes(capacity)}")
    answer = Text.assemble((human_bytes(taken), "bold"), ("  on the fullest rank  ", FAINT), verdict)
    if not (peak and plan.get("memory")):
        return section("Memory", answer)
    parts = [Part(Text(kind), size, _MEMORY_STYLES[kind]) for kind, size in plan["memory"].items() if size]
    parts += [Part(Text(name), size, FAINT) for name, size in overheads.items() if size]
    if taken < capacity / 4:  # beside the capacity, the parts would be too thin to tell apart
        return section("Memory", answer, Bars(parts, taken, human_bytes))
    parts += [Part(Text("free", FAINT), capacity - taken)] * fits
    return section("Memory", answer, Bars(parts, capacity, human_bytes))


def mesh_section(plan: Data) -> list[RenderableType]:
    """What each mesh dim does, and what a rank receives along it."""
    mesh, entries = mesh_of(plan), plan["collectives"]
    count = sum(entry["count"] for entry in entries)
    answer = Text("nothing moves between ranks", FAINT)
    if count:
        answer = Text.assemble((per_rank(plan["bytes"], mesh.size), "bold"), ("  received by a rank", FAINT))
    groups = [[name] for name, size in zip(mesh.dim_names, mesh.shape, strict=True) if size > 1]
    lines = []
    for names in map(list, dict.fromkeys(map(tuple, [*groups, *(entry["mesh_dims"] for entry in entries)]))):
        moved = total(entry["bytes"] for entry in entries if entry["mesh_dims"] == names)
        if len(names) != 1 and moved is not None and moved < MIN_SHARE * (plan["bytes"] or 0):
            continue
        amount = Text(per_rank(moved, mesh.size), FAINT if moved == 0 else "")
        lines.append((_group_label(mesh, names), amount, _describe_group(plan, names)))
    return section("Mesh", answer, *[labelled(lines)] * bool(lines))


def _group_label(mesh: ProcessMesh, names: list[str]) -> Text:
    dims = list(map(mesh.dim, names))
    if len(dims) != 1:
        return dims_text(mesh, dims)
    return Text.assemble((write_name(names[0]), mesh_style(dims[0])), f"={mesh.shape[dims[0]]}")


def _describe_group(plan: Data, names: list[str]) -> Text:
    """A mesh dim's roles, and how much of the communication over these dims compute hides."""
    breakdown = plan.get("breakdown") or {}
    hidden, exposed = (
        sum(entry["time"] for entry in breakdown.get(key, ()) if entry["mesh_dims"] == names)
        for key in ("hidden", "exposed")
    )
    notes = [f"{percent(hidden / (hidden + exposed))} hidden"] if hidden > MIN_SHARE * exposed else []
    roles = plan.get("roles", {}).get(names[0]) if len(names) == 1 else None
    if roles == []:
        roles, notes = ["replicated"], ["no op is cut along it", *notes]
    elif roles is None and len(names) > 1:
        notes.insert(0, "together")
    words = [Text(", ".join(roles), "bold")] if roles else []
    return Text("  ").join(words + [Text(", ".join(notes), FAINT)] * bool(notes))


def bottleneck_section(plan: Data) -> list[RenderableType]:
    if not (found := plan.get("bottleneck")):
        return []
    mesh, cause, largest, share = mesh_of(plan), found["cause"], found["largest"], percent(found["share"])
    dims = dims_text(mesh, map(mesh.dim, found["mesh_dims"]))
    chiefly = f", chiefly {largest}" if largest else ""
    explanations = {
        "memory": f"it does not fit, and the largest part is the {largest}",
        "compute": f"{share} of the time{chiefly}",
        "recomputation": f"{share} of the time repeats the forward pass",
        "launching": f"for {share} of the time the device waits for the host",
        "communication": f"{share} of the time{chiefly}",
        "bubble": f"for {share} of the time the busiest stage waits for others",
    }
    name = Text.assemble(cause, " over " * bool(dims), dims, style=BAD if cause == "memory" else "bold")
    return section("Bottleneck", Text.assemble(name, ": ", explanations[cause]))


def schedule_section(plan: Data) -> list[RenderableType]:
    if not (schedule := plan.get("schedule")):
        return []
    chart = [draw_schedule(schedule, plan["hardware"]["memory"])] if len(peaks_of(plan)) > 1 else []
    return section("Schedule", describe_schedule(schedule), *chart)


def warning_section(plan: Data) -> list[RenderableType]:
    return section("Warning", Text(plan["warning"], NOTE)) if plan.get("warning") else []
