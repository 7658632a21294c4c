"""masked_select, its gradient and nonzero: ops whose length depends on the data.

Row-major order survives a cut of the leading dim only. Ranks then share their counts, and trade
the elements that lie on one rank in the selection's blocks and on another in x's.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import isqrt

import numpy as np

from spmd.mesh.blocks import Shape, volume
from spmd.mesh.dtypes import Array, Block, DType, Rng, accumulator
from spmd.mesh.spec import TensorSpec

from ..block_context import AllGather, AllReduce, BlockContext, Exchange, Stages
from ..declaration import sample
from ..patterns import broadcast, broadcast_shape, letters, require, require_kind, write_shape
from ..registry import op
from ..signature import Collective, Signature, signature
from ..stages import Concat, alone
from .reduce_as import sum_to

Spans = Sequence[tuple[int, int]]


def _leading(shape: Shape) -> int:
    """The first dim that has more than one element to cut, counted from the back."""
    return next((dim for dim in range(-len(shape), 0) if shape[dim] != 1), -1)


def _dims(x: TensorSpec, mask: TensorSpec) -> tuple[list[list[str]], list[str], str]:
    """The dims of the two operands, all factors, and the leading one, which the selection has too."""
    require_kind(mask, "mask", "bool")
    inputs, names = broadcast(x.shape, mask.shape)
    return inputs, names, names[_leading(broadcast_shape(x.shape, mask.shape))] if names else "1"


def _trading(dtype: DType, selected: int) -> list[Collective]:
    """To choose a strategy, the mask is taken to be random: about √selected / 2 elements cross each cut."""
    return [
        Collective("all_gather", [], np.dtype("int64"), purpose="how many elements each block selects"),
        Collective("exchange", [], dtype, isqrt(selected) // 2, "the elements that change rank"),
    ]


def selected_spans(count: int) -> Stages[Spans]:
    """Where each peer's selected elements lie in the whole selection."""
    counts = yield AllGather(np.array(count, np.int64))
    return list(pairwise(accumulate(counts.tolist(), initial=0)))


def recut(
    values: Block, held: Spans, wanted: Spans, place: int, concat: Concat = np.concatenate
) -> Stages[Block]:
    """This rank's `wanted` span of a vector of which it has its `held` span."""
    start, (low, high) = held[place][0], wanted[place]
    pieces = [values[max(a - start, 0) : max(b - start, 0)] for a, b in wanted]
    parts = yield Exchange(pieces, [max(min(b, high) - max(a, low), 0) for a, b in held])
    return parts[0] if len(parts) == 1 else concat(parts)


