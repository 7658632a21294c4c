"""The einsum-style signature: all that the engines know about an op."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from spmd.mesh.blocks import Shape, Sizes
from spmd.mesh.dtypes import DType, as_dtype

Dim: TypeAlias = tuple[str, ...]
"""The factors of one dim, outermost first. A dim with none is never sharded."""
Dims: TypeAlias = tuple[Dim, ...]
Names: TypeAlias = str | Iterable[str]
Pattern: TypeAlias = str | Sequence[str | Dim]
"""One tensor's dims as written: `"a n b"` or `["a", ("h", "d"), "1"]`, where `"1"` has no factors."""
Work: TypeAlias = Callable[[Mapping[str, Sizes]], float]
Arriving: TypeAlias = Callable[..., int]
"""`(*whole arrays, attrs, context)`: how many elements the rank at `context` gets from its peers."""
Span: TypeAlias = tuple[int, int]
"""A start and a stop along one dim."""


class Halo(NamedTuple):
    """Lets a factor be cut although a block of the result reads other positions of it than its own.

    The kernel then gets that span of the input in place of its block, and its context says where it lies.
    """

    factor: str
    reach: Callable[[int, int], Span]
    """From a block's start and stop to the span that it reads, which may overhang the dim.

    The block is that of the first output with the factor, or else of the first input without a halo on it.
    """
    input: int = 0
    wraps: bool = False
    """What overhangs one end comes from the other. Otherwise the span is cut off at the ends."""


class Collective(NamedTuple):
    """One exchange inside a distributed kernel, among the ranks that share its `spread` factors."""

    kind: Literal["all_reduce", "all_gather", "exchange", "ragged_all_to_all"]
    factors: Sequence[str] = ()
    """The buffer has an element for each point of these factors' local blocks..."""
    dtype: DType | str | None = None
    """...of this dtype, by default the first input's..."""
    width: int = 1
    """...times this many. An `exchange` depends on the data; this gives its nominal size at each cut."""
    purpose: str = ""
    rounds: Callable[[Sizes], Sequence[int]] | None = None
    """Makes an `exchange` exact, and lets it repeat. Given `BlockContext.parts`, it has a number for each
    `yield` in a row, perhaps none: how many such buffers all peers together receive from one another."""
    arriving: Arriving | None = None
    """Of a `ragged_all_to_all`, which is priced as if its buffer were dealt out evenly: its true size."""
    balances: bool = False
    """Whether it only evens out the work, which a job does by loading its data in another order."""


@dataclass(frozen=True, eq=False)
class Signature:
    """Build one with `signature`, which documents the fields."""

    inputs: tuple[Dims | None, ...]
    outputs: tuple[Dims, ...]
    whole: frozenset[str]
    gathered: frozenset[str]
    reduce: str | tuple[str, ...]
    linear: tuple[tuple[int, ...], ...]
    constant: frozenset[int]
    shape_only: frozenset[int]
    spread: tuple[str, ...]
    collectives: tuple[Collective, ...]
    sizes: Mapping[str, int | None]
    shapes: tuple[Shape, ...] | None
    dtypes: tuple[DType, ...] | None
    flops: int
    nonempty: frozenset[str] = frozenset()
    follows: Mapping[str, str] = field(default_factory=dict)
    work: Work | None = None
    passes: str = ""
    """The one kind of partial value that `linear` lets through, where a rewrite has bundled such values."""
    halos: tuple[Halo, ...] = ()

    @property
    def haloed(self) -> frozenset[str]:
        """The factors that have a halo."""
        return frozenset(halo.factor for halo in self.halos)

    @property
    def factors(self) -> list[str]:
        """Every factor once, in reading order."""
        tensors = [dims for dims in self.inputs + self.outputs if dims is not None]
        return list(dict.fromkeys(factor for dims in tensors for factor in factors_of(dims)))

    @property
    def reduced(self) -> list[str]:
        """The factors that leave some output partial when they are sharded."""
        kept = [factors_of(dims) for index, dims in enumerate(self.outputs) if index not in self.constant]
        return [
            factor
            for factor in self.factors
            if factor not in self.whole
            and factor not in self.spread
            and any(factor not in has for has in kept)
        ]

    def reduction(self, output: int) -> str:
        """What combines this output's blocks when a factor that it lacks is sharded."""
        return self.reduce if isinstance(self.reduce, str) else self.reduce[output]

    def reductions(self, factor: str) -> list[str]:
        """The kinds of partial value that sharding a `reduced` factor leaves, each once."""
        lacking = (
            index
            for index, dims in enumerate(self.outputs)
            if index not in self.constant and factor not in factors_of(dims)
        )
        return list(dict.fromkeys(map(self.reduction, lacking)))

    def __str__(self) -> str:
        return f"{', '.join(map(write_dims, self.inputs))} -> {', '.join(map(write_dims, self.outputs))}"


