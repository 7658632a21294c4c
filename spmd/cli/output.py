"""All that commands print: views, JSON, progress and errors. Under a launcher only one process prints."""

import codecs
import io
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, TextIO, TypeVar, cast

import numpy as np

from spmd.checking.failures import first_failure
from spmd.mesh.drawable import Drawable
from spmd.mesh.errors import SpmdError
from spmd.transport.launch_env import launch_env
from spmd.transport.transport import current

from .terminal import columns

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

Item = TypeVar("Item")

MAX_COMPLAINTS = 20

_PLAIN = dict(zip("↓→←×·…✓✗─━│▶▸└├●■≥≤µ–—−▇▏╳", "v><x..+x--|>>`|*#><u---#|x", strict=True))
"""Stand-ins of the same width, for a terminal that lacks these characters."""


_stdout: TextIO | None = None


@contextmanager
def streams(as_json: bool) -> Iterator[None]:
    """Make printing safe in any encoding, silence all processes but the first, and keep JSON clean.

    With `as_json`, all but `show_json`, such as a `print` in a user's file, goes to stderr.
    """
    global _stdout
    _stdout = sys.stdout
    codecs.register_error("spmd", _stand_in)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="spmd")
    with redirect_stdout(io.StringIO() if current().index else sys.stderr if as_json else sys.stdout):
        yield
    sys.stdout.flush()


def console(stream: TextIO | None = None) -> "Console":
    """A console that takes strings as plain text, with the colour and the width that the user will see."""
    from rich.console import Console

    stream = stream or sys.stdout
    width, asked = columns(stream), os.environ.get("COLUMNS", "")
    return Console(
        file=stream,
        force_terminal=bool(width or (stream is not sys.stderr and os.environ.get("FORCE_COLOR"))),
        width=max(int(asked) if asked.isdecimal() else width or 100, 20),
        markup=False,
        emoji=False,
        highlight=False,
    )


def show(*views: "RenderableType | Drawable") -> None:
    """Print `Drawable`s and rich's renderables, one below the other."""
    if not current().index:
        from spmd.view import draw
        from spmd.view.escaping import Escaped

        screen = console()
        with screen.capture() as captured:
            for view in views:
                screen.print(draw(view) if isinstance(view, Drawable) else Escaped(view))
        print("\n".join(line.rstrip(" ") for line in captured.get().splitlines()), flush=True)


def show_json(value: object) -> None:
    """Print strict JSON: an infinity or a NaN becomes the text "inf", "-inf" or "nan"."""
    if _is_first():
        print(json.dumps(strict_json(value), indent=2), file=_stdout, flush=True)


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """`items`, with a bar on stderr while they are worked through, if that is a terminal."""
    if current().index or not columns(sys.stderr):
        yield from items
        return
    from rich import progress as bars

    label = bars.TextColumn("{task.description}", markup=False)
    parts = label, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*parts, console=console(sys.stderr), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total, description=description)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """A bar on stderr, if that is a terminal, for work that reports the share of it that is done."""
    if current().index or not columns(sys.stderr):
        yield lambda _: None
        return
    from rich import progress as bars

    parts = bars.TextColumn(title), bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*parts, console=console(sys.stderr), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def status(title: str) -> Iterator[Callable[[str], None]]:
    """A spinner and a clock on stderr, if that is a terminal, for work that reports its stages in words."""
    if current().index or not columns(sys.stderr):
        yield lambda _: None
        return
    from rich import progress as bars

    parts = (
        bars.SpinnerColumn("line"),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*parts, console=console(sys.stderr), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda stage: bar.update(task, description=f"{title}: {stage}")


def on_first(read: Callable[[], Item]) -> Item:
    """What `read` returns or refuses on the first process, on all: the others may not see its files."""
    found: Item | SpmdError | None = None
    try:
        found = None if current().index else read()
    except SpmdError as error:
        found = error
    found = current().gather(found)[0]
    if isinstance(found, SpmdError):
        raise found
    return cast(Item, found)


def conclude(status: int, complaint: str | None, as_json: bool) -> int:
    """Agree on the job's exit status, and print its error once, whichever processes ran into it."""
    with suppress(SpmdError):  # MPI itself may be what is out of order
        status, complaint = first_failure((status, complaint) if status else None) or (0, None)
    if complaint and _is_first():
        complain(complaint)
        if as_json:
            with suppress(BrokenPipeError):
                show_json({"error": complaint})
    return status


def show_file_report(
    report: "dict[str, object] | RenderableType | Drawable",
    path: str | None,
    bad_lines: Sequence[tuple[int, str]],
    ok: bool,
) -> int:
    """Print a report's JSON or view, and the file's bad lines, which did not stop it. Return the status."""
    errors = [f"{path}:{line}: {reason}" for line, reason in bad_lines]
    if isinstance(report, dict):
        common = {"ok": ok and not errors, "file": path, "malformed": len(errors)}
        show_json(report | common | ({"error": errors[0]} if errors else {}))
    else:
        show(report)
    if len(errors) > MAX_COMPLAINTS:
        errors[MAX_COMPLAINTS:] = [
            f"{len(errors) - MAX_COMPLAINTS:,} more lines are malformed; --json lists them all"
        ]
    for message in errors if _is_first() else ():
        complain(message)
    return 2 if errors else int(not ok)


def complain(message: str) -> None:
    from rich.text import Text

    from spmd.view.escaping import printable

    message = "\n".join(map(printable, message.split("\n")))
    console(sys.stderr).print(Text.assemble(("error: ", "bold red"), message), soft_wrap=True)


def _is_first() -> bool:
    try:
        return current().index == 0
    except SpmdError:
        return (env := launch_env()) is None or env.process == 0


def strict_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_PLAIN.get(lacking, "?") for lacking in error.object[error.start : error.end]), error.end
