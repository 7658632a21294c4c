"""Between PyTorch's tensors and our arrays, specs and slots."""

from typing import Any

import numpy as np
import torch

from spmd.mesh.dtypes import Array, DType, as_dtype
from spmd.mesh.spec import TensorSpec
from spmd.rules.torch_arrays import to_numpy

from .graph import Slot

_NUMBERS = {"bool": (bool, torch.SymBool), "int64": (int, torch.SymInt), "float64": (float, torch.SymFloat)}


def dtype_of(tensor: torch.Tensor) -> DType:
    return as_dtype(str(tensor.dtype).removeprefix("torch."))


def slot_of(value: Any) -> Slot:
    """A number that depends on the data is a tensor without dims. What an op leaves out is an empty one."""
    if isinstance(value, torch.Tensor):
        return Slot(tuple(size if type(size) is int else None for size in value.shape), dtype_of(value))
    name = next((name for name, kinds in _NUMBERS.items() if isinstance(value, kinds)), None)
    return Slot(() if name else (0,), np.dtype(name))


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), dtype=dtype_of(tensor))


def array_of(tensor: torch.Tensor) -> Array:
    """A copy, so that training on either side leaves the other alone."""
    return np.array(to_numpy(tensor), order="C")


def shares_memory(x: Any, y: Any) -> bool:
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return False
    if not (torch._C._has_storage(x) and torch._C._has_storage(y)):  # as under vmap
        return False
    return bool(x.untyped_storage()._cdata == y.untyped_storage()._cdata)
