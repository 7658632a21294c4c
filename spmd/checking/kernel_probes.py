"""The rounding errors of a function of arrays that cannot be looked into, such as a kernel.

Each probe nudges the inputs, and runs the function in its own dtypes and in float64. How far an element
moves in float64 is its conditioning, which a sum that cancels does not show in its value. How far the two
runs lie apart is the function's own rounding.
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import repeat
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from spmd.mesh.dtypes import (
    FLOAT32,
    Array,
    DType,
    accumulator,
    epsilon,
    float_range,
    is_complex,
    is_inexact,
    real_dtype,
)
from spmd.rules.calls import Call
from spmd.rules.signature import factors_of

from .tolerance import Arrays, Run, Slack, distance, doubles, magnitude, repeats, sizes

PROBES = 12
MARGIN = 4
"""Another order of the same arithmetic may be off by this many times what a probe has seen."""
_FLOAT64 = np.dtype("float64")


def terms_of(call: Call) -> int:
    """How many values one element of the result can be a sum of."""
    signature, terms = call.signature, 1
    mixed = {*signature.reduced, *signature.spread, *signature.whole, *signature.haloed}
    for factor in mixed.intersection(factors_of(sum(filter(None, signature.inputs), ()))):
        terms *= call.sizes.get(factor) or 1
    return terms


def kernel_probes(
    run: Run, arrays: Arrays, terms: int, *, regrouped: bool, addends: int = 0
) -> Iterator[list[Slack]]:
    """Probe `run(arrays)`, each element of which sums up to `terms` values.

    regrouped: ranks combine their values, so that the arithmetic is not the single process's.
    addends: `arrays` stand for this many addends of partial inputs, whose sum is rounded too.
    """
    first, again = _attempt(run, arrays), _attempt(run, arrays)
    if first is None or again is None or not repeats(first, again):
        return
    probe, rng = _Probe(run, arrays, first, terms, regrouped, addends), np.random.default_rng(0)
    for _ in range(PROBES):
        yield probe(rng)


def fused_probes(run: Run, arrays: Arrays) -> Iterator[list[Slack]]:
    """What a fused kernel may add: it rounds on its way, and has its own order of overflows."""
    results, floats = _attempt(run, arrays), [x for x in arrays if x is not None and is_inexact(x.dtype)]
    if results is None or not floats:
        return
    coarsest, largest = real_dtype(_coarsest(floats)), max(map(magnitude, floats))
    wide = accumulator(coarsest)
    huge = largest > sqrt(float_range(wide)[1])
    errors = [2 * (epsilon(coarsest) * magnitude(x) + epsilon(wide) * largest) for x in results]
    yield from repeat(
        [
            Slack(np.full(x.shape, error), huge & ~np.isfinite(doubles(x)), huge)
            for x, error in zip(results, errors, strict=True)
        ],
        PROBES,
    )


class _Outcome(NamedTuple):
    """One result of one run."""

    native: Array
    precise: Array
    """The same in float64, as far as the function computes in what it is given."""
    own_error: Array


class _Probe:
    def __init__(
        self, run: Run, arrays: Arrays, results: list[Array], terms: int, regrouped: bool, addends: int
    ) -> None:
        self._run, self._arrays, self._results = run, arrays, results
        self._terms, self._regrouped, self._addends = terms, regrouped, addends
        given = [x for x in arrays if x is not None]
        self._floats = [x for x in given if is_inexact(x.dtype)]
        self._coarsest = real_dtype(_coarsest(self._floats))
        self._step = max(2.0**-8, 2 * epsilon(self._coarsest))
        self._largest = max(map(magnitude, self._floats or given), default=0.0)
        self._base = self._outcomes(arrays, results)
        self._piled_up = self._overflows_on_one_sign()

    def __call__(self, rng: np.random.Generator) -> list[Slack]:
        nudged = [self._nudged(rng, x) for x in self._arrays]
        results = _attempt(self._run, nudged, self._results)
        moved = self._base if results is None else self._outcomes(nudged, results)
        with np.errstate(all="ignore"):
            slacks = [self._slack(*pair) for pair in zip(self._base, moved, strict=True)]
        pairs = zip(slacks, self._piled_up, strict=True)
        return [slack._replace(overflows=slack.overflows | piled_up) for slack, piled_up in pairs]

    def _overflows_on_one_sign(self) -> list[Array]:
        """Terms of one sign may meet first, on a rank or as numpy takes a block in another order."""
        results = None
        if self._largest * self._terms >= float_range(self._coarsest)[1]:
            unsigned = [x if x is None or not is_inexact(x.dtype) else _unsigned(x) for x in self._arrays]
            results = _attempt(self._run, unsigned, self._results)
        pairs = zip(self._results, results or self._results, strict=True)
        return [np.asarray(np.isfinite(doubles(old)) & ~np.isfinite(doubles(new))) for old, new in pairs]

    def _nudged(self, rng: np.random.Generator, x: Array | None) -> Array | None:
        """The step is far above rounding, so that a jump, as on a tie, counts for little beside a slope."""
        if x is None or not is_inexact(x.dtype):
            return x
        with np.errstate(all="ignore"):
            moved = np.asarray(doubles(x) * (1 + self._step * rng.uniform(-2, 2, x.shape))).astype(x.dtype)
            return np.where(np.isfinite(moved), moved, x)

    def _outcomes(self, arrays: Arrays, results: list[Array]) -> list[_Outcome]:
        """Nothing is finer than float64, so there a run in float32 shows the error, at a larger scale."""
        finest = self._coarsest == _FLOAT64
        with np.errstate(all="ignore"):
            cast = [
                _with_parts(x, FLOAT32 if finest else _FLOAT64)
                if x is not None and is_inexact(x.dtype)
                else x
                for x in arrays
            ]
            outcomes = []
            for native, other in zip(results, _attempt(self._run, cast, results) or results, strict=True):
                if finest:
                    outcomes.append(_Outcome(native, native, sizes(distance(other, native)) * 2.0**-29))
                    continue
                rounded = other.astype(native.dtype)
                filled = (
                    ~np.isfinite(rounded) & ~np.isnan(other) & np.isfinite(native)
                )  # as with the dtype's lowest value
                error = np.where(filled, 0.0, distance(rounded, native))
                outcomes.append(_Outcome(native, np.where(filled, native, other), error))
            return outcomes

    def _slack(self, base: _Outcome, moved: _Outcome) -> Slack:
        dtype, terms = base.native.dtype, self._terms
        if not is_inexact(dtype):
            return Slack(np.zeros(base.native.shape), np.zeros(base.native.shape, bool))
        precise, (tiny, limit) = doubles(base.precise), float_range(dtype)
        scale = sizes(precise) + sizes(doubles(moved.precise) - precise) / self._step
        if not self._floats:  # integers cannot be nudged
            scale = scale + self._largest
        own = np.maximum(base.own_error, moved.own_error)
        error = self._share(moved, scale) * scale + MARGIN * self._credible(sizes(own), scale)
        error = error * max(self._addends, 1) + terms * tiny * epsilon(dtype)
        if dtype.itemsize <= 2:
            error = _after_rounding(base, error)
        overflows = np.isinf(own) | np.isfinite(precise) & (scale * sqrt(terms) * 2 >= limit)
        if self._largest > sqrt(float_range(accumulator(self._coarsest))[1]):
            overflows |= base.own_error > sizes(precise) / 4  # it has overflowed on its way
        if self._largest > sqrt(float_range(_FLOAT64)[1]):
            overflows |= ~np.isfinite(precise)
        return Slack(error, overflows, terms * log(max(self._largest, 1.0)) >= log(limit))

    def _share(self, moved: _Outcome, scale: Array) -> float:
        """The error that any element may have, as a share of its scale."""
        terms, coarsest = self._terms, max(self._coarsest, moved.native.dtype, key=epsilon)
        unit = epsilon(accumulator(coarsest))
        # Roundings mostly take a random walk. On equal values they all fall one way, which shows as the
        # function's own error, unless it computes in float32 whatever it is given.
        single = not distance(_with_parts(moved.precise, FLOAT32), moved.precise).any()
        blind = single and (unit > epsilon(_FLOAT64) or bool(self._floats))
        unit = max(unit, blind * epsilon(FLOAT32))
        share = unit * (MARGIN + sqrt(terms) + blind * min(terms, 4096) / 4) + 2.0**-53 * terms
        # What rounds to 16 bits on its way does so in every element, also in those that were lucky.
        rough = np.count_nonzero(moved.own_error > epsilon(coarsest) / 8 * scale) > 0.01 * scale.size + 0.5
        return share + epsilon(coarsest) * (2 if rough or self._addends else 0)

    def _credible(self, own: Array, scale: Array) -> Array:
        """A function may do something else in float64, which excuses no rank that only repeats it."""
        if self._regrouped:
            return own
        typical = max((float(np.median(sizes(x))) for x in self._floats if x.size), default=0.0)
        return np.minimum(own, sqrt(epsilon(self._coarsest) * self._terms) * np.maximum(scale, typical))


def _after_rounding(base: _Outcome, error: Array) -> Array:
    """A narrow result may be its neighbour only if the precise value lies within `error` of halfway."""
    dtype, precise = base.native.dtype, doubles(base.precise)
    if base.precise.dtype.itemsize <= 2 or not distance(precise.astype(dtype), precise).any():
        return np.asarray(error + epsilon(dtype) * sizes(precise))  # the precise value is not known
    centre = precise.astype(dtype)
    ends = [sizes(distance((precise + shift).astype(dtype), centre)) for shift in (-error, error)]
    return np.asarray(np.maximum(np.maximum(*ends), error))


def _with_parts(x: Array, dtype: DType) -> Array:
    """In this float dtype, or in the complex one that is made of it."""
    return x.astype(np.result_type(dtype, 1j) if is_complex(x.dtype) else dtype)


def _unsigned(x: Array) -> Array:
    """Infinities keep their signs, as they mask."""
    return np.where(np.isfinite(x), np.abs(x), x)


def _coarsest(floats: Sequence[Array]) -> DType:
    return max((x.dtype for x in floats), key=epsilon, default=_FLOAT64)


def _attempt(run: Run, arrays: Arrays, like: Sequence[Array] | None = None) -> list[Array] | None:
    """None if the function takes only certain values or dtypes, or if its results get other shapes."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = [np.array(x) for x in run([None if x is None else x.copy() for x in arrays])]
    except Exception:
        return None
    return results if like is None or [x.shape for x in results] == [x.shape for x in like] else None