def _rule(x: TensorSpec, mask: TensorSpec) -> Signature:
    inputs, names, leading = _dims(x, mask)
    return signature(
        inputs,
        [[leading]],
        whole=names,
        linear=[[0]],
        spread=leading,
        collectives=_trading(x.dtype, volume(broadcast_shape(x.shape, mask.shape)) // 2),
        shapes=[(None,)],
    )


def _stages(x: Array, mask: Array, *, context: BlockContext) -> Stages[Array]:
    x, mask = np.broadcast_arrays(x, mask)
    values = x.ravel().take(np.flatnonzero(mask))
    held = yield from selected_spans(len(values))
    own: Array = yield from recut(values, held, context.blocks(held[-1][1]), context.place)
    return own


@op(
    _rule,
    samples=[
        sample("f32[6,4]", "bool[6,4]"),
        sample("i32[5,1,2]", "bool[3,1]"),
        sample("f16[3]", "bool[5,3]"),
    ],
    distributed=_stages,
    grad=lambda ops, g, out, x, mask: [ops.masked_select_grad(x, mask, g)],
)
def masked_select(x: Array, mask: Array, /, *, context: BlockContext) -> Array:
    """The elements of x where the mask is true, as a vector in row-major order."""
    return alone(_stages(x, mask, context=context))


def is_repeated(x: Shape, mask: Shape) -> bool:
    """Whether x is broadcast along the leading dim, so that every rank has a share in all of x_grad."""
    shape = broadcast_shape(x, mask)
    dim = _leading(shape)
    return len(x) < -dim or x[dim] == 1 != shape[dim]


def _grad_rule(x: TensorSpec, mask: TensorSpec, out_grad: TensorSpec) -> Signature:
    inputs, names, leading = _dims(x, mask)
    require(out_grad.ndim == 1, f"out_grad must be a vector, not {write_shape(out_grad.shape)}; flatten it")
    shape, length = broadcast_shape(x.shape, mask.shape), out_grad.shape[0]
    if length and None not in shape + mask.shape:
        require(
            length <= volume(shape) and length * volume(mask.shape) % volume(shape) == 0,
            f"no such mask selects {length} elements of {write_shape(shape)}; correct out_grad's length",
        )
    collectives = _trading(out_grad.dtype, volume(shape) // 2 if length is None else length)
    if is_repeated(x.shape, mask.shape):
        factors = [dim for dim in inputs[0] if dim != "1"]
        collectives.append(Collective("all_reduce", factors, accumulator(x.dtype), purpose="x's gradient"))
    return signature(
        [*inputs, [leading]],
        [inputs[0]],
        whole=names,
        linear=[[2]],
        shape_only=[0],
        spread=leading,
        collectives=collectives,
        shapes=[x.shape],
    )


def require_selected(count: int, length: int) -> None:
    require(
        count == length,
        f"masked_select_grad: the mask selects {count} elements, but out_grad has {length}; "
        "pass the forward op's mask",
    )


def _grad_stages(x: Array, mask: Array, out_grad: Array, *, context: BlockContext) -> Stages[Array]:
    spread = np.zeros(np.broadcast_shapes(x.shape, mask.shape), out_grad.dtype)
    positions = np.flatnonzero(np.broadcast_to(mask, spread.shape))
    wanted = yield from selected_spans(len(positions))
    length = context.inputs[2].whole[0]
    require_selected(wanted[-1][1], length)
    spread.ravel()[positions] = yield from recut(out_grad, context.blocks(length), wanted, context.place)
    total = sum_to(spread, x.shape, accumulator(x.dtype))
    if is_repeated(context.inputs[0].whole, context.inputs[1].whole):
        total = yield AllReduce(total)
    return total.astype(x.dtype, copy=False)


def _agreeing(rng: Rng, x: Array, mask: Array, out_grad: Array, *, context: BlockContext) -> list[Array]:
    """A mask that selects as many elements as out_grad has, or an out_grad of unknown length sized to fit."""
    repeats = np.broadcast(x, mask).size // max(mask.size, 1)
    if repeats and context.inputs[2].whole[0] >= 0:
        mask = (rng.permutation(mask.size) < out_grad.size // repeats).reshape(mask.shape)
    return [x, mask, rng.choice(out_grad, np.count_nonzero(mask) * repeats)]


@op(
    _grad_rule,
    samples=[
        sample("f32[6,4]", "bool[6,4]", "f32[11]"),
        sample("f64[5,1,2]", "bool[3,1]", "f64[20]"),
        sample("f16[3]", "bool[5,3]", "f16[7]"),
    ],
    distributed=_grad_stages,
    valid=_agreeing,
    grad=lambda ops, g, out, x, mask, _: [None, None, lambda: ops.masked_select(g, mask)],
)
def masked_select_grad(x: Array, mask: Array, out_grad: Array, /, *, context: BlockContext) -> Array:
    """The gradient of masked_select's x: out_grad, put back where the mask is true."""
    return alone(_grad_stages(x, mask, out_grad, context=context))


def _nonzero_rule(x: TensorSpec) -> Signature:
    dims = letters(x.ndim)
    return signature([dims], ["m i"], whole=[*dims, "m", "i"], shapes=[(None, x.ndim)], dtypes=["int64"])


@op(_nonzero_rule, samples=[sample("bool[4,6]"), sample("i32[3,2,2]"), sample("f32[]")], takes_complex=True)
def nonzero(x: Array, /) -> Array:
    """The coordinates of the elements that are not zero, one row each, in row-major order."""
    return np.argwhere(x.astype(bool, copy=False)).astype(np.int64, copy=False)
