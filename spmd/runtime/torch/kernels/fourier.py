"""Discrete Fourier transforms. torch's refuse an empty block."""

import torch
from torch import Tensor

from spmd.rules.block_context import BlockContext

from ..registry import kernel, result_dtype


@kernel("fft", takes="complex", casts=result_dtype, rounds_inside=True)
def fft(x: Tensor, *, axis: int, norm: str, inverse: bool) -> Tensor:
    return (torch.fft.ifft if inverse else torch.fft.fft)(x, None, axis, norm) if x.numel() else x


@kernel("rfft", takes="complex", rounds_inside=True)
def rfft(x: Tensor, *, axis: int, norm: str, dtype: torch.dtype, context: BlockContext) -> Tensor:
    if not x.numel():
        return x.new_empty(context.outputs[0].shape)
    return torch.fft.rfft(x.to(dtype.to_real()), None, axis, norm)


@kernel("irfft", takes="complex", rounds_inside=True)
def irfft(x: Tensor, *, axis: int, norm: str, dtype: torch.dtype, context: BlockContext) -> Tensor:
    shape = context.outputs[0].shape
    if not x.numel():
        return x.new_empty(shape, dtype=dtype)
    return torch.fft.irfft(x.to(dtype.to_complex()), shape[axis], axis, norm)
