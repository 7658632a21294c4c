"""Fits a few slowdowns to measured times, robustly and with a prior.

A *slowdown* multiplies the seconds that one resource takes. A step is sums and maxima of such seconds, so its
time is nearly a convex, piecewise linear function of the slowdowns: the highest of its tangent planes.
A few tangents of each run therefore stand in for it, and a fit prices nothing.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

NOISE, TAILS = 0.05, 4
"""The scale of a run's error as a logarithm, and the degrees of freedom of its t distribution."""
PROBE = 0.05
"""The share by which a slowdown grows to take a slope."""
ROUNDS = 30


class Prior(NamedTuple):
    """The logarithm of each slowdown is normal around 0, and is kept between two bounds."""

    spreads: Floats
    lowest: Floats
    highest: Floats


def tangent(seconds: Callable[[Floats], float], slowdowns: Floats) -> Floats:
    """The slope along each slowdown, and then the intercept."""
    here, probes = seconds(slowdowns), np.diag(PROBE * slowdowns)
    slopes = np.array([seconds(slowdowns + probe) - here for probe in probes]) / probes.diagonal()
    return np.append(slopes, here - slopes @ slowdowns)


def fit(tangents: Floats, measured: Floats, prior: Prior, starts: Sequence[Floats]) -> Floats:
    """The most probable slowdowns. `tangents` is [runs, tangents of a run, slopes and intercept].

    It descends from each of the `starts`, since a resource that holds nothing back has no slope to follow.
    """
    problem = _Problem(tangents, measured, prior)
    return np.exp(min((problem.descend(np.log(start)) for start in starts), key=problem.loss))


class _Problem:
    """A point is the logarithms of the slowdowns."""

    def __init__(self, tangents: Floats, measured: Floats, prior: Prior) -> None:
        self._tangents, self._measured, self._precision = tangents, measured, np.diag(prior.spreads**-2)
        self._lowest, self._highest = np.log(prior.lowest), np.log(prior.highest)

    def loss(self, point: Floats) -> float:
        errors, _ = self._linearized(point)
        misfit = (TAILS + 1) * np.log1p(errors**2 / (TAILS * NOISE**2)).sum()
        return float(misfit + point @ self._precision @ point)

    def descend(self, point: Floats) -> Floats:
        """Gauss-Newton steps, in which a run weighs less the further it is off."""
        point = point.clip(self._lowest, self._highest)
        for _ in range(ROUNDS):
            errors, slopes = self._linearized(point)
            weighted = slopes.T * (TAILS + 1) / (TAILS * NOISE**2 + errors**2)
            downhill = -weighted @ errors - self._precision @ point
            free = np.where(downhill > 0, point < self._highest, point > self._lowest)
            step, curvature = np.zeros_like(point), weighted @ slopes + self._precision
            step[free] = np.linalg.solve(curvature[np.ix_(free, free)], downhill[free])
            tries = [(point + share * step).clip(self._lowest, self._highest) for share in (0, 1, 0.5, 0.1)]
            previous, point = point, min(tries, key=self.loss)
            if np.abs(point - previous).max() < 1e-4:
                break
        return point

    def _linearized(self, point: Floats) -> tuple[Floats, Floats]:
        """Each run's error as a logarithm, and its slopes."""
        slowdowns = np.exp(point)
        heights = self._tangents @ np.append(slowdowns, 1)
        highest = self._tangents[np.arange(len(heights)), heights.argmax(axis=1)]
        seconds = heights.max(axis=1)
        return np.log(seconds / self._measured), highest[:, :-1] * slowdowns / seconds[:, None]
