"""Attention between some of the queries and some of the keys. This module declares no op."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple, TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array

from ..block_context import BlockContext, Region
from .draws import RANGE, draws
from .layers import wide

Span: TypeAlias = tuple[int, int]
"""A start and a stop along a sequence."""


class Band(NamedTuple):
    """Query i sees the keys from `i + low` to `i + high`, of sequences with these lengths."""

    queries: int
    keys: int
    low: int
    high: int

    @classmethod
    def of(cls, queries: int, keys: int, causal: bool, window: int | None) -> "Band":
        """The last query stands at the last key."""
        own, everything = keys - queries, queries + keys
        reach = everything if window is None else min(window - 1, everything)
        return cls(queries, keys, own - reach, own + (0 if causal else reach))

    @property
    def hides(self) -> bool:
        return self.low > 1 - self.queries or self.high < self.keys - 1

    def pairs(self, rows: Array, columns: Array) -> Array:
        """How many pairs are seen between spans of queries and of keys, each along the last dim."""

        def triangle(side: Array) -> Array:
            return np.asarray(np.maximum(side, 0) * (side + 1) // 2)

        def up_to(diagonal: int) -> Array:
            sides = diagonal + rows[..., :, None] - columns[..., None, :]
            return np.asarray(-np.diff(np.diff(triangle(sides), axis=-1), axis=-2)[..., 0, 0])

        return up_to(self.high) - up_to(self.low - 1)


class Scoring(NamedTuple):
    """What decides the weights, apart from the tensors. `origin` is the rank's given block of q."""

    band: Band
    scale: float
    dropout: float
    seed: int | None
    origin: Region
    softcap: float | None

    @classmethod
    def of(
        cls,
        context: BlockContext,
        *,
        causal: bool,
        window: int | None,
        scale: float | None,
        dropout: float,
        seed: int | None,
        softcap: float | None,
        is_test: bool = False,
    ) -> "Scoring":
        q, k = context.inputs[:2]
        band = Band.of(q.whole[1], k.whole[1], causal, window)
        return cls(band, scale_of(q.whole[3], scale), 0.0 if is_test else dropout, seed, q, softcap)


def scale_of(head_size: int | None, scale: float | None) -> float:
    return 1 / sqrt(head_size or 1) if scale is None else scale


class Softmax(NamedTuple):
    """Of each query, over the keys so far: its highest score, and its weights' sum and product with v."""

    peak: Array
    total: Array
    weighted: Array

    def joined(self, other: "Softmax") -> "Softmax":
        peak = np.maximum(self.peak, other.peak)
        ours, theirs = (_weights(part.peak.copy(), peak) for part in (self, other))
        total = self.total * ours + other.total * theirs
        return Softmax(peak, total, self.weighted * ours + other.weighted * theirs)

    def results(self, q: Array) -> tuple[Array, Array]:
        """out and lse."""
        lse = (self.peak + np.log(self.total)).reshape(q.shape[0], q.shape[2], q.shape[1])
        return _by_position(self.weighted / np.where(self.total == 0, 1, self.total), q), lse


