"""Estimates beside measured runs, and their errors."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from .estimates import estimate_job
from .runs import Run


class Compared(NamedTuple):
    """A run with its estimate. An error is the share by which the estimate is higher."""

    run: Run
    step_time: float
    peak_memory: int
    fits: bool

    @property
    def time_error(self) -> float | None:
        return _error(self.step_time, self.run.measured.step_time)

    @property
    def memory_error(self) -> float | None:
        return _error(self.peak_memory, self.run.measured.peak_memory)

    @property
    def fits_right(self) -> bool | None:
        return None if self.run.measured.fits is None else self.fits == self.run.measured.fits

    def to_json(self) -> dict[str, object]:
        run = self.run
        return {
            "id": run.id,
            "source": run.source,
            "family": run.family,
            "measured": {key: value for key, value in run.measured._asdict().items() if value is not None},
            "estimated": {"step_time": self.step_time, "peak_memory": self.peak_memory, "fits": self.fits},
            "time_error": self.time_error,
            "memory_error": self.memory_error,
        }


class Errors(NamedTuple):
    """Means over the runs that have such a measurement; None if there are none."""

    runs: int
    time_error: float | None
    time_bias: float | None
    """With the errors' signs."""
    memory_error: float | None
    fits_right: float | None


def compare(run: Run) -> Compared:
    found = estimate_job(run.job)
    return Compared(run, found.step_time, found.peak_memory, found.fits)


def errors_of(compared: Sequence[Compared]) -> Errors:
    return Errors(
        len(compared),
        _mean(each.time_error and abs(each.time_error) for each in compared),
        _mean(each.time_error for each in compared),
        _mean(each.memory_error and abs(each.memory_error) for each in compared),
        _mean(each.fits_right for each in compared),
    )


def errors_by_source(compared: Sequence[Compared]) -> dict[str, Errors]:
    sources = defaultdict(list)
    for each in compared:
        sources[each.run.source].append(each)
    return {source: errors_of(own) for source, own in sources.items()}


def overall(compared: Sequence[Compared]) -> Errors:
    """For the times each source counts once, however many runs it has."""
    sources = errors_by_source(compared).values()
    return errors_of(compared)._replace(
        time_error=_mean(own.time_error for own in sources), time_bias=_mean(own.time_bias for own in sources)
    )


def time_lost(compared: Sequence[Compared]) -> float | None:
    """By what share the run that is estimated fastest is slower than its family's best, on average."""
    families = defaultdict(list)
    for each in compared:
        if each.run.family and (measured := each.run.measured.step_time):
            families[each.run.family].append((each.step_time, measured))
    return _mean(
        min(own)[1] / min(measured for _, measured in own) - 1 for own in families.values() if len(own) > 1
    )


def _error(estimated: float, measured: float | None) -> float | None:
    return None if measured is None else estimated / measured - 1


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
