"""The mesh of a job, and which of its dims cut what."""

from itertools import product
from math import gcd
from typing import Any

from spmd.mesh.dtypes import as_dtype
from spmd.mesh.layout import Axes, Layout
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec, make_spec
from spmd.tensor.dispatch import Operand

from .job import Job


class Ranks:
    """The mesh dims are pp, dp, cp and tp, without those of size 1 but pp.

    A group of `ep` or of `shard_group` ranks is the innermost so many. Where one ends inside a dim, that dim
    is split, as dp is into `dp` and `dp_shard` for hybrid sharding.
    """

    def __init__(self, job: Job, pp: int) -> None:
        sizes = {"pp": pp}
        roles: dict[str, list[int]] = {role: [] for role in ("dp", "cp", "tp", "ep", "shard")}
        experts = _innermost(job.ep, {"tp": job.tp, "cp": job.cp, "dp": job.dp})
        shards = _innermost(job.shards if job.zero else 1, {"cp": job.cp, "dp": job.dp}) | {"tp": 1}
        for dim, size in (("dp", job.dp), ("cp", job.cp), ("tp", job.tp)):
            both = gcd(experts[dim], shards[dim])
            only_ep, only_shard = experts[dim] // both, shards[dim] // both
            factors = size // (both * only_ep * only_shard), only_shard, only_ep, both
            kinds = zip(product(("", "ep"), ("", "shard")), factors, strict=True)
            parts = [(list(filter(None, groups)), factor) for groups, factor in kinds if factor > 1]
            for groups, factor in parts:
                for role in (dim, *groups):
                    roles[role].append(len(sizes))
                names = ("_".join([dim, *groups[:count]]) for count in range(len(groups) + 1))
                sizes[next(name for name in names if name not in sizes)] = factor
        self.mesh = ProcessMesh.of(**sizes)
        self.dp, self.cp, self.tp, self.ep, self.shard = map(tuple, roles.values())
        self.data = self.dp + self.cp
        """The mesh dims along which ranks have other tokens and the same weights."""
        self.residual = self.cp + self.tp if job.sequence_parallel else self.cp
        """Those that cut the sequence between the layers."""

    def spec(self, shape: tuple[int, ...], dtype: str, *axes: Axes) -> TensorSpec:
        return make_spec(shape, as_dtype(dtype), self.mesh, _layout(len(shape), axes))

    def pin(self, x: Any, *axes: Axes, partial: Axes = ()) -> Any:
        """`x`, with its first dims cut by these mesh dims."""
        if not isinstance(x, Operand):
            return x
        return x._reshard(make_spec(x.shape, x.dtype, self.mesh, _layout(x.ndim, axes).with_partial(partial)))


def without(axes: Axes, others: Axes) -> Axes:
    return tuple([axis for axis in axes if axis not in others])


def _layout(ndim: int, axes: tuple[Axes, ...]) -> Layout:
    return Layout(axes + ((),) * (ndim - len(axes)))


def _innermost(group: int, sizes: dict[str, int]) -> dict[str, int]:
    """How much of each dim a group takes, if the dims come from the inside out."""
    taken = {}
    for dim, size in sizes.items():
        taken[dim] = gcd(group, size)
        group //= taken[dim]
    return taken
