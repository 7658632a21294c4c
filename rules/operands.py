"""Reads what users pass as an op's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from spmd.mesh.dtypes import Array, DType, as_array, is_float, promote, unpacked
from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec, replicated

from .declaration import Op
from .torch_arrays import host_array

if TYPE_CHECKING:
    from .protocols import Shaped

_SEQUENCES = (list, tuple)


def read_operands(op: Op, args: Sequence[object]) -> list[Any]:
    """A flat list in which all that is not a spec, a tensor or None has become an array."""
    if all(map(hasattr, args, repeat("spec"))):
        return list(args)
    flat: list[Any] = []
    for arg in args:
        if isinstance(arg, _SEQUENCES) and any(map(_is_tensor_like, arg)):
            flat += arg
        else:
            flat.append(arg)
    tensors, optional, variadic, _ = op.parameters
    if variadic in optional:
        flat[len(tensors) :] = [arg for arg in flat[len(tensors) :] if arg is not None]
    for index, arg in enumerate(flat):
        if arg is not None and not _is_described(arg) and not (op.promotes and is_number(arg)):
            try:
                flat[index] = host_array(arg)
            except SpmdError as error:
                raise SpmdError(f"{op.name}, input {index}: {error}") from None
    if op.promotes and any(map(is_number, flat)):
        dtypes = [arg.dtype for arg in flat if arg is not None and not is_number(arg)]
        flat = [adapted(arg, dtypes, op.name) if is_number(arg) else arg for arg in flat]
    return flat


def common_mesh(op: Op, operands: Sequence[Shaped | None]) -> ProcessMesh | None:
    """The mesh of those operands that have one."""
    meshes = list(dict.fromkeys(mesh for x in operands if (mesh := getattr(spec_of(x), "mesh", None))))
    if len(meshes) > 1:
        raise SpmdError(
            f"{op.name}: its inputs lie on different meshes, {meshes[0]!r} and {meshes[1]!r}; "
            "reshard them to one first"
        )
    return meshes[0] if meshes else None


def spec_of(operand: Shaped | None) -> Shaped | None:
    return getattr(operand, "spec", operand)


def placed(operand: Shaped | None, mesh: ProcessMesh) -> TensorSpec | None:
    """An operand's spec. Without a mesh of its own it counts as replicated."""
    spec = spec_of(operand)
    if spec is None or (isinstance(spec, TensorSpec) and spec.mesh):
        return spec
    return replicated(spec.shape, spec.dtype, mesh)


def _is_described(value: object) -> bool:
    return isinstance(value, TensorSpec) or hasattr(value, "spec")


def _is_tensor_like(value: object) -> bool:
    return isinstance(value, np.ndarray) or _is_described(value)


def is_number(value: object) -> bool:
    return type(value) in (bool, int, float, complex)


def adapted(number: complex, dtypes: Sequence[DType], user: str) -> Array:
    """A Python number in the dtype that numpy would compute it in beside these."""
    if not dtypes or type(number) is bool:
        return as_array(number)
    common = unpacked(promote(*dtypes))
    try:
        if isinstance(number, complex) or not is_float(common):
            return np.asarray(number, np.result_type(common, number))
        with np.errstate(over="ignore"):
            return np.asarray(float(number), common)
    except OverflowError:
        raise SpmdError(f"{user}: {number} does not fit {common}; cast the tensor to a wider dtype") from None
