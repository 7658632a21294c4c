"""dispatch_tokens and combine_tokens, which sort tokens by their experts and undo that.

A *pick* is one of a token's k choices, and has one row. Each index of the leading dims is a *group*, which
is sorted on its own. Where a group's tokens are sharded, so are its rows, and the picks cross by a ragged
all-to-all.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from spmd.mesh.blocks import Shape, volume
from spmd.mesh.dtypes import Array, Rng
from spmd.mesh.spec import TensorSpec

from ..block_context import AllGather, BlockContext, Region, Stages
from ..declaration import sample
from ..patterns import fits, letters, require, require_kind, write_shape
from ..protocols import Gradients, Ops, OutGrads, TensorLike, Tensors
from ..registry import op
from ..signature import Arriving, Collective, Dim, Signature, signature
from ..stages import alone
from .adjoints import require_shape
from .ragged import flat, groups_of, holders, repeated, travel

_MOST = 2**24
"""Experts. Every group has a count for each."""


def _groups(chosen: TensorSpec, num_experts: int) -> list[str]:
    require_kind(chosen, "chosen", "integer")
    require(
        chosen.ndim >= 2, "chosen must be [..., tokens, k]; for one expert a token, pass chosen[..., None]"
    )
    require(
        None not in chosen.shape[-2:],
        "the numbers of tokens and choices must be known; give a masked token the weight 0",
    )
    require(0 < num_experts <= _MOST, f"num_experts must be from 1 to {_MOST:,}, not {num_experts}")
    return letters(chosen.ndim - 2)


def _rows(groups: Sequence[str]) -> list[Dim]:
    return [*((group,) for group in groups), ("t", "k"), ("m",)]


def _rows_shape(chosen: TensorSpec, width: int | None) -> Shape:
    return *chosen.shape[:-2], volume(chosen.shape[-2:]), width


def _crossing(groups: Sequence[str], num_experts: int, purpose: str, arriving: Arriving) -> list[Collective]:
    return [
        Collective("all_gather", groups, "int32", num_experts, "each block's picks of each expert"),
        Collective("ragged_all_to_all", [*groups, "t", "k", "m"], purpose=purpose, arriving=arriving),
    ]


def pick_order(chosen: Array) -> Array:
    """Each group's picks, by expert and then by token, as indices into all the picks."""
    picks = flat(chosen, 2).reshape(prod(chosen.shape[:-2]), prod(chosen.shape[-2:]))
    order = np.argsort(picks, axis=1, kind="stable") + picks.shape[1] * np.arange(len(picks))[:, None]
    return np.asarray(order).ravel()


def _row_holders(chosen: Region, context: BlockContext) -> Array:
    """The peer that has each row of a group. It is also the one that has the pick of the same number."""
    return np.repeat(holders(context.blocks(chosen.whole[-2])), chosen.whole[-1])


def routes(chosen: Array, num_experts: int, context: BlockContext) -> Stages[tuple[Array, Array, Array]]:
    """Of each row: the peer that has its token, and the one that has the row. Then each expert's count."""
    for extreme in (int(chosen.min(initial=0)), int(chosen.max(initial=0))):
        require(0 <= extreme < num_experts, f"{extreme} is not an expert; choose from 0 to {num_experts - 1}")
    picks = flat(chosen, 2).astype(np.int64)
    bins = picks + num_experts * np.arange(len(picks))[:, None, None]
    own = np.bincount(bins.ravel(), minlength=len(picks) * num_experts).reshape(len(picks), num_experts)
    counts = yield AllGather(own.astype(np.int32))
    at_row = _row_holders(context.inputs[1], context)
    peers = np.tile(np.arange(context.peers), num_experts)
    at_token = repeated(peers, np.moveaxis(counts, 0, -1), len(at_row))
    return at_token, np.broadcast_to(at_row, at_token.shape), counts.sum(0, np.int32)


def _strays(chosen: Array, context: BlockContext) -> tuple[Array, Array]:
    """From the whole routing, for the picks that cross: the peer that has the token, and that of the row."""
    own = groups_of(chosen, context.inputs[1], chosen.ndim - 2)
    at_row = np.tile(_row_holders(context.inputs[1], context), prod(own.shape[:-2]))
    at_token = at_row[pick_order(own)]
    return at_token[at_token != at_row], at_row[at_token != at_row]


def _rows_arriving(x: Array, chosen: Array, *, context: BlockContext) -> int:
    return int(np.sum(_strays(chosen, context)[1] == context.place)) * context.inputs[0].shape[-1]


def _picks_arriving(rows: Array, chosen: Array, *, context: BlockContext) -> int:
    return int(np.sum(_strays(chosen, context)[0] == context.place)) * context.inputs[0].shape[-1]


