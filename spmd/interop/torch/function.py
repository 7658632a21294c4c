"""An imported module as an ordinary function of its weights and its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from spmd.ir.annotations import checkpoint, next_stage
from spmd.ir.tracing import traced_constant
from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError
from spmd.mesh.spec import TensorSpec
from spmd.rules.declaration import Op
from spmd.rules.ops.elementwise import broadcasting
from spmd.tensor import trees
from spmd.tensor.dispatch import apply

from .arguments import Arguments, read_tensors
from .aten.table import sizes
from .evaluation import evaluate, spent_after
from .graph import Graph, Slot, Value
from .sections import Section


class TorchFunction:
    """`fn(weights, *args, **kwargs)`. It runs on arrays and DistTensors, under grad, and in a plan."""

    def __init__(
        self, name: str, graph: Graph, result: Any, arguments: Arguments, sections: Sequence[Section]
    ) -> None:
        self.__name__, self._graph, self._result = name, graph, result
        self._arguments, self._sections, self._spent = arguments, sections, spent_after(graph)
        read = {*graph.outputs, *(slot for node in graph.nodes for slot in node.reads)}
        self._needed = {name: slot for name, slot in graph.absent.items() if slot in read}

    def __call__(self, weights: Mapping[str, Value], /, *args: Any, **kwargs: Any) -> Any:
        values = self._sources(weights, self._arguments.tensors(args, kwargs))
        for nodes, recomputed, crossing in self._sections:
            next_stage([values[slot] for slot in crossing])
            (checkpoint(evaluate) if recomputed else evaluate)(nodes, values, self._spent)
        return trees.map_leaves(lambda x: _own(values[x]) if isinstance(x, Slot) else x, self._result)

    def absent_buffers(self) -> dict[str, TensorSpec]:
        """Open specs of the buffers that have no values. To run, add values for them to the weights."""
        return {name: TensorSpec(slot.shape, dtype=slot.dtype) for name, slot in self._needed.items()}

    def _sources(self, weights: Mapping[str, Value], inputs: Mapping[str, Value]) -> dict[Slot, Value]:
        graph = self._graph
        try:
            if not isinstance(weights, Mapping):
                raise SpmdError(f"its first argument is the dict of weights, not a {type(weights).__name__}")
            supplied = {name: slot for name, slot in graph.absent.items() if name in weights}
            values = read_tensors(weights, {**graph.weights, **supplied}, "weight")
            values |= read_tensors(inputs, graph.inputs, "input")
        except SpmdError as error:
            raise SpmdError(f"{self.__name__}: {error}") from None
        for name, slot in self._needed.items():
            if name not in supplied:
                zeros = np.broadcast_to(np.zeros((), slot.dtype), sizes(slot))
                values[slot] = apply(_ABSENT, [traced_constant(zeros)], {"name": name})
        return {**graph.constants, **values}

    def __repr__(self) -> str:
        return f"<{self.__name__}(weights, {', '.join(self._graph.inputs)})>"


def _own(value: Value) -> Value:
    """A result may be one of the graph's constants, or a read-only view."""
    return np.array(value) if isinstance(value, np.ndarray) else value


def _absent(x: Array, /, *, name: str) -> NoReturn:
    """Stands for a tensor without values, with which a plan can be priced but not run."""
    raise SpmdError(f"{name} was on the meta device, and has no values; add it to the weights by that name")


_ABSENT = Op("absent", _absent, lambda x: broadcasting([x], x.dtype))
