"""Ops that only arrange memory: many tensors as one flat buffer, and values held beyond their last use.

A flat buffer is [parts, elements]. Row p has the p-th part of each tensor along its dim in `cuts`, so the
ranks that cut the tensors cut the rows. A tensor with a cut of -1 goes with a buffer of one row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from spmd.mesh.dtypes import Array, as_dtype
from spmd.mesh.spec import TensorSpec
from spmd.rules.attributes import DTypeName, Ints
from spmd.rules.block_context import BlockContext
from spmd.rules.declaration import Op, sample
from spmd.rules.patterns import letters, require
from spmd.rules.signature import Dim, Signature, signature
from spmd.tensor.dispatch import op_function


def _dims(shapes: Sequence[Sequence[int]], cuts: Ints, parts: int) -> tuple[list[list[Dim]], dict[str, int]]:
    """Those of the tensors, and the sizes of all factors but `p`, which are whole."""
    dims: list[list[Dim]] = [[] for _ in shapes]
    sizes = {"n": sum(map(prod, shapes)) // parts}
    for index, (shape, cut) in enumerate(zip(shapes, cuts, strict=True)):
        require(
            parts == 1 if cut < 0 else shape[cut] % parts == 0, f"{list(shape)} has no {parts} equal parts"
        )
        for dim, size in enumerate(shape):
            own = f"{'ijkl'[dim]}{index}"
            dims[index].append(("p", own) if dim == cut else (own,))
            sizes[own] = size // parts if dim == cut else size
    return dims, sizes


def _pack_rule(*tensors: TensorSpec, cuts: Ints, parts: int, dtype: DTypeName) -> Signature:
    dims, sizes = _dims([x.sizes for x in tensors], cuts, parts)
    whole = [*sizes, *["p"] * (parts == 1)]
    return signature(
        dims, ["p n"], whole=whole, linear=[range(len(dims))], sizes=sizes | {"p": parts}, dtypes=[dtype]
    )


def _pack(*tensors: Array, cuts: Ints, parts: int, dtype: DTypeName, context: BlockContext) -> Array:
    """The tensors as one flat buffer."""
    rows, pieces = context.outputs[0].shape[0], []
    for x, cut, region in zip(tensors, cuts, context.inputs, strict=True):
        turned = np.moveaxis(x, max(cut, 0), 0)
        pieces.append(turned.reshape(rows, prod(region.whole) // parts).astype(as_dtype(dtype)))
    return np.concatenate(pieces, axis=1)


def _shapes(sizes: Ints, ndims: Ints) -> Iterator[tuple[int, ...]]:
    remaining = iter(sizes)
    return (tuple([next(remaining) for _ in range(ndim)]) for ndim in ndims)


def _unpack_rule(flat: TensorSpec, *, sizes: Ints, ndims: Ints, cuts: Ints) -> Signature:
    dims, own = _dims(list(_shapes(sizes, ndims)), cuts, flat.sizes[0])
    require(flat.sizes[1] == own["n"], f"the rows must have {own['n']} elements")
    return signature(["p n"], dims, whole=[*own, *["p"] * (flat.sizes[0] == 1)], sizes=own)


def _unpack(
    flat: Array, /, *, sizes: Ints, ndims: Ints, cuts: Ints, context: BlockContext
) -> tuple[Array, ...]:
    """The tensors in a flat buffer. `sizes` has their shapes one after another."""
    tensors, start = [], 0
    for region, cut in zip(context.outputs, cuts, strict=True):
        shape, stop = list(region.shape), start + prod(region.whole) // context.inputs[0].whole[0]
        shape.insert(0, shape.pop(max(cut, 0)))
        tensors.append(np.moveaxis(flat[:, start:stop].reshape(shape), 0, max(cut, 0)))
        start = stop
    return tuple(tensors)


def _touch_rule(x: TensorSpec) -> Signature:
    return signature([letters(x.ndim)], [[]], constant=[0])


def _touch(x: Array, /) -> Array:
    """Zero, for which x must exist."""
    return np.zeros((), x.dtype)


_PACK = Op(
    "pack",
    _pack,
    _pack_rule,
    [
        sample("f32[4,3]", "f32[5,8]", cuts=[0, 1], parts=4, dtype="float32"),
        sample("bf16[3]", "bf16[2,2]", cuts=[-1, -1], parts=1, dtype="float32"),
    ],
)
_UNPACK = Op(
    "unpack",
    _unpack,
    _unpack_rule,
    [sample("f32[4,13]", sizes=[4, 3, 5, 8], ndims=[2, 2], cuts=[0, 1])],
    listed=True,
)
pack, unpack = op_function(_PACK), op_function(_UNPACK)
"""They copy, as FSDP2 does into and out of its collectives' buffers."""
view_packed, view_unpacked = (op_function(replace(op, priced_as="alias")) for op in (_PACK, _UNPACK))
"""The same for tensors that lie in a flat buffer all along, as Megatron-LM's do."""
touch = op_function(Op("touch", _touch, _touch_rule, [sample("f32[4,6]")], priced_as="alias"))
