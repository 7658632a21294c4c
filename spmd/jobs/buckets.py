"""Weights as the frameworks store and send them: each block's in a few flat buffers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

from spmd.mesh.layout import Axes
from spmd.mesh.spec import TensorSpec

from . import buffer_ops
from .autograd import Tensor, cast
from .precision import FORWARD_FLOAT8, Precision
from .ranks import Ranks, without
from .weights import Weight

_NEVER_FLOAT8 = ("embedding", "positions", "head", "router")


@dataclass(frozen=True, eq=False)
class Bucket:
    """Weights that lie alike, as a buffer of [parts, elements]."""

    weights: tuple[Weight, ...]
    ranks: Ranks
    dtype: str
    """In which the weights are used."""
    parts: Axes
    """The mesh dims that cut each weight."""
    replicas: Axes
    """Those along which ranks have the same part, and other tokens."""
    shards: Axes
    """Those of the replicas that share the optimizer's state."""

    @property
    def names(self) -> list[str]:
        return [weight.name for weight in self.weights]

    def spec(self, dtype: str) -> TensorSpec:
        """Of the master weights, and of each of their moments."""
        parts = self.ranks.mesh.count(self.parts)
        elements = sum([prod(weight.shape) for weight in self.weights]) // parts
        return self.ranks.spec((parts, elements), dtype, self.parts, self.shards)

    def gather(self, master: Tensor, copying: bool) -> Sequence[Tensor]:
        """The weights, from this rank's shard of their masters."""
        flat = self.ranks.pin(cast(master, self.dtype), self.parts)
        shapes = [weight.shape for weight in self.weights]
        unpack = buffer_ops.unpack if copying else buffer_ops.view_unpacked
        tensors: Sequence[Tensor] = unpack(
            flat, sizes=sum(shapes, ()), ndims=list(map(len, shapes)), cuts=self._cuts
        )
        return tensors

    def scatter(self, gradients: Sequence[Tensor], dtype: str) -> Tensor:
        """This rank's shard of the gradients, not yet reduced between the copies of hybrid sharding."""
        flat = self.pack(gradients, dtype, copying=True)
        return self.ranks.pin(flat, self.parts, self.shards, partial=without(self.replicas, self.shards))

    def pack(self, tensors: Sequence[Tensor], dtype: str, copying: bool = False) -> Tensor:
        """Gradients as one buffer. Those of whole weights may be partial over tp, and are summed first."""
        if self.ranks.tp and not self.parts:
            tensors = [self.ranks.pin(gradient, partial=self.replicas) for gradient in tensors]
        pack = buffer_ops.pack if copying else buffer_ops.view_packed
        return pack(*tensors, cuts=self._cuts, parts=self.ranks.mesh.count(self.parts), dtype=dtype)

    def reduce(self, flat: Tensor) -> Tensor:
        return self.ranks.pin(flat, self.parts, self.shards)

    @property
    def _cuts(self) -> list[int]:
        if not self.parts:
            return [-1] * len(self.weights)
        return [0 if weight.expert and self.ranks.ep else weight.cut or 0 for weight in self.weights]


def buckets_of(
    weights: Iterable[Weight], ranks: Ranks, precision: Precision, zero: int, apart: str = ""
) -> dict[str, Bucket]:
    """The weight that is named `apart` gets a bucket of its own, of that name."""
    members: dict[tuple[str, bool], list[Weight]] = defaultdict(list)
    for weight in weights:
        is_cut = bool(ranks.tp) and weight.cut is not None
        kind = "experts" if weight.expert and ranks.ep else "cut" if is_cut else "whole"
        is_matrix = len(weight.shape) > 1 and not weight.name.endswith("_bias")
        narrow = precision.float8 and is_matrix and weight.name not in _NEVER_FLOAT8
        members[apart if weight.name == apart else kind, narrow].append(weight)
    buckets = {}
    for (kind, narrow), own in members.items():
        parts, replicas, shards = () if kind == "whole" else ranks.tp, ranks.data, ranks.shard
        if kind == "experts":
            parts, replicas = ranks.ep, without(ranks.data + ranks.tp, ranks.ep)
            shards = without(ranks.shard + ranks.tp, ranks.ep) if zero else ()
        dtype = FORWARD_FLOAT8 if narrow else precision.compute
        buckets[f"{kind}_float8" if narrow else kind] = Bucket(
            tuple(own), ranks, dtype, parts, replicas, shards
        )
    return buckets
