"""Rotary position embedding and its gradient, on tensors of (batch, sequence, heads, head size)."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array, Rng, accumulator
from spmd.mesh.spec import TensorSpec

from ..attributes import Attr
from ..block_context import BlockContext, Region
from ..declaration import Attrs, Rule, sample
from ..patterns import fits, require, require_kind, write_shape
from ..protocols import Gradients, Ops, OutGrads, TensorLike, Tensors
from ..registry import op
from ..signature import Pattern, Signature, signature
from .layers import added, inferred, quotient, require_floats, require_layout, wide


def _rotary_signature(
    operands: Sequence[TensorSpec | None], first: int, time_major: bool, adjacent: bool
) -> Signature:
    """The three tensors start at `first`, and sin, cos and position_ids are the other three operands.

    The tensors' heads are sharded together, so `h` is the greatest count that divides them all.
    A head is `d` pairs of `r` features.
    """
    tensors, (sin, cos, position_ids) = operands[first : first + 3], operands[3 - first : 6 - first]
    present = [x for x in tensors if x]
    lead = ["s", "a"] if time_major else ["a", "s"]
    for name, x in zip("qkv", tensors, strict=True):
        if x:
            require_layout(
                x, name, *({"a": "batch", "s": "sequence"}[dim] for dim in lead), "heads", "head size"
            )
            require_floats(x, name, (*present[0].shape[:2], None, present[0].shape[3]))
    (batch, length), size = (present[0].shape[lead.index(dim)] for dim in "as"), present[0].shape[3]
    require((size or 0) % 2 == 0, f"the head size must be even, not {size}")
    require(bool(sin) == bool(cos), "give both sin and cos, or neither")
    if position_ids:
        require_kind(position_ids, "position_ids", "integer")
        require(
            fits(position_ids.shape, (batch, length)),
            f"position_ids must have shape {write_shape((batch, length))}",
        )
    features = ("d", "r") if adjacent else ("r", "d")
    table: Pattern | None = None
    row, rows = ("m", None) if position_ids else ("s", length)
    if sin:
        table = ["1", row, "1", features] if sin.ndim == 4 else [row, features]
        require_floats(sin, "sin", (1, rows, 1, size) if sin.ndim == 4 else (rows, size))
        require_floats(cos, "cos", sin.shape)
    counts = [x.shape[2] for x in present]
    common = counts[0] if len(set(counts)) == 1 else gcd(*(count or 1 for count in counts))
    extra = {
        f"g{i}": quotient(x.shape[2], common or 1)
        for i, x in enumerate(tensors)
        if x and x.shape[2] != common
    }
    dims: list[Pattern | None] = [
        [*lead, ("h", f"g{i}") if f"g{i}" in extra else "h", features] if x else None
        for i, x in enumerate(tensors)
    ]
    angles = [table, table, "a s" if position_ids else None]
    return signature(
        [*angles, *dims] if first else [*dims, *angles],
        [pattern for pattern in dims if pattern],
        gathered="d",
        whole=["r", *["m"] * bool(sin and position_ids), *extra],
        linear=[range(first, first + 3), [3 - first, 4 - first]],
        sizes={"h": common, "d": quotient(size, 2), "r": 2, **extra},
        shapes=[x.shape for x in present],
        dtypes=[x.dtype for x in present],
    )


def _rule(first: int) -> Rule:
    return lambda *operands, time_major, use_neox_rotary_style: _rotary_signature(
        operands, first, time_major, use_neox_rotary_style
    )


def _partners(x: Array, adjacent: bool) -> Array:
    """Each pair (x, y) as (-y, x). Pairs are adjacent, or else half a head apart."""
    half = x.shape[-1] // 2
    first, second = (
        (np.s_[..., ::2], np.s_[..., 1::2]) if adjacent else (np.s_[..., :half], np.s_[..., half:])
    )
    turned = np.empty_like(x)
    turned[first], turned[second] = -x[second], x[first]
    return turned


def require_position(position: int, rows: int) -> None:
    require(
        0 <= position < rows,
        f"position {position} is out of range for sin and cos of {rows} rows; lengthen them",
    )


def _sin_cos(
    angles: Sequence[Array | None], block: Region, adjacent: bool, time_major: bool, base: float
) -> list[Array]:
    """The sines and the cosines for a block, in a shape that broadcasts to it."""
    sin, cos, positions = angles
    if sin is None or cos is None:
        pairs, size = (
            block.indices(3)[::2] // 2 if adjacent else np.arange(block.shape[3] // 2),
            block.whole[3],
        )
        positions = block.indices(0 if time_major else 1)[None] if positions is None else positions
        turns = positions[..., None] * base ** (-2 * pairs / size)
        turns = np.repeat(turns, 2, -1) if adjacent else np.tile(turns, 2)
        tables = [np.sin(turns), np.cos(turns)]
    else:
        tables = [table[0, :, 0] if table.ndim == 4 else table for table in (sin, cos)]
        rows = len(tables[0])
        if positions is not None and (stray := positions[(positions < 0) | (positions >= rows)]).size:
            require_position(int(stray[0]), rows)
        tables = [table[None] if positions is None else table[positions] for table in tables]
    return [(table.swapaxes(0, 1) if time_major else table)[:, :, None] for table in tables]


def _rotated(x: Array, tables: Sequence[Array], adjacent: bool, backwards: bool = False) -> Array:
    values, (sin, cos) = wide(x), (table.astype(accumulator(x.dtype)) for table in tables)
    turned = -_partners(values * sin, adjacent) if backwards else _partners(values, adjacent) * sin
    return np.asarray(values * cos + turned).astype(x.dtype, copy=False)


Pair: TypeAlias = tuple[TensorLike | None, TensorLike | None]


def _table_grads(
    ops: Ops, pairs: Sequence[Pair], angles: Sequence[TensorLike | None], attrs: Attrs
) -> Gradients:
    """The gradients of sin and cos, from pairs of a tensor and the gradient of its rotation."""
    table, _, positions = angles
    if table is None:
        return [None, None]

    def gathered(rotate: Callable[[TensorLike], TensorLike]) -> TensorLike:
        total = added(*(ops.sum(g * rotate(x), axis=2) for x, g in pairs if x is not None and g is not None))
        total = ops.transpose(total, perm=[1, 0, 2]) if attrs["time_major"] else total
        if positions is None:
            return ops.reshape_grad(table, ops.sum(total, axis=0))
        rows = ops.reshape(table, shape=inferred((None, table.shape[-1])))
        return ops.reshape_grad(table, ops.embedding_grad(positions, rows, total))

    def quarter_turn(x: TensorLike) -> TensorLike:
        sin, cos = ops.full_like(table, value=1), ops.full_like(table, value=0)
        return ops.fused_rotary_position_embedding(x, None, None, sin, cos, positions, **attrs)[0]

    return [lambda: gathered(quarter_turn), lambda: gathered(lambda x: x)]


def _paired(tensors: Sequence[TensorLike | None], gradients: OutGrads) -> list[Pair]:
    """Each of the three tensors with its output's gradient. An absent one has no output."""
    remaining = iter(gradients)
    return [(x, None if x is None else next(remaining)) for x in tensors]


