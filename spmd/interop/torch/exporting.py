"""Exports a module with `torch.export`, and reads the result as a graph."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from traceback import extract_tb
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves, tree_unflatten

from spmd.mesh.errors import SpmdError
from spmd.tensor import trees
from spmd.tensor.scopes import Scope

from .aliases import Variable
from .arguments import Arguments
from .autograd_functions import recording_backward
from .backward_passes import fold_backward_passes
from .graph import Graph, Node, Slot, leading_to, slots_in
from .hooks import reporting_hooks
from .huggingface import exportable, rebuilt_buffers
from .places import is_torchs
from .reading import Reader
from .tensors import shares_memory, slot_of


class Exported(NamedTuple):
    graph: Graph
    result: Any
    """Nested as the module's result, with a slot for each tensor."""


class _Stored(NamedTuple):
    """A weight or a buffer."""

    tensor: torch.Tensor
    variable: Variable
    initial: Slot


def export(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    arguments: Arguments,
    caller: Scope,
) -> Exported:
    program, reader = _exported(module, args, kwargs), Reader(caller)
    weights = {name: slot_of(x) for name, x in module.named_parameters()}
    by_id = {id(x): Variable(weights[name]) for name, x in module.named_parameters()}
    buffers = {**program.constants, **dict(module.named_buffers(remove_duplicate=False))}
    buffers |= rebuilt_buffers(module)
    examples, inputs, sources = iter(tree_leaves((tuple(args), dict(kwargs)))), dict[str, Slot](), []
    state: dict[str, _Stored] = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.PARAMETER:
            source = by_id[id(weight := program.state_dict[spec.target])]
            state[spec.target] = _Stored(weight, source, source.slot)
        elif spec.kind is InputKind.USER_INPUT:
            source = next(examples)
            if isinstance(source, torch.Tensor):
                source = Variable(inputs.setdefault(arguments.names[id(source)], slot_of(source)))
        elif isinstance(buffer := buffers.get(spec.target), torch.Tensor):
            source = by_id[id(buffer)] = by_id.get(id(buffer)) or reader.constant(spec.target, buffer)
            state[spec.target] = _Stored(buffer, source, source.slot)
        else:
            source = None
        sources.append(source)
    returned = reader.read(program.graph_module, sources, reader.top)
    leaves = [x.read(reader.nodes, reader.top) if isinstance(x, Variable) else x for x in returned]
    outputs = list(slots_in(leaves))
    _require_supported(type(module).__name__, leading_to(reader.nodes, outputs))
    nodes = leading_to(fold_backward_passes(reader.nodes), outputs)
    read = {*outputs, *(slot for node in nodes for slot in node.reads)}
    _require_unshared(state, read)
    constants = {slot: array for slot, array in reader.constants.items() if slot in read}
    graph = Graph(nodes, weights, inputs, constants, reader.absent, outputs)
    return Exported(graph, _nested(leaves, program.call_spec.out_spec))


def _exported(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        with (
            exportable(module),
            _adjusted_torch(),
            reporting_hooks(module),
            recording_backward(),
            torch.enable_grad(),
        ):
            return torch.export.export(module, tuple(args), dict(kwargs), strict=False)
    except Exception as error:  # the user's code may raise anything
        frames = [frame for frame in extract_tb(error.__traceback__)[1:] if not is_torchs(frame.filename)]
        frames = [frame for frame in frames if not frame.filename.endswith(("contextlib.py", "<string>"))]
        place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
        cause = " ".join(str(error).strip().split("\n\n")[0].split())
        if "DataDependent" in type(error).__name__:
            cause = "its code branches on the values of a tensor; choose with torch.where or torch.cond"
        elif type(error).__name__ == "DynamicOutputShapeException":
            cause = f"the size of the result of {cause} depends on the data; write it with other PyTorch ops"
        raise SpmdError(f"{place}torch.export cannot export {type(module).__name__}: {cause:.600}") from error


@contextmanager
def _adjusted_torch() -> Iterator[None]:
    """Export prints no graphs, and nn.Transformer leaves it to `masks.py` to find a mask causal."""
    with (
        patch("torch.export._trace.print", lambda *_, **__: None, create=True),
        patch(
            "torch.nn.modules.transformer._detect_is_causal_mask",
            lambda mask, is_causal=None, size=None: is_causal is True,
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*\._flat_weights")  # of torch's own RNNs
        yield


def _require_unshared(state: Mapping[str, _Stored], read: set[Slot]) -> None:
    """Weights and buffers are imported one by one, so none would see a write to another."""
    for name, written in state.items():
        if not written.variable.slot.maker:
            continue
        for other, seen in state.items():
            needed = seen.variable is not written.variable and seen.initial in read
            if needed and shares_memory(written.tensor, seen.tensor):
                raise SpmdError(
                    f"forward writes to {name}, which shares memory with {other}; "
                    "clone one of them, or take the view in forward"
                )


def _require_supported(name: str, nodes: Sequence[Node]) -> None:
    places: dict[str, dict[object, str]] = {}
    for node in nodes:
        if node.refusal:
            places.setdefault(node.refusal, {}).setdefault(node.scope[:2], str(node.scope))
    if places:
        lines = [f"  {refusal} at {', '.join(found.values())}" for refusal, found in places.items()]
        advice = "Write these with other PyTorch ops."
        raise SpmdError("\n".join([f"{name} uses ops that are not supported:", *lines, advice]))


def _nested(leaves: Sequence[Any], structure: Any) -> Any:
    """The result's class may look at its fields, so it is built around tensors, which are then replaced."""
    stand_ins = [torch.empty(0) if isinstance(leaf, Slot) else leaf for leaf in leaves]
    slots = {id(x): leaf for x, leaf in zip(stand_ins, leaves, strict=True)}
    result = trees.map_leaves(lambda x: slots.get(id(x), x), tree_unflatten(stand_ins, structure))
    if set(slots_in(trees.leaves(result))) != set(slots_in(leaves)):
        raise SpmdError("the module must return its tensors in tuples, lists, dicts or dataclasses")
    return result
