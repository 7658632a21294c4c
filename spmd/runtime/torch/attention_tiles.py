"""Attention between some of the queries and some of the keys, with all their scores in memory.

It mirrors `rules.ops.attention_blocks`, and takes whatever the fused kernels do not.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from spmd.rules.block_context import Region
from spmd.rules.ops.attention_blocks import Scoring, Span
from spmd.rules.ops.draws import RANGE

from .draws import draws
from .tensors import extreme, wide


class Softmax(NamedTuple):
    peak: Tensor
    total: Tensor
    weighted: Tensor

    def joined(self, other: "Softmax") -> "Softmax":
        peak = torch.maximum(self.peak, other.peak)
        ours, theirs = (self.peak - _finite(peak)).exp(), (other.peak - _finite(peak)).exp()
        return Softmax(
            peak, self.total * ours + other.total * theirs, self.weighted * ours + other.weighted * theirs
        )

    def results(self, q: Tensor) -> tuple[Tensor, Tensor]:
        out = _by_position(self.weighted / self.total.masked_fill(self.total == 0, 1), q.shape[2])
        return out.to(q.dtype), (self.peak + self.total.log()).reshape(q.shape[0], q.shape[2], q.shape[1])


class Tile(NamedTuple):
    scoring: Scoring
    rows: Sequence[Span]
    columns: Sequence[Span]
    masks: Sequence[Tensor]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Softmax:
        queries, keys, values = (_by_head(x, k.shape[2]) for x in (q, k, v))
        scores, hidden = self._scores(queries, keys)
        peak = extreme("max", scores, [4], True, -inf)
        weights = scores.sub_(_finite(peak)).exp_()
        total = weights.sum(-1, keepdim=True)
        if self.scoring.dropout:
            weights *= self._kept(weights)
        return Softmax(peak, total, _product(weights, values, hidden))

    def gradients(
        self, q: Tensor, k: Tensor, v: Tensor, out_grad: Tensor, lse: Tensor, pull: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = (_by_head(x, k.shape[2]) for x in (q, k, v))
        incoming, column = _by_head(out_grad, k.shape[2]).to(queries.dtype), (*queries.shape[:4], 1)
        scores, hidden = self._scores(queries, keys)
        weights = scores.sub_(_finite(lse).reshape(column)).exp_()
        kept = self._kept(weights) if self.scoring.dropout else None
        slopes = incoming @ values.mT
        slopes = (slopes if kept is None else slopes.mul_(kept)).add_(pull.reshape(column))
        slopes *= weights * self.scoring.scale
        if cap := self.scoring.softcap:
            slopes *= 1 - ((queries * (self.scoring.scale / cap)) @ keys.mT).tanh_().square_()
        if kept is not None:
            weights *= kept
        if hidden is not None:
            slopes.masked_fill_(hidden, 0)
            weights.masked_fill_(hidden, 0)
        across = None if hidden is None else hidden.mT
        return (
            _by_position(_product(slopes, keys, hidden), q.shape[2]),
            _product(slopes.mT, queries, across).sum(2).transpose(1, 2),
            _product(weights.mT, incoming, across).sum(2).transpose(1, 2),
        )

    def hidden(self, device: torch.device) -> Tensor | None:
        """The pairs that the band or a mask of bools hides, as up to (batch, heads, queries, keys)."""
        hidden, band = None, self.scoring.band
        if band.hides:
            rows, columns = (
                torch.cat([torch.arange(*span, device=device) for span in spans])
                for spans in (self.rows, self.columns)
            )
            ahead = columns - rows[:, None]
            hidden = (ahead < band.low) | (ahead > band.high)
        for mask in self.masks:
            if mask.dtype is torch.bool:
                hidden = ~mask if hidden is None else hidden | ~mask
        return hidden

    def _scores(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor | None]:
        scores = (queries * self.scoring.scale) @ keys.mT
        if cap := self.scoring.softcap:
            scores.div_(cap).tanh_().mul_(cap)

        def grouped(mask: Tensor) -> Tensor:
            batch, heads, *pairs = (1,) * (4 - mask.ndim) + mask.shape
            return mask.reshape(batch, *((1, 1) if heads == 1 else scores.shape[1:3]), *pairs)

        for mask in self.masks:
            if mask.is_floating_point():
                scores += grouped(mask)
        if (hidden := self.hidden(scores.device)) is None:
            return scores, None
        return scores.masked_fill_(grouped(hidden), -inf), grouped(hidden).expand(scores.shape)

    def _kept(self, weights: Tensor) -> Tensor:
        band, _, chance, seed, q, _ = self.scoring
        whole = q.whole[0], q.whole[2], band.queries, band.keys
        heads = Region(whole, (q.start[0], q.start[2], 0, 0), (q.shape[0], q.shape[2], 0, 0))
        strips = (
            [
                draws(seed, heads.along(2, *rows).along(3, *columns), weights.device)
                for columns in self.columns
            ]
            for rows in self.rows
        )
        numbers = torch.cat([torch.cat(strip, 3) for strip in strips], 2)
        kept = (numbers >= round(chance * RANGE)).reshape(weights.shape).to(weights.dtype)
        return kept / (1 - chance) if chance < 1 else kept


def pull_of(out: Tensor, out_grad: Tensor, lse_grad: Tensor | None) -> Tensor:
    pull = -(wide(out_grad) * wide(out)).sum(-1).transpose(1, 2)
    return pull if lse_grad is None else pull + wide(lse_grad)


def _finite(shift: Tensor) -> Tensor:
    """A query that sees no key is not shifted, so that its weights are 0."""
    return shift.masked_fill(shift == -inf, 0)


def _by_head(x: Tensor, shared: int) -> Tensor:
    """(batch, key heads, query heads for each, sequence, head size)."""
    return wide(x).transpose(1, 2).unflatten(1, (shared, x.shape[2] // shared if shared else 1))


def _by_position(x: Tensor, heads: int) -> Tensor:
    return x.reshape(len(x), heads, *x.shape[3:]).transpose(1, 2)


def _product(pairs: Tensor, x: Tensor, hidden: Tensor | None) -> Tensor:
    """`pairs @ x`, to which a hidden pair adds nothing even if x is not finite."""
    if hidden is None or (sound := x.isfinite().all((0, 1, 2, 4))).all():
        return pairs @ x
    out = pairs[..., sound] @ x[..., sound, :]
    for at in (~sound).nonzero().ravel().tolist():
        out += (pairs[..., at, None] * x[..., at, None, :]).masked_fill(hidden[..., at, None], 0)
    return out
