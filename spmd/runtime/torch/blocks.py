"""Blocks as torch tensors on one device."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial, reduce
from inspect import isgeneratorfunction
from typing import Any

import torch
from torch import Tensor

from spmd.mesh.blocks import Sizes
from spmd.mesh.dtypes import Block, DType
from spmd.rules.block_context import BlockContext, Stages
from spmd.rules.calls import Call
from spmd.rules.declaration import invoke, parameters_of
from spmd.rules.stages import alone
from spmd.rules.torch_arrays import host_array, to_numpy
from spmd.transport.base import Blocks, Groups, Pending, Piece, done
from spmd.transport.torch_collectives import collectives
from spmd.transport.traffic import Message, deliver

from ..backends import NUMPY, Arguments, Backend, Kernel, ThroughNumpy, using
from .registry import TorchKernel, find
from .tensors import from_the_host, numpy_dtype, on_device, torch_dtype, wide

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "any": torch.logical_or,
    "all": torch.logical_and,
}
_told: set[str] = set()
"""The ops that have said that they go through numpy."""


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    with using(_backend_on(device)), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield


@cache
def _backend_on(device: torch.device) -> "TorchBackend":
    return TorchBackend(device)


class TorchBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        self.device, self.name = device, f"torch ({device.type})"

    def enclosing(self, code: str) -> str:
        return f"with spmd.backend('torch', {self.device.type!r}): print({code})"

    def adopt(self, block: Block) -> Tensor:
        if not isinstance(block, Tensor):
            return on_device(host_array(block), self.device)
        return (block.detach() if block.requires_grad else block).to(self.device)

    def copy(self, block: Block) -> Tensor:
        return self.adopt(block).clone(memory_format=torch.contiguous_format)

    def empty(self, shape: Sizes, dtype: Any) -> Tensor:
        own = dtype if isinstance(dtype, torch.dtype) else torch_dtype(dtype)
        return torch.empty(shape, dtype=own, device=self.device)

    def dtype_of(self, block: Tensor) -> DType:
        return numpy_dtype(block.dtype)

    def concat(self, blocks: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(list(blocks), axis)

    def combine(self, kind: str, parts: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        dtype, function = parts[0].dtype, _REDUCTIONS[kind]
        out = self.empty(parts[0].shape, dtype) if out is None else out
        if dtype in (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn):  # it lacks, or saturates
            return out.copy_(self.adopt(NUMPY.combine(kind, to_numpy(parts))))
        if len(parts) == 2 and kind != "avg" and dtype.itemsize > 1:
            return function(*parts, out=out)
        total = reduce(function, map(wide, parts))
        return out.copy_(total / len(parts) if kind == "avg" else total)

    def computing(self) -> AbstractContextManager[object]:
        return nullcontext()

    def kernel(self, call: Call, context: BlockContext) -> Kernel:
        if call.op.takes_tensors:
            return lambda blocks: list(
                map(self.adopt, _listed(invoke(call.op.kernel, blocks, call.attrs, context)))
            )
        found = _usable(call, distributed=False)
        if found is None:
            return lambda blocks: list(map(self.adopt, call.run(_arrays(blocks), context)))
        function, dtypes = self._bound(found, call, context), _result_dtypes(call)
        if isgeneratorfunction(found.function):
            return lambda blocks: _results(alone(function(*blocks)), dtypes)
        return lambda blocks: _results(function(*blocks), dtypes)

    def stages(self, call: Call, blocks: Arguments, context: BlockContext) -> Stages[list[Tensor]]:
        if found := _usable(call, distributed=True):
            return _results((yield from self._bound(found, call, context)(*blocks)), _result_dtypes(call))
        outputs = yield from from_the_host(NUMPY.stages(call, _arrays(blocks), context), self.device)
        return list(map(self.adopt, outputs))

    def rounds_inside(self, call: Call) -> bool:
        found = find(call.op, distributed=False)
        return found is not None and found.rounds_inside

    def post(self, messages: Iterable[Message], kind: str = "exchange", groups: Groups = ()) -> Pending[None]:
        if native := collectives(self.device):
            return native.post(messages, kind, groups)
        staged: list[tuple[Tensor, Tensor]] = []
        deliver(self._for_the_host(message, staged) for message in messages)
        for out, landing in staged:
            out.copy_(landing)
        return done(None)

    def all_reduce(self, groups: Groups, kind: str, blocks: Blocks) -> Pending[Blocks] | None:
        native = collectives(self.device)
        return native.all_reduce(groups, kind, blocks) if native else None

    def reduce_scatter(self, groups: Groups, kind: str, piece: Piece, outs: Blocks) -> Pending[None] | None:
        native = collectives(self.device)
        return native.reduce_scatter(groups, kind, piece, outs) if native else None

    def _for_the_host(self, message: Message, staged: list[tuple[Tensor, Tensor]]) -> Message:
        """MPI takes arrays. What arrives for a GPU lands in host memory first."""
        if message.out is None:
            return message._replace(data=to_numpy(message.data))
        if message.data is not None:
            return message
        if (landing := message.out).is_cuda:
            landing = torch.empty(landing.shape, dtype=landing.dtype, device="cpu")
            staged.append((message.out, landing))
        return message._replace(out=to_numpy(landing))

    def _bound(self, found: TorchKernel, call: Call, context: BlockContext) -> Callable[..., Any]:
        """The kernel as a function of its tensors alone."""
        offered = {**call.attrs, "context": context, "dtype": _result_dtypes(call)[0], "device": self.device}
        parameters = parameters_of(found.function).values()
        named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            named |= call.attrs.keys()
        function = partial(found.function, **{name: offered[name] for name in named & offered.keys()})
        common = found.casts and found.casts(call)
        if common is None or all(spec is None or spec.dtype == common for spec in call.inputs):
            return function
        dtype = torch_dtype(common)
        return lambda *blocks: function(*(x if x is None else x.to(dtype) for x in blocks))


def _usable(call: Call, distributed: bool) -> TorchKernel | None:
    found = find(call.op, distributed)
    refused = found and found.refused(call)
    if found and refused is None:
        return found
    if (name := call.op.name) not in _told:
        _told.add(name)
        lacking = "torch kernel" if refused is None else f"torch kernel for {refused}"
        warnings.warn(f"{name} has no {lacking}, so it runs through numpy", ThroughNumpy, stacklevel=2)
    return None


def _arrays(blocks: Arguments) -> list[Any]:
    return [None if block is None else host_array(block) for block in blocks]


def _listed(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def _result_dtypes(call: Call) -> list[torch.dtype]:
    return [torch_dtype(spec.dtype) for spec in call.outputs]


def _results(given: Tensor | Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    if isinstance(given, Tensor):
        return [given if given.dtype is dtypes[0] else given.to(dtypes[0])]
    return [x if x.dtype is dtype else x.to(dtype) for x, dtype in zip(given, dtypes, strict=True)]
