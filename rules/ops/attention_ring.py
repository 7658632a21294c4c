"""Ring attention: the queries stay, and each block of keys and values goes from rank to rank.

Under a causal mask the last rank would do nearly twice the mean. So ranks i and n - 1 - i first swap the
second halves of their blocks, which gives each an early and a late piece, and swap the results back.
This module declares no op.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from spmd.mesh.blocks import Sizes, cut
from spmd.mesh.dtypes import Array, Block, DType, accumulator
from spmd.mesh.spec import TensorSpec

from ..block_context import BlockContext, Exchange, Stages
from ..signature import Collective, Dims, factors_of
from .attention_blocks import Band, Scoring, Span, Tile, positions, pull_of

_WORTH_SWAPPING = 0.8
"""Halves are swapped if that leaves the busiest rank at most this much of its work."""


class Schedule(NamedTuple):
    """Who works on what. Kernels and prices both read it."""

    swaps: bool
    rows: Array
    """For each rank, the start and stop of the two pieces of the queries that it works on."""
    columns: Array
    """The same for the keys that it starts with."""
    reach: Array
    """For each rank, how many times those keys are passed on: as long as a later rank sees any."""
    work: Array
    """For each rank, how many pairs of a query and a key it scores."""

    def swapped(self, pieces: Array) -> list[int]:
        """The rounds of a swap, in positions. A rank in the middle is its own partner."""
        places = np.arange(len(pieces))
        return [int(np.diff(pieces[places != places[::-1], 1]).sum())] if self.swaps else []

    def passed(self) -> list[int]:
        """How many keys are under way in each round."""
        ending = np.bincount(self.reach, np.diff(self.columns).sum((1, 2))).astype(np.int64)
        counts: list[int] = np.cumsum(ending[:0:-1])[::-1].tolist()
        return counts

    def passed_with_gradients(self, wider: int) -> list[int]:
        """Gradients, so many times `wider`, join the keys after one round and go home in the last."""
        counts = self.passed()
        return counts[:1] + [(1 + wider) * n for n in counts[1:]] + [wider * n for n in counts[:1]]


@lru_cache(maxsize=256)
def schedule(band: Band, parts: Sizes) -> Schedule:
    rows, columns = (_halves(size, parts) for size in (band.queries, band.keys))
    peers, everything = len(rows), np.array([0, band.keys])
    work, even = (band.pairs(pieces, everything).sum(1) for pieces in (rows, _swapped(rows)))
    if even.max() < _WORTH_SWAPPING * work.max():
        return Schedule(True, _swapped(rows), _swapped(columns), np.full(peers, peers - 1), even)
    start, stop, places = columns[:, 0, 0], columns[:, 1, 1], np.arange(peers)
    first = np.searchsorted(rows[:, 1, 1], np.maximum(start - band.high, 0), "right")
    last = np.searchsorted(rows[:, 0, 0], np.minimum(stop - band.low, band.queries), "left") - 1
    reach = np.where(first >= places, last - places, np.minimum(last - places, -1) + peers)
    return Schedule(False, rows, columns, np.where((start < stop) & (first <= last), reach, 0), work)


@lru_cache(maxsize=1024)
def busiest(band: Band, of_queries: Sizes, of_keys: Sizes, ring: bool) -> float:
    """The pairs that the busiest rank sees under these cuts, as a fraction of those in the largest blocks."""
    rows, columns = _blocks(band.queries, of_queries), _blocks(band.keys, of_keys)
    seen = schedule(band, of_keys).work if ring else band.pairs(rows[:, None], columns)
    return int(seen.max()) / max(int(rows[0, 1]) * int(columns[0, 1]), 1)


def _blocks(size: int, parts: Sizes) -> Array:
    """Each rank's start and stop."""
    return np.stack(cut(size, parts, list(np.indices(parts))), -1).reshape(-1, 2)


def _halves(size: int, parts: Sizes) -> Array:
    start, stop = _blocks(size, parts).T
    middle = (start + stop + 1) // 2
    return np.stack([start, middle, middle, stop], -1).reshape(-1, 2, 2)


def _swapped(halves: Array) -> Array:
    return np.stack([halves[:, 0], halves[::-1, 1]], 1)


