"""Declares a user's op: a plain function, a signature in text, and whatever else a built-in can declare."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any, get_args

import numpy as np

from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError
from spmd.mesh.spec import TensorSpec

from . import registry
from .block_context import BlockContext
from .calls import as_outputs
from .declaration import RESERVED, Attrs, Function, Op, PricedAs, invoke, parameters_of
from .options import read_options, read_signature, require_known
from .parsing import Template, parse
from .probing import probed
from .protocols import Ops
from .reserved import RESERVED_NAMES
from .sampling import GuessedSamples, read_samples
from .signature import Signature
from .torch_arrays import load_torch
from .user_kernels import as_distributed, as_kernel, require_callable_like, uses_torch


@dataclass(frozen=True)
class Traits:
    """What holds for all calls of an op, as the user gave it. `Op` documents all but `framework`."""

    grad: Function | None
    valid: Function | None
    samples: object
    distributed: Function | None
    decomposition: Function | None
    framework: str | None
    aliases: str | Sequence[str]
    promotes: bool
    random: bool | Function
    shaping: bool
    listed: bool
    true_grad: bool
    takes_complex: bool
    position_free: bool
    priced_as: PricedAs


def declare(
    name: str,
    written: str | Function,
    function: Function,
    traits: Traits,
    options: Mapping[str, object],
    ops: Ops,
) -> Op:
    """Register the op, whose rules get `ops`. All that can be checked without shapes is checked now."""
    aliases = _aliases(name, traits.aliases)
    _require_types(written, function, traits)
    require_known(options, [field.name for field in fields(Traits)])
    template = parse(written) if isinstance(written, str) else None
    function = getattr(getattr(function, "op", None), "kernel", function)
    torch = uses_torch(function, traits.framework)
    stages = traits.distributed or (function if inspect.isgeneratorfunction(function) else None)
    samples = None if traits.samples is None else read_samples(traits.samples)
    sampled = max((len(sample.operands) for sample in samples or ()), default=0)
    calls = GuessedSamples(lambda: declared, template) if samples is None else samples

    def rule(*specs: TensorSpec | None, **attrs: object) -> Signature:
        answer = written if isinstance(written, str) else invoke(written, specs, attrs)
        signature = read_signature(declared, answer, options, specs, attrs)
        if torch and (signature.shapes is None or signature.dtypes is None):
            load_torch()
        return _probed(declared, signature, specs, attrs, traits.valid)

    declared = Op(
        name,
        as_kernel(function, template, sampled, bool(traits.random), torch),
        rule,
        calls,
        grad=traits.grad and _listing(traits.grad, ops),
        distributed=stages and as_distributed(stages, torch),
        valid=traits.valid or getattr(calls, "valid", None),
        aliases=aliases,
        promotes=traits.promotes,
        random=traits.random,
        shaping=traits.shaping,
        listed=traits.listed,
        decomposition=traits.decomposition and _listing(traits.decomposition, ops),
        true_grad=traits.true_grad,
        takes_complex=traits.takes_complex,
        position_free=traits.position_free,
        priced_as=traits.priced_as,
        takes_tensors=torch and not inspect.isgeneratorfunction(function),
    )
    _require_consistent(declared, template, options)
    companions = {"the signature": written, "distributed": traits.distributed, "flops": options.get("flops")}
    for role, companion in companions.items():
        if callable(companion):
            require_callable_like(declared, role, companion)
    registry.register(declared)
    return declared


def is_op_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not name.startswith("_")


def _aliases(name: str, given: object) -> tuple[str, ...]:
    aliases: Any = given.replace(",", " ").split() if isinstance(given, str) else given
    if not isinstance(aliases, list | tuple) or not all(map(is_op_name, aliases)):
        raise SpmdError(f"aliases is a list of words such as ['running_max'], not {given!r:.60}")
    taken = [each for each in registry.names() if each in RESERVED_NAMES or not registry.is_built_in(each)]
    if name in RESERVED_NAMES:
        raise SpmdError("a built-in op has this name; choose another")
    for alias in aliases:
        if alias in taken and registry.lookup(alias).name != name:
            raise SpmdError(f"the alias {alias!r} names another op; choose another")
    return tuple(aliases)


def _require_types(written: object, function: object, traits: Traits) -> None:
    if traits.priced_as not in (kinds := get_args(PricedAs)):
        raise SpmdError(f"priced_as is one of {', '.join(kinds)}, not {traits.priced_as!r:.60}")
    functions = {role: getattr(traits, role) for role in ("grad", "valid", "distributed", "decomposition")}
    for role, given in {"the kernel": function, **{k: v or len for k, v in functions.items()}}.items():
        if not callable(given):
            raise SpmdError(f"{role} must be a function, not {given!r:.60}")
    if not isinstance(written, str) and not callable(written):
        raise SpmdError(f"the signature must be text such as 'a n -> a n' or a function, not {written!r:.60}")
    if not isinstance(traits.random, bool) and not callable(traits.random):
        raise SpmdError(f"random must be True or False, or a function, not {traits.random!r:.60}")
    for field in fields(Traits):
        if field.type is bool and not isinstance(flag := getattr(traits, field.name), bool):
            raise SpmdError(f"{field.name} must be True or False, not {flag!r:.60}")


def _require_consistent(op: Op, template: Template | None, options: Mapping[str, object]) -> None:
    for attr in op.parameters.attrs:
        if attr in RESERVED:
            raise SpmdError(f"the attribute name {attr!r} is reserved; rename that parameter")
    if callable(op.random) and not parameters_of(op.random).keys() <= op.parameters.attrs.keys():
        raise SpmdError(f"random may take only the attributes {', '.join(op.parameters.attrs)}")
    if template:
        read = read_options(op, template, options, list(map(op.input_name, range(len(template.inputs)))))
        if (op.distributed or read["collectives"]) and not read["spread"]:
            raise SpmdError("a distributed kernel needs spread=, the factors that it can take sharded")


def _probed(
    op: Op, signature: Signature, specs: Sequence[TensorSpec | None], attrs: Attrs, valid: Function | None
) -> Signature:
    attrs = {**attrs, "seed": 0} if op.random else attrs

    def run(arrays: list[Array | None], context: BlockContext) -> list[Array]:
        mended = invoke(valid, [np.random.default_rng(0), *arrays], attrs, context) if valid else arrays
        typed = [x and np.asarray(array, x.dtype) for x, array in zip(specs, mended, strict=True)]
        return as_outputs(invoke(op.kernel, typed, attrs, context))

    return probed(signature, specs, run)


def _listing(rule: Function, ops: Ops) -> Function:
    """A gradient rule or a decomposition that may return its only tensor on its own."""

    @wraps(rule)
    def listed(_: Ops, *args: object, **attrs: object) -> Sequence[object]:
        found = rule(ops, *args, **attrs)
        return found if isinstance(found, list | tuple) else [found]

    return listed
