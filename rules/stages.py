"""Runs a distributed kernel without peers, with something between it and them, or several times at once."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, TypeAlias

import numpy as np

from spmd.mesh.dtypes import Array, Block

from .block_context import AllGather, AllReduce, Exchange, Request, Result, Stages

Concat: TypeAlias = Callable[[Sequence[Block]], Block]


def alone(stages: Stages[Result]) -> Result:
    """The result of a distributed kernel on a rank that holds everything."""
    reply: Array | list[Array] | None = None
    try:
        while True:
            request = stages.send(reply)
            if isinstance(request, AllReduce):
                reply = request.array
            else:
                reply = request.array[None] if isinstance(request, AllGather) else list(request.pieces)
    except StopIteration as finished:
        result: Result = finished.value
        return result


def relayed(
    stages: Stages[Result], outward: Callable[[Request], Request], inward: Callable[[Any], object]
) -> Stages[Result]:
    """The same kernel, with `outward` applied to each of its requests and `inward` to each reply."""
    reply: object = None
    while True:
        try:
            request = stages.send(reply)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        reply = inward((yield outward(request)))


def quiet(stages: Stages[Result]) -> Stages[Result]:
    """The same kernel, without numpy's warnings, and with arrays where it yields numpy's scalars."""
    reply: object = None
    while True:
        try:
            with np.errstate(all="ignore"):
                request = stages.send(reply)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        if isinstance(request, AllReduce | AllGather):
            request = request._replace(array=np.asarray(request.array))
        reply = yield request


def together(kernels: Sequence[Stages[Result]], concat: Concat) -> Stages[list[Result]]:
    """Runs of one kernel on several blocks, which share each collective."""
    replies: Sequence[object] = [None] * len(kernels)
    while True:
        requests, results = [], []
        for kernel, reply in zip(kernels, replies, strict=True):
            try:
                requests.append(kernel.send(reply))
            except StopIteration as finished:
                results.append(finished.value)
        if results:
            return results
        exchanges = [request for request in requests if isinstance(request, Exchange)]
        replies = yield from _exchanged(exchanges, concat) if exchanges else _combined(requests, concat)


def _combined(requests: Sequence[Request], concat: Concat) -> Stages[Sequence[object]]:
    first, blocks = requests[0], [request.array for request in requests if not isinstance(request, Exchange)]
    flat = _flat(blocks, concat)
    reply = yield AllReduce(flat, first.kind) if isinstance(first, AllReduce) else AllGather(flat)
    parts = _split(reply, [prod(block.shape) for block in blocks])
    return [part.reshape(reply.shape[:-1] + block.shape) for part, block in zip(parts, blocks, strict=True)]


def _exchanged(requests: Sequence[Exchange], concat: Concat) -> Stages[Sequence[object]]:
    pieces = zip(*(request.pieces for request in requests), strict=True)
    counts = list(zip(*(request.counts for request in requests), strict=True))
    arrived = yield Exchange([_flat(own, concat) for own in pieces], list(map(sum, counts)))
    return list(map(list, zip(*map(_split, arrived, counts), strict=True)))


def _flat(blocks: Sequence[Block], concat: Concat) -> Block:
    return concat([block.ravel() for block in blocks])


def _split(block: Block, sizes: Sequence[int]) -> list[Block]:
    return [block[..., start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
