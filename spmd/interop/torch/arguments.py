"""A module's arguments by name, both the examples that it is exported with and those of a later call."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map

from spmd.mesh.dtypes import as_array
from spmd.mesh.errors import SpmdError, suggest
from spmd.mesh.spec import TensorSpec, replicated
from spmd.rules.torch_arrays import host_array, to_torch
from spmd.tensor.dispatch import Operand

from .aten.table import typed
from .graph import Slot, Value


def example_tensors(examples: Any, device: torch.device) -> Any:
    """Fresh tensors for tensors, arrays and specs. Export takes one that is passed twice for one input."""

    def tensor(x: Any) -> Any:
        if isinstance(x, TensorSpec | Operand):
            spec = x if isinstance(x, TensorSpec) else x.spec
            if None in spec.shape:
                raise SpmdError(
                    f"the example {spec} has a dim of unknown size; a module is imported for fixed sizes"
                )
            return torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype.name), device=device)
        x = to_torch(as_array(x)) if isinstance(x, np.ndarray) else x
        if not isinstance(x, torch.Tensor):
            return x
        return torch.zeros_like(x, device=device) if x.is_meta else x.detach().to(device, copy=True)

    return tree_map(tensor, examples)


class Arguments:
    """Names each leaf of a call as `forward` would, so that it may be passed by position or by keyword."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._name, self._signature = type(module).__name__, inspect.signature(module.forward)
        leaves = self.leaves(args, kwargs)
        self.names = {id(x): name for name, x in leaves.items() if isinstance(x, torch.Tensor)}
        self._settings = {name: x for name, x in leaves.items() if not isinstance(x, torch.Tensor)}

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            named = self._signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            raise SpmdError(f"{self._name}.forward cannot take these arguments: {error}") from None
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named.update(named.pop(name, {}))
        return {
            name + keystr(path): leaf
            for name, arg in named.items()
            for path, leaf in tree_flatten_with_path(dict(arg) if isinstance(arg, Mapping) else arg)[0]
        }

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The leaves of a call but for its settings, which are part of the graph and may be left out."""
        leaves = self.leaves(args, kwargs)
        for name, setting in self._settings.items():
            given = leaves.pop(name, setting)
            if given is not setting and not (isinstance(given, int | float | str) and given == setting):
                raise SpmdError(
                    f"{self._name} was imported with {name}={setting!r:.60}, not {given!r:.60}; "
                    "call from_torch again with the new value"
                )
        return {name: leaf for name, leaf in leaves.items() if leaf is not None}


def read_tensors(given: Mapping[str, Any], slots: Mapping[str, Slot], role: str) -> dict[Slot, Value]:
    """The values of these slots, which must have their shapes and dtypes. Any integer will do for another."""
    for name in given:
        if name not in slots:
            raise SpmdError(f"it was imported without the {role} {name!r}. {suggest(name, slots)}")
    if missing := [name for name in slots if given.get(name) is None]:
        raise SpmdError(f"these {role}s are missing: {', '.join(missing[:8])}{', ...' * (len(missing) > 8)}")
    return {slot: _read(given[name], slot, f"the {role} {name!r}") for name, slot in slots.items()}


def _read(value: Any, slot: Slot, what: str) -> Value:
    if isinstance(value, TensorSpec) or (isinstance(value, torch.Tensor) and value.is_meta):
        raise SpmdError(f"{what} has no data; pass specs to spmd.plan or spmd.search")
    if not isinstance(value, Operand):
        value = np.array(host_array(value), order="C") if isinstance(value, torch.Tensor) else as_array(value)
    found, wanted = (replicated(x.shape, x.dtype) for x in (value, slot))
    if found.shape != wanted.shape:
        raise SpmdError(
            f"{what} is {found}, but was {wanted} when imported; call from_torch for the new sizes"
        )
    if found.dtype != wanted.dtype and not {found.dtype.kind, wanted.dtype.kind} <= set("iu"):
        raise SpmdError(f"{what} is {found}, but was {wanted} when imported; cast it, or the module")
    return typed(value, slot.dtype)
