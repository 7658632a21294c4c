"""The merge policy: the first claim on a factor or on a mesh dim stands, whatever it costs."""

from collections.abc import Iterable, Sequence

from spmd.mesh.blocks import Sizes
from spmd.mesh.layout import Axes
from spmd.mesh.spec import TensorSpec

from .calls import Call, Operands
from .signature import Dims
from .strategies import Strategy, build, can_cut, deal, passable


def merge(call: Call, grid: Sizes, given: Operands) -> Strategy:
    """The strategy nearest to the layouts that the inputs have."""
    shards = _claims(call, grid, zip(call.signature.inputs, given, strict=True))
    return _with_partials(call, grid, shards, given)


def follow(call: Call, grid: Sizes, given: Operands, wanted: Operands) -> Strategy:
    """As `merge`, but it gathers only what it must, and idle mesh dims cut the outputs as `wanted`."""
    signature = call.signature
    tensors = zip(signature.inputs + signature.outputs, given + wanted, strict=True)
    shards = _claims(call, grid, tensors, signature.whole - set(signature.spread))
    return _with_partials(call, grid, shards, given)


def _with_partials(call: Call, grid: Sizes, shards: dict[str, Axes], given: Operands) -> Strategy:
    strategy = _plain(call, grid, shards)
    for spec in given:
        for axis in spec.layout.partial if spec else ():
            assert spec is not None
            strategy = _passing(call, grid, strategy, axis, spec.layout.kind, given) or strategy
    return strategy


def merge_reverse(call: Call, grid: Sizes, given: Operands, outputs: Sequence[TensorSpec]) -> Strategy:
    """The strategy nearest to the layouts that the outputs are to have.

    A partial output comes from what the inputs already have if they can give it, or else from the first
    reduced factor or linear group that can. If nothing can, the output is not partial.
    """
    strategy = _plain(call, grid, _claims(call, grid, zip(call.signature.outputs, outputs, strict=False)))
    held = _claims(call, grid, zip(call.signature.inputs, given, strict=True))
    for index, spec in enumerate(outputs):
        kind = spec.layout.kind
        for axis in spec.layout.partial:
            if _uses(strategy, axis):
                continue
            reduced = call.signature.reduced if kind == call.signature.reduction(index) else []
            ready = [factor for factor in reduced if axis in held.get(factor, ())]
            strategy = (
                _reducing(call, grid, strategy, axis, ready)
                or _passing(call, grid, strategy, axis, kind, given)
                or _reducing(call, grid, strategy, axis, reduced)
                or _passing(call, grid, strategy, axis, kind, None)
                or strategy
            )
    return strategy


def _claims(
    call: Call,
    grid: Sizes,
    tensors: Iterable[tuple[Dims | None, TensorSpec | None]],
    closed: frozenset[str] | None = None,
) -> dict[str, Axes]:
    shards: dict[str, Axes] = {}
    closed = call.signature.whole | call.signature.gathered if closed is None else closed
    for dims, spec in tensors:
        if dims is None or spec is None:
            continue
        for dim, axes in zip(dims, spec.layout.axes, strict=True):
            if not axes:
                continue
            free = tuple(axis for axis in axes if not any(axis in taken for taken in shards.values()))
            for length in range(len(free), 0, -1):
                claim = deal(call, grid, dim, free[:length])
                available = not any(factor in shards or factor in closed for factor in claim)
                if available and can_cut(call, grid, shards | claim):
                    shards |= claim
                    break
    return shards


def _plain(call: Call, grid: Sizes, shards: dict[str, Axes]) -> Strategy:
    strategy = build(call, grid, shards)
    assert strategy is not None
    return strategy


def _uses(strategy: Strategy, axis: int) -> bool:
    return axis in strategy.passing or any(axis in axes for axes in strategy.shards.values())


def _passing_kind(strategy: Strategy) -> str | None:
    return next((layout.kind for layout in strategy.inputs if layout and layout.partial), None)


def _passing(
    call: Call, grid: Sizes, strategy: Strategy, axis: int, kind: str, given: Operands | None
) -> Strategy | None:
    """`strategy`, letting partial values through on `axis`: in the first linear group that is `given` so."""
    if _uses(strategy, axis) or kind not in ("sum", "avg") or _passing_kind(strategy) not in (None, kind):
        return None
    for group in passable(call):
        members = call.signature.linear[group]
        if given is None or all((spec := given[i]) and spec.partial.get(axis) == kind for i in members):
            return build(call, grid, strategy.shards, {**strategy.passing, axis: group}, kind)
    return None


def _reducing(call: Call, grid: Sizes, strategy: Strategy, axis: int, factors: list[str]) -> Strategy | None:
    for factor in factors:
        shards = {**strategy.shards, factor: (*strategy.shards.get(factor, ()), axis)}
        if found := build(call, grid, shards, strategy.passing, _passing_kind(strategy) or "sum"):
            return found
    return None