def ring_collectives(
    band: Band,
    heads: Sequence[str],
    q: TensorSpec,
    v: TensorSpec,
    masks: Sequence[tuple[TensorSpec, Dims]],
    incoming: DType | None,
) -> list[Collective]:
    """What `ring_forward` exchanges; or `ring_backward`, given the dtype of the result's gradient."""
    size, value_size, wider = q.shape[3] or 0, v.shape[3] or 0, accumulator(q.dtype)
    both = size + value_size

    def of_rows(parts: Sizes) -> list[int]:
        return (found := schedule(band, parts)).swapped(found.rows)

    def of_columns(parts: Sizes) -> list[int]:
        return (found := schedule(band, parts)).swapped(found.columns)

    def rows(what: str, width: int, dtype: DType = q.dtype, factors: Sequence[str] = ()) -> Collective:
        purpose = f"half of {what}, to balance the work"
        return Collective("exchange", factors, dtype, width, purpose, of_rows, balances=True)

    def queries(what: str, width: int, dtype: DType = q.dtype) -> Collective:
        return rows(what, width, dtype, ["a", *heads])

    passed = Collective("exchange", "ah", q.dtype, both)
    keys = passed._replace(purpose="half of k and v, to balance the work", rounds=of_columns, balances=True)
    opening = [
        rows("a mask", 1, mask.dtype, [factor for factor in factors_of(dims) if factor != "s"])
        for mask, dims in masks
        if ("s",) in dims
    ]
    if incoming is None:
        return [
            *opening,
            keys,
            queries("q", size),
            passed._replace(
                purpose="k and v round a ring", rounds=lambda parts: schedule(band, parts).passed()
            ),
            queries("the result", value_size),
            queries("the log-sum-exp", 1, wider),
        ]
    return [
        *opening,
        keys,
        queries("q", size),
        queries("the result's gradient", value_size, incoming),
        queries("two numbers for each query", 2, wider),
        passed._replace(
            purpose="k, v and their gradients round a ring",
            rounds=lambda parts: schedule(band, parts).passed_with_gradients(
                wider.itemsize // q.dtype.itemsize
            ),
        ),
        queries("the gradient of q", size),
        keys._replace(purpose="half of the gradients of k and v, to balance the work"),
    ]


class Library(NamedTuple):
    """What the ring needs of numpy or of torch, beyond indexing. Its dtypes are the library's own."""

    tile: Callable[..., Any]
    """Makes what has the methods of a `Tile`."""
    pull_of: Callable[..., Block]
    concat: Callable[[Sequence[Block], int], Block]
    packed: Callable[[Block, Any], Block]
    """A block in a dtype, contiguous."""
    zeros: Callable[[Block, Sizes, Any], Block]
    """Of a shape and a dtype, in the memory where the given block is."""
    bits: Callable[[Block, Any], Block]
    """A block's bytes as another dtype, which resizes its last dim."""
    accumulator: Callable[[Any], Any]


_NUMPY = Library(
    Tile,
    pull_of,
    np.concatenate,
    np.ascontiguousarray,
    lambda _, shape, dtype: np.zeros(shape, dtype),
    lambda x, dtype: np.ascontiguousarray(x).view(dtype),
    accumulator,
)


def ring_forward(
    q: Block,
    k: Block,
    v: Block,
    masks: Sequence[Block],
    scoring: Scoring,
    context: BlockContext,
    library: Library = _NUMPY,
) -> Stages[tuple[Block, Block]]:
    rank = _Rank(scoring, context, library)
    yield from rank.take_masks(masks)
    held = yield from rank.swap(library.concat([k, v], -1), rank.plan.columns)
    q = yield from rank.swap(q, rank.plan.rows)
    softmax = rank.tile(0).attend(q, *_split(held, k.shape[3]))
    for step in range(1, rank.steps + 1):
        held = yield from rank.pass_on(held, step)
        if rank.has_keys(step):
            softmax = softmax.joined(rank.tile(step).attend(q, *_split(held, k.shape[3])))
    out, lse = softmax.results(q)
    out = yield from rank.swap(out, rank.plan.rows, back=True)
    return out, (yield from rank.swap(lse, rank.plan.rows, back=True, axis=2))


