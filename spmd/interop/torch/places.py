"""Where an exported call comes from: the user's line, and the modules around it."""

import re
from functools import lru_cache
from pathlib import Path

import torch

from spmd.tensor.scopes import Scope

from .graph import Node

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_TORCH = Path(torch.__file__).parent


def place_of(fx: torch.fx.Node, outer: Node) -> Node:
    """A site like `outer`, with the call's own line and modules where it has any."""
    modules = [path.partition("@")[0] for path, _ in fx.meta.get("nn_module_stack", {}).values() if path]
    modules = modules or list(outer.modules)
    file, line = _users_line(fx.meta.get("stack_trace") or "") or outer.scope[:2]
    return Node(
        "", {}, (), Scope(file, line, module=modules[-1] if modules else ""), modules, outer.differentiable
    )


@lru_cache(maxsize=1024)
def _users_line(stack: str) -> tuple[str, int] | None:
    """The innermost one that is not torch's own."""
    for file, line in reversed(_FRAME.findall(stack)):
        if not is_torchs(file):
            return file, int(line)
    return None


def is_torchs(file: str) -> bool:
    return Path(file).is_relative_to(_TORCH)
