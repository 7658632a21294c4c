"""DistTensors as PyTorch's DTensors and back, as torch.distributed.checkpoint needs them."""

import os
from functools import cache
from importlib.util import find_spec
from math import prod
from typing import Any

from spmd.mesh.errors import SpmdError
from spmd.mesh.layout import Partial, Placement, Replicate, Shard
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.runtime.backends import active
from spmd.runtime.dist_tensor import DistTensor, laid_out
from spmd.tensor import trees
from spmd.transport.transport import current

from ..layout_targets import TARGETS

_KINDS = {"sum": "sum", "avg": "avg", "max": "max", "min": "min", "prod": "product"}
"""Our names for partial values, and DTensor's."""


def to_dtensor(tensors: Any) -> Any:
    """A DistTensor, or a tree that holds some, with a DTensor in place of each. The blocks are copied.

    Each mesh rank must be a process of its own. The DTensors lie on the device of the torch backend, or
    outside it on the CPU. A layout that DTensor cannot express, or would cut differently, is refused.
    """
    _require_torch("to_dtensor")
    found = [(path, leaf) for path, leaf in trees.paths(tensors, "tensors") if isinstance(leaf, DistTensor)]
    for path, tensor in found:
        if obstacle := _obstacle(tensor.spec):
            raise SpmdError(f"DTensor cannot express {path}, {tensor.spec}: {obstacle}")
        current().note("make a DTensor of", tensor.spec, tensor.process_mesh)
    current().gather(None)  # processes that disagree are told so here, and not left to wait for each other
    return trees.map_leaves(lambda leaf: _exported(leaf) if isinstance(leaf, DistTensor) else leaf, tensors)


def from_dtensor(tensors: Any) -> Any:
    """A DTensor, or a tree that holds some, with a DistTensor in place of each. The blocks are copied.

    The mesh ranks are the processes' ranks. To go on with a plan on other ranks, just pass these to it.
    """
    _require_torch("from_dtensor")
    from torch.distributed.tensor import DTensor

    leaves = (
        _imported(x, path) if isinstance(x, DTensor) else x for path, x in trees.paths(tensors, "tensors")
    )
    return trees.rebuild(tensors, leaves)


def _require_torch(name: str) -> None:
    if not find_spec("torch"):
        raise SpmdError(f"{name} needs PyTorch; run `pip install 'spmd-sim[torch]'`")


def _processes(mesh: ProcessMesh) -> ProcessMesh:
    return ProcessMesh(mesh.mesh % current().size, mesh.dim_names)


def _obstacle(spec: TensorSpec) -> str | None:
    import torch

    mesh, transport = spec.process_mesh, current()
    if len(set(map(transport.process_of, mesh.process_ids))) < mesh.size:
        return (
            f"it needs a process for each rank of {mesh}, but this job has {transport.size}; "
            "start it with torchrun on that many, or reshard to a mesh with a rank for each process"
        )
    alone_under_torchrun = os.environ.get("WORLD_SIZE") == "1" and "MASTER_PORT" in os.environ
    if not (torch.distributed.is_initialized() or alone_under_torchrun):
        return "it needs torch.distributed; start the job with torchrun, or call init_process_group"
    return TARGETS["dtensor"].obstacle(spec.with_layout(spec.layout, _processes(mesh)))


@cache
def _device_mesh(mesh: ProcessMesh, device_type: str, world: object) -> Any:
    """Making one makes process groups, which last as long as the default group `world`."""
    from torch.distributed.tensor import DeviceMesh

    return DeviceMesh(device_type, mesh.mesh.tolist(), mesh_dim_names=tuple(mesh.dim_names))


def _exported(tensor: DistTensor) -> Any:
    import torch
    from torch.distributed import tensor as theirs

    from spmd.runtime.torch.blocks import TorchBackend

    spec, backend = tensor.spec, active()
    own = backend if isinstance(backend, TorchBackend) else TorchBackend(torch.device("cpu"))
    placements = [theirs.Replicate()] * spec.process_mesh.ndim
    for dim, axes in enumerate(spec.layout.axes):
        for axis in axes:
            placements[axis] = theirs.Shard(dim)
    for axis, kind in spec.partial.items():
        placements[axis] = theirs.Partial(_KINDS[kind])
    local = next(map(own.copy, laid_out(tensor, spec).blocks.values()), own.empty((0,), spec.dtype))
    mesh = _device_mesh(_processes(spec.process_mesh), own.device.type, torch.distributed.group.WORLD)
    strides = tuple(prod(max(size, 1) for size in spec.sizes[dim + 1 :]) for dim in range(spec.ndim))
    return theirs.DTensor.from_local(local, mesh, placements, shape=torch.Size(spec.sizes), stride=strides)


def _imported(tensor: Any, path: str) -> DistTensor:
    import torch

    from spmd.runtime.torch.tensors import numpy_dtype

    transport, grid = current(), tensor.device_mesh
    if (transport.size, transport.index) != (
        torch.distributed.get_world_size(),
        torch.distributed.get_rank(),
    ):
        raise SpmdError(
            f"{path} lies on a process group of {torch.distributed.get_world_size()}, which is not "
            f"spmd's job of {transport.size}; start the job with torchrun"
        )
    mesh = ProcessMesh(grid.mesh.tolist(), grid.mesh_dim_names)
    placements = [_placement(each, path) for each in tensor.placements]
    spec = TensorSpec(tuple(tensor.shape), mesh, placements=placements, dtype=numpy_dtype(tensor.dtype))
    if obstacle := TARGETS["dtensor"].obstacle(spec):
        raise SpmdError(f"{path} is no {spec} in DTensor's hands: {obstacle}")
    local = tensor.detach().to_local()
    return DistTensor.from_blocks(spec, lambda _: local.wait() if hasattr(local, "wait") else local)


def _placement(given: Any, path: str) -> Placement:
    """Subclasses, such as a strided shard or a partial norm, mean something else."""
    from torch.distributed import tensor as theirs

    ours = {their: our for our, their in _KINDS.items()}
    if type(given) is theirs.Replicate:
        return Replicate()
    if type(given) is theirs.Shard:
        return Shard(given.dim)
    if type(given) is theirs.Partial and given.reduce_op in ours:
        return Partial(ours[given.reduce_op])
    raise SpmdError(
        f"{path} has the placement {given!r}, which spmd lacks; redistribute it to Shard or Replicate"
    )