def _rotary_grad(ops: Ops, g: OutGrads, _: Tensors, *inputs: TensorLike | None, **attrs: Attr) -> Gradients:
    pairs, angles = _paired(inputs[:3], g), inputs[3:]
    own = [
        c if c is None else ops.fused_rotary_position_embedding_grad(*angles, c, **attrs)[0] for _, c in pairs
    ]
    return [*own, *_table_grads(ops, pairs, angles, attrs)]


def _rotary_grad_grad(
    ops: Ops, g: OutGrads, _: Tensors, *inputs: TensorLike | None, **attrs: Attr
) -> Gradients:
    pairs, angles = _paired(inputs[3:], g), inputs[:3]
    own = [
        c if c is None else ops.fused_rotary_position_embedding(c, None, None, *angles, **attrs)[0]
        for _, c in pairs
    ]
    return [*_table_grads(ops, [(c, x) for x, c in pairs], angles, attrs), None, *own]


def _valid_angles(
    rng: Rng, sin: Array | None, cos: Array | None, positions: Array | None
) -> list[Array | None]:
    rows = 16 if sin is None else sin.shape[sin.ndim // 4]
    return [
        sin,
        cos,
        None if positions is None else np.asarray(rng.integers(max(min(rows, 127), 1), size=positions.shape)),
    ]


_CALLS: list[tuple[list[str | None], list[str | None], dict[str, Attr]]] = [
    (["f32[2,5,4,4]", "f32[2,5,2,4]", None], [None, None, None], {}),
    (["bf16[3,2,3,4]"] * 3, ["f32[3,4]", "f32[3,4]", None], {"time_major": True}),
    (["f32[2,3,2,4]", None, None], [*["f32[1,5,1,4]"] * 2, "i64[2,3]"], {"use_neox_rotary_style": False}),
]


@op(
    _rule(0),
    samples=[sample(*tensors, *angles, **attrs) for tensors, angles, attrs in _CALLS],
    valid=lambda rng, *arrays: [*arrays[:3], *_valid_angles(rng, *arrays[3:])],
    grad=_rotary_grad,
    listed=True,
)
def fused_rotary_position_embedding(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    sin: Array | None = None,
    cos: Array | None = None,
    position_ids: Array | None = None,
    /,
    *,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
    context: BlockContext,
) -> tuple[Array, ...]:
    """Turn pairs of features by angles that grow with position: one output for each of q, k and v given.

    As in Paddle, `use_neox_rotary_style` pairs adjacent features; otherwise a head's two halves are paired.
    """
    tables = _sin_cos(
        (sin, cos, position_ids), context.inputs[0], use_neox_rotary_style, time_major, rotary_emb_base
    )
    return tuple(_rotated(x, tables, use_neox_rotary_style) for x in (q, k, v) if x is not None)


@op(
    _rule(3),
    samples=[sample(*angles, *tensors, **attrs) for tensors, angles, attrs in _CALLS],
    valid=lambda rng, *arrays: [*_valid_angles(rng, *arrays[:3]), *arrays[3:]],
    grad=_rotary_grad_grad,
    listed=True,
)
def fused_rotary_position_embedding_grad(
    sin: Array | None,
    cos: Array | None,
    position_ids: Array | None,
    out_q_grad: Array,
    out_k_grad: Array | None = None,
    out_v_grad: Array | None = None,
    /,
    *,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
    context: BlockContext,
) -> tuple[Array, ...]:
    """The gradients of the tensors that fused_rotary_position_embedding turned."""
    tables = _sin_cos(
        (sin, cos, position_ids), context.inputs[3], use_neox_rotary_style, time_major, rotary_emb_base
    )
    gradients = [g for g in (out_q_grad, out_k_grad, out_v_grad) if g is not None]
    return tuple(_rotated(g, tables, use_neox_rotary_style, backwards=True) for g in gradients)
