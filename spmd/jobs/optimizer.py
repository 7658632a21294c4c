"""Adam, in ops that each update one tensor in place, so that like a fused kernel it needs no memory."""

from typing import NamedTuple

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.mesh.spec import TensorSpec
from spmd.rules.declaration import Op, sample
from spmd.rules.ops.elementwise import broadcasting
from spmd.rules.signature import Signature
from spmd.tensor.dispatch import op_function

from .autograd import Tensor

BETAS, EPSILON = (0.9, 0.95), 1e-8


class Update(NamedTuple):
    weight: Tensor
    mean: Tensor
    square: Tensor


def adam(gradient: Tensor, old: Update, rate: Tensor) -> Update:
    """The bias correction is folded into `rate`."""
    mean = moment(old.mean, gradient, beta=BETAS[0], power=1)
    square = moment(old.square, gradient, beta=BETAS[1], power=2)
    return Update(descend(old.weight, mean, square, rate), mean, square)


def _rule(*specs: TensorSpec) -> Signature:
    return broadcasting(specs, specs[0].dtype)


def _moment(average: Array, gradient: Array, /, *, beta: float, power: int) -> Array:
    """A moving average of this power of the gradient."""
    return np.asarray(beta * average + (1 - beta) * gradient.astype(average.dtype) ** power)


def _descend(weight: Array, mean: Array, square: Array, rate: Array, /) -> Array:
    """Adam's new weight. It ignores the sign of `square`, so that a check can start from any numbers."""
    return np.asarray(weight - rate * mean / (np.sqrt(np.abs(square)) + EPSILON))


moment = op_function(Op("adam_moment", _moment, _rule, [sample("f32[4,6]", "bf16[4,6]", beta=0.9, power=2)]))
descend = op_function(Op("adam_descend", _descend, _rule, [sample(*["f32[4,6]"] * 3, "f32[]")]))
