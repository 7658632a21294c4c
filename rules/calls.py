"""An op bound to its operands' shapes and its attributes: all that does not depend on a layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from spmd.mesh.blocks import Shape
from spmd.mesh.dtypes import Array, DType, is_complex, is_float8
from spmd.mesh.errors import SpmdError
from spmd.mesh.spec import TensorSpec, replicated

from .block_context import BlockContext, Outputs, Region, Result, Stages
from .declaration import Attrs, Op, invoke, wants_context
from .patterns import write_shape
from .signature import Dim, Signature

if TYPE_CHECKING:
    from .protocols import Shaped

Operands = tuple[TensorSpec | None, ...]
FrozenAttrs = tuple[tuple[str, object, object], ...]
"""A cache key: each name and value, and what tells the value from those equal to it, as 0.0 is to -0.0."""

_SIGNED = (float, np.generic)


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    """`inputs` and `outputs` are open specs; `sizes` has each factor's size."""

    op: Op
    attrs: Attrs
    signature: Signature
    inputs: Operands
    outputs: tuple[TensorSpec, ...]
    sizes: dict[str, int | None]

    @property
    def flops_dtype(self) -> DType:
        """The dtype at whose rate it computes: its first two factors' if alike, or else its result's."""
        given = [spec.dtype for spec in self.inputs if spec][:2]
        return given[0] if len(set(given)) == 1 or all(map(is_float8, given)) else self.outputs[0].dtype

    def run(self, arrays: Sequence[Array | None], context: BlockContext | None = None) -> list[Array]:
        """Run the kernel: on whole arrays, or on the blocks at `context`."""
        if context is None and wants_context(self.op.kernel):
            context = self.entire(arrays)
        with np.errstate(all="ignore"):
            return as_outputs(invoke(self.op.kernel, arrays, self.attrs, context))

    def stages(self, arrays: Sequence[Array | None], context: BlockContext) -> Stages[Outputs]:
        """Start the distributed kernel on one rank's blocks."""
        assert self.op.distributed
        return invoke(self.op.distributed, arrays, self.attrs, context)

    def entire(self, arrays: Sequence[Array | None]) -> BlockContext:
        """The context of a kernel that has these arrays whole."""
        inputs = tuple(Region.entire(() if array is None else array.shape) for array in arrays)
        return BlockContext(inputs, tuple(Region.entire(spec.shape) for spec in self.outputs))

    def pack(self, outputs: Sequence[Result]) -> Result | tuple[Result, ...]:
        """The outputs as a caller gets them: one on its own, several as a tuple."""
        return outputs[0] if len(outputs) == 1 and not self.op.listed else tuple(outputs)

    def __repr__(self) -> str:
        return describe_call(self.op, self.inputs)


def as_outputs(result: Outputs) -> list[Array]:
    return [np.asarray(out) for out in (result if isinstance(result, tuple | list) else [result])]


def given_attrs(call: Call) -> dict[str, Any]:
    """The attributes that do not have their default."""
    known = call.op.parameters.attrs
    return {name: value for name, value in call.attrs.items() if repr(value) != repr(known[name].default)}


def describe_call(op: Op, operands: Sequence[TensorSpec | None]) -> str:
    shown = [*map(str, operands[:6]), *["..."] * (len(operands) > 6)]
    return f"{op.name}({', '.join(shown)})"


def bind(op: Op, operands: Sequence[Shaped | None], attrs: Attrs) -> Call:
    """Bind an op to anything that has a shape and a dtype. Equal calls give the same object, mostly."""
    described = map(getattr, operands, repeat("spec"), operands)  # a spec is quicker to ask than its tensor
    types = tuple([None if x is None else (x.shape, x.dtype) for x in described])
    frozen = freeze(attrs) if attrs else ()
    try:
        return _bind(op, types, frozen)
    except TypeError:
        if _is_hashable(frozen):
            raise
        return _bind.__wrapped__(op, types, frozen)


def freeze(attrs: Attrs) -> FrozenAttrs:
    frozen = []
    for name, value in attrs.items():
        kind: object = type(value)
        if kind is tuple or kind is list:
            value = tuple(value)
            for item in value:
                if type(item) is not int:
                    kind = repr(value)
                    break
        elif kind is not int and kind is not bool and isinstance(value, _SIGNED) and not value:
            kind = repr(value)
        frozen.append((name, value, kind))
    return tuple(frozen)


def thaw(frozen: FrozenAttrs) -> Attrs:
    return {name: value for name, value, _ in frozen}


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@lru_cache(maxsize=8192)
def _bind(op: Op, types: tuple[tuple[Shape, DType] | None, ...], given: FrozenAttrs) -> Call:
    inputs = tuple(None if entry is None else replicated(*entry) for entry in types)
    try:
        attrs, inputs = op.read_attrs(thaw(given)), op.complete(inputs)
        signature = invoke(op.rule, inputs, attrs)
        sizes = _factor_sizes(op, signature, inputs)
        shapes = signature.shapes or [tuple(_size(dim, sizes) for dim in dims) for dims in signature.outputs]
        first = next(spec for spec in inputs if spec is not None)
        dtypes = signature.dtypes or [first.dtype] * len(shapes)
        outputs = tuple(TensorSpec(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
        if not op.takes_complex:
            _require_real(op, signature, inputs, outputs)
    except SpmdError as error:
        raise SpmdError(f"{describe_call(op, inputs)}: {error}") from None
    for dims, spec in zip(signature.outputs, outputs, strict=True):
        for dim, size in zip(dims, spec.shape, strict=True):
            if len(dim) == 1:
                sizes.setdefault(dim[0], size)
    return Call(op, attrs, signature, inputs, outputs, sizes)


def _require_real(op: Op, signature: Signature, inputs: Operands, outputs: Sequence[TensorSpec]) -> None:
    """A linear op treats real and imaginary parts alike, provided that its results can hold both."""
    for index, spec in enumerate(inputs):
        if spec and is_complex(spec.dtype) and index not in signature.shape_only:
            results = [out for place, out in enumerate(outputs) if place not in signature.constant]
            linear = any(index in group for group in signature.linear)
            if not linear or not all(is_complex(out.dtype) for out in results):
                raise SpmdError(
                    f"a complex {op.input_name(index)} is not supported; take np.real, np.imag or abs first"
                )


def _factor_sizes(op: Op, signature: Signature, inputs: Operands) -> dict[str, int | None]:
    sizes = dict(signature.sizes)
    for index, (dims, spec) in enumerate(zip(signature.inputs, inputs, strict=True)):
        if dims is None or spec is None:
            continue
        name = f"{op.input_name(index)} {write_shape(spec.shape)}"
        if len(dims) != spec.ndim:
            raise SpmdError(f"{name} must have {len(dims)} dims to fit {signature}")
        for position, (dim, size) in enumerate(zip(dims, spec.shape, strict=True)):
            if len(dim) != 1:
                continue
            known = sizes.get(dim[0])
            if known is None:
                sizes[dim[0]] = size
            elif size not in (None, known) and dim[0] not in signature.whole | signature.haloed:
                raise SpmdError(f"dim {position} of {name} must be {known}: it is {dim[0]} in {signature}")
    return sizes


def _size(dim: Dim, sizes: dict[str, int | None]) -> int | None:
    known = [size for factor in dim if (size := sizes[factor]) is not None]
    return prod(known) if len(known) == len(dim) else None
