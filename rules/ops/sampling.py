"""Ops that draw one random value for each element. The result is the same under every layout."""

import numpy as np

from spmd.mesh.dtypes import Array, as_dtype, epsilon, is_float
from spmd.mesh.spec import TensorSpec

from ..attributes import DTypeName
from ..block_context import BlockContext
from ..declaration import sample
from ..patterns import letters, require, require_kind
from ..registry import op
from ..signature import Signature, signature
from .draws import uniform

_LARGE_RATE = 500
"""Above this, counting up from zero is slow, and a normal draw corrected for skew is close."""
_SAMPLES = [sample("f32[4,6]"), sample("bf16[3,5,2]"), sample("f64[]")]


def _rule(x: TensorSpec) -> Signature:
    require_kind(x, "x", "float")
    return signature([letters(x.ndim)], [letters(x.ndim)])


@op(_rule, samples=_SAMPLES, random=True, valid=lambda rng, x: [np.abs(x) % 1], grad=lambda *_: [None])
def bernoulli(
    x: Array, /, *, seed: int | None = None, fix_seed: bool | None = None, context: BlockContext
) -> Array:
    """1 with the probability that each element gives, and otherwise 0."""
    chances = x.astype(np.float64)
    require(
        np.all((chances >= 0) & (chances <= 1)), "bernoulli: x must hold probabilities; clip it to 0 and 1"
    )
    return (uniform(seed, context.inputs[0]) < chances).astype(x.dtype)


def _rand_like_rule(x: TensorSpec, *, dtype: DTypeName) -> Signature:
    require(is_float(as_dtype(dtype)), f"dtype must be a float, not {dtype}")
    return signature([letters(x.ndim)], [letters(x.ndim)], shape_only=[0], dtypes=[as_dtype(dtype)])


@op(
    _rand_like_rule,
    samples=[sample("f32[4,6]", dtype="float32"), sample("i32[3,5,2]", dtype="bfloat16")],
    random=True,
)
def rand_like(
    x: Array,
    /,
    *,
    dtype: DTypeName,
    seed: int | None = None,
    fix_seed: bool | None = None,
    context: BlockContext,
) -> Array:
    """A tensor of x's shape, drawn uniformly from strictly between 0 and 1."""
    margin = epsilon(as_dtype(dtype)) / 2
    return np.asarray(np.clip(uniform(seed, context.outputs[0]), margin, 1 - margin), as_dtype(dtype))


def _quantiles(rates: Array, levels: Array) -> Array:
    """The least counts at which the Poisson distributions reach `levels`."""
    counts, mass = np.zeros(len(rates)), np.exp(-rates)
    pending, left, count = np.arange(len(rates)), levels - mass, 0
    while (short := left > 0).any():
        pending, count = pending[short], count + 1
        mass = mass[short] * rates[pending] / count
        counts[pending], left = count, left[short] - mass
    return counts


@op(_rule, samples=_SAMPLES, random=True, valid=lambda rng, x: [np.abs(x) * 4], grad=lambda *_: [None])
def poisson(
    x: Array, /, *, seed: int | None = None, fix_seed: bool | None = None, context: BlockContext
) -> Array:
    """A Poisson count for the rate that each element gives. Rates above 500 use a normal approximation."""
    rates, levels = x.astype(np.float64).ravel(), uniform(seed, context.inputs[0]).ravel()
    require(
        np.all((rates >= 0) & (rates < np.inf)), "poisson: x must hold finite rates of 0 or more; clip it"
    )
    large = rates > _LARGE_RATE
    counts = _quantiles(np.where(large, 0, rates), levels)
    if large.any():
        angles = 2 * np.pi * uniform(seed, context.inputs[0], stream=1).ravel()[large]
        normal = np.sqrt(-2 * np.log(levels[large])) * np.cos(angles)
        counts[large] = np.rint(rates[large] + np.sqrt(rates[large]) * normal + (normal**2 - 1) / 6)
    return counts.astype(x.dtype).reshape(x.shape)
