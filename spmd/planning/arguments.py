"""Holds what a plan is run on against what it was made for."""

from collections.abc import Callable, Iterable, Sequence

from spmd.ir.equality import compute_the_same
from spmd.ir.gradients import Watched
from spmd.ir.nodes import Constant
from spmd.ir.program import Program
from spmd.ir.tracing import Traced, trace
from spmd.mesh.dtypes import Array, is_inexact
from spmd.mesh.errors import SpmdError
from spmd.mesh.spec import TensorSpec, replicated
from spmd.rules.operands import adapted
from spmd.rules.patterns import fits
from spmd.rules.torch_arrays import host_array
from spmd.runtime.dist_tensor import DistTensor
from spmd.tensor import trees
from spmd.tensor.contents import TENSORS
from spmd.tensor.statics import first_change


def argument_leaves(program: Program, args: Sequence[object]) -> list[object]:
    if len(args) != len(program.arguments):
        raise SpmdError(
            f"the plan of {program.name} takes {len(program.arguments)} arguments, not {len(args)}"
        )
    return trees.leaves_like(program.arguments, tuple(args), "args")


def read_arguments(
    fn: Callable[..., object], program: Program, args: Sequence[object]
) -> list[Array | DistTensor]:
    """The data of each input of `program`, which is the trace of `fn`."""
    values = []
    leaves = argument_leaves(program, args)
    planned_leaves: Iterable[tuple[str, object]] = trees.paths(program.arguments, "args")
    for (path, planned), value in zip(planned_leaves, leaves, strict=True):
        if isinstance(planned, TensorSpec):
            if isinstance(value, Traced | Watched):
                raise SpmdError(
                    f"a plan cannot be traced or differentiated; call {program.name} itself there"
                )
            values.append(_data(path, value, planned))
        elif isinstance(value, TENSORS) or trees.is_container(value):
            raise SpmdError(
                f"{path} was {planned!r:.60} when the plan was made, and is part of it; "
                "plan again with what is now in its place"
            )
    if (change := first_change(program.statics, tuple(args))) and not _traces_alike(fn, program, args):
        raise SpmdError(
            f"{change}; plan again, or pass what changes as arrays in tuples, lists, dicts or dataclasses "
            "both times"
        )
    for source in program.sources:
        if isinstance(source, Constant) and source.borrowed:
            source.borrowed.require_unchanged()
    return values


def _traces_alike(fn: Callable[..., object], program: Program, args: Sequence[object]) -> bool:
    """Whether the settings among `args` give the same program as the planned ones."""
    try:
        return compute_the_same(program, trace(fn, args))
    except Exception:  # the user's function may raise anything
        return False


def _data(path: str, value: object, planned: TensorSpec) -> Array | DistTensor:
    if value is None or isinstance(value, TensorSpec):
        raise SpmdError(f"{path} needs data: an array or a DistTensor like {planned}")
    if isinstance(value, int | float) and type(value) in (int, float) and is_inexact(planned.dtype):
        value = adapted(value, [planned.dtype], path)
    data = value if isinstance(value, DistTensor) else host_array(value)
    if data.dtype != planned.dtype or not fits(data.shape, planned.shape):
        found = replicated(data.shape, data.dtype)
        raise SpmdError(f"{path} is {found}, but the plan was made for {planned}; convert it, or plan again")
    return data
