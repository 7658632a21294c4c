"""Choosing layouts as plain numbers: variables with a cost per option, and edges with a cost per pair.

Each distinct node is a variable whose options are its strategies. A value with several readers has a
variable too: the layout in which it is stored. It is resharded to that once, and from there for each
reader, so a reshard that several need is charged once.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from spmd.cost.pricing import Prices
from spmd.ir.nodes import Node, Send
from spmd.ir.values import Var
from spmd.mesh.dtypes import Array
from spmd.mesh.layout import Layout
from spmd.mesh.spec import TensorSpec
from spmd.rules.calls import Call
from spmd.rules.strategies import Strategy

from .cover import Cover
from .distinct import DistinctGraph, Port, ValueClass

PER_BYTE = 1e-18
"""Seconds charged for each byte of a block, so that of two equally fast plans the smaller wins."""
SLICING = 1e-8
"""Seconds that must be saved before a tensor is cut up that nobody asked to be."""
HIDDEN = 0.5
"""The share of a collective's time that is let off where compute may hide it, which is only a guess."""
FORBIDDEN = 1e4
"""Seconds charged for a reshard that nobody asked for, when there are to be none."""


class End(NamedTuple):
    """One end of an edge: option i of `variable` has the layout `layouts[choice[i]]` here."""

    variable: int
    layouts: tuple[Layout, ...]
    choice: Array


class Edge(NamedTuple):
    """A reshard. `costs` is indexed by the layouts of its two ends."""

    spec: TensorSpec
    tail: End
    head: End
    costs: Array


class Wiring(NamedTuple):
    """The edges of a class of values, by index: to its stored layout if it has one, and to each reader."""

    made: End
    to_stored: int | None
    to_readers: dict[Port, int]


class Decision(NamedTuple):
    """A strategy for each distinct node, and a stored layout for each class of values that several read."""

    strategies: list[Strategy]
    stored_layouts: list[Layout | None]
    regathered: frozenset[Var] = frozenset()
    """The values whose copies are freed after the forward pass, and made again for the backward pass."""
    overlaps: bool = True
    """False to save the memory that collectives hold while they run beside compute."""


