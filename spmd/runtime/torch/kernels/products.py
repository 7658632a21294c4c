"""Matrix products. GPUs multiply only floats, so integers go through numpy."""

import torch
from torch import Tensor

from spmd.rules.ops.equations import Equation, among, read_equation

from ..registry import kernel, result_dtype
from ..tensors import wide


@kernel("matmul", "bmm", takes="float", casts=result_dtype, rounds_inside=True)
def matmul(x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


def _read(text: str, operands: tuple[Tensor, ...]) -> Equation:
    return read_equation(text, tuple([tuple(x.shape) for x in operands]))


@kernel("einsum", takes="float", casts=result_dtype, rounds_inside=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return _contracted(_read(equation, operands), operands)


def _contracted(equation: Equation, operands: tuple[Tensor, ...]) -> Tensor:
    """In the order that the rule prices. Only a plain product of two stays in 16 bits."""
    if len(operands) <= 2:
        return torch.einsum(str(equation), *operands)
    pending = list(zip(map(wide, operands), equation.terms, strict=True))
    for i, j, term in equation.products():
        (y, right), (x, left) = pending.pop(j), pending.pop(i)
        pending.append((torch.einsum(f"{left},{right}->{term}", x, y), term))
    return pending[0][0]


@kernel("einsum_grad", takes="float", casts=result_dtype, rounds_inside=True)
def einsum_grad(*tensors: Tensor, equation: str) -> list[Tensor]:
    read, gradients = _read(equation, tensors[:-1]), []
    for index, term in enumerate(read.terms):
        back, letters = read.transposed(index), among(term, term)
        found = _contracted(back, tensors[:index] + tensors[index + 1 :])
        gradient = found.new_zeros(tensors[index].shape)
        # A repeated letter is a diagonal, whose stride is the sum of its dims'.
        strides = [
            sum(s for s, own in zip(gradient.stride(), term, strict=True) if own == c) for c in letters
        ]
        sizes = [gradient.shape[term.index(letter)] for letter in letters]
        key = tuple(slice(None) if letter in back.output else None for letter in letters)
        gradient.as_strided(sizes, strides).copy_(found[key])
        gradients.append(gradient)
    return gradients
