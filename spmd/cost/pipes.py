"""The curve that kernels and collectives share: small work is all latency, and large work all throughput."""

from math import sqrt

RAMP = 1.2


def piped(latency: float, busy: float) -> float:
    """Seconds for work that would keep a full pipeline `busy` so long.

    Work is cut into pieces. Many small ones each pay a latency, and few large ones leave the pipeline
    empty at both ends. The best cut loses in proportion to the geometric mean of the two times.
    """
    return latency + busy + RAMP * sqrt(latency * busy)
