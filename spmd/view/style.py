"""The look that all views share. Colours are the terminal's own, and none carries meaning alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from spmd.mesh.dtypes import Array
from spmd.mesh.notation import spec_pieces
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.mesh.steps import Step
from spmd.mesh.words import write_name

from .escaping import printable

GOOD, BAD, NOTE, FAINT = "bold green", "bold red", "yellow", "dim"
_MESH_COLOURS = ("cyan", "magenta", "green", "bright_blue", "yellow", "red")


def mesh_style(dim: int) -> str:
    """A mesh dim has the same colour wherever it is named."""
    return _MESH_COLOURS[dim % len(_MESH_COLOURS)]


def mesh_text(mesh: ProcessMesh) -> Text:
    sizes = zip(mesh.dim_names, mesh.shape, strict=True)
    return Text(",").join(
        Text.assemble((write_name(name), mesh_style(dim)), f"={size}")
        for dim, (name, size) in enumerate(sizes)
    )


def dims_text(mesh: ProcessMesh, dims: Iterable[int]) -> Text:
    return Text(",").join(Text(write_name(mesh.dim_names[dim]), mesh_style(dim)) for dim in dims)


def spec_text(spec: TensorSpec | None) -> Text:
    """A spec in its notation, with its mesh dims in colour."""
    if spec is None:
        return Text("none", FAINT)
    pieces = spec_pieces(spec.shape, spec.dtype, spec.layout, spec.mesh)
    return Text.assemble(*(text if dim is None else (text, mesh_style(dim)) for text, dim in pieces))


def placed_text(spec: TensorSpec) -> Text:
    """A spec with its mesh."""
    mesh, ranks = spec.process_mesh, spec.process_mesh.mesh.ravel()
    text = Text.assemble(spec_text(spec), (" on ", FAINT), mesh_text(mesh))
    if (ranks != np.arange(mesh.size)).any():
        text.append(f" (ranks {abridged(ranks)})", FAINT)
    return text


def abridged(ranks: Array, join: str = ",") -> str:
    """`0,1,2`, or `0,8,…,1016`."""
    return join.join(map(str, ranks if len(ranks) <= 4 else [ranks[0], ranks[1], "…", ranks[-1]]))


def step_text(step: Step) -> Text:
    """`all_gather over tp`."""
    return Text.assemble((step.kind, "bold"), over_text(step.src.process_mesh, step.axes))


def over_text(mesh: ProcessMesh, dims: Sequence[int]) -> Text:
    """` over dp,tp`, or nothing for no dims."""
    return Text.assemble(" over " * bool(dims), dims_text(mesh, dims))


def human_bytes(count: float | None) -> str:
    """`512 B`, `1.5 KiB`, `64 MiB`; `? B` if it is unknown."""
    if count is None:
        return "? B"
    units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(units) - 1)
    value = count / 1024**power
    return f"{value:,.0f} {units[power]}" if value >= 100 else f"{value:.3g} {units[power]}"


def per_rank(count: int | None, ranks: int) -> str:
    """`human_bytes` of the mean share."""
    return human_bytes(count and count / ranks)


def bytes_text(count: int | None) -> Text:
    """`human_bytes` for a column, in which a zero recedes."""
    return Text(human_bytes(count), FAINT if count == 0 else "")


def exact_bytes(count: int | None) -> str:
    """`512 bytes`, or `6,291,456 bytes (6 MiB)`."""
    if count is None:
        return "an unknown number of bytes"
    return counted(count, "byte") + (f" ({human_bytes(count)})" if count >= 10 * 1024 else "")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def attrs_text(attrs: Mapping[str, object]) -> Text:
    """`axis=1 perm=[1,0]`, as the command line takes them."""
    return Text(" ").join(
        Text.assemble((f"{name}=", FAINT), write_value(value)) for name, value in attrs.items()
    )


def write_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(write_value, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else printable(str(value))


def verdict_text(ok: bool, word: str = "") -> Text:
    """`✓ ok` or `✗ FAILED`, or another word behind the mark."""
    return Text(f"✓ {word or 'ok'}", GOOD) if ok else Text(f"✗ {word or 'FAILED'}", BAD)


def table(*headers: str) -> Table:
    """A table that wraps and never cuts text short. A header that starts with `>` aligns to the right.

    Give it `Text` wherever a cell holds a user's words.
    """
    columns = [
        Column(Text(header.removeprefix(">")), justify="right" if header[:1] == ">" else "left")
        for header in headers
    ]
    for column in columns:
        column.overflow = "fold"
    return Table(
        *columns,
        box=box.SIMPLE_HEAD if any(header.removeprefix(">") for header in headers) else None,
        show_header=any(header.removeprefix(">") for header in headers),
        show_edge=False,
        pad_edge=False,
        header_style=FAINT,
        border_style=FAINT,
    )


def facts(rows: Iterable[tuple[str, RenderableType]]) -> Table:
    """Labels with their values beside them."""
    grid = table("", "")
    grid.columns[0].no_wrap = True
    for label, value in rows:
        grid.add_row(Text(label, FAINT), Text(value) if isinstance(value, str) else value)
    return grid


@dataclass(frozen=True)
class Either:
    """`wide` if it fits without wrapping, and otherwise `narrow`."""

    wide: RenderableType
    narrow: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        needed = console.measure(self.wide, options=options.update_width(10_000)).maximum
        yield self.wide if needed <= options.max_width else self.narrow


def indented(content: RenderableType, by: int = 2) -> Padding:
    return Padding(content, (0, 0, 0, by), expand=False)