def ring_backward(
    operands: Sequence[Block],
    lse_grad: Block | None,
    masks: Sequence[Block],
    scoring: Scoring,
    context: BlockContext,
    library: Library = _NUMPY,
) -> Stages[tuple[Block, Block, Block]]:
    """`operands` are q, k, v, out, lse and the gradient of out.

    The gradients of k and v are summed as they travel, so they are not rounded to 16 bits on the way.
    Their bits lie behind those of k and v, in one buffer.
    """
    q, k, v, out, lse, out_grad = operands
    rank, dtype, wider = _Rank(scoring, context, library), q.dtype, library.accumulator(q.dtype)
    size, both, concat, packed = k.shape[3], k.shape[3] + v.shape[3], library.concat, library.packed
    numbers = concat([packed(x, wider)[None] for x in (lse, library.pull_of(out, out_grad, lse_grad))], 0)
    yield from rank.take_masks(masks)
    held = yield from rank.swap(concat([k, v], -1), rank.plan.columns)
    q = yield from rank.swap(q, rank.plan.rows)
    out_grad = yield from rank.swap(out_grad, rank.plan.rows)
    lse, pull = yield from rank.swap(numbers, rank.plan.rows, axis=3)

    def shares(step: int, keys: Block) -> tuple[Block, Block]:
        for_q, *for_keys = rank.tile(step).gradients(q, *_split(keys, size), out_grad, lse, pull)
        return for_q, packed(concat(for_keys, -1), wider)

    q_grad, own_grad = shares(0, held)
    finished = {}
    for step in range(1, rank.steps + 1):
        keys, earlier = _split((yield from rank.pass_on(held, step)), both)
        total = library.zeros(keys, keys.shape, wider)
        if rank.has_keys(step):
            for_q, total = shares(step, keys)
            q_grad += for_q
            if step > 1:
                total += library.bits(earlier, wider)
            if rank.plan.reach[rank.owner(step)] == step:
                finished[rank.owner(step)] = total
        held = concat([keys, library.bits(total, dtype)], -1)
    if rank.steps:
        reach = int(rank.plan.reach[context.place])
        expected = {rank.owner(-reach): own_grad.shape} if reach else {}
        for others in (yield from rank.trade(finished, expected, own_grad)):
            own_grad += others
    q_grad = yield from rank.swap(packed(q_grad, dtype), rank.plan.rows, back=True)
    for_k, for_v = _split((yield from rank.swap(packed(own_grad, dtype), rank.plan.columns, back=True)), size)
    return q_grad, packed(for_k, dtype), packed(for_v, dtype)


class _Rank:
    """One rank's part in a schedule."""

    def __init__(self, scoring: Scoring, context: BlockContext, library: Library) -> None:
        self.plan = schedule(scoring.band, context.parts)
        self.steps = int(self.plan.reach.max())
        self._scoring, self._context, self._library = scoring, context, library
        self._place, self._peers = context.place, context.peers
        self._masks: list[Block] = []

    def owner(self, step: int) -> int:
        """The rank whose keys are here after so many steps, if they come this far."""
        return (self._place - step) % self._peers

    def has_keys(self, step: int) -> bool:
        return bool(self.plan.reach[self.owner(step)] >= step)

    def take_masks(self, masks: Sequence[Block]) -> Stages[None]:
        regions = self._context.inputs[len(self._context.inputs) - len(masks) :]
        for mask, region in zip(masks, regions, strict=True):
            if mask.ndim > 1 and region.whole[-2] != 1:
                mask = yield from self.swap(mask, self.plan.rows, axis=mask.ndim - 2)
            self._masks.append(mask)

    def tile(self, step: int) -> Any:
        rows, columns = _spans(self.plan.rows[self._place]), _spans(self.plan.columns[self.owner(step)])
        masks = [m[..., positions(columns)] if m.ndim and m.shape[-1] != 1 else m for m in self._masks]
        return self._library.tile(self._scoring, rows, columns, masks)

    def swap(self, x: Block, pieces: Array, back: bool = False, axis: int = 1) -> Stages[Block]:
        """A block with its second half in exchange for the partner's."""
        if not self.plan.swaps:
            return x
        partner, lengths = self._peers - 1 - self._place, np.diff(pieces)[..., 0]
        kept, given = _split(x, int(lengths[self._place, 0]), axis)
        shape = _resized(x, axis, lengths[partner if back else self._place, 1])
        return self._library.concat(
            [kept, *(yield from self.trade({partner: given}, {partner: shape}, x))], axis
        )

    def pass_on(self, held: Block, step: int) -> Stages[Block]:
        """The next block, which has no keys if no rank from here on sees them."""
        onward = self.plan.reach[self.owner(step - 1)] >= step
        length = np.diff(self.plan.columns[self.owner(step)]).sum() * self.has_keys(step)
        sent, expected = {self.owner(-1): held} if onward else {}, {self.owner(1): _resized(held, 1, length)}
        return (yield from self.trade(sent, expected, held))[0]

    def trade(
        self, sent: Mapping[int, Block], shapes: Mapping[int, Sizes], like: Block
    ) -> Stages[list[Block]]:
        """One round, which gives blocks of these shapes from these peers, in the dtype of `like`."""
        pieces, counts = [self._library.zeros(like, (0,), like.dtype)] * self._peers, [0] * self._peers
        for peer, piece in sent.items():
            pieces[peer] = piece.ravel()
        for peer, shape in shapes.items():
            counts[peer] = int(np.prod(shape))
        arrived = yield Exchange(pieces, counts)
        return [arrived[peer].reshape(shape) for peer, shape in shapes.items()]


def _spans(pieces: Array) -> list[Span]:
    return [(start, stop) for start, stop in pieces.tolist()]


def _split(x: Block, at: int, axis: int = 3) -> tuple[Block, Block]:
    lead = (slice(None),) * axis
    return x[*lead, :at], x[*lead, at:]


def _resized(x: Block, axis: int, length: int) -> Sizes:
    return (*x.shape[:axis], int(length), *x.shape[axis + 1 :])
