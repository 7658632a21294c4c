"""embedding and one_hot, whose vocabulary can be sharded because a block knows which ids are its own."""

import numpy as np

from spmd.mesh.dtypes import Array, Rng
from spmd.mesh.spec import TensorSpec

from ..block_context import BlockContext
from ..declaration import sample
from ..patterns import letters, require, require_kind
from ..registry import op
from ..signature import Signature, signature
from .adjoints import adjoint
from .gathering import index_dims
from .lookups import add_up, indices_into, locate, read, slots


def _embedding_rule(ids: TensorSpec, weight: TensorSpec, *, padding_idx: int) -> Signature:
    """`i, n a -> i a`."""
    require_kind(ids, "ids", "integer")
    require(weight.ndim, "weight must have a dim of rows; the ids come first, then the weight")
    rows = weight.shape[0]
    require(
        padding_idx >= -1 and (rows is None or padding_idx < rows),
        f"padding_idx {padding_idx} must be a row of weight, or -1 for none",
    )
    picks, rest = index_dims(ids.ndim), letters(weight.ndim - 1)
    return signature(
        [picks, ["n", *rest]],
        [picks + rest],
        linear=[[1]],
        shapes=[ids.shape + weight.shape[1:]],
        dtypes=[weight.dtype],
    )


def _rows(rng: Rng, ids: Array, weight: Array, *rest: Array) -> list[Array]:
    return [indices_into(rng, ids, len(weight)), weight, *rest]


@op(
    _embedding_rule,
    samples=[sample("i64[2,3]", "f32[5,4]"), sample("i32[6]", "bf16[3,2]", padding_idx=1)],
    valid=_rows,
    grad=lambda ops, g, out, ids, weight, **attrs: [None, ops.embedding_grad(ids, weight, g, **attrs)],
    aliases=["lookup_table_v2"],
    position_free=True,
    priced_as="lookup",
)
def embedding(
    ids: Array, weight: Array, /, *, padding_idx: int = -1, sparse: bool = False, context: BlockContext
) -> Array:
    """The rows of weight that ids name, with zeros for the row padding_idx."""
    block = context.inputs[1]
    positions, held = locate(ids, block, 0)
    return read(weight, (positions,), held & (positions != padding_idx - block.start[0]), weight.ndim - 1)


@op(
    adjoint(_embedding_rule),
    samples=[
        sample("i64[2,3]", "f32[5,4]", "f32[2,3,4]"),
        sample("i32[6]", "f16[3,2]", "f16[6,2]", padding_idx=1),
    ],
    valid=_rows,
    grad=lambda ops, g, out, ids, weight, _, **attrs: [None, None, ops.embedding(ids, g, **attrs)],
    position_free=True,
)
def embedding_grad(
    ids: Array,
    weight: Array,
    out_grad: Array,
    /,
    *,
    padding_idx: int = -1,
    sparse: bool = False,
    context: BlockContext,
) -> Array:
    """The gradient of embedding's weight. It is dense whatever `sparse` says."""
    targets = slots(weight, lambda numbers: embedding(ids, numbers, padding_idx=padding_idx, context=context))
    return add_up(weight, targets, out_grad)


def _one_hot_rule(x: TensorSpec, *, num_classes: int) -> Signature:
    require_kind(x, "x", "integer")
    require(num_classes > 0, f"num_classes must be 1 or more, not {num_classes}")
    dims = letters(x.ndim)
    return signature([dims], [[*dims, "n"]], gathered="n", sizes={"n": num_classes}, dtypes=["float32"])


def require_class(number: int, num_classes: int) -> None:
    require(0 <= number < num_classes, f"one_hot: {number} is not a class; use 0 to {num_classes - 1}")


def _classes(rng: Rng, x: Array, *, num_classes: int) -> list[Array]:
    return [np.abs(indices_into(rng, x, num_classes)) % num_classes]


@op(
    _one_hot_rule,
    samples=[sample("i64[4,3]", num_classes=5), sample("u8[]", num_classes=4)],
    valid=_classes,
    aliases=["one_hot_v2"],
    position_free=True,
)
def one_hot(x: Array, /, *, num_classes: int, context: BlockContext) -> Array:
    """A new last dim that holds 1 at each class of x and 0 elsewhere, in float32."""
    for extreme in (int(x.min(initial=0)), int(x.max(initial=0))):
        require_class(extreme, num_classes)
    return np.asarray(x[..., None] == context.outputs[0].indices(-1), np.float32)
