"""How long a collective takes. The algorithms are NCCL's, and like NCCL each call takes the fastest."""

from collections.abc import Mapping
from functools import cache, lru_cache
from math import ceil, inf, log2, prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from spmd.mesh.layout import Axes
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import block_bytes, held_bytes
from spmd.mesh.steps import Step, shared

from .hardware import Hardware
from .pipes import piped

HOP = 1 / 7
"""The share of a link's latency that each hop of a ring adds."""
TREE_HOP = 3 * HOP
"""The same for a level of a tree between nodes, whose latency no neighbour covers."""
MESSAGE = 1 / 12
"""The same for each peer of an all-to-all. In an irregular exchange each costs a whole latency."""
OWN_BLOCK = 0.45
"""What a rank's own block costs a ring, in hops."""
SWITCHED_PASSES, SWITCHED_HOPS = 1.45, 21
"""An all-reduce in the switch takes as long as so many passes over the buffer, and so many hops."""

Pattern: TypeAlias = Literal["ring", "all_reduce", "all_to_all", "direct"]


class Traffic(NamedTuple):
    """What a step asks of its busiest rank."""

    pattern: Pattern
    axes: Axes
    received: float
    """Bytes."""
    messages: int = 1
    """Of the direct pattern, in each round."""


class Group(NamedTuple):
    """The ranks of one collective. Bandwidths are what one rank achieves."""

    ranks: int
    nodes: int
    fewest: int
    """Its ranks in the node that has the fewest."""
    latency: float
    link: float
    network_latency: float
    """`latency`, if the group is in one node."""
    card: float

    @property
    def neighbours(self) -> float:
        """Its ranks in the average node."""
        return self.ranks / self.nodes

    @property
    def cards(self) -> float:
        """Its bandwidth out of a node. The groups beside it, which talk at the same time, have the rest."""
        return self.card * self.fewest


