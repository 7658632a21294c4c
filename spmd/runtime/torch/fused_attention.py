"""Attention by PyTorch's flash kernels, which keep no scores and give the log-sum-exp that our op has.

On the CPU they take masks. On a GPU they take 16-bit floats, and no mask but the causal one.
"""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from .attention_tiles import Tile
from .tensors import wide_dtype

_aten = torch.ops.aten


class Fused(NamedTuple):
    """The kernels take and give (batch, heads, sequence, head size)."""

    causal: bool
    bias: Tensor | None
    scale: float

    @classmethod
    def of(cls, tile: Tile, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> "Fused | None":
        """None for what they do not take. That includes infinities, which they let through a mask."""
        (band, scale, dropout, _, _, softcap), tensors = tile.scoring, (q, k, v, *others)
        if (
            dropout
            or softcap
            or scale <= 0
            or k.shape != v.shape
            or not all(x.numel() and x.dtype == q.dtype for x in tensors)
        ):
            return None
        diagonal = band.low <= 1 - band.queries and tile.columns[0][0] == tile.rows[0][0] + band.high
        causal = band.hides and diagonal and q.shape[1] == k.shape[1] and not tile.masks
        plain = causal or not (band.hides or tile.masks)
        if q.is_cuda and not (plain and _gpu_takes(q, k, v, causal)):
            return None
        bias = None if plain else _bias(tile, q)
        size = torch.stack([torch.linalg.vector_norm(x, dtype=wide_dtype(x.dtype)) for x in tensors]).sum()
        sound = (size * size * scale).isfinite()
        if bias is not None:
            sound &= bias.max() < inf
        return cls(causal, bias, scale) if sound else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        tensors = map(_heads_first, (q, k, v))
        if q.is_cuda:
            out, lse, *_ = _aten._scaled_dot_product_flash_attention(
                *tensors, 0.0, self.causal, scale=self.scale
            )
        else:
            out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(
                *tensors, 0.0, self.causal, attn_mask=self.bias, scale=self.scale
            )
        if self.bias is not None:  # the kernel gives 0 for a query that sees no key
            lse = lse.masked_fill(self.bias.amax(-1) == -inf, -inf)
        return out.transpose(1, 2), lse

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, out_grad: Tensor
    ) -> list[Tensor]:
        lse = lse.to(wide_dtype(q.dtype)).masked_fill(lse == -inf, 0).contiguous()
        tensors = *map(_heads_first, (out_grad, q, k, v, out)), lse
        if q.is_cuda:
            unused = (
                q.new_empty(2, dtype=torch.uint64),
                q.new_empty((), dtype=torch.uint64),
            )  # dropout's state
            grads = _aten._scaled_dot_product_flash_attention_backward(
                *tensors, None, None, q.shape[1], k.shape[1], 0.0, self.causal, *unused, scale=self.scale
            )
        else:
            grads = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *tensors, 0.0, self.causal, attn_mask=self.bias, scale=self.scale
            )
        return [grad.transpose(1, 2) for grad in grads]


def _heads_first(x: Tensor) -> Tensor:
    return x.contiguous().transpose(1, 2)


def _gpu_takes(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    """Above a head size of 192, some GPUs have no backward kernel."""
    if q.shape[3] % 8 or q.shape[3] > 192:
        return False
    call = torch.backends.cuda.SDPAParams(*map(_heads_first, (q, k, v)), None, 0.0, causal, True)
    return bool(torch.backends.cuda.can_use_flash_attention(call))


def _bias(tile: Tile, q: Tensor) -> Tensor:
    """All masks as one that is added to the scores."""
    bias = q.new_zeros((1, 1, 1, tile.columns[0][1] - tile.columns[0][0]), dtype=wide_dtype(q.dtype))
    for mask in tile.masks:
        if mask.is_floating_point():
            bias = bias + mask.to(bias.dtype)
    hidden = tile.hidden(q.device)
    return (bias if hidden is None else torch.where(hidden, -inf, bias)).contiguous()
