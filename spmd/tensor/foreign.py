"""Refuses what cannot be followed: tensors inside objects that are no trees, and PyTorch's or JAX's code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import isroutine
from traceback import walk_tb
from types import MethodType, ModuleType

import numpy as np

from spmd.mesh.errors import SpmdError

from . import trees
from .contents import TENSORS, branches, loose_parts, reachable
from .dispatch import Operand

_FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "jaxlib": "JAX", "flax": "JAX"}
_WAY_OUT = {
    "PyTorch": "import the module with `fn, weights = spmd.from_torch(module, example_args)`, "
    "or its ONNX file with spmd.from_onnx",
    "JAX": "export the model to ONNX and read it with spmd.from_onnx, or write it with numpy and spmd.ops",
}


def require_visible(tree: object, path: str) -> None:
    """Refuse a tree with tensors that are not among its leaves, since they would silently be constants."""
    for place, branch in branches(tree, path):
        if branch is None or type(branch) in (dict, list, tuple):
            continue
        if not isinstance(branch, dict | list | tuple):
            _require_not_foreign(branch, place)
        roots = loose_parts(branch) if trees.is_container(branch) else [("", branch)]
        for inside, value in reachable(roots, through_iterators=True):
            if isinstance(value, TENSORS) or _is_foreign_tensor(value):
                advice = "hold tensors as the items of tuples, lists or dicts, or as a dataclass's fields"
                raise SpmdError(
                    f"{place} is a {type(branch).__name__} that hides a tensor at {place}{inside:.200}, "
                    f"where it would silently be a constant; {advice}"
                )


def _require_not_foreign(value: object, place: str) -> None:
    framework = _framework_of(value)
    if _is_foreign_tensor(value):
        kind = f"tensor of {framework}" if framework else f"{type(value).__name__}, not a numpy array"
        way = ".detach().numpy()" if framework == "PyTorch" else "np.asarray"
        raise SpmdError(f"{place} is a {kind}; convert it with {way}")
    if framework and callable(value):
        raise SpmdError(f"{place} is a model or a function of {framework}; {_WAY_OUT[framework]}")


def _is_foreign_tensor(value: object) -> bool:
    return hasattr(type(value), "__array__") and not isinstance(value, np.generic)


def _framework_of(value: object) -> str | None:
    if isinstance(value, ModuleType):
        return _framework_named(value.__name__)
    owners = [*type(value).__mro__, *[value] * isroutine(value)]
    return next(filter(None, (_framework_named(getattr(owner, "__module__", "")) for owner in owners)), None)


def _framework_named(module: object) -> str | None:
    return _FRAMEWORKS.get(str(module).partition(".")[0])


@contextmanager
def numpy_only(fn: Callable[..., object]) -> Iterator[None]:
    """Around a call of `fn` on our tensors: say what to do if it turns out to be a framework's code."""
    try:
        yield
    except (TypeError, AttributeError, SpmdError) as error:
        owner = fn.__self__ if isinstance(fn, MethodType) else fn
        if framework := _framework_of(owner) or _framework_behind(error):
            name = getattr(fn, "__name__", type(fn).__name__)
            raise SpmdError(
                f"{name} computes with {framework}, which cannot take spmd's tensors; {_WAY_OUT[framework]}"
            ) from error
        raise


def _framework_behind(error: Exception) -> str | None:
    """The framework in whose code the error arose. A compiled function has no frame, but its caller has."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    found = [_framework_named(frame.f_globals.get("__name__")) for frame in frames]
    if isinstance(error, TypeError) and any(kind.__name__ in str(error) for kind in _kinds(Operand)):
        caller = frames[-1]
        named = [caller.f_globals.get(name) for name in caller.f_code.co_names]
        found += map(_framework_of, [*named, *caller.f_locals.values()])
        found += [title for title in _FRAMEWORKS.values() if title in str(error)]  # JAX removes its frames
    return next(filter(None, found), None)


def _kinds(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [kind for child in children for kind in [child, *_kinds(child)]]