class Problem:
    """If it is `tidy`, prices are rough, nothing is taken to be hidden, and slicing and copying are charged.

    A reshard outside the loop that changes one of the `held` mesh dims is charged for each micro-batch.
    If copies are `transient`, each micro-batch pays for what its readers make of a value's stored layout.
    `check_time` is called now and then while reshards are priced, and may raise.
    """

    def __init__(
        self,
        graph: DistinctGraph,
        prices: Prices,
        options: list[list[Strategy]],
        tidy: bool = False,
        strict: bool = False,
        held: Collection[int] = (),
        transient: bool = False,
        per_byte: float = PER_BYTE,
        check_time: Callable[[], None] = lambda: None,
    ) -> None:
        self.graph, self.prices, self.options = graph, prices.rough if tidy else prices, options
        self._tidy, self._strict, self._check_time = tidy, strict, check_time
        self._held, self._transient, self._per_byte = held, transient, per_byte
        self._matrix, self._along_held = cache(self._price_pairs), cache(self._strip)
        self._cover = cache((lambda _: 0.0) if tidy else Cover(graph, prices).seconds)
        self.costs = list(self._price_nodes())
        self.edges: list[Edge] = []
        self.wirings = [self._wire(values) for values in graph.classes]

    def decision(self, picks: Sequence[int]) -> Decision:
        ends = [None if w.to_stored is None else self.edges[w.to_stored].head for w in self.wirings]
        return Decision(
            [options[pick] for options, pick in zip(self.options, picks, strict=False)],
            [end.layouts[picks[end.variable]] if end else None for end in ends],
        )

    def timed(self, layouts: Sequence[Layout]) -> Iterator[Layout]:
        """The layouts, with a look at the clock before each."""
        for layout in layouts:
            self._check_time()
            yield layout

    def _price_nodes(self) -> Iterator[Array]:
        """Nodes with equal calls and roles have the same list of options, which is priced once."""
        priced: dict[int, Array] = {}
        for node, options, count in zip(self.graph.nodes, self.options, self.graph.counts, strict=True):
            if id(options) not in priced:
                priced[id(options)] = np.array([self._price(node, strategy) for strategy in options])
            yield priced[id(options)] * count

    def _price(self, node: Node, strategy: Strategy) -> float:
        prices, call = self.prices, node.call
        rate = 1 / prices.kernels.bandwidth if self._tidy and _only_copies(call) else self._per_byte
        held = rate * sum(map(prices.block, call.outputs, strategy.outputs))
        if isinstance(node, Send):
            return (
                prices.network.seconds(prices.send(prices.placed(call.outputs[0], strategy.outputs[0])))
                + held
            )
        return prices.op(call, strategy) + held

    def _wire(self, values: ValueClass) -> Wiring:
        number, position = values.producer
        made = stored = _end(number, [strategy.outputs[position] for strategy in self.options[number]])
        readers = {
            port: _end(port.node, [strategy.inputs[port.position] for strategy in self.options[port.node]])
            for port in values.readers
        }
        reads = {
            port: count * (self.graph.rereads(values, port) if self._transient else 1)
            for port, count in values.readers.items()
        }
        to_stored = None
        if sum(reads.values()) > 1 and not self._strict:
            layouts = [layout for end in (made, *readers.values()) for layout in end.layouts]
            # Making a value partial is no way to keep it.
            kept = [
                layout for layout in dict.fromkeys(layouts) if not layout.partial or layout in made.layouts
            ]
            stored = _end(len(self.costs), kept)
            self.costs.append(np.zeros(len(kept)))
            to_stored = self._connect(values, made, stored, values.count)
        to_readers = {
            port: self._connect(values, stored, end, values.count * reads[port])
            for port, end in readers.items()
        }
        return Wiring(made, to_stored, to_readers)

    def _connect(self, values: ValueClass, tail: End, head: End, times: int) -> int:
        forbidden = self._strict and not self.graph.nodes[head.variable].pinned
        cover = self._cover(values)
        costs = times * self._matrix(values.spec, tail.layouts, head.layouts, forbidden, cover)
        if self._held and not values.looped:
            tails, heads = (tuple(map(self._along_held, end.layouts)) for end in (tail, head))
            # It stays a little cheaper than the same reshard inside the loop.
            repeats = times * (self.graph.program.settings.microbatches - 1.5)
            costs = costs + repeats * self._matrix(values.spec, tails, heads, False, cover)
        self.edges.append(Edge(values.spec, tail, head, costs))
        return len(self.edges) - 1

    def _strip(self, layout: Layout) -> Layout:
        """Without the mesh dims that are not held, whose cuts would make its reshard seem small."""
        *axes, partial = (
            tuple(filter(self._held.__contains__, own)) for own in (*layout.axes, layout.partial)
        )
        return Layout(tuple(axes)).with_partial(partial, layout.kind)

    def _price_pairs(
        self,
        spec: TensorSpec,
        tails: tuple[Layout, ...],
        heads: tuple[Layout, ...],
        forbidden: bool,
        cover: float,
    ) -> Array:
        prices = self.prices
        times = np.array([[prices.reshard(spec, src, dst) for dst in heads] for src in self.timed(tails)])
        times -= HIDDEN * np.minimum(times, cover)
        differ = np.array([[src != dst for dst in heads] for src in tails])
        copies = self._per_byte * np.array([prices.block(spec, dst) for dst in heads], float)
        costs: Array = differ * (
            np.where(times > 0, times + FORBIDDEN * forbidden, SLICING * self._tidy) + copies
        )
        return costs


@lru_cache(maxsize=4096)
def _only_copies(call: Call) -> bool:
    """Whether it broadcasts a scalar, or joins or cuts up many tensors. Both are best on small blocks."""
    signature = call.signature
    read = [spec for at, spec in enumerate(call.inputs) if spec and at not in signature.shape_only]
    many = max(len(read), len(call.outputs)) >= 4 and signature.linear == (tuple(range(len(read))),)
    return many or (not any(spec.ndim for spec in read) and any(spec.ndim for spec in call.outputs))


def _end(variable: int, layouts: Sequence[Layout | None]) -> End:
    numbers: dict[Layout, int] = {}
    choice = [numbers.setdefault(layout, len(numbers)) for layout in layouts if layout is not None]
    return End(variable, tuple(numbers), np.array(choice))
