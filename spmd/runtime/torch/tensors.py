"""Dtypes, and the small helpers that the backend and its kernels share."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from spmd.mesh.dtypes import Array, DType, as_dtype
from spmd.rules.block_context import Exchange, Region, Request, Result, Stages
from spmd.rules.stages import relayed
from spmd.rules.torch_arrays import to_numpy, to_torch


@cache
def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


@cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def on_device(array: Array, device: torch.device) -> Tensor:
    """On the CPU it shares the array's memory if it can. What is broadcast stays so."""
    if 0 in array.strides and array.size > 1:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        return to_torch(distinct).to(device).expand(array.shape)
    return to_torch(np.asarray(array)).to(device)


def from_the_host(stages: Stages[Result], device: torch.device) -> Stages[Result]:
    """A distributed kernel on numpy's arrays, whose collectives travel as tensors."""

    def outward(request: Request) -> Request:
        if isinstance(request, Exchange):
            return request._replace(pieces=[on_device(piece, device) for piece in request.pieces])
        return request._replace(array=on_device(request.array, device))

    return relayed(stages, outward, to_numpy)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype to compute in: float32 for narrower floats."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def indices(block: Region, dim: int, device: torch.device) -> Tensor:
    """The block's global positions along one dim."""
    return torch.arange(block.start[dim], block.start[dim] + block.shape[dim], device=device)


def span(x: Tensor) -> tuple[int, int]:
    """The least and the largest of some integers; zeros if there are none. On a GPU this waits."""
    low, high = torch.stack(torch.aminmax(x)).tolist() if x.numel() else (0, 0)
    return low, high


def summed(x: Tensor, axes: Sequence[int], keepdim: bool = False) -> Tensor:
    """The sum in the dtype to compute in. To torch no axes would mean all."""
    return x.sum(axes, keepdim, dtype=wide_dtype(x.dtype)) if axes else wide(x)


def extreme(kind: str, x: Tensor, axes: Sequence[int], keepdim: bool, initial: float) -> Tensor:
    """The "max" or the "min", which of an empty block is `initial`."""
    if not x.numel():
        shape = [1 if dim in axes else n for dim, n in enumerate(x.shape) if keepdim or dim not in axes]
        return x.new_full(shape, initial)
    return x if not axes else x.amax(axes, keepdim) if kind == "max" else x.amin(axes, keepdim)


def read(x: Tensor, block: Region, start: Sequence[int], shape: Sequence[int], fill: float = 0) -> Tensor:
    """As `Region.read`."""
    source, target = block.overlap(x.shape, start, shape)
    if (held := x[source]).shape == tuple(shape):
        return held
    box = x.new_full(tuple(shape), fill)
    box[target] = held
    return box
