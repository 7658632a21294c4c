"""Scaled dot-product attention and its gradient, on tensors of (batch, sequence, heads, head size)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, isfinite
from typing import Literal, TypeAlias

from spmd.mesh.blocks import Sizes, nominal, volume
from spmd.mesh.dtypes import Array, DType, accumulator
from spmd.mesh.spec import TensorSpec

from ..attributes import Attr
from ..block_context import BlockContext, Outputs, Stages
from ..declaration import invoke, sample
from ..patterns import require, require_kind, write_shape
from ..protocols import Gradients, Ops, OutGrads, TensorLike, Tensors
from ..registry import op
from ..signature import Dim, Dims, Pattern, Signature, read_dims, signature
from .attention_blocks import Band, Scoring, Tile, pull_of
from .attention_formulas import Backward
from .attention_ring import busiest, ring_backward, ring_collectives, ring_forward
from .layers import quotient, require_floats, require_layout

ContextParallel: TypeAlias = Literal["ring", "all_to_all", "all_gather"]
"""How a sharded sequence is dealt with."""


class _Problem:
    """What the rules of both ops make of q, k, v, the masks and the attributes."""

    def __init__(
        self,
        operands: Sequence[TensorSpec],
        *,
        causal: bool,
        window: int | None,
        scale: float | None,
        dropout: float,
        softcap: float | None,
        context_parallel: ContextParallel | None,
    ) -> None:
        self.q, k, self.v, *self._masks = operands
        require(0 <= dropout <= 1, f"dropout must lie between 0 and 1, not {dropout}")
        require(window is None or window > 0, f"window must be 1 or more, or None for all keys, not {window}")
        require(scale is None or isfinite(scale), f"scale must be a finite number, not {scale}")
        require(softcap is None or 0 < softcap < inf, f"softcap must be a positive number, not {softcap}")
        self.sizes = _head_sizes(self.q, k, self.v)
        self._head = head = ("h", "g") if self.sizes else ("h",)
        self.dims: list[Pattern] = [
            ["a", "s", head, "d"],
            "a t h d",
            "a t h e",
            ["a", "s", head, "e"],
            ["a", head, "s"],
        ]
        sized = None not in (self.q.shape[3], self.v.shape[3])
        require(sized or context_parallel != "ring", "a ring needs the head sizes to be known")
        self.form = context_parallel
        self.rings = self.form == "ring" or (not self.form and sized and self.q.shape[1] == k.shape[1])
        full = (self.q.shape[0], self.q.shape[2], self.q.shape[1], k.shape[1])
        names = [("a",), head, ("s",), ("u" if self.rings else "t",)]
        self.masks = [_mask_dims(mask, full, names) for mask in self._masks]
        queries, keys = nominal(full[2:])
        self.band = Band.of(queries, keys, causal, window)

    def flops(self, over_keys: int, over_values: int) -> int:
        """Of so many products over each head size. A mask is given no discount."""
        pairs = volume((*self.q.shape[:3], self.v.shape[1]))
        return 2 * pairs * (over_keys * volume(self.q.shape[3:]) + over_values * volume(self.v.shape[3:]))

    def along_sequence(self, plain: Signature, incoming: DType | None = None) -> Signature:
        """`plain`, with the ways to cut the sequence that were asked for. A gradient has `incoming`.

        An all-to-all is no more than a reshard from the sequence to the heads, so it needs no kernel.
        """
        plain = replace(plain, work=partial(_work, self.band, self.rings) if self.band.hides else None)
        if self.form == "all_to_all":
            return replace(plain, whole=plain.whole | {"s", "t"})
        if not self.rings:
            return plain
        whole = plain.whole - {"t"} | {"s" if self.form == "ring" else "t", "u"}
        masks = list(zip(self._masks, self.masks, strict=True))
        collectives = ring_collectives(self.band, self._head, self.q, self.v, masks, incoming)
        return replace(plain, whole=whole, spread=("t",), follows={"s": "t"}, collectives=tuple(collectives))


def _head_sizes(q: TensorSpec, k: TensorSpec, v: TensorSpec) -> dict[str, int | None]:
    """The sizes of `g` query heads for each of `h` key heads, unless they are equally many."""
    for name, spec in (("q", q), ("k", k), ("v", v)):
        require_layout(spec, name, "batch", "sequence", "heads", "head size")
    require_kind(q, "q", "float")
    require_floats(k, "k", (q.shape[0], None, None, q.shape[3]))
    require_floats(v, "v", (*k.shape[:3], None))
    require(q.dtype == k.dtype == v.dtype, "q, k and v must have the same dtype; cast them first")
    heads, shared = q.shape[2], k.shape[2]
    if heads == shared:
        return {}
    require(
        shared != 0 and (heads or 0) % (shared or 1) == 0,
        f"the {heads} heads of q must be a multiple of the {shared} heads of k and v",
    )
    return {"h": shared, "g": quotient(heads, shared) if shared else None}


def _mask_dims(mask: TensorSpec, full: Sequence[int | None], names: Sequence[Dim]) -> Dims:
    require_kind(mask, "a mask", "bool", "float")
    pairs = zip(reversed(mask.shape), reversed(full), strict=False)
    require(
        mask.ndim <= 4 and all(size in (1, None, whole) or whole is None for size, whole in pairs),
        f"a mask must broadcast to (batch, heads, queries, keys), {write_shape(full)}, "
        f"but has shape {write_shape(mask.shape)}",
    )
    own = zip(mask.shape, names[4 - mask.ndim :], strict=True)
    return read_dims(["1" if size == 1 else name for size, name in own])


def _work(band: Band, rings: bool, parts: Mapping[str, Sizes]) -> float:
    return busiest(band, parts.get("s", ()), parts.get("t", ()), rings and "t" in parts)


def _rule(*operands: TensorSpec, **attrs: Attr) -> Signature:
    """`e` is whole because every rank that had a part of it would repeat all the work on the scores."""
    problem = invoke(_Problem, [operands], attrs)
    q, v = problem.q, problem.v
    plain = signature(
        [*problem.dims[:3], *problem.masks],
        problem.dims[3:],
        whole="t d e",
        gathered="s",
        linear=[[2]],
        constant=[1],
        sizes=problem.sizes,
        shapes=[(*q.shape[:3], v.shape[3]), (q.shape[0], q.shape[2], q.shape[1])],
        dtypes=[q.dtype, accumulator(q.dtype)],
        flops=problem.flops(1, 1),
    )
    return problem.along_sequence(plain)


def _grad(ops: Ops, g: OutGrads, out: Tensors, *inputs: TensorLike, **attrs: Attr) -> Gradients:
    shared = {name: attrs[name] for name in ("causal", "window", "scale", "softcap", "context_parallel")}
    shared |= {"dropout": 0.0, "seed": None}
    if attrs["dropout"] and not attrs["is_test"]:
        shared |= {"dropout": attrs["dropout"], "seed": attrs["seed"]}
    out_grad = ops.full_like(out[0], value=0) if g[0] is None else g[0]
    operands, masks = [*inputs[:3], *out, out_grad], inputs[3:]

    def for_mask(mask: TensorLike) -> TensorLike:
        return Backward(ops, operands, g[1], masks, shared).for_mask(mask)

    return [
        *ops.flash_attention_grad(*operands, g[1], *masks, **shared),
        *[partial(for_mask, m) for m in masks],
    ]


def _ring(
    q: Array, k: Array, v: Array, *masks: Array, context: BlockContext, **attrs: Attr
) -> Stages[Outputs]:
    return ring_forward(q, k, v, masks, invoke(Scoring.of, [], attrs, context), context)


_PLAIN, _GROUPED = ["f32[2,3,4,2]", "f32[2,5,4,2]", "f32[2,5,4,3]"], ["f32[2,4,4,3]", *["f32[2,4,2,3]"] * 2]


@op(
    _rule,
    samples=[
        sample(*_PLAIN, "f32[4,3,5]", window=3, scale=0.5),
        sample(*_GROUPED, causal=True, dropout=0.25),
        sample("bf16[1,3,4,2]", "bf16[1,5,1,2]", "bf16[1,5,1,2]", causal=True),
    ],
    grad=_grad,
    distributed=_ring,
    random=lambda dropout, is_test: dropout > 0 and not is_test,
    aliases=["flash_attn"],
    priced_as="attention",
)
def flash_attention(
    q: Array,
    k: Array,
    v: Array,
    /,
    *masks: Array | None,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    is_test: bool = False,
    scale: float | None = None,
    window: int | None = None,
    context_parallel: ContextParallel | None = None,
    seed: int | None = None,
    fix_seed: bool | None = None,
    softcap: float | None = None,
    context: BlockContext,
) -> tuple[Array, Array]:
    """Attention, in which query heads may share key heads: (out, each query's log-sum-exp of scores).

    Each mask broadcasts to (batch, heads, queries, keys). One of bools is true where a query sees a key, and
    one of floats is added to the scaled scores. A query sees only keys less than `window` away, and the last
    one stands at the last key. The softmax is never an output, whatever `return_softmax` says.
    With `softcap`, a scaled score x becomes `softcap * tanh(x / softcap)` before any mask.
    """
    scoring = Scoring.of(
        context,
        causal=causal,
        window=window,
        scale=scale,
        dropout=dropout,
        seed=seed,
        softcap=softcap,
        is_test=is_test,
    )
    return Tile.of(scoring, context, [mask for mask in masks if mask is not None]).attend(q, k, v).results(q)


def _grad_rule(
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    out: TensorSpec,
    softmax_lse: TensorSpec,
    out_grad: TensorSpec,
    lse_grad: TensorSpec | None,
    *masks: TensorSpec,
    **attrs: Attr,
) -> Signature:
    """With the forward results at hand, the keys may be sharded without a ring too."""
    problem = invoke(_Problem, [[q, k, v, *masks]], attrs)
    require(not attrs["dropout"] or attrs["seed"] is not None, "dropout needs the forward call's seed")
    for name, spec in (("out", out), ("out_grad", out_grad)):
        require_floats(spec, name, (*q.shape[:3], v.shape[3]))
    for name, rows in (("softmax_lse", softmax_lse), ("lse_grad", lse_grad)):
        require_floats(rows, name, (q.shape[0], q.shape[2], q.shape[1]))
    dims = problem.dims
    plain = signature(
        [*dims, dims[3], dims[4] if lse_grad else None, *problem.masks],
        dims[:3],
        whole="d e",
        linear=[[5, 6]],
        sizes=problem.sizes,
        shapes=[q.shape, k.shape, v.shape],
        flops=problem.flops(3, 2),
    )
    return problem.along_sequence(plain, out_grad.dtype)


def _grad_grad(ops: Ops, g: OutGrads, _: Tensors, *inputs: TensorLike, **attrs: Attr) -> Gradients:
    if inputs[0].shape[2] == 0:
        return []
    return Backward(ops, inputs[:6], inputs[6], inputs[7:], attrs).second(g)


def _grad_ring(*arrays: Array, context: BlockContext, **attrs: Attr) -> Stages[Outputs]:
    return ring_backward(arrays[:6], arrays[6], arrays[7:], invoke(Scoring.of, [], attrs, context), context)


@op(
    _grad_rule,
    samples=[
        sample(*_PLAIN, "f32[2,3,4,3]", "f32[2,4,3]", "f32[2,3,4,3]", None, "f32[4,3,5]", window=3),
        sample(
            *_GROUPED,
            "f32[2,4,4,3]",
            "f32[2,4,4]",
            "f32[2,4,4,3]",
            "f32[2,4,4]",
            causal=True,
            dropout=0.25,
            seed=1,
        ),
    ],
    grad=_grad_grad,
    distributed=_grad_ring,
    random=lambda dropout, seed: dropout > 0 and seed is not None,
    aliases=["flash_attn_grad"],
    priced_as="attention",
)
def flash_attention_grad(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    softmax_lse: Array,
    out_grad: Array,
    lse_grad: Array | None = None,
    /,
    *masks: Array,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    context_parallel: ContextParallel | None = None,
    seed: int | None = None,
    fix_seed: bool | None = None,
    softcap: float | None = None,
    context: BlockContext,
) -> tuple[Array, Array, Array]:
    """The gradients of flash_attention's q, k and v. With dropout, give it the forward call's seed."""
    scoring = Scoring.of(
        context, causal=causal, window=window, scale=scale, dropout=dropout, seed=seed, softcap=softcap
    )
    pull = pull_of(out, out_grad, lse_grad)
    for_q, for_k, for_v = Tile.of(scoring, context, masks).gradients(q, k, v, out_grad, softmax_lse, pull)
    return (
        for_q.astype(q.dtype, copy=False),
        for_k.astype(q.dtype, copy=False),
        for_v.astype(q.dtype, copy=False),
    )