def _some_routing(rng: Rng, x: Array, chosen: Array, *, num_experts: int) -> list[Array]:
    """Some experts are much more popular than others."""
    experts = min(num_experts, np.iinfo(chosen.dtype).max)
    return [x, np.asarray(rng.choice(experts, chosen.shape, p=rng.dirichlet(np.ones(experts))))]


def _dispatch_rule(x: TensorSpec, chosen: TensorSpec, *, num_experts: int) -> Signature:
    groups = _groups(chosen, num_experts)
    require(
        x.ndim and (fits(x.shape[:-1], chosen.shape[:-1]) or fits(x.shape[:-1], chosen.shape)),
        f"x must be {write_shape(chosen.shape[:-1])} or {write_shape(chosen.shape)}, as chosen is, "
        "with one more dim for the features",
    )
    picks = [*groups, "t", "k"]
    return signature(
        [[*picks[: x.ndim - 1], "m"], picks],
        [_rows(groups), [*groups, "x"]],
        whole="k x",
        linear=[[0]],
        constant=[1],
        spread="t",
        collectives=_crossing(groups, num_experts, "the tokens, for their experts", _rows_arriving),
        sizes={"x": num_experts},
        dtypes=[x.dtype, "int32"],
    )


def _dispatch_stages(
    x: Array, chosen: Array, *, num_experts: int, context: BlockContext
) -> Stages[tuple[Array, Array]]:
    at_token, at_row, counts = yield from routes(chosen, num_experts, context)
    order, groups = pick_order(chosen), chosen.shape[:-2]
    sent = flat(x)[order if x.ndim > chosen.ndim else order // max(chosen.shape[-1], 1)]
    rows = yield from travel(sent, at_token, at_row, context.place, context.peers)
    return rows.reshape(*groups, prod(chosen.shape[-2:]), x.shape[-1]), counts.reshape(*groups, num_experts)


def _dispatch_grad(
    ops: Ops, g: OutGrads, out: Tensors, x: TensorLike, chosen: TensorLike, *, num_experts: int
) -> Gradients:
    if g[0] is None:
        return [None]
    picks = ops.combine_tokens(g[0], chosen, num_experts=num_experts)
    return [picks if x.ndim > chosen.ndim else ops.sum(picks, axis=[-2])]


@op(
    _dispatch_rule,
    samples=[
        sample("f32[2,6,3]", "i64[2,6,2]", num_experts=4),
        sample("f16[4,2,3]", "u8[4,2]", num_experts=3),
    ],
    distributed=_dispatch_stages,
    valid=_some_routing,
    grad=_dispatch_grad,
    position_free=True,
)
def dispatch_tokens(
    x: Array, chosen: Array, /, *, num_experts: int, context: BlockContext
) -> tuple[Array, Array]:
    """A row for each choice of each token, sorted by expert and then by token, and each expert's count.

    x is [..., tokens, features] and chosen [..., tokens, k]. x may also have features for each choice.
    """
    return alone(_dispatch_stages(x, chosen, num_experts=num_experts, context=context))


def _combine_rule(rows: TensorSpec, chosen: TensorSpec, *, num_experts: int) -> Signature:
    groups = _groups(chosen, num_experts)
    require_shape(rows, "rows", _rows_shape(chosen, None))
    return signature(
        [_rows(groups), [*groups, "t", "k"]],
        [[*groups, "t", "k", "m"]],
        whole="k",
        linear=[[0]],
        spread="t",
        collectives=_crossing(groups, num_experts, "the experts' rows, for their tokens", _picks_arriving),
    )


def _combine_stages(rows: Array, chosen: Array, *, num_experts: int, context: BlockContext) -> Stages[Array]:
    at_token, at_row, _ = yield from routes(chosen, num_experts, context)
    arrived = yield from travel(flat(rows), at_row, at_token, context.place, context.peers)
    picks = np.empty_like(arrived)
    picks[pick_order(chosen)] = arrived
    return picks.reshape(*chosen.shape, rows.shape[-1])


@op(
    _combine_rule,
    samples=[
        sample("f32[2,12,3]", "i64[2,6,2]", num_experts=4),
        sample("f16[4,3]", "u8[4,1]", num_experts=3),
    ],
    distributed=_combine_stages,
    valid=_some_routing,
    grad=lambda ops, g, out, rows, chosen, **attrs: [ops.dispatch_tokens(g, chosen, **attrs)[0]],
    position_free=True,
)
def combine_tokens(rows: Array, chosen: Array, /, *, num_experts: int, context: BlockContext) -> Array:
    """The rows of dispatch_tokens, back with their tokens: [..., tokens, k, features], to be weighted."""
    return alone(_combine_stages(rows, chosen, num_experts=num_experts, context=context))
