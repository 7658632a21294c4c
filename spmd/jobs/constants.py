"""The constants of a machine that calibration may move, and how far."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spmd.cost.hardware import Hardware

from .regression import Floats, Prior


class Constant(NamedTuple):
    """A key of a hardware file. An efficiency is divided by its slowdown, and a latency multiplied."""

    key: str
    spread: float
    """How far the logarithm is expected to be from the preset's."""
    reach: float
    """The most that it moves either way, as a factor."""

    @property
    def is_efficiency(self) -> bool:
        return self.key.endswith("efficiency")


CONSTANTS = (
    Constant("matmul_efficiency", 0.2, 3),
    Constant("memory_efficiency", 0.35, 3),
    Constant("link_efficiency", 0.35, 4),
    Constant("network_efficiency", 0.45, 6),
    Constant("launch_latency", 0.5, 10),
)

AS_GIVEN = np.ones(len(CONSTANTS))
SLOW_HOST = np.array([3.0 if constant.key == "launch_latency" else 1.0 for constant in CONSTANTS])
"""Slowdowns at which launching shows even in runs that, as given, it does not hold back."""


def prior_of(hardware: Hardware) -> Prior:
    """No efficiency may pass the peak."""
    lowest = [max(1 / c.reach, getattr(hardware, c.key) if c.is_efficiency else 0) for c in CONSTANTS]
    spreads, highest = (
        [constant.spread for constant in CONSTANTS],
        [constant.reach for constant in CONSTANTS],
    )
    return Prior(np.array(spreads), np.array(lowest), np.array(highest, float))


def slowed(hardware: Hardware, slowdowns: Floats) -> Hardware:
    """With four digits of each constant that changes, which is more than any fit can tell."""
    changes: dict[str, Any] = {}
    for constant, slowdown in zip(CONSTANTS, slowdowns.tolist(), strict=True):
        given = getattr(hardware, constant.key)
        value = min(given / slowdown, 1.0) if constant.is_efficiency else given * slowdown
        changes[constant.key] = given if abs(slowdown - 1) < 1e-3 else float(f"{value:.4g}")
    return replace(hardware, **changes)
