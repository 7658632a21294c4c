"""interpolate and its gradient. Each resized dim is resampled in turn, and may stay cut."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import ceil
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.mesh.spec import TensorSpec

from ..attributes import Attr, Ints
from ..block_context import BlockContext
from ..declaration import Attrs, sample
from ..patterns import axes_of, letters, require, require_kind
from ..registry import op
from ..signature import Halo, Signature, Span, signature
from .adjoints import adjoint
from .layers import known, with_attributes
from .resampling import Resampling

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Coordinates: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _attributes(
    *,
    size: Ints,
    axes: Ints = (),
    mode: Mode = "nearest",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "round_prefer_ceil",
    scales: tuple[float, ...] = (),
    cubic_coefficient: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> None:
    """What both ops take."""


class _Resize(NamedTuple):
    """One dim's way from `size` elements to `resized`."""

    size: int
    resized: int
    scale: float
    mode: Mode
    coordinates: Coordinates
    rounding: Rounding
    cubic_coefficient: float
    antialias: bool
    exclude_outside: bool

    def centres(self) -> Array:
        """Where each new element lies among the old ones."""
        places, exact = np.arange(self.resized), self.scale * self.size
        # A ratio of sizes is not rounded first, so that a centre on an element, or halfway, is exact.
        over, under = (self.size, self.resized) if self.scale == self.resized / self.size else (1, self.scale)
        if self.coordinates == "asymmetric":
            return places * over / under
        if self.coordinates == "align_corners":
            return places * (self.size - 1) / max(self.resized - 1, 1)
        if self.coordinates == "pytorch_half_pixel" and self.resized == 1:
            return places * 0.0
        centred = self.coordinates == "half_pixel_symmetric" and over != self.size
        return (places + 0.5) * over / under - 0.5 + centred * self.size / 2 * (1 - self.resized / exact)

    def weights(self, distances: Array) -> Array:
        if self.mode == "linear":
            return np.asarray(np.maximum(1 - distances, 0))
        a, d = self.cubic_coefficient, distances
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return np.where(d < 1, near, np.where(d < 2, far, 0))

    def read(self, start: int, stop: int) -> Span:
        return _resampling(self).read(self.size, start, stop)

    def readers(self, start: int, stop: int) -> Span:
        return _resampling(self).readers(start, stop)


@lru_cache(maxsize=64)
def _resampling(resize: _Resize) -> Resampling:
    centres, last = resize.centres()[:, None], resize.size - 1
    if resize.mode == "nearest":
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(resize.rounding, 0)
        rounded = np.floor if resize.rounding in ("floor", "round_prefer_ceil") else np.ceil
        return Resampling(np.clip(rounded(centres + shift), 0, last).astype(np.int64))
    narrowing = min(resize.scale, 1) if resize.antialias else 1
    radius = ceil((1 if resize.mode == "linear" else 2) / narrowing)
    sources = np.floor(centres).astype(np.int64) + np.arange(1 - radius, radius + 1)
    weights = resize.weights(np.abs(sources - centres) * narrowing)
    if resize.exclude_outside:
        weights = np.where((sources < 0) | (sources > last), 0, weights)
    totals = weights.sum(1, keepdims=True)
    return Resampling(np.clip(sources, 0, last), weights / np.where(totals == 0, 1, totals))


def _resizes(shape: Sequence[int | None], attrs: Attrs) -> dict[int, _Resize]:
    """The dims that change."""
    sizes, scales = attrs["size"], attrs["scales"]
    require(0 < len(sizes) <= len(shape), f"size must have 1 to {len(shape)} sizes, not {len(sizes)}")
    dims = axes_of(attrs["axes"] or range(-len(sizes), 0), len(shape), "axes")
    require(
        len(dims) == len(sizes) and len(scales) in (0, len(sizes)),
        f"axes and scales, if given, must have one entry for each of size {list(sizes)}",
    )
    method = [attrs[name] for name in _Resize._fields[3:]]
    resizes = {}
    for position, (dim, resized) in enumerate(zip(dims, sizes, strict=True)):
        size = known(shape[dim], f"the size of dim {dim}")
        require(
            min(size, resized) > 0,
            f"dim {dim} cannot go from {size} to {resized} elements; it needs 1 or more",
        )
        scale = scales[position] if scales else resized / size
        require(
            abs(scale * size - resized) <= 1 and scale * size > 0.5,
            f"a scale of {scale} does not take {size} elements to {resized}",
        )
        if (resized, scale) != (size, 1):
            resizes[dim] = _Resize(size, resized, scale, *method)
    return resizes


def resamplings(shape: Sequence[int], attrs: Attrs) -> dict[int, Resampling]:
    return {dim: _resampling(resize) for dim, resize in _resizes(shape, attrs).items()}


def _rule(x: TensorSpec, **attrs: Attr) -> Signature:
    if attrs["mode"] != "nearest":
        require_kind(x, "x", "float")
    dims, resizes = letters(x.ndim), _resizes(x.shape, attrs)
    return signature(
        [dims],
        [dims],
        gathered=[dims[dim] for dim in resizes],
        halos=[Halo(dims[dim], resize.read, wraps=True) for dim, resize in resizes.items()],
        linear=[[0]],
        shapes=[[resizes[dim].resized if dim in resizes else size for dim, size in enumerate(x.shape)]],
    )


def _grad_rule(x: TensorSpec, out_grad: TensorSpec, **attrs: Attr) -> Signature:
    require_kind(out_grad, "out_grad", "float")
    dims, resizes = letters(x.ndim), _resizes(x.shape, attrs)
    halos = tuple(Halo(dims[dim], resize.readers, 1, wraps=True) for dim, resize in resizes.items())
    return replace(adjoint(_rule)(x, out_grad, **attrs), halos=halos)


_LINEAR: dict[str, Attr] = {"size": [7, 2], "mode": "linear"}


@op(
    _rule,
    samples=[sample("f32[2,4,5]", **_LINEAR), sample("i32[3,2]", size=[5], axes=[0])],
    grad=lambda ops, g, out, x, **attrs: [ops.interpolate_grad(x, g, **attrs)],
)
@with_attributes(_attributes)
def interpolate(x: Array, /, *, context: BlockContext, **attrs: Attr) -> Array:
    """x resampled to `size` along `axes`, by default its last dims. The choices are those of ONNX's Resize.

    `scales` places the samples where that is not by the ratio of the sizes. Beyond the ends, the last element
    repeats, unless `exclude_outside`. `antialias` widens the filter along a dim that shrinks.
    """
    held, out, dtype = context.inputs[0], context.outputs[0], x.dtype
    for dim, resampling in resamplings(held.whole, attrs).items():
        x = resampling.apply(x, dim, held, out)
    return x.astype(dtype, copy=False)


@op(
    _grad_rule,
    samples=[sample("f32[2,4,5]", "f32[2,7,2]", **_LINEAR)],
    grad=lambda ops, g, out, x, out_grad, **attrs: [None, ops.interpolate(g, **attrs)],
)
@with_attributes(_attributes)
def interpolate_grad(x: Array, out_grad: Array, /, *, context: BlockContext, **attrs: Attr) -> Array:
    """The gradient of interpolate's input."""
    held, out, g = context.inputs[1], context.outputs[0], out_grad
    for dim, resampling in resamplings(out.whole, attrs).items():
        g = resampling.transposed(g, dim, held, out)
    return g.astype(out_grad.dtype, copy=False)
