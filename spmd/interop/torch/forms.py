"""Whether a call converts. That is found out once for each form: an op with its shapes and its settings."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch.utils._pytree import tree_leaves

from spmd.ir.tracing import Tracer, active_tracer
from spmd.mesh.errors import SpmdError
from spmd.mesh.spec import TensorSpec

from .aten.table import converters
from .evaluation import convert
from .graph import Node, Slot
from .overloads import Overload, schema
from .tensors import shares_memory


def form_of(op: Overload, node: Node, first: Any) -> Hashable:
    """`first` is PyTorch's stand-in for the first argument."""
    strides = first.stride() if node.op.startswith("as_strided") else None
    return op, _described([*node.args.values(), *node.results]), strides


def _described(arg: Any) -> Hashable:
    if isinstance(arg, list):
        return tuple(map(_described, arg))
    return (arg.shape, arg.dtype) if isinstance(arg, Slot) else repr(arg)


def ignored_argument(op: Overload, node: Node) -> str | None:
    """A refusal, if the call sets an argument that its converter does not take."""
    names = converters()[node.op].ignored(list(node.args)) if node.op in converters() else []
    return next((f"{op} with {name}" for name in names if node.args[name] != schema(op).defaults[name]), None)


def untracked_view(op: Overload, examples: Mapping[str, Any], result: Any) -> str | None:
    """Writes are followed only through views of a first argument, so any other view needs a decomposition."""
    first = next(iter(examples.values()), None)
    bases = [x for x in tree_leaves(examples) if any(shares_memory(x, y) for y in tree_leaves(result))]
    return f"{op} as a view" if bases and not any(x is first for x in bases) else None


def failure(op: Overload, node: Node, first: Any) -> str | None:
    """Why the node does not convert, if it does not. It is tried on stand-ins."""
    if not node.results:
        return None
    if node.op not in converters():
        return str(op)
    if node.op.startswith("as_strided") and not first.is_contiguous():
        return f"{op} of a tensor that is not contiguous"
    tracer = Tracer()
    token = active_tracer.set(tracer)
    try:
        convert(
            node,
            {x: tracer.add_input(TensorSpec(x.shape, dtype=x.dtype), "", node.scope) for x in node.reads},
        )
    except (SpmdError, TypeError, ValueError, IndexError) as error:
        return f"{op} ({str(error).removeprefix(f'{node.scope}: ')})"
    finally:
        active_tracer.reset(token)
    return None