def signature(
    inputs: Iterable[Pattern | None],
    outputs: Iterable[Pattern],
    *,
    whole: Names = (),
    gathered: Names = (),
    nonempty: Names = (),
    reduce: str | Sequence[str] = "sum",
    linear: Iterable[Iterable[int]] = (),
    constant: Iterable[int] = (),
    shape_only: Iterable[int] = (),
    spread: Names = (),
    collectives: Iterable[Collective] = (),
    halos: Iterable[Halo] = (),
    sizes: Mapping[str, int | None] | None = None,
    shapes: Iterable[Sequence[int | None]] | None = None,
    dtypes: Iterable[DType | str | type] | None = None,
    flops: int = 0,
    follows: Mapping[str, str] | None = None,
    work: Work | None = None,
) -> Signature:
    """Describe one call of an op.

    inputs, outputs: each tensor's dims; None for an optional input that is absent.
    whole: factors that the kernel must see entire. These may differ in size between tensors.
    gathered: factors that the kernel can take sharded, but that the merge policy gathers, as Paddle does.
    nonempty: factors that are cut only in ways that leave every rank at least one element.
    reduce: what combines the blocks of an output that lacks a sharded factor; or one for each output.
    linear: groups of inputs such that a partial value in all of a group may pass to the outputs.
        A product is `[[0], [1]]` and a sum is `[[0, 1]]`.
    constant: outputs that are never partial, as they depend on no linear input and no reduced factor.
    shape_only: inputs whose values are never read, and so never move.
    spread: factors that the op's distributed kernel can take sharded; an output that lacks one is
        replicated. The merge policy keeps such a sharding unless the factor is also `whole`.
    collectives: what the distributed kernel exchanges, in order.
    halos: what a block reads of its neighbours. Their factors may differ in size between tensors too.
    sizes: the sizes of factors that no input dim gives on its own.
    shapes: the outputs' shapes, where the factors do not give them.
    dtypes: the outputs' dtypes; by default all have the first input's.
    flops: of the unsharded op, if it is a matmul, an attention or a convolution.
    follows: for a factor, the spread factor whose cuts it takes too, as queries do those of the keys in ring
        attention. It can be cut alone only while that one is whole.
    work: if the kernel skips some of its `flops`, the fraction of its share that the busiest rank does.
        It is given the sizes of the mesh dims on each cut factor.
    """
    ins = tuple(None if pattern is None else read_dims(pattern) for pattern in inputs)
    outs = tuple(read_dims(pattern) for pattern in outputs)
    listed = [factors_of(dims) for dims in ins + outs if dims]
    diagonal = {factor for factors in listed for factor in factors if factors.count(factor) > 1}
    return Signature(
        inputs=ins,
        outputs=outs,
        whole=frozenset(_names(whole)) | diagonal,
        gathered=frozenset(_names(gathered)),
        nonempty=frozenset(_names(nonempty)),
        reduce=reduce if isinstance(reduce, str) else tuple(reduce),
        linear=tuple(
            present for group in linear if (present := tuple(i for i in group if ins[i] is not None))
        ),
        constant=frozenset(constant),
        shape_only=frozenset(shape_only),
        spread=_names(spread),
        collectives=tuple(collectives),
        halos=tuple(halos),
        sizes=dict(sizes or {}),
        shapes=None if shapes is None else tuple(map(tuple, shapes)),
        dtypes=None if dtypes is None else tuple(map(as_dtype, dtypes)),
        flops=flops,
        follows=dict(follows or {}),
        work=work,
    )


def factors_of(dims: Dims) -> tuple[str, ...]:
    return sum(dims, ())


def read_dims(pattern: Pattern) -> Dims:
    dims = pattern.split() if isinstance(pattern, str) else pattern
    return tuple(() if dim == "1" else (dim,) if isinstance(dim, str) else tuple(dim) for dim in dims)


def write_dims(dims: Dims | None) -> str:
    if dims is None:
        return "none"
    return (
        " ".join("1" if not dim else dim[0] if len(dim) == 1 else f"({' '.join(dim)})" for dim in dims)
        or "()"
    )


def _names(names: Names) -> tuple[str, ...]:
    return tuple(name for name in (names.split() if isinstance(names, str) else names) if name != "1")