class Network:
    """The links of one mesh on one machine."""

    def __init__(self, mesh: ProcessMesh, hardware: Hardware) -> None:
        self._mesh, self._hardware = mesh, hardware
        self._links = hardware.links(mesh)
        self.group = cache(self._find_group)

    def seconds(self, step: Step, scale: int = 1) -> float:
        """Of the step, on a tensor with `scale` times its bytes."""
        if not step.cost:
            return 0.0
        pattern, axes, received, messages = traffic(step)
        group, rounds = self.group(axes), max(step.rounds, 1)
        received *= scale / rounds
        if pattern == "ring":
            return _ring(group, received, passes=1)
        if pattern == "all_reduce":
            return _all_reduce(group, received, self._hardware.switch_reduces)
        if pattern == "all_to_all":
            return _all_to_all(group, received)
        latency = messages * group.network_latency if step.rounds else 0.0
        return rounds * piped(latency, received / min(group.link, group.card))

    def _find_group(self, axes: Axes) -> Group:
        hardware, names = self._hardware, self._mesh.dim_names
        # A table's entry for a mesh dim describes its whole path, wherever its ranks are.
        named = hardware.bandwidth if isinstance(hardware.bandwidth, Mapping) else {}
        nodes, fewest = self._spread(tuple([axis for axis in axes if names[axis] not in named]))
        fewest *= self._mesh.count(tuple([axis for axis in axes if names[axis] in named]))
        inside = [hardware.link_in_node(names[axis], self._links[axis]) for axis in axes]
        latency = max([link.latency for link in inside], default=0.0)
        link = min([link.bandwidth for link in inside], default=inf) * hardware.link_efficiency
        far = max([self._links[axis].latency for axis in axes], default=0.0)
        card = hardware.network_bandwidth * hardware.network_efficiency if nodes > 1 else inf
        return Group(self._mesh.count(axes), nodes, fewest, latency, link, far, card)

    def _spread(self, axes: Axes) -> tuple[int, int]:
        """The most nodes that a group along these dims spans, and the fewest ranks that it has in one."""
        if not self._hardware.node_size or not axes:
            return 1, self._mesh.count(axes)
        nodes = np.moveaxis(self._mesh.mesh // self._hardware.node_size, axes, range(-len(axes), 0))
        groups = np.sort(nodes.reshape(-1, self._mesh.count(axes)))
        firsts = np.diff(groups, prepend=-1) > 0
        return int(firsts.sum(1).max()), int(np.diff(np.flatnonzero(firsts), append=firsts.size).min())


def _ring(group: Group, received: float, passes: int) -> float:
    """NCCL lays a ring through each of the group's cards, so each crosses between two nodes once."""
    hops, crossings = passes * max(group.ranks - 1, 1), passes * (group.nodes - 1)
    latency = group.network_latency + HOP * (
        (hops - crossings) * group.latency + crossings * group.network_latency
    )
    return piped(latency, max(received * (1 + OWN_BLOCK / hops) / group.link, received / group.cards))


def _all_reduce(group: Group, received: float, switch_reduces: bool) -> float:
    """The fastest of a ring, a reduction in the switch, and either of those under a tree of the nodes."""
    size, local = received * group.ranks / (2 * (group.ranks - 1)), group.neighbours
    inside = [(2 * (local - 1), 2 * (local - 1 + OWN_BLOCK / 2) / local)]
    if switch_reduces and local > 4:
        inside.append((SWITCHED_HOPS, SWITCHED_PASSES))
    between = size * min(group.nodes - 1, 2) / group.cards
    climbing = group.network_latency * (1 + 2 * ceil(log2(group.nodes)) * TREE_HOP)
    trees = [
        piped(climbing + hops * HOP * group.latency, max(size * passes / group.link, between))
        for hops, passes in inside
    ]
    return min(_ring(group, received, passes=2), *trees)


def _all_to_all(group: Group, received: float) -> float:
    """Each rank writes to each other. What leaves the node goes through the rank's own card."""
    peers, far = max(group.ranks - 1, 1), group.ranks - group.fewest
    latency = group.network_latency + MESSAGE * (group.fewest * group.latency + far * group.network_latency)
    inside = received * (1 - far / peers + OWN_BLOCK / peers) / group.link
    return piped(latency, max(inside, received * far / peers / group.card))


_NAMED: Mapping[str, Pattern] = {
    "all_gather": "ring",
    "reduce_scatter": "ring",
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all",
    "ragged_all_to_all": "all_to_all",
}


@lru_cache(maxsize=16384)
def traffic(step: Step) -> Traffic:
    """Where blocks are uneven, all ranks wait for the largest."""
    ranks = step.src.process_mesh.size
    skew = max(block_bytes(spec) * ranks / (held_bytes(spec) or inf) for spec in (step.src, step.dst))
    received = step.cost / ranks * max(skew, 1)
    if step.kind in _NAMED:
        return Traffic(_NAMED[step.kind], step.axes, received)
    if step.src is step.dst:  # a send, or an exchange inside a kernel
        return Traffic("direct", step.axes, received)
    return _move(step, received)


def _move(step: Step, received: float) -> Traffic:
    """Tells the pattern from the layouts, since naming a move's collectives takes too long for a solver."""
    mesh = step.src.process_mesh
    pairs = zip(step.src.layout.axes, step.dst.layout.axes, strict=True)
    changes = [(have[shared(have, want) :], want[shared(have, want) :]) for have, want in pairs]
    joined = tuple(sorted(axis for gone, _ in changes for axis in gone))
    if not any(gone and new for gone, new in changes):
        cut_again = set(joined).intersection(axis for _, new in changes for axis in new)
        if not cut_again or len(cut_again) == len(joined):
            return Traffic("all_to_all" if cut_again else "ring", joined, received)
    # Some rank has none of its new block, and gets a piece from each old block that overlaps it.
    pieces = prod([ceil(mesh.count(gone) / mesh.count(new)) for gone, new in changes])
    return Traffic("direct", joined, min(block_bytes(step.dst), received * mesh.count(joined)), pieces)
