"""An op, declared once: its kernel, its rule, its gradient and its samples."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar, get_args

from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError, suggest

from .attributes import Attr, coerce
from .block_context import BlockContext, Outputs, Result, Stages
from .signature import Signature

if TYPE_CHECKING:
    from .protocols import Gradients, TensorLike

Attrs: TypeAlias = Mapping[str, Any]
Function: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[..., Signature]
GradRule: TypeAlias = Callable[..., "Gradients"]
Decomposition: TypeAlias = Callable[..., Sequence["TensorLike"]]
Valid: TypeAlias = Callable[..., Sequence[Array | None]]
Input = TypeVar("Input")
PricedAs: TypeAlias = Literal["kernel", "alias", "view", "lookup", "attention"]
RESERVED = ("policy", "data_seed")


class Sample(NamedTuple):
    """A small call of an op, for `verify` and for `spmd rules`."""

    operands: tuple[str | None, ...]
    attrs: Attrs


def sample(*operands: str | None, **attrs: Attr) -> Sample:
    """`sample("f32[4,6]", "i64[4,2]", axis=1)`."""
    return Sample(operands, attrs)


class Parameters(NamedTuple):
    """A kernel's parameter list, sorted by role."""

    tensors: tuple[str, ...]
    optional: frozenset[str]
    variadic: str | None
    attrs: dict[str, inspect.Parameter]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Everything about one op. All functions here get only the attributes that they name.

    kernel: `(*arrays, /, *, attrs) -> array or tuple`. Its parameters define the op's inputs, and its
        attributes with their types and defaults. It runs on whole arrays and on blocks, even empty
        ones, and leaves its inputs unchanged. A `BlockContext` keyword parameter says where it runs.
    rule: `(*specs, attrs) -> Signature`. It sees shapes and dtypes, and refuses what does not fit.
    samples: calls that between them reach every branch of the rule.
    grad: `(ops, g, out, *inputs, attrs) -> one gradient per input`, written with `ops` and operators.
        With several outputs `g` and `out` are tuples, and a `g` that nothing depends on is None.
        A gradient may be None, or a function of no arguments that is called only if it is needed.
        It is summed over broadcast dims and cast to its input's dtype afterwards.
    true_grad: False if `grad` differs from the derivative on purpose, as a straight-through estimator does.
    distributed: one rank's code for when a `spread` factor is sharded; called like the kernel.
    valid: `(rng, *arrays, attrs) -> arrays`, which turns random data into legal data, such as indices.
        A `BlockContext` tells it which of the inputs' dims are unknown, and so free to resize.
    decomposition: `(ops, *inputs, attrs) -> outputs`, written with `ops`. It stands in for a call with
        `spread` factors when there are micro-batches, across which no distributed kernel can run.
    aliases: other names.
    promotes: a Python number as an input takes the other inputs' dtype, as in numpy.
    random: the op has `seed` and `fix_seed`, and the engine supplies a seed where there is none.
        Or `(attrs) -> whether this call draws`. `grad` gets the `seed`, to pass on as it is to a random op.
    shaping: the attributes spell out the output's shape, so even `judge` tells a block its own.
    listed: the outputs come as a tuple even if there is just one.
    takes_tensors: a user's kernel is written with torch, so the torch backend gives it blocks as they are.
    takes_complex: the kernel and `grad` are right for complex values in any input. Otherwise these are
        taken only where the op is linear, and refused elsewhere.
    position_free: the kernel takes a `BlockContext` only to count elements, to find an index or to exchange,
        so rewrites may give it tensors of other shapes. Not so for `triu`, whose values depend on positions.
    priced_as: what it is on a GPU. A kernel reads its inputs and writes its outputs, an alias is its input's
        bytes in another shape, a view is those with other strides, and a lookup reads only what it returns.
    """

    name: str
    kernel: Callable[..., Outputs]
    rule: Rule
    samples: Sequence[Sample] = ()
    grad: GradRule | None = None
    distributed: Callable[..., Stages[Outputs]] | None = None
    valid: Valid | None = None
    aliases: Sequence[str] = field(default=())
    promotes: bool = False
    random: bool | Callable[..., bool] = False
    shaping: bool = False
    listed: bool = False
    decomposition: Decomposition | None = None
    true_grad: bool = True
    takes_complex: bool = False
    position_free: bool = False
    takes_tensors: bool = False
    priced_as: PricedAs = "kernel"

    @cached_property
    def parameters(self) -> Parameters:
        tensors, optional, variadic, attrs = [], set(), None, {}
        for name, parameter in parameters_of(self.kernel).items():
            required = parameter.default is parameter.empty
            if is_context(parameter):
                continue
            if parameter.kind is parameter.VAR_POSITIONAL:
                variadic = name
                if type(None) in get_args(parameter.annotation):  # a None among these is left out
                    optional.add(name)
            elif parameter.kind is parameter.POSITIONAL_ONLY or (
                parameter.kind is parameter.POSITIONAL_OR_KEYWORD and required
            ):
                tensors.append(name)
                if not required or type(None) in getattr(parameter.annotation, "__args__", ()):
                    optional.add(name)
            elif parameter.kind is not parameter.VAR_KEYWORD:
                attrs[name] = parameter
        return Parameters(tuple(tensors), frozenset(optional), variadic, attrs)

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.kernel) or "").split("\n\n")[0].replace("\n", " ")

    def draws(self, attrs: Attrs) -> bool:
        """Whether a call with these attributes needs a seed. Those left out have their defaults."""
        if not callable(self.random):
            return self.random
        known = self.parameters.attrs
        read = {
            name: coerce(name, attrs[name], each.annotation) if name in attrs else each.default
            for name, each in known.items()
            if name in parameters_of(self.random)
        }
        missing = any(value is inspect.Parameter.empty for value in read.values())  # `bind` says so
        return not missing and bool(self.random(**read))

    def input_name(self, index: int) -> str:
        tensors, _, variadic, _ = self.parameters
        return tensors[index] if index < len(tensors) else f"{variadic}[{index - len(tensors)}]"

    def complete(self, operands: Sequence[Input]) -> tuple[Input | None, ...]:
        """`operands`, with None for each optional one that was left out."""
        tensors, optional, variadic, _ = self.parameters
        padded = (*operands, *[None] * (len(tensors) - len(operands)))
        absent = {self.input_name(index) for index, operand in enumerate(padded) if operand is None}
        if absent - optional or not padded or (len(padded) > len(tensors) and not variadic):
            wanted = ", ".join([*tensors, *([f"{variadic}..."] if variadic else [])])
            given = sum(operand is not None for operand in operands)
            hint = self._surplus_hint() if len(padded) > len(tensors) and not variadic else ""
            raise SpmdError(f"it takes the tensors ({wanted}) but got {given}{hint}")
        return padded

    def _surplus_hint(self) -> str:
        first = next(iter(self.parameters.attrs.values()), None)
        if first is None or first.default is not None or first.kind is first.KEYWORD_ONLY:
            return "; attributes go by keyword"
        return f"; attributes go by keyword. If {first.name} is a tensor, put a / after it in the kernel"

    def read_attrs(self, given: Attrs) -> Attrs:
        """Every attribute, checked, with defaults for those not given."""
        known = self.parameters.attrs
        for name in given:
            if name in (*self.parameters.tensors, self.parameters.variadic):
                raise SpmdError(f"{name} is one of its tensors, so pass it by position, without {name}=")
            if name not in known:
                raise SpmdError(f"it has no attribute {name!r}. {suggest(name, known)}")
        attrs = {}
        for name, parameter in known.items():
            if name in given:
                attrs[name] = coerce(name, given[name], parameter.annotation)
            elif parameter.default is parameter.empty:
                way = ", or annotate it as spmd.BlockContext" if name in ("context", "ctx") else ""
                raise SpmdError(f"the attribute {name} is missing; pass {name}=...{way}")
            else:
                attrs[name] = parameter.default
        return attrs

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def invoke(
    function: Callable[..., Result], args: Sequence[object], attrs: Attrs, context: BlockContext | None = None
) -> Result:
    """Call one of an op's functions with the attributes that it names, and the context if it asks for it."""
    names, context_name = _wishes(function)
    keywords = dict(attrs) if names is None else {name: attrs[name] for name in names if name in attrs}
    if context_name:
        keywords[context_name] = context
    return function(*args, **keywords)


def is_context(parameter: inspect.Parameter) -> bool:
    """Whether it is annotated `BlockContext`, perhaps as optional, or in text that cannot be evaluated."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        return annotation.removesuffix(" | None").rpartition(".")[2] == BlockContext.__name__
    return annotation is BlockContext or BlockContext in get_args(annotation)


def wants_context(function: Function) -> bool:
    return _wishes(function)[1] is not None


@cache
def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function, eval_str=True).parameters
    except NameError:  # an annotation that exists only for type checkers
        return inspect.signature(function).parameters


@cache
def _wishes(function: Function) -> tuple[tuple[str, ...] | None, str | None]:
    parameters = parameters_of(function).values()
    context = next((p.name for p in parameters if is_context(p)), None)
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None, context
    return tuple(p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)), context
