"""Rewrites attention as one would write it for us: shared heads are not repeated, and a band is no tensor."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from .aten.attention import SWAPPED
from .aten.shapes import RESHAPES, permutation
from .evaluation import Constants
from .graph import Graph, Node, Slot, leading_to, substituted
from .masks import Masking, MaskReader

_RESHAPES = RESHAPES.split()


def recognize_attention(graph: Graph) -> Graph:
    constants = Constants(graph)

    @cache
    def masking(mask: Slot, queries: int, keys: int) -> Masking:
        return MaskReader(constants, queries, keys).read(mask)

    nodes: list[Node] = []
    for node in graph.nodes:
        if not _is_plain_attention(node):
            nodes.append(node)
            continue
        mask, queries, keys = node.args["attn_mask"], node.args["query"].shape[2], node.args["key"].shape[2]
        found = masking(mask, queries, keys) if mask else Masking([])
        nodes += _rewritten(node, found._replace(causal=found.causal or node.args["is_causal"]))
    return replace(graph, nodes=leading_to(nodes, graph.outputs))


def _is_plain_attention(node: Node) -> bool:
    """Four dims of known sizes, and nothing to broadcast."""
    if node.op != "scaled_dot_product_attention":
        return False
    q, k, v = (slot.shape for slot in node.reads[:3])
    if not len(q) == len(k) == len(v) == 4 or None in q + k + v or 0 in q + k + v:
        return False
    aligned = q[2] == k[2] or not node.args["is_causal"]
    return aligned and k[:3] == v[:3] and q[:2] == node.results[0].shape[:2] and q[0] == k[0]


def _rewritten(node: Node, masking: Masking) -> Iterator[Node]:
    q, k, v = node.reads[:3]
    if _unrepeated(k).shape[1] == _unrepeated(v).shape[1]:
        k, v = _unrepeated(k), _unrepeated(v)
    swaps = [
        replace(node, op="permute", args={"self": x, "dims": SWAPPED}, results=[_swapped(x)])
        for x in (q, k, v)
    ]
    operands = {name: swap.results[0] for name, swap in zip("qkv", swaps, strict=True)}
    settings = {**masking._asdict(), "dropout": node.args["dropout_p"], "scale": node.args["scale"]}
    out = _swapped(node.results[0])
    yield from swaps
    yield replace(node, op="spmd.attention", args=operands | settings, results=[out])
    yield replace(node, op="permute", args={"self": out, "dims": SWAPPED})


def _swapped(x: Slot) -> Slot:
    return Slot(tuple(x.shape[dim] for dim in SWAPPED), x.dtype)


def _unrepeated(x: Slot) -> Slot:
    """The keys or values of which x has each head several times in a row, or else x."""
    node = x.maker
    if node is None or not node.reads or node.reads[0].dtype != x.dtype:
        return x
    source = node.reads[0]
    if node.op in ("contiguous", "clone", "to", "alias"):
        return _unrepeated(source)
    if node.op == "repeat_interleave" and len(node.reads) == 1 and node.args["dim"] in (1, -3):
        return source
    if node.op == "expand" and _is_like(source, x, 1):
        return source
    if node.op in _RESHAPES and source.ndim == 5 and source.maker and source.maker.op == "expand":
        single = source.maker.first
        if single.ndim == 5 and single.maker and single.maker.op in _RESHAPES and single.shape[2] == 1:
            heads: Slot = single.maker.first
            if _is_like(heads, x, source.shape[1]) and single.shape[:2] + single.shape[3:] == heads.shape:
                return heads
    return x


def _is_like(x: Slot, other: Slot, heads: int | None) -> bool:
    return x.shape == (other.shape[0], heads, *other.shape[2:])


def cancel_transposes(graph: Graph) -> Graph:
    """Reads a tensor itself where the graph transposes it and then undoes that, as around attention."""
    same: dict[Slot, Slot] = {}
    nodes = []
    for node in graph.nodes:
        if not same.keys().isdisjoint(node.reads):
            args = {name: substituted(arg, lambda x: same.get(x, x)) for name, arg in node.args.items()}
            node = replace(node, args=args)
        if node.differentiable and (source := _equal_source(node)):
            same[node.results[0]] = source
        nodes.append(node)
    return replace(graph, nodes=leading_to(nodes, graph.outputs))


def _equal_source(node: Node) -> Slot | None:
    if node.op in (*_RESHAPES, "contiguous"):
        source: Slot = node.first
        return source if source.shape == node.results[0].shape and None not in source.shape else None
    if (outer := _permutation(node)) and (before := node.first.maker) and (inner := _permutation(before)):
        return before.first if before.differentiable and [inner[d] for d in outer] == sorted(outer) else None
    return None


def _permutation(node: Node) -> list[int] | None:
    if node.op not in ("permute", "transpose"):
        return None
    return permutation(node.first.ndim, **{name: arg for name, arg in node.args.items() if name != "self"})
