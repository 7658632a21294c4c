"""Where in the user's program an op comes from."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Literal, NamedTuple, TypeAlias, TypeVar

Phase: TypeAlias = Literal["forward", "backward", "recompute"]
Result = TypeVar("Result")


class Scope(NamedTuple):
    """A line of a source file, or with line 0 a node of a model file."""

    file: str
    line: int
    path: str = ""
    """The model's name for the node, or the calls that lead to the line, such as `block/rms_norm`."""
    phase: Phase = "forward"
    module: str = ""
    """In an imported PyTorch model, the name of the innermost module, such as `layers.0.mlp`."""

    @property
    def source(self) -> str:
        """The file, and of a model file the node too."""
        return f"{self.file}:{self.path}" if self.path and not self.line else self.file

    def backward(self) -> "Scope":
        return Scope(self.file, self.line, self.path, "backward", self.module)

    def recomputed(self) -> "Scope":
        return Scope(self.file, self.line, self.path, "recompute", self.module)

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.source
        place += f" ({self.module})" if self.module else ""
        return {"backward": "gradient of ", "recompute": "recomputation of "}.get(self.phase, "") + place


_imposed: ContextVar[Scope | None] = ContextVar("scope", default=None)
_paths: ContextVar[dict[FrameType | None, str] | None] = ContextVar("paths", default=None)
"""Of the frames that have been seen since the root's call."""


class scoped:
    """Inside this context, ops have the given scope, whichever line makes them."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __enter__(self) -> None:
        self._token = _imposed.set(self.scope)

    def __exit__(self, *_: object) -> None:
        _imposed.reset(self._token)


def call_as_root(fn: Callable[..., Result], args: Sequence[object]) -> Result:
    """`fn(*args)`, in which the paths of scopes start at `fn`. Outside such a call they are empty."""
    paths: dict[FrameType | None, str] = {sys._getframe(): ""}
    token = _paths.set(paths)
    try:
        return fn(*args)
    finally:
        _paths.reset(token)
        paths.clear()


def current_scope() -> Scope:
    """That of the innermost line on the stack which is neither ours nor numpy's."""
    if imposed := _imposed.get():
        return imposed
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_library(frame.f_globals.get("__package__")):
        frame = frame.f_back
    return Scope(frame.f_code.co_filename, frame.f_lineno, _path(frame)) if frame else Scope("<unknown>", 0)


def is_users(frame: FrameType) -> bool:
    return not _is_library(frame.f_globals.get("__package__"))


def _path(frame: FrameType | None) -> str:
    """The user's named functions on the stack, from the root down to `frame`."""
    paths, unseen = _paths.get(), []
    while paths and frame and frame not in paths:
        unseen.append(frame)
        frame = frame.f_back
    if not (paths and frame):
        return ""
    path = paths[frame]
    for frame in reversed(unseen):
        if (name := frame.f_code.co_name)[0] != "<" and is_users(frame):
            path = f"{path}/{name}" if path else name
        paths[frame] = path
    return path


@cache
def _is_library(package: str | None) -> bool:
    """The models of jobs are programs like a user's."""
    return package != "spmd.jobs" and str(package).partition(".")[0] in ("spmd", "numpy")
