"""What blocks are made of. The runtime makes, combines and sends them through the active backend."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from spmd.mesh.blocks import Sizes
from spmd.mesh.dtypes import Array, Block, DType
from spmd.mesh.reductions import combine
from spmd.rules.block_context import BlockContext, Outputs, Stages
from spmd.rules.calls import Call, as_outputs
from spmd.rules.stages import quiet
from spmd.rules.torch_arrays import host_array
from spmd.transport.base import Blocks, Groups, Pending, Piece, done
from spmd.transport.blas import one_thread
from spmd.transport.traffic import Message, deliver

Arguments: TypeAlias = Sequence[Block | None]
Kernel: TypeAlias = Callable[[Arguments], list[Block]]
"""An op's kernel with its attributes, for the blocks of one rank."""


class ThroughNumpy(UserWarning):
    """An op lacks a kernel of the active backend, and its blocks are converted for numpy's."""


class Backend:
    """Blocks as numpy's arrays, and the interface that another library fills in.

    Indexing, `reshape`, `shape`, `ndim` and `nbytes` are the same in all, and are used on blocks directly.
    """

    name = "numpy"

    def enclosing(self, code: str) -> str:
        """A line of Python that runs `code` on this backend."""
        return code

    def adopt(self, block: Block) -> Block:
        """A block of any backend as one of this. They may share memory."""
        return block if isinstance(block, np.ndarray) else host_array(block)

    def copy(self, block: Block) -> Block:
        """A contiguous block of its own, from one of any backend or from what numpy reads as an array."""
        return host_array(block).copy()

    def empty(self, shape: Sizes, dtype: Any) -> Block:
        """`dtype` is numpy's, or that of a block."""
        return np.empty(shape, dtype)

    def dtype_of(self, block: Block) -> DType:
        dtype: DType = block.dtype
        return dtype

    def concat(self, blocks: Sequence[Block], axis: int = 0) -> Block:
        return np.concatenate(blocks, axis)

    def combine(self, kind: str, parts: Sequence[Block], out: Block | None = None) -> Block:
        """As `mesh.reductions.combine`."""
        return combine(kind, parts, out)

    def computing(self) -> AbstractContextManager[object]:
        """What kernels run in."""
        return one_thread()

    def kernel(self, call: Call, context: BlockContext) -> Kernel:
        return lambda arrays: call.run(arrays, context)

    def stages(self, call: Call, blocks: Arguments, context: BlockContext) -> Stages[list[Block]]:
        """The distributed kernel, on one rank's blocks."""
        outputs: Outputs = yield from quiet(call.stages(blocks, context))
        return as_outputs(outputs)

    def rounds_inside(self, call: Call) -> bool:
        """Whether its kernel errs by a rounding of its largest values, and not of each, as fused ones do."""
        return False

    def post(self, messages: Iterable[Message], kind: str = "exchange", groups: Groups = ()) -> Pending[None]:
        """Start to deliver messages. They may be those of a collective of this `kind` within `groups`."""
        deliver(messages)
        return done(None)

    def all_reduce(self, groups: Groups, kind: str, blocks: Blocks) -> Pending[Blocks] | None:
        """Start the library's own collective. None if it has none for this, so that messages must do."""
        return None

    def reduce_scatter(self, groups: Groups, kind: str, piece: Piece, outs: Blocks) -> Pending[None] | None:
        """The same, for pieces of one size."""
        return None


NUMPY = Backend()
_active: ContextVar[Backend] = ContextVar("backend", default=NUMPY)
active = _active.get


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    token = _active.set(backend)
    try:
        yield
    finally:
        _active.reset(token)


def as_arrays(blocks: Blocks) -> dict[int, Array]:
    return {rank: NUMPY.adopt(block) for rank, block in blocks.items()}
