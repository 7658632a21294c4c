"""What holds a plan back most."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from spmd.cost.sources import Kind
from spmd.cost.timeline import Breakdown

from .steps import Work

Cause: TypeAlias = Literal["memory", "compute", "recomputation", "launching", "communication", "bubble"]

COMPUTE_BOUND = 0.8
"""If compute takes this share of the time, little is to be won elsewhere."""


class Bottleneck(NamedTuple):
    """`share` is of the time, or for memory, of the peak: that of the `largest` kind."""

    cause: Cause
    share: float
    mesh_dims: tuple[str, ...] = ()
    largest: str | None = None
    """The kind of memory, of op or of collective that takes most."""

    def to_json(self) -> dict[str, object]:
        return self._asdict() | {"mesh_dims": list(self.mesh_dims)}


def memory_bottleneck(memory: Mapping[Kind, int]) -> Bottleneck:
    """That of a plan which does not fit."""
    kind = max(memory, key=memory.__getitem__)
    return Bottleneck("memory", memory[kind] / sum(memory.values()), (), kind)


def time_bottleneck(breakdown: Breakdown, time: float, works: Iterable[tuple[Work, int]]) -> Bottleneck:
    """The largest part of the time beside compute, unless compute leaves little. Each work has its count."""
    ops, collectives = Counter[str](), dict[tuple[str, ...], Counter[str]]()
    for work, count in works:
        seconds = ops if work.is_op else collectives.setdefault(work.mesh_dims, Counter())
        seconds.update({work.kind: count * (work.time or 0.0)})

    def largest(seconds: Counter[str] | None) -> str | None:
        return seconds.most_common(1)[0][0] if seconds else None

    if breakdown.compute >= COMPUTE_BOUND * time:
        return Bottleneck("compute", breakdown.compute / time, (), largest(ops))
    losses = [
        Bottleneck("recomputation", breakdown.recomputation / time),
        Bottleneck("launching", breakdown.launching / time),
        Bottleneck("bubble", breakdown.bubble / time),
        *(
            Bottleneck("communication", seconds / time, dims, largest(collectives.get(dims)))
            for dims, seconds in breakdown.exposed.items()
        ),
    ]
    return max(losses, key=lambda loss: loss.share)
