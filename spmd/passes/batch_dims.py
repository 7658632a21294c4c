"""Follows the batch dim through a program, and finds what can run for one micro-batch at a time.

Micro-batches are a mesh dim that runs in time. An op's own signature says whether that dim can cut it, and
what lacks the cut factor comes out as a partial value, whose reduction is an accumulation.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from spmd.ir.nodes import Operation
from spmd.ir.program import Program
from spmd.ir.values import Arg
from spmd.mesh.errors import SpmdError
from spmd.rules.calls import Call
from spmd.rules.signature import Dim, Dims

_Use: TypeAlias = int | Literal["before", "inside", "after"]
"""How a value is read: cut along this dim, or whole before the loop, inside it, or after it."""


class Cut(NamedTuple):
    """A factor that the micro-batches cut, and its dim in each argument and each result that has it."""

    factor: str
    args: tuple[int | None, ...]
    results: tuple[int | None, ...]


class Coupling(SpmdError):
    """An op needs more than one micro-batch at once."""

    def __init__(self, step: Operation, why: str) -> None:
        super().__init__(
            f"{step.scope}: {step.label} couples the micro-batches: {why}. "
            "Do without it, or plan with microbatches=1"
        )


def looped_steps(program: Program) -> dict[Operation, Cut | None]:
    """The steps that run for each micro-batch. Those with no cut do the same each time."""
    if program.settings.microbatches == 1:
        return dict.fromkeys(_passes_of_blocks(program))
    batch = _BatchDims(program)
    unkept = {step.origin for step in program.operations if step.scope.phase == "recompute"}
    unkept |= program.blocks.keys()
    uses: dict[Arg, set[_Use]] = defaultdict(set)
    for output in program.outputs:
        uses[output.value].add("after")
    looped: dict[Operation, Cut | None] = {}
    for step in reversed(program.operations):
        cut = batch.cuts.get(step)
        if cut is None and step.results[0] in batch.totals:
            for arg in step.args:
                if arg not in batch.totals:
                    uses[arg].add("after")
            continue
        wanted = [uses[var] for var in step.results]
        cut = cut or _cut_as_wanted(step, wanted, batch.count)
        if step.results[0] in batch.steady and step not in batch.cuts:
            looped[step] = None
            needs: Iterable[_Use] = ["inside"] * len(step.args)
        elif cut and all(
            own <= {dim, "after"} or var in batch.steady
            for var, own, dim in zip(step.results, wanted, cut.results, strict=True)
        ):
            looped[step] = cut
            needs = ["inside" if dim is None else dim for dim in cut.args]
        elif not cut and step.origin in unkept and set().union(*wanted) == {"inside"}:
            looped[step] = None  # it was not to be kept
            needs = ["inside"] * len(step.args)
        else:
            needs = ["before" if any(own - {"after"} for own in wanted) else "after"] * len(step.args)
        for arg, use in zip(step.args, needs, strict=True):
            uses[arg].add(use)
    return looped


def _passes_of_blocks(program: Program) -> Iterator[Operation]:
    """The forward and the backward pass of a program in blocks, without the update that follows from them."""
    after_gradients: set[Arg] = set()
    for step in program.operations:
        is_forward = step.scope.phase == "forward"
        is_update = is_forward and not after_gradients.isdisjoint(step.args)
        if is_update or not is_forward:
            after_gradients.update(step.results)
        if step.origin in program.blocks and not is_update:
            yield step


class _BatchDims:
    """Where the batch dim lies in each value, if every op that it reaches is cut.

    Until the batch meets an op with FLOPs it is cheap, and can also be worked on whole, before the loop.
    That is how a count of tokens is known in time for the first micro-batch's gradient.
    """

    def __init__(self, program: Program) -> None:
        self.count = program.settings.microbatches
        self.cuts: dict[Operation, Cut] = {}
        self.totals: dict[Arg, Operation] = {}
        """The costly values that are known only after the last micro-batch, each with an op that reduces."""
        self.steady: set[Arg] = set()
        """The costly values that are the same for each micro-batch, as a frozen batch norm's statistics."""
        self._dims: dict[Arg, int] = {program.sources[n].results[0]: 0 for n in program.settings.batch}
        self._costly: set[Arg] = set()
        for step in program.operations:
            self._follow(step)

    def _follow(self, step: Operation) -> None:
        dims = tuple(map(self._dims.get, step.args))
        reduction = next(filter(None, map(self.totals.get, step.args)), None)
        if dims.count(None) == len(dims):
            if reduction:
                for var in step.results:
                    self.totals[var] = reduction
            elif not self.steady.isdisjoint(step.args):
                self.steady.update(step.results)
            return
        if reduction:
            raise Coupling(
                step, f"it needs what {reduction.label} at {reduction.scope} makes of the whole batch"
            )
        costly = tuple(map(self._costly.__contains__, step.args))
        cut = _cut_as_given(step.call, dims, costly, self.count)
        if isinstance(cut, str):
            raise Coupling(step, cut)
        self.cuts[step] = cut
        if is_costly := True in costly or step.call.signature.flops or not self.steady.isdisjoint(step.args):
            self._costly.update(step.results)
        for var, dim in zip(step.results, cut.results, strict=True):
            if dim is not None:
                self._dims[var] = dim
            elif is_costly and step.results.index(var) in step.call.signature.constant:
                self.steady.add(var)
            elif is_costly:
                self.totals[var] = step


