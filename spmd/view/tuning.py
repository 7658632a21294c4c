"""Draws a search: the ranked layouts, the near misses and why they miss, and how far the search got."""

from string import ascii_lowercase

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.text import Text

from spmd.jobs.estimates import Estimate
from spmd.jobs.job import LAYOUT_KEYS, Job
from spmd.jobs.trust import MEMORY_ERROR
from spmd.jobs.tuning.results import Tuning

from .bars import section
from .estimates import as_flags, software_text, title_text
from .plan_listing import seconds
from .style import BAD, FAINT, GOOD, NOTE, Either, counted, human_bytes, table, verdict_text
from .summaries import warning_section

_SHORT = {"zero_bubble": "zb", "interleaved": "1f1b", "all_to_all": "a2a"}


def draw_tuning(tuning: Tuning) -> RenderableType:
    ranked = {str(rank): found for rank, found in enumerate(tuning.ranking, 1)}
    missed = dict(zip(ascii_lowercase, tuning.near_misses, strict=False))
    first = next(iter((ranked | missed).values()))
    job = first.record
    batch = Text(f"{counted(job.global_batch, 'sequence')} of {job.sequence:,} tokens")
    batch.append(f", {human_bytes(job.hardware.memory)} on each GPU")
    trust = [Text(line, NOTE if index else FAINT) for index, line in enumerate(first.trust)]
    return Group(
        title_text(job),
        *section("Job", Text("\n").join([batch, software_text(job)])),
        *warning_section({"warning": job.hardware.warning(job.gpus)}),
        *section("Best", _best(first) if ranked else verdict_text(False, "nothing fits")),
        Text(),
        Either(*(_layouts(ranked, missed, wide) for wide in (True, False))),
        *(
            section("Room", _room(first, tuning.with_room))
            if ranked and tuning.with_room is not first
            else ()
        ),
        *(section("Too large", Text("\n").join(map(_why, missed, missed.values()))) if missed else ()),
        *section("Search", _extent(tuning)),
        *section("Trust", Text("\n").join(trust)),
    )


def layout_options(job: Job) -> dict[str, object]:
    """The options that give a job's layout, without those at their defaults."""
    chosen = {key: getattr(job, key) for key in LAYOUT_KEYS if getattr(job, key) != getattr(Job, key)}
    mesh = ",".join(f"{dim}={chosen.pop(dim)}" for dim in ("dp", "tp", "pp", "cp") if dim in chosen)
    return {"mesh": mesh or None} | chosen


def _room(best: Estimate, roomy: Estimate | None) -> Text:
    tight = Text(f"Row 1 is within {MEMORY_ERROR:.0%} of the GPU's memory", NOTE)
    if roomy is None:
        return Text.assemble(tight, ", as is every estimated layout that fits.")
    cost = (
        f"needs {human_bytes(roomy.needed_memory)}, for {roomy.step_time / best.step_time - 1:.1%} more time"
    )
    flags = as_flags(layout_options(roomy.record)) or "every layout option at its default"
    return Text.assemble(tight, f". The fastest estimated layout with room {cost}:\n", (flags, "bold"))


def _best(found: Estimate) -> Text:
    speed = f"  a step, {found.tokens_per_gpu_second:,.0f} tokens a second on each GPU, MFU {found.mfu:.1%}"
    return Text.assemble((seconds(found.step_time), "bold"), (speed, FAINT))


def _layouts(ranked: dict[str, Estimate], missed: dict[str, Estimate], wide: bool) -> RenderableType:
    """A mesh dim that is 1 in every row has no column."""
    rows = ranked | missed
    best = next(iter(ranked.values()), None)
    cells = {
        label: _layout(found.record, wide) | _figures(found, best, wide) for label, found in rows.items()
    }
    dims = [
        dim for dim in ("tp", "pp", "cp", "ep") if all(getattr(f.record, dim) == 1 for f in rows.values())
    ]
    headers = [header for header in next(iter(cells.values())) if header.removeprefix(">") not in dims]
    grid = table("", *headers)
    grid.padding = (0, 1, 0, 0)
    for label, own in cells.items():
        if ranked and label == ascii_lowercase[0]:
            grid.add_section()
        mark = Text(label, BAD if label in missed else GOOD if label == "1" else FAINT)
        grid.add_row(mark, *map(own.__getitem__, headers), style="bold" if label == "1" else "")
    return Group(grid, *_legend([found.record for found in rows.values()], wide))


