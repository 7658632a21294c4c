"""Measured runs: each is a job, and what was measured of it."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from spmd.mesh.errors import SpmdError, suggest
from spmd.mesh.files import PathLike, read_size
from spmd.mesh.json_lines import BadLine, read_records

from .division import require_workable
from .job import Job, read_job

SHORTEST, LONGEST = 1e-9, 1e9
"""The seconds that a measured step may take."""


class Measured(NamedTuple):
    """In seconds, and in bytes on the fullest GPU. Any may be missing."""

    step_time: float | None = None
    peak_memory: int | None = None
    reserved_memory: int | None = None
    fits: bool | None = None


class Run(NamedTuple):
    job: Job
    measured: Measured
    id: str
    source: str
    family: str
    """The runs of a family differ only in their layout."""
    line: int


class RunFile(NamedTuple):
    runs: list[Run]
    bad_lines: list[BadLine]


def read_runs(path: PathLike, overrides: Mapping[str, Any] | None = None) -> RunFile:
    """A file with a run on each line, in JSON. `overrides` replace keys of every job."""
    return RunFile(*read_records(path, partial(read_run, overrides=overrides), "runs", "job"))


def read_run(record: object, line: int, overrides: Mapping[str, Any] | None = None) -> Run:
    """From `{"job": ..., "measured": ...}`, which may also have an `id`, a `source` and a `family`."""
    if not isinstance(record, Mapping) or not isinstance(record.get("job"), Mapping):
        raise SpmdError(f'a run is an object with a "job" and what was "measured", not {record!r:.40}')
    job = read_job({**record["job"], **(overrides or {})})
    require_workable(job)
    name, source, family = (str(record.get(key) or "") for key in ("id", "source", "family"))
    return Run(job, _measured(record.get("measured")), name or f"line {line}", source, family, line)


def _measured(given: object) -> Measured:
    if not isinstance(given, Mapping):
        raise SpmdError(f'"measured" must be an object, such as {{"step_time": 2.5}}, not {given!r:.40}')
    for key in given.keys() - Measured._fields:
        raise SpmdError(f'"measured" has no key {key!r:.40}. {suggest(key, Measured._fields)}')
    seconds, allocated, reserved, fits = map(given.get, Measured._fields)
    if seconds is not None and (
        isinstance(seconds, bool)
        or not isinstance(seconds, Real)
        or seconds < SHORTEST
        or not seconds <= LONGEST
    ):
        raise SpmdError(
            f"step_time must be a positive number of seconds, from {SHORTEST:g} to {LONGEST:g}, "
            f"not {seconds!r:.40}"
        )
    if fits not in (None, True, False):
        raise SpmdError(f"fits must be true or false, not {fits!r:.40}")
    return Measured(
        None if seconds is None else float(seconds),
        _bytes(allocated, "peak_memory"),
        _bytes(reserved, "reserved_memory"),
        None if fits is None else bool(fits),
    )


def _bytes(given: object, name: str) -> int | None:
    size = None if given is None else read_size(given, name)
    if size is not None and size < 2**20:
        raise SpmdError(f'{name} counts bytes, so {given!r} is too little; write a unit, as in "61.5GiB"')
    return size
