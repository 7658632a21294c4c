"""Clocks, fresh processes and tables. Run as a module, it is the fresh process."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
_RESULT = "result: "


def seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def race(contenders: Sequence[Any], rounds: int, clock: Callable[[Any], float] = seconds) -> list[float]:
    """Each one's least time. They take turns, so that noise hits all alike."""
    return [
        min(times) for times in zip(*([clock(run) for run in contenders] for _ in range(rounds)), strict=True)
    ]


def fresh(function: Callable[..., Any], *args: Any, processes: int = 1, torchrun: bool = False) -> Any:
    """The function's result in a new interpreter, or on process 0 of a new job of MPI or of torchrun."""
    command = [sys.executable, "-P", "-m", __name__, function.__module__, function.__name__, json.dumps(args)]
    if torchrun:
        from spmd.transport.launching import under_torchrun

        command = [*under_torchrun(processes)[0], *command[2:]]
    elif processes > 1:
        from spmd.transport.launching import find_launcher

        command = [str(find_launcher()), "-n", str(processes), *command]
    job = subprocess.run(command, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{function.__module__}.{function.__name__} failed:\n{job.stderr}")
    return json.loads(job.stdout.partition(_RESULT)[2].splitlines()[0])


def peak_rss() -> int:
    """The most memory that this process has held. Unlike `ru_maxrss`, it does not include the parent's."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


def duration(time: float) -> str:
    scale, unit = (1, "s") if time >= 1 else (1e3, "ms") if time >= 1e-3 else (1e6, "µs")
    return f"{time * scale:.{0 if time * scale >= 100 else 1}f} {unit}"


def against(value: float, limit: float) -> str:
    """A ratio, and whether it is within its target."""
    return f"{value:.3g} {'✓' if value <= limit else '✗'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        f"| {' | '.join(f'{c:,}' if isinstance(c, int) else str(c) for c in row)} |"
        for row in (header, *rows)
    ]
    return "\n".join([lines[0], "|---" + "|--:" * (len(header) - 1) + "|", *lines[1:]])


if __name__ == "__main__":
    result = getattr(import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))
    if result is not None:
        print(_RESULT + json.dumps(result), flush=True)
