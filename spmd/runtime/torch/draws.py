"""The random numbers of `rules.ops.draws`, bit for bit, made on the device."""

from math import prod

import torch
from torch import Tensor

from spmd.rules.block_context import Region
from spmd.rules.ops.draws import GAMMA, MIXING, key_of

from .tensors import indices


def draws(seed: int | None, block: Region, device: torch.device) -> Tensor:
    """As int64, since torch does not compute with uint64. Sums and products wrap alike in both."""
    states = torch.full((), _signed(int(key_of(seed, 0)[0])), dtype=torch.int64, device=device)
    for dim in range(len(block.shape)):
        stride = _signed(prod(block.whole[dim + 1 :]) * GAMMA)
        states = states.unsqueeze(-1) + indices(block, dim, device) * stride
    for shift, factor in MIXING:
        states.bitwise_xor_(_shifted(states, shift)).mul_(_signed(factor))
    return _shifted(states, 32)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _shifted(states: Tensor, bits: int) -> Tensor:
    """Shifted to the right, with zeros coming in."""
    return (states >> bits).bitwise_and_((1 << (64 - bits)) - 1)