@lru_cache(maxsize=4096)
def _cut_as_given(
    call: Call, dims: tuple[int | None, ...], costly: tuple[bool, ...], count: int
) -> Cut | str:
    """The cut that keeps the costly arguments as they are, or why there is none."""
    given = [(position, dim) for position, dim in enumerate(dims) if dim is not None]
    fixed = [(position, dim) for position, dim in given if costly[position]]
    position, dim = (fixed or given)[0]
    cut = cut_of(call, (call.signature.inputs[position] or ())[dim], count)
    if isinstance(cut, Cut) and any(cut.args[position] != dim for position, dim in fixed):
        return "it pairs each row of the batch with the other rows"
    return cut


def _cut_as_wanted(step: Operation, wanted: Sequence[set[_Use]], count: int) -> Cut | None:
    """What only the loop reads, and only in pieces, is made in pieces, as the gradient of a mean is."""
    for dims, uses in zip(step.call.signature.outputs, wanted, strict=True):
        if len(uses) == 1 and isinstance(dim := next(iter(uses)), int):
            cut = cut_of(step.call, dims[dim], count)
            return cut if isinstance(cut, Cut) else None
    return None


@lru_cache(maxsize=4096)
def cut_of(call: Call, dim: Dim, count: int) -> Cut | str:
    """The cut of a dim into `count` pieces, or why there is none."""
    signature = call.signature
    if any(spec and None in spec.shape for spec in call.inputs + call.outputs):
        return "it has a dim of unknown size, which may differ between them (to count tokens, sum a mask)"
    factor = _leading(call, dim)
    if factor is None or factor in signature.whole | signature.haloed or factor in signature.spread:
        return "it works across the batch dim"
    if (call.sizes[factor] or 0) % count:
        return f"it regroups the batch dim into {call.sizes[factor]}, which {count} does not divide"
    tensors = signature.inputs + signature.outputs
    if any(factor in own and _leading(call, own) != factor for dims in tensors for own in dims or ()):
        return "it merges the batch dim behind another dim"

    def place(dims: Dims | None) -> int | None:
        return next((index for index, own in enumerate(dims or ()) if factor in own), None)

    return Cut(factor, tuple(map(place, signature.inputs)), tuple(map(place, signature.outputs)))


def _leading(call: Call, dim: Dim) -> str | None:
    return next((factor for factor in dim if call.sizes[factor] != 1), None)
