"""The ops by name."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypedDict, TypeVar, Unpack

from spmd.mesh.errors import SpmdError, suggest

from .block_context import Outputs, Stages
from .declaration import Decomposition, GradRule, Op, PricedAs, Rule, Sample, Valid

Kernel = TypeVar("Kernel", bound=Callable[..., Outputs])

_OPS: dict[str, Op] = {}
_BUILT_IN: dict[str, Op] = {}
"""A user's op may hide one of these in `_OPS`."""


class OpFields(TypedDict, total=False):
    """The fields of `Op` that a declaration may leave out."""

    samples: Sequence[Sample]
    grad: GradRule | None
    distributed: Callable[..., Stages[Outputs]]
    valid: Valid
    aliases: Sequence[str]
    promotes: bool
    random: bool | Callable[..., bool]
    shaping: bool
    listed: bool
    decomposition: Decomposition
    true_grad: bool
    takes_complex: bool
    position_free: bool
    priced_as: PricedAs


def op(rule: Rule, *, name: str | None = None, **fields: Unpack[OpFields]) -> Callable[[Kernel], Kernel]:
    """Declare the decorated kernel as an op. `Op` documents the fields.

    A trailing underscore is dropped from the name, so that `sum_` need not shadow the builtin.
    """

    def declare(kernel: Kernel) -> Kernel:
        declared = Op(name or kernel.__name__.removesuffix("_"), kernel, rule, **fields)
        register(declared)
        _BUILT_IN.update(dict.fromkeys([declared.name, *declared.aliases], declared))
        return kernel

    return declare


def register(declared: Op) -> None:
    """An earlier op of this name goes, and its aliases with it."""
    if (earlier := _OPS.get(declared.name)) and earlier.name == declared.name:
        for name in earlier.aliases:
            if _OPS.get(name) is earlier:
                del _OPS[name]
    for name in (declared.name, *declared.aliases):
        _OPS[name] = declared


def lookup(name: str | Op) -> Op:
    if isinstance(name, Op):
        return name
    if not isinstance(name, str):
        if isinstance(declared := getattr(name, "op", None), Op):
            return declared
        raise SpmdError(f"expected an op's name, such as 'matmul', but got {name!r:.60}")
    _load_builtins()
    try:
        return _OPS[name]
    except KeyError:
        raise SpmdError(
            f"there is no op {name!r}. {suggest(name, sorted(_OPS))} `spmd rules` lists all"
        ) from None


def built_in(name: str) -> Op:
    """As `lookup`, but no op of a user's hides a built-in one."""
    _load_builtins()
    return _BUILT_IN.get(name) or lookup(name)


def is_built_in(name: str) -> bool:
    return lookup(name) is _BUILT_IN.get(name)


def names() -> list[str]:
    """Every op's name and every alias."""
    _load_builtins()
    return sorted(_OPS)


def all_ops() -> list[Op]:
    return [_OPS[name] for name in names() if _OPS[name].name == name]


@cache
def _load_builtins() -> None:
    import pkgutil

    package = importlib.import_module(f"{__package__}.ops")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
