"""Mixtures of experts. Which row goes where is worked out on the host, and the rows stay on the device."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from spmd.mesh.dtypes import Array
from spmd.rules.block_context import BlockContext, Exchange, Stages
from spmd.rules.ops.grouped_matmul import Runs
from spmd.rules.ops.routing import pick_order, routes
from spmd.rules.torch_arrays import host_array

from ..registry import kernel
from ..tensors import from_the_host, on_device


def _flat(x: Tensor) -> Tensor:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _taken(rows: Tensor, order: Array) -> Tensor:
    return rows.index_select(0, on_device(order, rows.device))


def _sorted_by(rows: Tensor, keys: Array, back: bool = False) -> Tensor:
    """The rows in the stable order of their keys, or `back` from it."""
    if np.all(keys[:-1] <= keys[1:]):
        return rows
    order = np.argsort(keys, stable=True)
    return _taken(rows, np.argsort(order) if back else order)


def _travel(rows: Tensor, sources: Array, targets: Array, context: BlockContext) -> Stages[Tensor]:
    """As `ragged.travel`."""
    to, origin, width = targets[sources == context.place], sources[targets == context.place], rows.shape[1]
    sent, expected = ((np.bincount(each, minlength=context.peers) * width).tolist() for each in (to, origin))
    parts = yield Exchange(_sorted_by(rows, to).reshape(-1).split(sent), expected)
    arrived = parts[0] if len(parts) == 1 else torch.cat(parts)
    return _sorted_by(arrived.view(len(origin), width), origin, back=True)


def _by_expert(block: Tensor, runs: Runs, context: BlockContext) -> Stages[Sequence[Tensor]]:
    """The rows of each of this rank's experts."""
    fetched = yield from _travel(_flat(block), runs.at_row, runs.at_expert, context)
    counts = np.bincount(runs.expert - runs.own.start, minlength=len(runs.own)).tolist()
    return tuple(_sorted_by(fetched, runs.expert).split(counts)) if counts else ()


@kernel("grouped_matmul", takes="float", rounds_inside=True)
def grouped_matmul(
    rows: Tensor,
    weights: Tensor,
    counts: Tensor,
    *,
    transpose_y: bool,
    context: BlockContext,
    dtype: torch.dtype,
) -> Stages[Tensor]:
    runs, matrices = Runs(host_array(counts), context), (weights.mT if transpose_y else weights).to(dtype)
    pairs = zip((yield from _by_expert(rows, runs, context)), matrices.unbind(), strict=True)
    width = matrices.shape[-1]
    products = torch.cat([matrices.new_empty((0, width)), *(own.to(dtype) @ matrix for own, matrix in pairs)])
    back = yield from _travel(
        _sorted_by(products, runs.expert, back=True), runs.at_expert, runs.at_row, context
    )
    return back.reshape(*rows.shape[:-1], width)


@kernel("grouped_matmul_grad", takes="float", rounds_inside=True)
def grouped_matmul_grad(
    rows: Tensor, out_grad: Tensor, counts: Tensor, *, context: BlockContext, dtype: torch.dtype
) -> Stages[Tensor]:
    runs = Runs(host_array(counts), context)
    left = yield from _by_expert(rows, runs, context)
    right = yield from _by_expert(out_grad, runs, context)
    out = rows.new_empty((len(left), rows.shape[-1], out_grad.shape[-1]), dtype=dtype)
    for x, g, matrix in zip(left, right, out.unbind(), strict=True):
        torch.mm(x.T.to(dtype), g.to(dtype), out=matrix)
    return out


@kernel("dispatch_tokens")
def dispatch_tokens(
    x: Tensor, chosen: Tensor, *, num_experts: int, context: BlockContext
) -> Stages[tuple[Tensor, Tensor]]:
    picks = host_array(chosen)
    at_token, at_row, counts = yield from from_the_host(routes(picks, num_experts, context), x.device)
    order = pick_order(picks) // (1 if x.ndim > chosen.ndim else max(chosen.shape[-1], 1))
    rows = yield from _travel(_taken(_flat(x), order), at_token, at_row, context)
    rows_shape, counts_shape = (region.shape for region in context.outputs)
    return rows.reshape(rows_shape), on_device(counts, x.device).reshape(counts_shape)


@kernel("combine_tokens")
def combine_tokens(
    rows: Tensor, chosen: Tensor, *, num_experts: int, context: BlockContext
) -> Stages[Tensor]:
    picks = host_array(chosen)
    at_token, at_row, _ = yield from from_the_host(routes(picks, num_experts, context), rows.device)
    arrived = yield from _travel(_flat(rows), at_row, at_token, context)
    return _taken(arrived, np.argsort(pick_order(picks))).reshape(*chosen.shape, rows.shape[-1])
