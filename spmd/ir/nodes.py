"""The steps of a program on whole tensors, before any layout is chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, fields, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from spmd.mesh.blocks import volume
from spmd.mesh.dtypes import Array
from spmd.mesh.spec import TensorSpec
from spmd.rules.calls import Call, bind
from spmd.rules.declaration import Attrs, Op
from spmd.rules.patterns import letters
from spmd.rules.signature import Signature, signature
from spmd.runtime.dist_tensor import DistTensor
from spmd.tensor.scopes import Scope
from spmd.tensor.seeds import with_seed

from .captures import Borrowed
from .records import record
from .values import Arg, Var, substituted, var_of


class Seed(NamedTuple):
    """What a random op draws from, however often and in whatever order its node runs."""

    number: int
    fixed: bool
    """Whether the user gave the number. If not, it counts on from the first seed of each run."""


def without_seed(attrs: Attrs) -> tuple[Attrs, Seed | None]:
    """Takes out a `seed` that stands for a traced op's, and leaves 0, which each run replaces."""
    if not isinstance(seed := attrs.get("seed"), Seed):
        return attrs, None
    return {name: value for name, value in attrs.items() if name != "fix_seed"} | {"seed": 0}, seed


@record
class Node:
    """`call` says how the step can be sharded. That of any step but an op is the identity."""

    call: Call
    args: tuple[Arg, ...]
    results: tuple[Var, ...]
    scope: Scope
    pinned: TensorSpec | None = None
    """The layout that the user asks for here. An op has none."""
    origin: int = -1
    """The position in the trace of this step, or of the forward step whose gradient or copy it is."""

    @property
    def variables(self) -> Sequence[Var]:
        """The Vars that it depends on, for their data or for their shape."""
        for arg in self.args:
            if type(arg) is not Var:
                return [var for var in map(var_of, self.args) if var]
        return self.args  # type: ignore[return-value]

    @property
    def label(self) -> str:
        """What reports call the node, and the values that it makes."""
        return self.call.op.name


class Microbatched(NamedTuple):
    """An op's call on the whole batch, and the factor of it that the micro-batches cut."""

    whole: Call
    factor: str


@record
class Apply(Node):
    """An op."""

    seed: Seed | None = None
    microbatched: Microbatched | None = None

    def attrs_in_run(self, seed: Seed | None, first_seed: int) -> Attrs:
        """The attributes, given the seed that the node has in one use of its body."""
        if seed is None:
            return self.call.attrs
        return with_seed(self.call.attrs, seed.number if seed.fixed else first_seed + seed.number)


@record
class Relayout(Node):
    """A node that takes one tensor, and changes only where it lies: on the ranks, or in time."""

    @property
    def value(self) -> Var:
        (value,) = self.args
        assert isinstance(value, Var)
        return value


@record
class Pin(Relayout):
    """`spmd.reshard`: its argument, in the pinned layout."""


@record
class BatchCut(Relayout):
    """A node between a whole tensor and its micro-batches."""

    _: KW_ONLY
    dim: int
    rows: int
    """Ranks can cut the dim into any number of blocks that divides this."""


@record
class Take(BatchCut):
    """One micro-batch of its argument."""


@record
class Stack(BatchCut):
    """All micro-batches of its argument, as one tensor."""


@record
class Accumulate(Relayout):
    """The reduction of its argument over the micro-batches."""

    _: KW_ONLY
    kind: str


@record
class Send(Relayout):
    """Its argument, on the sub-mesh of another stage."""

    _: KW_ONLY
    stage: int


@record
class Input(Node):
    """A tensor among the function's arguments."""

    _: KW_ONLY
    name: str

    @property
    def label(self) -> str:
        return self.name


@record
class Constant(Node):
    """A tensor that the function captures."""

    _: KW_ONLY
    data: Array | DistTensor
    borrowed: Borrowed | None = None
    """Of a large array, which its owner can still write to."""

    @property
    def label(self) -> str:
        return "a constant"


@record
class Output(Relayout):
    """The tensor with this number among the function's results, as one sub-mesh has it."""

    _: KW_ONLY
    name: str
    number: int
    submesh: int = 0

    @property
    def label(self) -> str:
        return self.name


Operation: TypeAlias = Apply | Pin | Take | Stack | Accumulate | Send
"""The nodes between a program's sources and its outputs."""

AnyNode = TypeVar("AnyNode", bound=Node)


def rewired(node: AnyNode, replacements: Mapping[Var, Var], **changes: Any) -> AnyNode:
    """A copy with some Vars replaced, among its arguments and its results, and with any other changes."""
    args = tuple([substituted(arg, replacements) for arg in node.args])
    changes = {
        "args": args,
        "results": tuple([replacements.get(var, var) for var in node.results]),
        **changes,
    }
    kind: type = type(node)
    copy: AnyNode = object.__new__(kind)
    for name in _field_names(kind):  # `replace` takes twice as long
        setattr(copy, name, changes[name] if name in changes else getattr(node, name))
    return copy


@cache
def _field_names(kind: type[Node]) -> list[str]:
    return [field.name for field in fields(kind)]


def identity(spec: TensorSpec) -> Call:
    return passage("reshard", spec, spec)


@lru_cache(maxsize=2048)
def passage(name: str, taken: TensorSpec, given: TensorSpec, linear: bool = False) -> Call:
    """The call of a node whose result lies as its argument does. One of the two may be a micro-batch."""
    smaller = min(taken, given, key=lambda spec: volume(spec.shape))
    return replace(bind(_unchanged(name, linear), [smaller], {}), inputs=(taken,), outputs=(given,))


@lru_cache
def _unchanged(name: str, linear: bool) -> Op:
    def rule(x: TensorSpec) -> Signature:
        return signature([letters(x.ndim)], [letters(x.ndim)], linear=[[0]] * linear)

    return Op(name, lambda x, /: x, rule, takes_complex=True, priced_as="alias")
