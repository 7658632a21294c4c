"""Lets a kernel written with torch run on numpy's blocks. torch is imported when such a kernel first runs."""

import importlib
import sys
from collections.abc import Generator
from types import ModuleType
from typing import Any

import numpy as np

from spmd.mesh.dtypes import NARROW_NAMES, Array, as_array, as_dtype, is_narrow
from spmd.mesh.errors import SpmdError

from .block_context import Request
from .declaration import Function
from .stages import relayed


def is_from_torch(thing: object) -> bool:
    """Whether it is one of torch's own functions or classes, or an instance of one, such as a layer."""
    owners = [thing, getattr(thing, "__objclass__", None), *type(thing).__mro__]
    return any(str(getattr(owner, "__module__", "")).partition(".")[0] == "torch" for owner in owners)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def host_array(value: object) -> Array:
    """`as_array`, which also reads a torch tensor of any dtype from any device."""
    if not is_tensor(value):
        return as_array(value)
    if type(value).__name__ == "DTensor":
        raise SpmdError("a DTensor cannot be read as an array; convert it with spmd.from_dtensor")
    try:
        return as_array(to_numpy(value))
    except (TypeError, RuntimeError) as error:
        raise SpmdError(f"a {type(value).__name__} cannot be read as an array: {error}") from None


def load_torch() -> ModuleType:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise SpmdError(
            "its kernel is written with torch, which is not installed; pip install torch"
        ) from None


def call_with_arrays(function: Function, /, *arrays: object, **keywords: object) -> Any:
    """Call a kernel that is taken to be numpy's. If it seems to want tensors, its error says how to ask."""
    try:
        return function(*arrays, **keywords)
    except (TypeError, AttributeError) as error:
        torch = sys.modules.get("torch")
        lacking = error.name if isinstance(error, AttributeError) and type(error.obj) is np.ndarray else None
        if torch and (hasattr(torch.Tensor, lacking) if lacking else "Tensor" in str(error)):
            raise SpmdError(
                f"{error}; a kernel that takes torch's tensors needs framework='torch'"
            ) from error
        raise


def call_with_tensors(function: Function, /, *arrays: object, **keywords: object) -> Any:
    """Call a kernel with tensors for arrays. If there were any, it returns or yields arrays again."""
    if any(map(is_tensor, arrays)):
        return function(*arrays, **keywords)
    result = function(*map(to_torch, arrays), **keywords)
    return _stages(result) if isinstance(result, Generator) else to_numpy(result)


def _stages(stages: Generator[Request, Any, object]) -> Generator[Request, Any, object]:
    def outward(request: Request) -> Request:
        return type(request)(*map(to_numpy, request)) if isinstance(request, Request) else request

    return to_numpy((yield from relayed(stages, outward, to_torch)))


def to_torch(value: object) -> Any:
    """A tensor shares the array's memory if torch can."""
    if isinstance(value, list):
        return list(map(to_torch, value))
    if not isinstance(value, np.ndarray):
        return value
    torch = load_torch()
    array = value if value.flags.writeable and value.flags.c_contiguous else value.copy()
    if min(array.strides, default=0) < 0:  # numpy calls it contiguous if that dim has size 1
        array = array.copy()
    if is_narrow(array.dtype):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def to_numpy(value: Any) -> Any:
    torch = load_torch()
    if isinstance(value, list | tuple):
        return list(map(to_numpy, value))
    if not isinstance(value, torch.Tensor):
        return value
    if (name := str(value.dtype).removeprefix("torch.")) in NARROW_NAMES:
        bits = torch.int16 if value.element_size() == 2 else torch.int8
        return value.detach().view(bits).numpy(force=True).view(as_dtype(name))
    return value.numpy(force=True)
