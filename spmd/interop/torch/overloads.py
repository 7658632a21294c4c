"""What PyTorch knows of an op: its arguments, its form that writes nothing, and its decompositions."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from .tensors import shares_memory

_LAZY = ("to", "type_as", "contiguous", "flatten", "positive", "resolve_conj", "resolve_neg")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")

Overload: TypeAlias = torch._ops.OpOverload
Fx: TypeAlias = torch.fx.GraphModule


class Schema(NamedTuple):
    name: str
    """That of its converter."""
    defaults: Mapping[str, Any]
    """Every argument in order, with None if it has no default."""
    written: tuple[str, ...]
    """The arguments that it overwrites."""


def is_overload(op: object) -> bool:
    return isinstance(op, torch._ops.OpOverload)


def is_assertion(op: Any) -> bool:
    """Whether it neither returns nor writes anything."""
    return is_overload(op) and not op._schema.returns and not schema(op).written


@cache
def schema(op: Overload) -> Schema:
    arguments = op._schema.arguments
    namespace, _, name = op._schema.name.partition("::")
    written = tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    defaults = {each.name: each.default_value for each in arguments}
    return Schema(name if namespace == "aten" else f"{namespace}.{name}", defaults, written)


def bound(op: Overload, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = schema(op).defaults
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@cache
def functional(op: Overload) -> Overload | None:
    """The overload that returns what this one writes, in place or to `out`, from the same arguments."""
    namespace, _, name = op._schema.name.partition("::")
    plain = (
        f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    )
    if len(op._schema.returns) > len(schema(op).written) or not all(x.alias_info for x in op._schema.returns):
        return None
    packets = [getattr(getattr(torch.ops, namespace), each, None) for each in (plain, f"{plain}_functional")]
    overloads = [getattr(packet, own) for packet in packets if packet for own in packet.overloads()]
    return next((each for each in overloads if _types(each) == _types(op) and not schema(each).written), None)


def _types(op: Overload) -> list[str]:
    return [str(each.type) for each in op._schema.arguments if not each.is_out]


def changes_shape_only(op: Overload) -> bool:
    """Whether it is one such as `unsqueeze_`, which leaves the elements as they are."""
    return torch.Tag.inplace_view in op.tags or schema(op).name == "requires_grad_"


def returns_itself(op: Overload, examples: Mapping[str, Any], result: Any) -> bool:
    """Whether the call gave back its very argument, as a cast to a tensor's own dtype does."""
    name = schema(op).name
    if name in _DROPOUTS:  # export's stand-in for the result may be a copy
        return not (examples["train"] and examples["p"])
    first: Any = next(iter(examples.values()), None)
    return name in _LAZY and shares_memory(first, result) and bool(first.shape == result.shape)


def updated_statistics(op: Overload, examples: Mapping[str, Any]) -> list[str]:
    """The arguments that a norm overwrites without its schema saying so. Its result does not need them."""
    switch = {"batch_norm": "training", "instance_norm": "use_input_stats"}.get(schema(op).name)
    names = ["running_mean", "running_var"] if switch and examples[switch] else []
    return [name for name in names if examples[name] is not None]


def decompositions(op: Overload, examples: Mapping[str, Any]) -> Iterator[Fx]:
    """The call in simpler ops: as PyTorch runs it, and as its compiler does. The graphs take its tensors."""
    for decompose in (op.decompose, decomposition_table.get(op)):
        if decompose and (graph := _traced(op, decompose, examples)):
            yield graph


def _traced(op: Overload, decompose: Callable[..., Any], examples: Mapping[str, Any]) -> Fx | None:
    leaves, structure = tree_flatten(dict(examples))
    keywords = {each.name for each in op._schema.arguments if each.kwarg_only}

    def call(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        named = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        args = [value for name, value in named.items() if name not in keywords]
        kwargs = {name: named[name] for name in keywords if named[name] != schema(op).defaults[name]}
        result = decompose(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        return tuple(result) if isinstance(result, tuple) else result

    try:
        with torch.enable_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return make_fx(call, tracing_mode="fake")(*(x.detach() for x in leaves if torch.is_tensor(x)))
    except Exception:  # PyTorch raises many kinds, and the op is then reported as unsupported
        return None
