"""grouped_matmul, in which each expert's matrix multiplies its own run of rows, and its weights' gradient.

The factor `x` cuts the rows and the experts alike, so under balanced routing each rank has its experts' rows.
Any other row is a *stray*: it is sent to its expert's rank, and its product comes back.
"""

from collections.abc import Iterator
from functools import partial
from math import gcd

import numpy as np

from spmd.mesh.blocks import volume
from spmd.mesh.dtypes import Array, DType, Rng, as_dtype, is_float, promote
from spmd.mesh.spec import TensorSpec

from ..attributes import DTypeName
from ..block_context import BlockContext, Stages
from ..declaration import sample
from ..patterns import letters, require, require_kind
from ..protocols import Gradients, Ops, TensorLike
from ..registry import op
from ..signature import Collective, Dim, Signature, signature
from ..stages import alone
from .adjoints import require_shape
from .layers import wide
from .matmul import matmul
from .ragged import flat, groups_of, holders, repeated, travel

_ROWS, _EXPERTS = ("x", "r"), ("x", "y")


def _factors(rows: TensorSpec, counts: TensorSpec) -> tuple[list[str], dict[str, int | None]]:
    """The dims of the groups, and the sizes of the factors of the rows and of the experts."""
    require(rows.ndim >= 2, "rows must be [..., rows, features]")
    require_kind(counts, "counts", "integer")
    require_shape(counts, "counts", (*rows.shape[:-2], None))
    length, experts = rows.shape[-2], counts.shape[-1]
    require(
        length is not None and experts, "the numbers of rows and of experts must be known, with an expert"
    )
    assert length is not None and experts
    common = gcd(length, experts)
    return letters(rows.ndim - 2), {"x": common, "r": length // common, "y": experts // common}


def _result(left: DType, right: DType, out_dtype: DTypeName | None) -> DType:
    if out_dtype is None:
        return promote(left, right)
    require(
        all(map(is_float, (left, right, as_dtype(out_dtype)))), "out_dtype is for floats, and must be one"
    )
    return as_dtype(out_dtype)


def _product(left: Array, right: Array, out_dtype: DTypeName | None) -> Array:
    return matmul(wide(left), wide(right)) if out_dtype else matmul(left, right)


def _strays(dtype: DType, purpose: str, width_of: int, back: bool = False) -> Collective:
    arriving = partial(_arriving, width_of=width_of, back=back)
    return Collective("ragged_all_to_all", (), dtype, 0, purpose, arriving=arriving)


def _arriving(
    rows: Array, other: Array, counts: Array, *, context: BlockContext, width_of: int, back: bool
) -> int:
    """The rows in just one of two spans: this rank's block, and its experts' runs."""
    own = flat(groups_of(counts, context.inputs[2], counts.ndim - 1)).astype(np.int64)
    first, last = context.blocks(counts.shape[-1])[context.place]
    low, high = context.blocks(rows.shape[-2])[context.place]
    start, stop = own[:, :first].sum(1), own[:, :last].sum(1)
    both = np.maximum(np.minimum(stop, high) - np.maximum(start, low), 0)
    width = (context.outputs if back else context.inputs)[width_of].shape[-1]
    return int(np.sum((high - low if back else stop - start) - both)) * width


class Runs:
    """Where each row of a rank's groups lies, and where its expert does."""

    def __init__(self, counts: Array, context: BlockContext) -> None:
        length, experts, counts = context.inputs[0].whole[-2], counts.shape[-1], flat(counts).astype(np.int64)
        require(
            np.all((counts >= 0) & (counts <= length)) and np.all(counts.sum(1) == length),
            f"each group's counts must be 0 or more and add up to its {length} rows, as dispatch_tokens' do",
        )
        expert = repeated(np.arange(experts), counts, length)
        self._peer = context.place, context.peers
        self.at_expert = holders(context.blocks(experts))[expert]
        self.at_row = np.broadcast_to(holders(context.blocks(length)), expert.shape)
        self.expert = expert[self.at_expert == context.place]
        self.own = range(*context.blocks(experts)[context.place])

    def fetch(self, block: Array) -> Stages[Array]:
        """The rows of this rank's experts."""
        return travel(flat(block), self.at_row, self.at_expert, *self._peer)

    def send_back(self, rows: Array) -> Stages[Array]:
        return travel(rows, self.at_expert, self.at_row, *self._peer)

    def __iter__(self) -> Iterator[Array]:
        """For each of this rank's experts, which of the fetched rows are its own."""
        return (self.expert == expert for expert in self.own)


def _some_counts(rng: Rng, rows: Array, other: Array, counts: Array) -> list[Array]:
    """Some experts are much more popular than others."""
    shares = rng.dirichlet(np.ones(counts.shape[-1]))
    return [rows, other, rng.multinomial(rows.shape[-2], shares, counts.shape[:-1])]


def _rule(
    rows: TensorSpec,
    weights: TensorSpec,
    counts: TensorSpec,
    *,
    transpose_y: bool,
    out_dtype: DTypeName | None,
) -> Signature:
    groups, sizes = _factors(rows, counts)
    inner, dtype = rows.shape[-1], _result(rows.dtype, weights.dtype, out_dtype)
    require_shape(weights, "weights", (counts.shape[-1], *((None, inner) if transpose_y else (inner, None))))
    matrix: list[str | Dim] = ["n", "k"] if transpose_y else ["k", "n"]
    return signature(
        [[*groups, _ROWS, "k"], [_EXPERTS, *matrix], [*groups, "z"]],
        [[*groups, _ROWS, "n"]],
        whole="r y z",
        linear=[[0], [1]],
        spread="x",
        collectives=[
            _strays(rows.dtype, "the rows whose expert is elsewhere", 0),
            _strays(dtype, "their products", 0, back=True),
        ],
        sizes=sizes,
        dtypes=[dtype],
        flops=2 * volume((*rows.shape[:-1], *weights.shape[1:])),
    )


def _stages(
    rows: Array,
    weights: Array,
    counts: Array,
    *,
    transpose_y: bool,
    out_dtype: DTypeName | None,
    context: BlockContext,
) -> Stages[Array]:
    runs, matrices = Runs(counts, context), weights.mT if transpose_y else weights
    fetched = yield from runs.fetch(rows)
    products = np.empty((len(fetched), matrices.shape[-1]), _result(rows.dtype, weights.dtype, out_dtype))
    for own, matrix in zip(runs, matrices, strict=True):
        products[own] = _product(fetched[own], matrix, out_dtype)
    return (yield from runs.send_back(products)).reshape(*rows.shape[:-1], matrices.shape[-1])


def _grad(
    ops: Ops,
    g: TensorLike,
    out: TensorLike,
    rows: TensorLike,
    weights: TensorLike,
    counts: TensorLike,
    *,
    transpose_y: bool,
) -> Gradients:
    return [
        lambda: ops.grouped_matmul(g, weights, counts, transpose_y=not transpose_y),
        lambda: ops.grouped_matmul_grad(*((g, rows) if transpose_y else (rows, g)), counts),
    ]


@op(
    _rule,
    samples=[
        sample("f32[2,12,3]", "f32[6,3,2]", "i32[2,6]"),
        sample("bf16[6,2]", "bf16[4,3,2]", "i64[4]", transpose_y=True),
    ],
    distributed=_stages,
    valid=_some_counts,
    grad=_grad,
    position_free=True,
)
def grouped_matmul(
    rows: Array,
    weights: Array,
    counts: Array,
    /,
    *,
    transpose_y: bool = False,
    out_dtype: DTypeName | None = None,
    context: BlockContext,
) -> Array:
    """The first counts[0] rows times weights[0], the next counts[1] times weights[1], and so on.

    rows is [..., rows, k], weights [experts, k, n] and counts [..., experts]. Floats may have an `out_dtype`.
    """
    return alone(
        _stages(rows, weights, counts, transpose_y=transpose_y, out_dtype=out_dtype, context=context)
    )


def _grad_rule(
    rows: TensorSpec, out_grad: TensorSpec, counts: TensorSpec, *, out_dtype: DTypeName | None
) -> Signature:
    groups, sizes = _factors(rows, counts)
    require_shape(out_grad, "out_grad", (*rows.shape[:-1], None))
    return signature(
        [[*groups, _ROWS, "k"], [*groups, _ROWS, "n"], [*groups, "z"]],
        [[_EXPERTS, "k", "n"]],
        whole="r y z",
        linear=[[0], [1]],
        spread="x",
        collectives=[
            _strays(rows.dtype, "the rows whose expert is elsewhere", 0),
            _strays(out_grad.dtype, "their gradients", 1),
        ],
        sizes=sizes,
        dtypes=[_result(rows.dtype, out_grad.dtype, out_dtype)],
        flops=2 * volume((*rows.shape, out_grad.shape[-1])),
    )


def _grad_stages(
    rows: Array, out_grad: Array, counts: Array, *, out_dtype: DTypeName | None, context: BlockContext
) -> Stages[Array]:
    runs = Runs(counts, context)
    left = yield from runs.fetch(rows)
    right = yield from runs.fetch(out_grad)
    products = [_product(left[own].T, right[own], out_dtype) for own in runs]
    shape = len(products), rows.shape[-1], out_grad.shape[-1]
    return np.array(products, _result(rows.dtype, out_grad.dtype, out_dtype)).reshape(shape)


@op(
    _grad_rule,
    samples=[sample("f32[2,12,3]", "f32[2,12,2]", "i32[2,6]"), sample("bf16[6,2]", "bf16[6,3]", "i64[4]")],
    distributed=_grad_stages,
    valid=_some_counts,
    grad=lambda ops, g, out, rows, out_grad, counts: [
        lambda: ops.grouped_matmul(out_grad, g, counts, transpose_y=True),
        lambda: ops.grouped_matmul(rows, g, counts),
    ],
    position_free=True,
)
def grouped_matmul_grad(
    rows: Array,
    out_grad: Array,
    counts: Array,
    /,
    *,
    out_dtype: DTypeName | None = None,
    context: BlockContext,
) -> Array:
    """The gradient of grouped_matmul's weights. That of an expert with no rows is zero."""
    return alone(_grad_stages(rows, out_grad, counts, out_dtype=out_dtype, context=context))
