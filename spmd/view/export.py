"""A view as a self-contained SVG or HTML page."""

import html
import io
import re
from collections.abc import Mapping
from string import Template

from rich.color import parse_rgb_hex
from rich.console import Console, RenderableType
from rich.terminal_theme import TerminalTheme

from .escaping import Escaped, printable

WIDTH = 110

_COLOURS = ["1f2430", "f07178", "9ece6a", "e6c07b", "7aa2f7", "d7a0f5", "6fd3e3", "d8dee9"]
_PALETTE: list[tuple[int, int, int]] = [parse_rgb_hex(colour) for colour in _COLOURS]
_THEME = TerminalTheme(_PALETTE[0], _PALETTE[-1], _PALETTE)
_PAGE = Template("""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<title>spmd</title>
<style>
body { background: #$paper; color: #$ink; margin: 2em; }
pre, summary { font: 14px/1.3 Menlo, Consolas, "DejaVu Sans Mono", monospace; }
summary { color: #$link; cursor: pointer; }
</style>
</head>
<body>
$body
</body>
</html>
""")


def to_svg(view: RenderableType, title: str, width: int = WIDTH) -> str:
    svg = _recorded(view, width).export_svg(title=printable(title), theme=_THEME)
    # rich's font faces would be fetched from the web.
    svg = re.sub(r"\s*@font-face \{.*?\}|\s*<!--.*?-->", "", svg, flags=re.DOTALL)
    return svg.replace("font-family: Fira Code", "font-family: Menlo, Consolas, 'DejaVu Sans Mono'")


def to_html(view: RenderableType, folds: Mapping[str, RenderableType] | None = None) -> str:
    """Each of the `folds` lies below the view, and opens with a click on its title."""
    closed = [
        f"<details><summary>{html.escape(title)}</summary>{_preformatted(content)}</details>"
        for title, content in (folds or {}).items()
    ]
    return _PAGE.substitute(
        body="\n".join([_preformatted(view), *closed]), paper=_COLOURS[0], ink=_COLOURS[-1], link=_COLOURS[4]
    )


def _preformatted(view: RenderableType) -> str:
    return _recorded(view, WIDTH).export_html(
        theme=_THEME, inline_styles=True, code_format="<pre>{code}</pre>"
    )


def _recorded(view: RenderableType, width: int) -> Console:
    console = Console(
        file=io.StringIO(), record=True, width=width, markup=False, emoji=False, highlight=False
    )
    console.print(Escaped(view))
    return console
