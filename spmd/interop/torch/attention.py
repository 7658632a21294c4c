"""Rewrites attention as one would write it for us: shared heads are not repeated, and a band is no tensor."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from .aten.attention import SWAPPED
from .aten.shapes import RESHAPES, permutation
from .evaluation import Constants
from .graph import Graph, Node, Slot, leading_to, made_by, substituted
from .masks import SAME_VALUES, Masking, MaskReader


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
    if (copy := made_by(x, SAME_VALUES)) and copy.first.dtype == x.dtype and _is_like(copy.first, x):
        return _unrepeated(copy.first)
    if (
        (repeat := made_by(x, "repeat_interleave"))
        and len(repeat.reads) == 1
        and repeat.args["dim"] in (1, -3)
    ):
        return repeat.reads[0]
    joined = made_by(x, RESHAPES)
    stretched = joined and made_by(joined.first, "expand")
    single = stretched and made_by(stretched.first, RESHAPES)
    if stretched and single and _is_like(heads := single.reads[0], x):
        batch, count, *rest = heads.shape
        if stretched.first.shape == (batch, count, 1, *rest) and stretched.results[0].shape[:2] == (
            batch,
            count,
        ):
            return heads
    return x


def _is_like(x: Slot, other: Slot) -> bool:
    """Whether they differ in nothing but the number of heads."""
    return x.shape[:1] + x.shape[2:] == other.shape[:1] + other.shape[2:]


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
    if node.op in (*RESHAPES.split(), "contiguous"):
        source: Slot = node.first
        return source if source.shape == node.results[0].shape and None not in source.shape else None
    if (outer := _permutation(node)) and (before := node.first.maker) and (inner := _permutation(before)):
        return before.first if before.differentiable and [inner[d] for d in outer] == sorted(outer) else None
    return None


def _permutation(node: Node) -> list[int] | None:
    if node.op not in ("permute", "transpose"):
        return None
    return permutation(node.first.ndim, **{name: arg for name, arg in node.args.items() if name != "self"})
