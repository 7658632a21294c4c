"""A whole and its parts: a row for each part, whose bar starts where that of the row above ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Column, Table
from rich.text import Text

from .style import BAD, FAINT, indented

HEADING_WIDTH, LABEL_WIDTH, AMOUNT_WIDTH = 12, 19, 9
"""All sections of a summary share these columns."""
MIN_BAR, MAX_BAR = 10, 64


class Part(NamedTuple):
    label: Text
    amount: float
    style: str = ""
    """Without one, the row has no bar."""


@dataclass(frozen=True)
class Bars:
    """Shares are of `whole`. What the parts have beyond it is drawn as an overflow."""

    parts: Sequence[Part]
    whole: float
    write: Callable[[float], str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        ends = list(accumulate([part.amount for part in self.parts], initial=0.0))
        shares = [percent(part.amount / self.whole).rjust(4) for part in self.parts]
        taken = _label_width([part.label for part in self.parts]) + AMOUNT_WIDTH + max(map(len, shares)) + 6
        width = min(options.max_width - taken, MAX_BAR)
        scale, lines = width / max(self.whole, ends[-1]), []
        for part, share, (start, end) in zip(self.parts, shares, pairwise(ends), strict=True):
            figure = Text.assemble((share.rjust(max(map(len, shares))), FAINT))
            if width >= MIN_BAR:
                figure += Text("  ") + _bar(
                    start * scale, end * scale, round(self.whole * scale), width, part.style
                )
            lines.append((part.label, Text(self.write(part.amount)), figure))
        yield labelled(lines)


def labelled(lines: Sequence[tuple[Text, Text, Text]]) -> Table:
    """Each line has a label, an amount, and whatever is to be said of it."""
    width = _label_width([label for label, _, _ in lines])
    grid = rows(Column(width=width), Column(width=AMOUNT_WIDTH, justify="right"), Column())
    for line in lines:
        grid.add_row(*line)
    return grid


def _label_width(labels: Sequence[Text]) -> int:
    return min(max([LABEL_WIDTH, *(label.cell_len for label in labels)]), 2 * LABEL_WIDTH)


def _bar(start: float, end: float, limit: int, width: int, style: str) -> Text:
    """A part that is less than half a column wide is a thin line. Beyond `limit` lies the overflow."""
    first, last, block = round(start), round(end), "▇"
    if first == last:
        first = min(first, width - 1)
        last, block = first + 1, "▇" if end - start >= 0.5 else "▏"
    bar = Text()
    for column in range(width):
        if first <= column < last and style:
            bar.append(*((block, style) if column < limit else ("╳", BAD)))
        else:
            bar.append("·" if column < limit else " ", FAINT)
    return bar


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:,.0%}"


def rows(*columns: Column) -> Table:
    """A table without a head, whose columns are two spaces apart."""
    for column in columns:
        column.overflow = "fold"
    return Table.grid(*columns, padding=(0, 2, 0, 0))


def section(heading: str, answer: Text, *below: RenderableType) -> list[RenderableType]:
    """A blank line, a question with its answer beside it, and what backs the answer up."""
    grid = rows(Column(width=HEADING_WIDTH - 2), Column())
    grid.add_row(Text(heading, "bold"), answer)
    return [Text(), grid, *map(indented, below)]
