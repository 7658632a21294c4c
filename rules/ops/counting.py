"""bincount, searchsorted and unique_all. Counts over a cut dim are partial sums."""

import numpy as np

from spmd.mesh.dtypes import Array, Rng, accumulator, promote
from spmd.mesh.spec import TensorSpec

from ..declaration import sample
from ..patterns import letters, require, require_kind, write_shape
from ..registry import op
from ..signature import Signature, signature


def _require_vector(x: TensorSpec, name: str) -> None:
    require(x.ndim == 1, f"{name} must be a vector, not {write_shape(x.shape)}; flatten it")


def _bincount_rule(x: TensorSpec, weights: TensorSpec | None, *, length: int | None) -> Signature:
    require_kind(x, "x", "integer", "bool")
    _require_vector(x, "x")
    require(length is None or length >= 0, "length must not be negative")
    if weights:
        require_kind(weights, "weights", "float", "integer", "bool")
    return signature(
        ["n", "n" if weights else None],
        ["k"],
        whole="n k" if length is None else "k",
        linear=[[1]],
        shapes=[(length,)],
        dtypes=["float64" if weights else "int64"],
    )


def require_bins(low: int, top: int, length: int | None) -> None:
    require(low >= 0, f"bincount: x must not be negative, but it holds {low}")
    require(top < (2**31 if length is None else length), f"bincount: {top} is out of range for the bins")


def _bins(rng: Rng, x: Array, weights: Array | None, *, length: int | None) -> list[Array | None]:
    return [np.asarray(rng.integers(min(length or 5, 127), size=x.shape)), weights]


@op(
    _bincount_rule,
    samples=[sample("i32[7]", length=4), sample("u16[6]", "f32[6]", length=3), sample("i64[5]")],
    grad=lambda ops, g, out, x, weights: [None, lambda: ops.gather(g, ops.cast(x, dtype="int64"))],
    valid=_bins,
)
def bincount(x: Array, weights: Array | None = None, /, *, length: int | None = None) -> Array:
    """How often each of 0 to length - 1 occurs, or the sum of its weights. By default the largest decides."""
    if x.size:
        require_bins(int(x.min()), int(x.max()), length)
    wide = None if weights is None else weights.astype(np.float64)
    return np.bincount(x.astype(np.int64), wide, length or 0).astype("int64" if wide is None else "float64")


def _searchsorted_rule(edges: TensorSpec, x: TensorSpec) -> Signature:
    """A position is the number of edges below, which each block of them can count for itself."""
    _require_vector(edges, "edges")
    dims = letters(x.ndim)
    return signature(["n", dims], [dims], dtypes=["int64"])


@op(
    _searchsorted_rule,
    samples=[sample("f32[5]", "f32[4,3]"), sample("i32[6]", "i64[4]", right=True)],
    valid=lambda rng, edges, x: [np.sort(edges.astype(accumulator(edges.dtype))), x],
)
def searchsorted(edges: Array, x: Array, /, *, right: bool = False) -> Array:
    """Where among the ascending edges each element belongs: before those equal to it, or to their right."""
    dtype = accumulator(promote(edges.dtype, x.dtype))
    found = np.searchsorted(edges.astype(dtype), x.astype(dtype), "right" if right else "left")
    return np.asarray(found, np.int64)


def _unique_rule(x: TensorSpec) -> Signature:
    dims = letters(x.ndim)
    return signature(
        [dims],
        ["k", "k", dims, "k"],
        whole=[*dims, "k"],
        shapes=[(None,), (None,), x.shape, (None,)],
        dtypes=[x.dtype, *["int64"] * 3],
    )


@op(_unique_rule, samples=[sample("i32[4,3]"), sample("f32[5]")])
def unique_all(x: Array, /, *, equal_nan: bool = True) -> list[Array]:
    """The distinct values in order, where each first occurs, which one each element is, and their counts."""
    wide = x.astype(accumulator(x.dtype), copy=False)
    values, first, inverse, counts = np.unique(wide, True, True, True, equal_nan=equal_nan)
    return [values.astype(x.dtype), *(y.astype(np.int64) for y in (first, inverse.reshape(x.shape), counts))]
