"""Takes an attention mask apart, into a band that needs no tensor and the smaller masks that remain.

transformers builds one dense mask by `and`-ing positions, packed sequences and padding. Only what is proved
from constants is dropped, so the keys that a query sees never change.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array, float_range, is_float

from .evaluation import Constants
from .graph import Slot, made_by

SAME_VALUES = "expand expand_as to _to_copy alias clone contiguous"
_CONJUNCTIONS = "__and__ bitwise_and logical_and mul"
_COMPARISONS = {"le": np.less_equal, "lt": np.less, "ge": np.greater_equal, "gt": np.greater, "eq": np.equal}


class Masking(NamedTuple):
    """What `flash_attention` takes."""

    masks: list[Slot]
    causal: bool = False
    window: int | None = None


class _Band(NamedTuple):
    """Query i sees the keys from `i + low` to `i + high`."""

    low: int
    high: int


class MaskReader:
    """For attention of so many queries to so many keys."""

    def __init__(self, constants: Constants, queries: int, keys: int) -> None:
        self._constants, self._queries, self._keys = constants, queries, keys
        self._everything = _Band(1 - queries, keys - 1)

    def read(self, mask: Slot) -> Masking:
        bands = {factor: self._band(factor) for factor in _factors(mask)}
        found = [self._everything, *filter(None, bands.values())]
        low, high = max(band.low for band in found), min(band.high for band in found)
        own = self._keys - self._queries
        window = None if low == self._everything.low else own - low + 1
        reach = min(own + (window or self._queries) - 1, self._everything.high)
        if (window is None or window > 0) and high in (own, reach):
            return Masking([factor for factor, band in bands.items() if not band], high < reach, window)
        return Masking([factor for factor, band in bands.items() if band != self._everything])

    def _band(self, mask: Slot) -> _Band | None:
        """The band that the mask is, if it is known to be one."""
        if (band := self._compared(mask)) or (values := self._constants.value(mask)) is None:
            return band
        seen = _compact(values)
        if is_float(seen.dtype):
            seen, hidden = seen == 0, seen <= -float_range(seen.dtype)[1]
            if not (np.all(seen | hidden) and np.all(np.atleast_1d(seen).any(-1))):
                return None
        if seen.all():
            return self._everything
        if seen.size != self._queries * self._keys or seen.shape[-2:] != (self._queries, self._keys):
            return None
        seen = seen.reshape(seen.shape[-2:])
        diagonals = np.flatnonzero(np.concatenate([seen[:0:-1, 0], seen[0]])) + self._everything.low
        if not diagonals.size:
            return None
        band = _Band(int(diagonals[0]), int(diagonals[-1]))
        inside = np.triu(np.tri(self._queries, self._keys, band.high, bool), band.low)
        return band if np.array_equal(seen, inside) else None

    def _compared(self, mask: Slot) -> _Band | None:
        """The band of a comparison of positions, without making the mask, which may be far too large."""
        node = mask.maker
        if not (node and node.op in _COMPARISONS and len(node.reads) == 2):
            return None
        first, second = map(self._constants.value, node.reads)
        if first is None or second is None:
            return None
        left, right, compare = _compact(first), _compact(second), _COMPARISONS[node.op]
        if left.size == right.size == 1:
            return self._everything if compare(left, right).all() else None
        ahead = np.arange(self._everything.low, self._everything.high + 1)
        if _counts(left, -1, self._keys) and _counts(right, -2, self._queries):
            seen = ahead[compare(left.flat[0] + ahead, right.flat[0])]
        elif _counts(left, -2, self._queries) and _counts(right, -1, self._keys):
            seen = ahead[compare(left.flat[0], right.flat[0] + ahead)]
        else:
            return None
        return _Band(int(seen[0]), int(seen[-1])) if seen.size else None


def _factors(mask: Slot) -> Iterator[Slot]:
    """Masks that broadcast, and of which all let a query see a key just where this one does."""
    if source := _same_values(mask):
        yield from _factors(source)
    elif (node := made_by(mask, _CONJUNCTIONS)) and [slot.dtype.kind for slot in node.reads] == ["b", "b"]:
        for slot in node.reads:
            yield from _factors(slot)
    else:
        yield mask


def _same_values(mask: Slot) -> Slot | None:
    node = made_by(mask, f"{SAME_VALUES} slice")
    if node is None or (node.op == "slice" and node.first.shape != mask.shape):
        return None
    return node.reads[0] if node.first.dtype == mask.dtype else None


def _compact(values: Array) -> Array:
    """With size 1 along each dim along which nothing changes."""
    for dim in range(values.ndim):
        first = values[(*[slice(None)] * dim, slice(1))]
        if not values.strides[dim] or np.all(values == first):
            values = first
    return values


def _counts(values: Array, dim: int, length: int) -> bool:
    """Whether they are `length` consecutive integers along this dim, and the same along the others."""
    is_vector = values.ndim >= -dim and values.size == values.shape[dim] == length
    return is_vector and values.dtype.kind == "i" and bool(np.all(np.diff(values.ravel().astype(int)) == 1))
