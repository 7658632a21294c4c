"""Warns of backward hooks, of which export leaves no trace."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules import module as modules


@contextmanager
def reporting_hooks(module: torch.nn.Module) -> Iterator[None]:
    """Finds those that the module has, and those that its forward registers meanwhile."""
    owners, register = list(_hooked(module)), torch.Tensor.register_hook

    def noted(tensor: torch.Tensor, hook: Any) -> Any:
        owners.append("a tensor in forward")
        return register(tensor, hook)

    with patch.object(torch.Tensor, "register_hook", noted):
        yield
    if names := list(dict.fromkeys(owners)):
        warnings.warn(
            f"backward hooks are not imported, so gradients are as without those on {', '.join(names[:8])}"
            f"{', ...' * (len(names) > 8)}; to change a gradient, use a torch.autograd.Function",
            stacklevel=2,
        )


def _hooked(module: torch.nn.Module) -> Iterator[str]:
    if modules._global_backward_hooks or modules._global_backward_pre_hooks:
        yield "all modules"
    for name, part in module.named_modules():
        if part._backward_hooks or part._backward_pre_hooks:
            yield name or type(part).__name__
    for name, weight in module.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            yield name
