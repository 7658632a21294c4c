"""`from_torch`: a PyTorch module as an ordinary function of its weights and inputs."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError
from spmd.mesh.spec import TensorSpec
from spmd.planning.planners import without_collections
from spmd.tensor.scopes import current_scope

from .attention import cancel_transposes, recognize_attention
from .experts import recognize_experts
from .sections import Names, sections

if TYPE_CHECKING:
    from .function import TorchFunction


def from_torch(
    module: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    recompute: Names = (),
    stages: Names = (),
) -> tuple["TorchFunction", dict[str, Array | TensorSpec]]:
    """Import a `torch.nn.Module` as `fn, weights`, where `fn(weights, *args, **kwargs)` is its forward.

    `args` and `kwargs` are examples, which fix the sizes. `weights` has the names of `named_parameters()`:
    arrays, or open specs for a module on the meta device.
    recompute: the modules to treat as `spmd.checkpoint` does, by name or glob.
    stages: the modules at which a new pipeline stage starts, by name or glob.
    """
    if not find_spec("torch"):
        raise SpmdError("from_torch needs PyTorch; run `pip install torch`")
    import torch

    from .arguments import Arguments, example_tensors
    from .exporting import export
    from .function import TorchFunction
    from .tensors import array_of, spec_of

    if not isinstance(module, torch.nn.Module):
        raise SpmdError(f"from_torch takes a torch.nn.Module, not {module!r:.60}; wrap a function in one")
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise SpmdError(
            "from_torch takes the example inputs as a tuple and a dict, such as (x,) and {'mask': m}"
        )
    device = next((x.device for x in (*module.parameters(), *module.buffers())), torch.device("cpu"))
    examples, keywords = example_tensors((tuple(args), dict(kwargs or {})), device)
    arguments = Arguments(module, examples, keywords)
    with without_collections():
        graph, result = export(module, examples, keywords, arguments, current_scope())
    graph = cancel_transposes(recognize_experts(recognize_attention(graph)))
    fn = TorchFunction(type(module).__name__, graph, result, arguments, sections(graph, recompute, stages))
    return fn, {name: spec_of(x) if x.is_meta else array_of(x) for name, x in module.named_parameters()}