def _layout(job: Job, wide: bool) -> dict[str, Text]:
    def word(value: str) -> str:
        return value if wide else _SHORT.get(value, value)

    def dim(size: int, manner: str) -> Text:
        return Text.assemble(str(size), (f" {manner}".rstrip(), FAINT)) if size > 1 else Text("1", FAINT)

    hybrid = f"/{job.shards}" * (job.zero > 0 and job.shards < job.dp * job.cp)
    return {
        "dp": dim(job.dp, ""),
        "tp": dim(job.tp, "sp" * job.sequence_parallel),
        "pp": dim(job.pp, word(job.schedule) + f"×{job.chunks}" * (job.chunks > 1)),
        "cp": dim(job.cp, word(job.context)),
        "ep": dim(job.ep, ""),
        "ZeRO": Text.assemble(str(job.zero), (hybrid, FAINT)),
        "micro": Text(str(job.micro_batch)),
        "recompute": Text(job.recompute, FAINT if job.recompute == "none" else ""),
    }


def _figures(found: Estimate, best: Estimate | None, wide: bool) -> dict[str, Text]:
    figures = {">step": Text(_aligned_seconds(found.step_time, (best or found).step_time))}
    if wide and best:
        figures[">"] = Text(f"{found.step_time / best.step_time - 1:+.1%}" * (found is not best), FAINT)
    return figures | {
        ">MFU": Text(f"{found.mfu:.1%}" if wide else f"{found.mfu:.0%}"),
        ">GiB": Text(f"{found.needed_memory / 2**30:,.1f}", "" if found.fits else BAD),
    }


def _aligned_seconds(time: float, beside: float) -> str:
    """In the unit and with the digits that suit the time `beside` it."""
    scale, unit = (1, "s") if beside >= 1 else (1000, "ms")
    return f"{time * scale:,.{max(3 - len(str(int(beside * scale))), 0)}f} {unit}"


def _legend(jobs: list[Job], wide: bool) -> list[RenderableType]:
    meanings = {
        "sp: sequence parallel": any(job.sequence_parallel and job.tp > 1 for job in jobs),
        "×: chunks": any(job.stages > job.pp for job in jobs),
        "/: shard group": any(job.zero and job.shards < job.dp * job.cp for job in jobs),
        "zb: zero bubble": not wide and any(job.schedule == "zero_bubble" and job.pp > 1 for job in jobs),
        "a2a: all-to-all": not wide and any(job.context == "all_to_all" and job.cp > 1 for job in jobs),
    }
    used = [Text(meaning, FAINT) for meaning, is_used in meanings.items() if is_used]
    return [Text(), Columns(used, padding=(0, 3))] if used else []


def _why(label: str, found: Estimate) -> Text:
    largest = sorted(found.memory.items(), key=lambda item: -item[1])[:2]
    held = ", ".join(f"{kind} {human_bytes(size)}" for kind, size in largest)
    excess = human_bytes(found.needed_memory - found.record.hardware.memory)
    return Text.assemble((label, BAD), f"  {excess} over", (f"  {held}", FAINT))


def _extent(tuning: Tuning) -> Text:
    tried = f"{tuning.estimated:,} of {counted(tuning.layouts, 'layout')} estimated"
    if tuning.estimated == tuning.layouts:
        return Text(tried)
    if tuning.proven:
        return Text(f"{tried}; bounds rule out the rest")
    return Text.assemble(f"{tried}, the most promising first", ("; --budget tries more", FAINT))
