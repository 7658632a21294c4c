"""Reads what `spmd plan` and `spmd search` are given: a function, a PyTorch module or an ONNX model."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any, NamedTuple

from spmd.ir.tracing import argument_names, describe
from spmd.mesh.errors import SpmdError, suggest
from spmd.mesh.notation import read_spec
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec

from .arguments import read_operand, split_attributes
from .output import on_first
from .user_code import load_file


class Program(NamedTuple):
    """`tensors` has each input by name: data, an open spec, or text. `pack` makes arguments of them."""

    fn: Callable[..., Any]
    tensors: dict[str, Any]
    pack: Callable[[dict[str, Any]], tuple[Any, ...]]

    def arguments(self, mesh: ProcessMesh, shards: Sequence[str]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """What to plan on, and what to run on: the same, but with real data where there is some."""
        specs = {
            name: _read(x, mesh) if isinstance(x, str) else describe(x) for name, x in self.tensors.items()
        }
        for shard in shards:
            specs |= _pinned(shard, {name: x for name, x in specs.items() if isinstance(x, TensorSpec)}, mesh)
        data = {
            name: specs[name] if isinstance(x, str | TensorSpec) else x for name, x in self.tensors.items()
        }
        return self.pack(specs), self.pack(data)


def read_program(target: str, words: Sequence[str], dims: Sequence[str]) -> Program:
    if target.lower().endswith(".onnx"):
        if words:
            raise SpmdError(f"an ONNX model takes no specs, but got {words[0]!r}; use --dim and --shard")
        return _from_onnx(target, dims)
    path, _, name = target.rpartition(":")
    if not path or not name.isidentifier():
        raise SpmdError(f"expected FILE.py:FUNCTION, FILE.py:MODULE or MODEL.onnx, but got {target!r}")
    if dims:
        raise SpmdError("--dim sizes an ONNX model's named dims; a function's specs give their own sizes")
    names = vars(load_file(path))
    if not callable(fn := names.get(name)):
        functions = [key for key, value in names.items() if inspect.isfunction(value)]
        raise SpmdError(f"{path} has no function {name!r}. {suggest(name, functions)}")
    specs, keywords = split_attributes(words)
    if hasattr(fn, "named_parameters") and hasattr(fn, "forward"):
        return _from_torch(fn, specs, keywords)
    fn = update_wrapper(partial(fn, **keywords), fn) if keywords else fn
    tensors = dict(zip(argument_names(fn, len(specs)), specs, strict=True))
    return Program(fn, tensors, lambda values: tuple(values.values()))


def _from_torch(module: Any, specs: Sequence[str], keywords: Mapping[str, Any]) -> Program:
    """A keyword's value may be a spec too. The buffers that have no values count among the weights."""
    from spmd.interop.torch.importing import from_torch

    if isinstance(module, type):
        raise SpmdError(
            f"{module.__name__} is a class; name an instance of it: model = {module.__name__}(...)"
        )
    positional = argument_names(module.forward, len(specs))
    tensors = {name: text for name, text in keywords.items() if isinstance(text, str) and "[" in text}
    given = dict(zip(positional, specs, strict=True)) | tensors

    def arguments(inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [inputs[name] for name in positional], {**keywords, **{name: inputs[name] for name in tensors}}

    forward, weights = from_torch(module, *arguments({name: _example(text) for name, text in given.items()}))

    def fn(weights: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        args, kwargs = arguments(inputs)
        return forward(weights, *args, **kwargs)

    fn.__name__ = forward.__name__
    agreed = on_first(lambda: weights)  # each process has drawn its own
    return _of_weights_and_inputs(fn, agreed | forward.absent_buffers(), given)


def _example(word: str) -> Any:
    """The shape and the dtype of a spec, whichever mesh it is for; or a number."""
    if "[" not in word:
        return read_operand(word, None)
    written = read_spec(word)
    return TensorSpec(written.shape, dtype=written.dtype)


def _from_onnx(path: str, dims: Sequence[str]) -> Program:
    from spmd.interop.onnx.importing import from_onnx

    rest, sizes = split_attributes([part for dim in dims for part in dim.split(",")])
    if rest:
        raise SpmdError(f"cannot read --dim {rest[0]!r}; write it like --dim batch_size=8")
    fn, weights = from_onnx(path)
    return _of_weights_and_inputs(fn, weights, fn.input_specs(sizes))


def _of_weights_and_inputs(
    fn: Callable[..., Any], weights: dict[str, Any], inputs: dict[str, Any]
) -> Program:
    def pack(values: dict[str, Any]) -> tuple[Any, ...]:
        return {name: values[name] for name in weights}, {name: values[name] for name in inputs}

    return Program(fn, {**weights, **inputs}, pack)


def _read(word: str, mesh: ProcessMesh) -> Any:
    """A spec that names no mesh dim is open."""
    operand = read_operand(word, mesh)
    if (
        isinstance(operand, TensorSpec)
        and not any((written := read_spec(word)).dims_mapping)
        and not written.partial
    ):
        return TensorSpec(operand.shape, dtype=operand.dtype)
    return operand


def _pinned(shard: str, specs: dict[str, TensorSpec], mesh: ProcessMesh) -> dict[str, TensorSpec]:
    """The specs that `NAME=dp,_` pins. A glob passes over tensors with another number of dims."""
    pattern, equals, layout = (part.strip() for part in shard.rpartition("="))
    if not equals or not pattern:
        raise SpmdError(f"cannot read --shard {shard!r}; write it like --shard 'input_ids=dp,_'")
    try:
        dims = re.findall(r"\([^)]*\)|[^,\s]+", layout)
        mapping = [None if dim in ("_", "-1") else re.findall(r"[^(),+\s]+", dim) for dim in dims]
        named = [pattern] if pattern in specs else [name for name in specs if fnmatchcase(name, pattern)]
        if not named:
            raise SpmdError(f"no input or weight is called {pattern!r}. {suggest(pattern, specs)}")
        fitting = [name for name in named if specs[name].ndim == len(mapping)]
        if not fitting:
            raise SpmdError(f"{named[0]} is {specs[named[0]]}; give a mesh dim or _ for each of its dims")
        return {
            name: TensorSpec(specs[name].shape, mesh, dims_mapping=mapping, dtype=specs[name].dtype)
            for name in fitting
        }
    except SpmdError as error:
        raise SpmdError(f"--shard {shard}: {error}") from None
