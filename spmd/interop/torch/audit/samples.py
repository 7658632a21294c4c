"""Runs OpInfo's samples forward, backward and in place, for the ATen calls that they make."""

import heapq
import random
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._pytree import tree_leaves, tree_map_only

from .calls import Call, features
from .choosing import diverse
from .recording import Recorder

OpInfo: TypeAlias = opinfo.OpInfo

INFOS: list[OpInfo] = [
    *opinfo.op_db,
    *opinfo.foreach_unary_op_db,
    *opinfo.foreach_binary_op_db,
    *opinfo.foreach_pointwise_op_db,
    *opinfo.foreach_reduce_op_db,
    *opinfo.foreach_other_op_db,
]
LOOKED_AT, KEPT = 100, 12
"""How many of an OpInfo's samples."""
RELATIVES = 3
MAX_SIZE = 2048
_DTYPES = torch.float64, torch.float32, torch.int64, torch.complex128, torch.bool
_FILLERS = {"nn", "functional", "native", "backward", "forward", "data", "ex", "with", "for", "cpu", "d"}


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Sample":
        return Sample(*tree_map_only(Tensor, change, (self.args, self.kwargs)))


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+|\d+", name.lower())) - _FILLERS


_NAMES = [
    {_words(name) for name in (f"{info.name} {info.variant_test_name}", info.aten_name or "") if name}
    for info in INFOS
]


def relatives(op: str) -> list[int]:
    """The places in `INFOS` of those named most like an overload, which are likely to call it."""
    words = _words(op.split(".")[1])
    likeness = [max(len(words & name) / len(words | name) for name in names) for names in _NAMES]
    closest = heapq.nlargest(RELATIVES, range(len(INFOS)), likeness.__getitem__)
    return [place for place in closest if likeness[place]]


def calls_of(info: OpInfo, wanted: Callable[[str], bool], start: int) -> Iterator[list[Call]]:
    """The calls that each sample makes, from sample `start` on."""
    recorder = Recorder(wanted, MAX_SIZE)
    for sample in _samples(info)[start:]:
        for run in (_forward_and_backward, _in_place):
            torch.manual_seed(0)
            with suppress(Exception):  # a sample may not bear shrinking, or a gradient may be missing
                run(info, sample, recorder)
        yield recorder.taken()


def _forward_and_backward(info: OpInfo, sample: Sample, recorder: Recorder) -> None:
    sample = sample.with_tensors(lambda x: x.detach().clone().requires_grad_(x.requires_grad))
    with recorder:
        results = tree_leaves(info(*sample.args, **sample.kwargs))
    if outputs := [x for x in results if isinstance(x, Tensor) and x.requires_grad]:
        inputs, grads = [x for x in sample.tensors if x.requires_grad], list(map(torch.randn_like, outputs))
        with recorder:
            torch.autograd.grad(outputs, inputs, grads, allow_unused=True)


def _in_place(info: OpInfo, sample: Sample, recorder: Recorder) -> None:
    if info.inplace_variant:
        sample = sample.with_tensors(lambda x: x.detach().clone())
        with recorder:
            info.inplace_variant(*sample.args, **sample.kwargs)


def _samples(info: OpInfo) -> list[Sample]:
    found: list[Sample] = []
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    with suppress(Exception):  # some need a GPU
        dtype = next(dtype for dtype in _DTYPES if dtype in info.supported_dtypes("cpu"))
        differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        lists = {"num_input_tensors": [2]} if info.name.startswith("_foreach") else {}
        for each in islice(info.sample_inputs_func(info, "cpu", dtype, differentiable, **lists), LOOKED_AT):
            found.append(Sample((each.input, *each.args), each.kwargs))
    found = [sample for sample in found if all(x.numel() for x in sample.tensors)]
    kept = diverse(found, sample_features, KEPT)
    return [form for sample in kept for form in (_shrunk(sample), sample) if form]


def sample_features(sample: Sample) -> Iterator[Hashable]:
    for name, value in [*enumerate(sample.args), *sample.kwargs.items()]:
        yield from features(name, value)


def _shrunk(sample: Sample) -> Sample | None:
    """With sizes of 1, 2 and 4 only. OpInfo's are mostly 5, which no small mesh cuts evenly."""
    sizes = {size: 2 if size == 3 else min(size, 4) for x in sample.tensors for size in x.shape}
    if all(old == new for old, new in sizes.items()) or any(
        x.layout != torch.strided for x in sample.tensors
    ):
        return None

    def cut(x: Tensor) -> Tensor:
        corner = x[tuple(slice(sizes[size]) for size in x.shape)]
        return corner % 2 if x.dtype == torch.int64 and len(sample.tensors) > 1 else corner  # an index

    def resized(value: object) -> object:
        if isinstance(value, list | tuple) and all(type(item) is int for item in value):
            return type(value)([sizes.get(item, item) for item in value])
        return value

    args, kwargs = sample.with_tensors(cut)
    return Sample(tuple(map(resized, args)), {name: resized(value) for name, value in kwargs.items()})
