"""Random values, which are those that numpy's kernels draw."""

import torch
from torch import Tensor

from spmd.mesh.dtypes import epsilon
from spmd.rules.block_context import BlockContext
from spmd.rules.ops.draws import RANGE

from ..draws import draws
from ..registry import kernel
from ..tensors import numpy_dtype


@kernel("rand_like")
def rand_like(x: Tensor, *, seed: int | None, context: BlockContext, dtype: torch.dtype) -> Tensor:
    margin = epsilon(numpy_dtype(dtype)) / 2
    return ((draws(seed, context.outputs[0], x.device).double() + 0.5) / RANGE).clamp(margin, 1 - margin)
