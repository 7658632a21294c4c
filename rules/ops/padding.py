"""pad and its gradient. A padded dim may stay cut: its blocks shift, and ranks trade what changes hands."""

from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array, can_hold
from spmd.mesh.spec import TensorSpec

from ..attributes import Ints
from ..block_context import BlockContext
from ..declaration import sample
from ..patterns import letters, require
from ..registry import op
from ..signature import Halo, Signature, Span, signature
from .resampling import Resampling

Mode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


def margins(paddings: Ints) -> dict[int, Span]:
    """What comes before and after each dim that is padded."""
    pairs = enumerate(zip(paddings[::2], paddings[1::2], strict=True))
    return {dim: margin for dim, margin in pairs if any(margin)}


@lru_cache(maxsize=64)
def border_copies(size: int, margin: Span, mode: Mode) -> Resampling:
    return Resampling(np.pad(np.arange(size), margin, mode)[:, None])


def _halo(factor: str, size: int, margin: Span, mode: Mode, sign: int) -> Halo:
    """`size` is without the margin."""
    if mode == "constant":
        return Halo(factor, lambda start, stop: (start - sign * margin[0], stop - sign * margin[0]))
    if sign > 0:
        return Halo(factor, lambda *block: border_copies(size, margin, mode).read(size, *block), wraps=True)
    return Halo(factor, lambda *block: border_copies(size, margin, mode).readers(*block), wraps=True)


def _resized(x: TensorSpec, paddings: Ints, mode: Mode, sign: int, linear: bool) -> Signature:
    require(
        len(paddings) == 2 * x.ndim and min(paddings, default=0) >= 0,
        f"paddings {list(paddings)} must be {2 * x.ndim} sizes of 0 or more: before and after each dim",
    )
    dims, shape, whole, halos = letters(x.ndim), list(x.shape), [], []
    for dim, margin in margins(paddings).items():
        if (size := shape[dim]) is None:
            whole.append(dims[dim])
            continue
        shape[dim] = resized = size + sign * sum(margin)
        require(resized >= 0, f"paddings {list(paddings)} are larger than out_grad")
        require(
            min(size, resized) or mode == "constant", f"dim {dim} is empty, so only a constant can pad it"
        )
        halos.append(_halo(dims[dim], min(size, resized), margin, mode, sign))
    gathered = [halo.factor for halo in halos]
    return signature(
        [dims], [dims], whole=whole, gathered=gathered, halos=halos, linear=[[0]] * linear, shapes=[shape]
    )


def _pad_rule(x: TensorSpec, *, paddings: Ints, pad_value: int | float, mode: Mode) -> Signature:
    require(
        can_hold(x.dtype, pad_value),
        f"pad_value {pad_value} does not fit {x.dtype}; cast x first",
    )
    return _resized(x, paddings, mode, 1, linear=pad_value == 0 or mode != "constant" or not any(paddings))


def _pad_grad_rule(out_grad: TensorSpec, *, paddings: Ints, mode: Mode) -> Signature:
    require(
        mode == "constant" or out_grad.dtype.kind not in "biu", "out_grad must hold floats; cast it first"
    )
    return _resized(out_grad, paddings, mode, -1, linear=True)


@op(
    _pad_rule,
    samples=[
        sample("f32[4,3]", paddings=[0, 0, 1, 2]),
        sample("i32[2,4]", paddings=[1, 0, 0, 0], pad_value=7),
        sample("f32[5,2]", paddings=[2, 1, 0, 3], mode="reflect"),
    ],
    grad=lambda ops, g, out, x, *, paddings, mode: [ops.pad_grad(g, paddings=paddings, mode=mode)],
    takes_complex=True,
)
def pad(
    x: Array, /, *, paddings: Ints, pad_value: int | float = 0, mode: Mode = "constant", context: BlockContext
) -> Array:
    """x in a border; paddings has its width before and after dim 0, then dim 1, and so on.

    The border holds pad_value, or in the other modes copies of x's elements, as in `np.pad`.
    """
    held, out = context.inputs[0], context.outputs[0]
    if mode == "constant":
        start = [first - before for first, before in zip(out.start, paddings[::2], strict=True)]
        return held.read(x, start, out.shape, pad_value)
    for dim, margin in margins(paddings).items():
        x = border_copies(held.whole[dim], margin, mode).apply(x, dim, held, out)
    return x


@op(
    _pad_grad_rule,
    samples=[
        sample("f32[4,6]", paddings=[0, 0, 1, 2]),
        sample("f32[8,5]", paddings=[2, 1, 0, 3], mode="wrap"),
    ],
    grad=lambda ops, g, out, out_grad, *, paddings, mode: [ops.pad(g, paddings=paddings, mode=mode)],
)
def pad_grad(
    out_grad: Array,
    /,
    *,
    paddings: Ints,
    pad_value: int | float = 0,
    mode: Mode = "constant",
    context: BlockContext,
) -> Array:
    """The gradient of pad's input: out_grad without its border, plus the border's share of each copy."""
    held, out, g = context.inputs[0], context.outputs[0], out_grad
    if mode == "constant":
        start = [first + before for first, before in zip(out.start, paddings[::2], strict=True)]
        return held.read(out_grad, start, out.shape)
    for dim, margin in margins(paddings).items():
        g = border_copies(out.whole[dim], margin, mode).transposed(g, dim, held, out)
    return g.astype(out_grad.dtype, copy=False)
