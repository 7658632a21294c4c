"""What all convolutions share, in any number of dims. This module declares no op.

A convolution ties three tensors together: an image, a filter and an `out` with an element for each window.
Each follows from the other two by one matmul, once the image is unfolded into columns.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from spmd.mesh.blocks import Shape, volume
from spmd.mesh.dtypes import Array, DType
from spmd.mesh.spec import TensorSpec

from ..attributes import Ints
from ..block_context import Region
from ..declaration import Attrs
from ..patterns import require, require_kind
from ..signature import Dim, Halo, Signature, signature
from .layers import quotient, wide
from .windows import Window, in_format, in_nchw, slide, to_format, to_nchw

Part: TypeAlias = Literal["image", "filter", "out"]
_PLACES, _TAPS = "pqr", "uvw"


class Convolution(NamedTuple):
    """The shapes of one call."""

    shapes: Mapping[Part, Shape]
    windows: Sequence[Window]
    groups: int
    data_format: str

    @classmethod
    def of(cls, image: TensorSpec, filter: TensorSpec, attrs: Attrs) -> "Convolution":
        data_format, groups = attrs["data_format"], attrs["groups"]
        require_ranks(image, filter)
        batch, channels, *extent = in_nchw(image.shape, data_format)
        made, taken, *taps = filter.shape
        require(
            groups > 0 and (made or 0) % groups == 0,
            f"groups must divide the {made} filters, but it is {groups}",
        )
        require(
            channels is None or taken is None or channels == groups * taken,
            f"input has {channels} channels, but filter takes {taken} in each of {groups} groups",
        )
        sliding = [attrs[name] for name in ("strides", "paddings", "padding_algorithm", "dilations")]
        windows = slide(extent, tuple(size or 0 for size in taps), *sliding)
        out = tuple(in_format([batch, made, *(window.checked_count() for window in windows)], data_format))
        return cls({"image": image.shape, "filter": filter.shape, "out": out}, windows, groups, data_format)

    def signature(
        self, inputs: Sequence[Part], outputs: Sequence[Part], dtypes: Sequence[DType]
    ) -> Signature:
        """`g` groups take `i` channels to `o`. If `out` is given, it has the halos; or else the image."""
        group: Dim = ("g",) if self.groups > 1 else ()
        places, taps = _PLACES[: len(self.windows)], _TAPS[: len(self.windows)]
        dims: dict[Part, list[Dim]] = {
            "image": in_format([("a",), (*group, "i"), *zip(places)], self.data_format),
            "filter": [(*group, "o"), ("i",), *zip(taps)],
            "out": in_format([("a",), (*group, "o"), *zip(places)], self.data_format),
        }
        whole, gathered, halos = list(taps), [], []
        for window, place in zip(self.windows, places, strict=True):
            if window.tiles and window.taps == 1:
                continue
            if window.size is None:
                whole.append(place)
                continue
            gathered += [place] * (not window.tiles)
            halos.append(
                Halo(place, window.covering, inputs.index("out"))
                if "out" in inputs
                else Halo(place, window.covered, inputs.index("image"))
            )
        made, taken, *_ = self.shapes["filter"]
        return signature(
            [dims[part] for part in inputs],
            [dims[part] for part in outputs],
            whole=whole,
            gathered=gathered,
            halos=halos,
            linear=[[0], [1]],
            sizes={"g": self.groups, "o": quotient(made, self.groups), "i": taken},
            shapes=[self.shapes[part] for part in outputs],
            dtypes=dtypes,
            flops=2 * volume(self.shapes["out"]) * volume(self.shapes["filter"][1:]),
        )


def require_ranks(input: TensorSpec, filter: TensorSpec) -> None:
    require(
        3 <= input.ndim <= 5, f"input must have a batch, channels and 1 to 3 dims more, not {input.ndim} dims"
    )
    require(filter.ndim == input.ndim, f"filter must have {input.ndim} dims, as input has, not {filter.ndim}")
    require_kind(input, "input", "float")
    require_kind(filter, "filter", "float")
    require(all(filter.shape[2:]), "the sizes of filter's window must be known, and at least 1")


class Unfolding:
    """One rank's work. Its blocks may lie anywhere: what they do not hold counts as zeros."""

    def __init__(
        self,
        image: Region,
        filter: Region,
        out: Region,
        data_format: str,
        strides: Ints,
        paddings: Ints,
        algorithm: str,
        dilations: Ints,
    ) -> None:
        self.held, self._out = (Region(*(tuple(in_nchw(p, data_format)) for p in x)) for x in (image, out))
        self._filter, self._format = filter.shape, data_format
        self.idle = not (prod(image.shape) and prod(filter.shape) and prod(out.shape))
        self.box = self.held
        """What lies under this rank's windows."""
        spans = []
        self.windows = slide(self.held.whole[2:], filter.whole[2:], strides, paddings, algorithm, dilations)
        for dim, w in enumerate(self.windows, 2):
            first, count = self._out.start[dim], self._out.shape[dim]
            self.box = self.box.along(dim, *w.covered(first, first + count))
            spans.append([slice(at, at + count * w.stride, w.stride) for at in range(0, w.span, w.dilation)])
        self._taps = [(slice(None), slice(None), *tap) for tap in product(*spans)]
        """For each element of the filter, the part of the box that it meets."""

    def out(self, image: Array, filter: Array) -> Array:
        out = np.zeros(self._out.shape) if self.idle else self._weights(filter) @ self._columns(image)
        return to_format(out.reshape(self._out.shape), self._format)

    def image(self, out: Array, filter: Array) -> Array:
        if self.idle:
            return to_format(np.zeros(self.held.shape), self._format)
        shares = self._weights(filter).mT @ self._rows(out)
        shares = shares.reshape(*self.box.shape[:2], len(self._taps), *self._out.shape[2:])
        box = np.zeros(self.box.shape, shares.dtype)
        for index, tap in enumerate(self._taps):
            box[tap] += shares[:, :, index]
        return to_format(self.box.read(box, self.held.start, self.held.shape), self._format)

    def filter(self, image: Array, out: Array) -> Array:
        if self.idle:
            return np.zeros(self._filter)
        return np.asarray(np.sum(self._rows(out) @ self._columns(image).mT, 0)).reshape(self._filter)

    @property
    def groups(self) -> int:
        return self.held.shape[1] // self._filter[1]

    def _weights(self, filter: Array) -> Array:
        """As (groups, outputs, inputs and taps)."""
        return wide(filter).reshape(self.groups, -1, filter[0].size)

    def _columns(self, image: Array) -> Array:
        """As (batch, groups, inputs and taps, places)."""
        box = self.held.read(wide(to_nchw(image, self._format)), self.box.start, self.box.shape)
        columns = np.stack([box[tap] for tap in self._taps], axis=2)
        return columns.reshape(len(box), self.groups, -1, prod(self._out.shape[2:]))

    def _rows(self, out: Array) -> Array:
        """As (batch, groups, outputs, places)."""
        return wide(to_nchw(out, self._format)).reshape(len(out), self.groups, -1, prod(self._out.shape[2:]))
