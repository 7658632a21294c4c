"""Guesses at what layouts cost, which learn from each estimate. They order a search, and are never shown."""

import numpy as np

from spmd.mesh.dtypes import Array

COMMON, BY_TERM, BY_KEY, BY_LAYOUT = 0.1, 0.4, 0.02, 0.015
"""How far a first guess is expected to be out: for all layouts alike, in a term of its bound, for each value
of a key, and in ways that only similar layouts share."""
SIMILAR = 4
"""Layouts that differ in so many keys have little in common."""
OPTIMISM = 1.0
"""Standard deviations that a layout is given the benefit of."""


class Guesses:
    """A Gaussian process on the logarithm of a figure over its first guess.

    `terms` and `codes` have a row for each layout, as `Candidates` gives them.
    """

    def __init__(self, terms: Array, codes: Array) -> None:
        self.least, self._first = terms[:, 0], terms[:, 1]
        self._shares, self._codes = terms[:, 2:] / self._first[:, None], codes
        self._mean = np.zeros(len(terms))
        self._variance = self._prior((self._shares**2).sum(1), np.zeros(len(terms)))
        self._factors = np.zeros((0, len(terms)))
        """The rows of a Cholesky factor, one for each estimate."""

    @property
    def likely(self) -> Array:
        return np.asarray(np.maximum(self._first * np.exp(self._mean), self.least))

    @property
    def hopeful(self) -> Array:
        return np.asarray(np.maximum(self._first * np.exp(self._mean - OPTIMISM * self._doubt), self.least))

    def excess(self, limit: Array | float) -> Array:
        """By how many standard deviations each figure is likely to be above a limit."""
        return np.asarray((np.log(self._first / limit) + self._mean) / self._doubt)

    @property
    def _doubt(self) -> Array:
        return np.asarray(np.sqrt(np.maximum(self._variance, 1e-9)))

    def learn(self, row: int, figure: float) -> None:
        prior = self._prior(self._shares @ self._shares[row], (self._codes != self._codes[row]).sum(1))
        covariance = prior - self._factors[:, row] @ self._factors
        deviation = np.sqrt(max(covariance[row], 0) + 1e-7)
        factor = covariance / deviation
        self._mean += factor * (np.log(figure / self._first[row]) - self._mean[row]) / deviation
        self._variance -= factor**2
        self._factors = np.vstack([self._factors, factor])

    def _prior(self, products: Array, differences: Array) -> Array:
        """The covariance of layouts with this product of their shares, and so many keys that differ."""
        alike = BY_KEY**2 * (self._codes.shape[1] - differences) + BY_LAYOUT**2 * np.exp(
            -differences / SIMILAR
        )
        return np.asarray(COMMON**2 + BY_TERM**2 * products + alike)