class Tile(NamedTuple):
    """Queries at `rows` against keys at `columns`, with the masks' entries for them."""

    scoring: Scoring
    rows: Sequence[Span]
    columns: Sequence[Span]
    masks: Sequence[Array]

    @classmethod
    def of(cls, scoring: Scoring, context: BlockContext, masks: Sequence[Array]) -> "Tile":
        """That of the blocks which a rank was given."""
        return cls(scoring, *given_spans(context), masks)

    def attend(self, q: Array, k: Array, v: Array) -> Softmax:
        queries, keys, values = (_by_head(x, k.shape[2]) for x in (q, k, v))
        scores, hidden = self._scores(queries, keys)
        peak = np.max(scores, -1, keepdims=True, initial=-np.inf)
        weights = _weights(scores, peak)
        total = weights.sum(-1, keepdims=True)
        if self.scoring.dropout:
            weights *= self._kept(weights)
        return Softmax(peak, total, _product(weights, values, hidden))

    def gradients(
        self, q: Array, k: Array, v: Array, out_grad: Array, lse: Array, pull: Array
    ) -> tuple[Array, Array, Array]:
        """This tile's shares of the gradients of q, k and v, before they are rounded to 16 bits."""
        queries, keys, values, incoming = (_by_head(x, k.shape[2]) for x in (q, k, v, out_grad))
        column = (*queries.shape[:4], 1)
        scores, hidden = self._scores(queries, keys)
        weights = dropped = _weights(scores, wide(lse).reshape(column))
        slopes = incoming @ values.mT
        if self.scoring.dropout:
            kept = self._kept(weights)
            slopes, dropped = slopes * kept, weights * kept
        slopes += pull.reshape(column)
        slopes *= weights * self.scoring.scale
        if cap := self.scoring.softcap:
            slopes *= 1 - np.tanh((queries * (self.scoring.scale / cap)) @ keys.mT) ** 2
        across = None
        if hidden is not None:
            across = hidden.mT
            np.copyto(slopes, 0, where=hidden)
            np.copyto(dropped, 0, where=hidden)
        return (
            _unheaded(_product(slopes, keys, hidden), q),
            _unheaded(np.sum(_product(slopes.mT, queries, across), 2, keepdims=True), k),
            _unheaded(np.sum(_product(dropped.mT, incoming, across), 2, keepdims=True), v),
        )

    def _scores(self, queries: Array, keys: Array) -> tuple[Array, Array | None]:
        """The scores, and which of them are hidden, if any may be."""
        scores: Array = (queries * self.scoring.scale) @ keys.mT
        if cap := self.scoring.softcap:
            scores = np.tanh(scores / cap) * cap
        hidden = None
        if (band := self.scoring.band).hides:
            ahead = positions(self.columns) - positions(self.rows)[:, None]
            hidden = (ahead < band.low) | (ahead > band.high)
        for mask in self.masks:
            batch, heads, *pairs = (1,) * (4 - mask.ndim) + mask.shape
            mask = mask.reshape(batch, *((1, 1) if heads == 1 else scores.shape[1:3]), *pairs)
            if mask.dtype == bool:
                hidden = ~mask if hidden is None else hidden | ~mask
            else:
                scores += wide(mask)
        if hidden is None:
            return scores, None
        np.copyto(scores, -np.inf, where=hidden)
        return scores, np.broadcast_to(hidden, scores.shape)

    def _kept(self, weights: Array) -> Array:
        """What `dropout` would multiply these by, among all weights of (batch, heads, queries, keys)."""
        band, _, chance, seed, (whole, start, shape), _ = self.scoring

        def drawn(rows: Span, columns: Span) -> Array:
            corner = (start[0], start[2], rows[0], columns[0])
            sizes = (shape[0], shape[2], rows[1] - rows[0], columns[1] - columns[0])
            return draws(seed, Region((whole[0], whole[2], band.queries, band.keys), corner, sizes))

        numbers = np.block([[drawn(rows, columns) for columns in self.columns] for rows in self.rows])
        kept = (numbers >= round(chance * RANGE)).reshape(weights.shape).astype(weights.dtype)
        return np.asarray(kept / (1 - chance) if chance < 1 else kept)


def given_spans(context: BlockContext) -> tuple[list[Span], list[Span]]:
    """Where a rank's queries lie, and its keys."""
    rows, columns = ([(x.start[1], x.start[1] + x.shape[1])] for x in context.inputs[:2])
    return rows, columns


def pull_of(out: Array, out_grad: Array, lse_grad: Array | None) -> Array:
    """What each query adds to the slopes of all its scores, shaped as lse."""
    pull: Array = -np.sum(wide(out_grad) * wide(out), -1).transpose(0, 2, 1)
    return pull if lse_grad is None else pull + wide(lse_grad)


def positions(spans: Sequence[Span]) -> Array:
    return np.concatenate([np.arange(*span) for span in spans])


def _by_head(x: Array, shared: int) -> Array:
    """(batch, key heads, query heads for each, sequence, head size)."""
    batch, length, heads, size = x.shape
    grouped = wide(x).reshape(batch, length, shared, heads // shared if shared else 1, size)
    return grouped.transpose(0, 2, 3, 1, 4)


def _unheaded(x: Array, like: Array) -> Array:
    return x.transpose(0, 3, 1, 2, 4).reshape(*like.shape[:3], x.shape[-1])


def _by_position(x: Array, like: Array) -> Array:
    return _unheaded(x, like).astype(like.dtype, copy=False)


def _product(pairs: Array, x: Array, hidden: Array | None) -> Array:
    """`pairs @ x`, to which a hidden pair adds nothing even if x is not finite, as if it had been skipped."""
    if hidden is None or (finite := np.isfinite(x)).all():
        return np.asarray(pairs @ x)
    sound = finite.all((0, 1, 2, 4))
    out: Array = pairs[..., sound] @ x[..., sound, :]
    for at in np.flatnonzero(~sound):
        out += np.where(hidden[..., at, None], 0, pairs[..., at, None] * x[..., at, None, :])
    return out


def _weights(scores: Array, shift: Array) -> Array:
    """`exp(scores - shift)`, in place, which is 0 for a query that sees no key."""
    scores -= np.where(shift == -np.inf, 0, shift)
    return np.exp(scores, out=scores)
