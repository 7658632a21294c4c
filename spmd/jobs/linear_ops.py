"""A linear layer as GPU libraries run it: one product for several weights, with the bias and any dtype.

Weights are [outputs..., inputs...], and the data is [batch, sequence, ...]. Several weights are cut alike
along their first dim, as the heads of queries and of keys are.
"""

from collections.abc import Sequence
from functools import reduce
from math import gcd, prod

import numpy as np

from spmd.mesh.dtypes import Array, as_dtype
from spmd.mesh.spec import TensorSpec
from spmd.rules.attributes import DTypeName
from spmd.rules.block_context import BlockContext
from spmd.rules.declaration import Op, sample
from spmd.rules.ops.layers import wide
from spmd.rules.signature import Dim, Signature, signature
from spmd.tensor.dispatch import op_function

_ROWS: list[Dim] = [("a",), ("s",)]


class _Product:
    """The dims of a product of `rows` × `inputs` with weights that have these `outputs`."""

    def __init__(self, rows: Sequence[int], inputs: Sequence[int], outputs: Sequence[Sequence[int]]) -> None:
        common = gcd(*[sizes[0] for sizes in outputs])
        self.inputs: list[Dim] = [(name,) for name in "kj"[: len(inputs)]]
        self.outputs: list[list[Dim]] = []
        self.sizes = {"n": common}
        for index, (first, *rest) in enumerate(outputs):
            own = {f"g{index}": first // common} if first > common else {}
            self.outputs.append([("n", *own), *[(f"d{index}",)] * len(rest)])
            self.sizes |= own | {f"d{index}": size for size in rest}
        self.whole = [factor for factor in self.sizes if factor != "n"] + ["j"] * (len(inputs) > 1)
        self.flops = 2 * prod(rows) * prod(inputs) * sum(map(prod, outputs))
        self.x = _ROWS + self.inputs
        self.ys = [_ROWS + dims for dims in self.outputs]
        self.weights = [dims + self.inputs for dims in self.outputs]

    def signature(self, inputs: list[list[Dim]], outputs: list[list[Dim]], dtype: DTypeName) -> Signature:
        return signature(
            inputs,
            outputs,
            whole=self.whole,
            sizes=self.sizes,
            dtypes=[dtype] * len(outputs),
            flops=self.flops,
        )


def _rule(x: TensorSpec, *parameters: TensorSpec, biased: bool, dtype: DTypeName) -> Signature:
    inner, weights = x.ndim - 2, parameters[: len(parameters) // (1 + biased)]
    product = _Product(x.sizes[:2], x.sizes[2:], [w.sizes[:-inner] for w in weights])
    return product.signature([product.x, *product.weights, *product.outputs * biased], product.ys, dtype)


def _linear(
    x: Array, /, *parameters: Array, biased: bool, dtype: DTypeName, context: BlockContext
) -> tuple[Array, ...]:
    """x times each weight. If `biased`, a bias for each weight follows them."""
    count, inner = len(parameters) // (1 + biased), range(2 - x.ndim, 0)
    products = [np.tensordot(wide(x), wide(w), (inner, inner)) for w in parameters[:count]]
    if biased and context.inputs[0].start[2] == 0:  # of the ranks that share a sum, the first adds it
        products = [y + wide(bias) for y, bias in zip(products, parameters[count:], strict=True)]
    return tuple([y.astype(as_dtype(dtype)) for y in products])


def _input_rule(*pairs: TensorSpec, dtype: DTypeName) -> Signature:
    gradient, weight = pairs[:2]
    product = _Product(
        gradient.sizes[:2], weight.sizes[gradient.ndim - 2 :], [g.sizes[2:] for g in pairs[::2]]
    )
    operands = [dims for pair in zip(product.ys, product.weights, strict=True) for dims in pair]
    return product.signature(operands, [product.x], dtype)


def _input_gradient(*pairs: Array, dtype: DTypeName) -> Array:
    """The gradient of linear's x, from the gradient of each product, which its weight follows."""
    terms = [np.tensordot(wide(g), wide(w), g.ndim - 2) for g, w in zip(pairs[::2], pairs[1::2], strict=True)]
    return reduce(np.add, terms).astype(as_dtype(dtype))


def _weight_rule(x: TensorSpec, *gradients: TensorSpec, dtype: DTypeName) -> Signature:
    product = _Product(x.sizes[:2], x.sizes[2:], [g.sizes[2:] for g in gradients])
    return product.signature([product.x, *product.ys], product.weights, dtype)


def _weight_gradients(x: Array, /, *gradients: Array, dtype: DTypeName) -> tuple[Array, ...]:
    """The gradients of linear's weights, from those of its products."""
    return tuple(
        [np.tensordot(wide(g), wide(x), ((0, 1), (0, 1))).astype(as_dtype(dtype)) for g in gradients]
    )


linear = op_function(
    Op(
        "linear",
        _linear,
        _rule,
        [
            sample("f32[2,4,6]", "f32[4,3,6]", "f32[2,5,6]", biased=False, dtype="float32"),
            sample("bf16[2,3,4,2]", "bf16[6,4,2]", "bf16[6]", biased=True, dtype="float32"),
        ],
        listed=True,
    )
)
linear_input_grad = op_function(
    Op(
        "linear_input_grad",
        _input_gradient,
        _input_rule,
        [sample("f32[2,4,4,3]", "f32[4,3,6]", "f32[2,4,2,5]", "f32[2,5,6]", dtype="float32")],
    )
)
linear_weight_grad = op_function(
    Op(
        "linear_weight_grad",
        _weight_gradients,
        _weight_rule,
        [sample("bf16[2,4,6]", "bf16[2,4,4]", "bf16[2,4,2]", dtype="float32")],
        listed=True,
    )
)
