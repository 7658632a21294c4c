"""`calibrate`: fits a machine's constants to the step times of runs on it."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from spmd.cost.hardware import Hardware
from spmd.mesh.drawable import Drawable
from spmd.mesh.errors import SpmdError

from .constants import AS_GIVEN, CONSTANTS, SLOW_HOST, prior_of, slowed
from .estimates import estimate_job
from .regression import Floats, fit, tangent
from .runs import Run, read_run

FOLDS = 10
"""With more runs than this, several are left out at a time."""
IMPLAUSIBLE = 10
"""Runs that take this many times more or less than their estimates are in other units, or of other jobs."""

Progress: TypeAlias = Callable[[Sequence[Any], str], Iterable[Any]]
"""Goes through some items, and may show how far it is and what for."""


class Outcome(NamedTuple):
    """The seconds of one run."""

    run: str
    measured: float
    before: float
    """On the hardware as it was given."""
    left_out: float
    """With the constants fitted to the other runs."""


@dataclass(frozen=True)
class Calibration(Drawable):
    given: Hardware
    hardware: Hardware
    outcomes: list[Outcome]
    shares: dict[str, float]
    """For each constant, the mean share of a run's time that depends on it."""
    skipped: list[str]
    """The runs that have no step time."""

    @property
    def error_before(self) -> float:
        return float(np.mean([abs(own.before / own.measured - 1) for own in self.outcomes]))

    @property
    def error(self) -> float:
        """The mean error of the step time on runs that were left out."""
        return float(np.mean([abs(own.left_out / own.measured - 1) for own in self.outcomes]))

    def to_json(self) -> dict[str, object]:
        constants = [
            {
                "key": key,
                "before": getattr(self.given, key),
                "after": getattr(self.hardware, key),
                "share": share,
            }
            for key, share in self.shares.items()
        ]
        return {
            "hardware": asdict(self.hardware),
            "constants": constants,
            "error_before": self.error_before,
            "error": self.error,
            "runs": [outcome._asdict() for outcome in self.outcomes],
            "skipped": self.skipped,
        }


def calibrate(
    runs: Iterable[Mapping[str, Any]], *, report: Callable[[Calibration], object] | None = None
) -> Hardware:
    """The hardware of these runs, with five constants fitted to their step times. Ten runs will do.

    A run is `{"job": {...}, "measured": {"step_time": seconds}}`. `report`, such as `spmd.show`, is called
    with what changed, and with the error on runs that were left out of the fit.
    """
    if isinstance(runs, str | bytes | os.PathLike | Mapping) or not isinstance(runs, Iterable):
        raise SpmdError(f'runs must be a list of {{"job": ..., "measured": ...}}, not {runs!r:.60}')
    if report is not None and not callable(report):
        raise SpmdError(f"report must be a function, such as spmd.show, not {report!r:.60}")
    found = calibrate_on([_read(run, f"runs[{index}]") for index, run in enumerate(runs)])
    if found.skipped:
        warnings.warn(describe_skipped(found.skipped), stacklevel=2)
    if report:
        report(found)
    return found.hardware


def _read(record: object, place: str) -> Run:
    try:
        return read_run({"id": place, **record} if isinstance(record, Mapping) else record, 0)
    except SpmdError as error:
        raise SpmdError(f"{place}: {error}") from None


def describe_skipped(runs: Sequence[str]) -> str:
    more = f" and {len(runs) - 3:,} more" * (len(runs) > 3)
    return f"skipped for lack of a step_time: {', '.join(runs[:3])}{more}"


def calibrate_on(runs: Sequence[Run], progress: Progress = lambda items, _: items) -> Calibration:
    """Each job is planned once, and then only priced again."""
    timed = [run for run in runs if run.measured.step_time is not None]
    if not timed:
        raise SpmdError(
            'there is no run with a step time to fit to; a run needs "measured": {"step_time": ...}'
        )
    given = _common_hardware(timed)
    probes: list[_Probe] = [_Probe(run) for run in progress(timed, "Planning the runs")]
    measured, prior = np.array([run.measured.step_time for run in timed]), prior_of(given)
    _require_plausible(measured / [probe.before for probe in probes])

    def fitted(chosen: Sequence[int]) -> Floats:
        tangents = np.array([probe.tangents for probe in probes])[chosen]
        return fit(tangents, measured[chosen], prior, [AS_GIVEN, SLOW_HOST])

    everything = list(range(len(probes)))
    rough = fitted(everything)
    for probe in progress(probes, "Fitting"):
        probe.touch(rough)
    folds = [fitted([n for n in everything if n % FOLDS != fold]) for fold in everything[:FOLDS]]
    outcomes = [
        Outcome(run.id, float(seconds), probe.before, probe.seconds(folds[number % FOLDS]))
        for number, (run, seconds, probe) in enumerate(zip(timed, measured, probes, strict=True))
    ]
    name = "calibrated " + given.name.removeprefix("calibrated ").removeprefix("custom ")
    shares = np.mean([probe.shares(rough) for probe in probes], axis=0).tolist()
    return Calibration(
        given,
        replace(slowed(given, fitted(everything)), name=name),
        outcomes,
        {constant.key: share for constant, share in zip(CONSTANTS, shares, strict=True)},
        [run.id for run in runs if run.measured.step_time is None],
    )


class _Probe:
    """One run's time as a function of the slowdowns, and the tangents that have been taken of it."""

    def __init__(self, run: Run) -> None:
        try:
            self._estimate = estimate_job(run.job)
        except SpmdError as error:
            raise SpmdError(f"{run.id}: {error}") from None
        self.before = self._estimate.step_time
        self.tangents: list[Floats] = []
        self.touch(AS_GIVEN)
        self.touch(SLOW_HOST)

    def seconds(self, slowdowns: Floats) -> float:
        return self._estimate.on(slowed(self._estimate.record.hardware, slowdowns)).step_time

    def touch(self, slowdowns: Floats) -> None:
        self.tangents.append(tangent(self.seconds, slowdowns))

    def shares(self, slowdowns: Floats) -> Floats:
        """Where the last tangent touches."""
        seconds = self.tangents[-1] * np.append(slowdowns, 1)
        return np.array(seconds[:-1] / seconds.sum()).clip(0)


def _common_hardware(runs: Sequence[Run]) -> Hardware:
    """Only the names may differ."""
    first = runs[0].job.hardware
    for run in runs:
        own = run.job.hardware
        if keys := [
            key for key, value in vars(own).items() if key != "name" and value != getattr(first, key)
        ]:
            raise SpmdError(
                f"{runs[0].id} is on {first.name} and {run.id} on {own.name}, which differ in "
                f"{', '.join(keys[:3])}{', …' * (len(keys) > 3)}; calibrate each machine on its own runs"
            )
    return first


def _require_plausible(ratios: Floats) -> None:
    if not 1 / IMPLAUSIBLE < (ratio := float(np.median(ratios))) < IMPLAUSIBLE:
        raise SpmdError(
            f"the runs take {ratio:.3g} times as long as their estimates, which no constant explains; "
            "step_time must be the seconds of one step of the whole global batch"
        )
