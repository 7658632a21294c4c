"""Rewrites a program as a loop over micro-batches, with what comes before it and after it."""

from collections import Counter
from functools import cache
from itertools import repeat
from math import gcd
from typing import NamedTuple

from spmd.ir.nodes import (
    Accumulate,
    Apply,
    Microbatched,
    Operation,
    Pin,
    Stack,
    Take,
    identity,
    passage,
    rewired,
)
from spmd.ir.program import Program
from spmd.ir.tasks import Part
from spmd.ir.values import Arg, Literal, Var
from spmd.mesh.blocks import volume
from spmd.mesh.dtypes import accumulator
from spmd.mesh.spec import replicated
from spmd.rules.calls import bind
from spmd.rules.registry import lookup
from spmd.rules.strategies import passable
from spmd.runtime.microbatches import cut_call, cut_spec
from spmd.tensor.scopes import Scope

from .batch_dims import Cut, looped_steps
from .decomposition import decompose

_SAME = "max"
"""The reduction of a value that is the same each time."""


def split_microbatches(program: Program) -> Program:
    """The loop stands once, on tensors of one micro-batch's size."""
    if not program.loops:
        return program
    program = decompose(program)
    loop = _Loop(program)
    for step in program.operations:
        loop.add(step)
    for output in program.outputs:
        loop.collect(output.value)
    inside = [step for steps in loop.inside for step in steps]
    return program.with_parts(
        [(Part(0, "prepare"), loop.before), (Part(0, "forward"), inside), (Part(0, "update"), loop.after)]
    )


def _cast(given: Var, result: Var, scope: Scope) -> Apply:
    call = bind(lookup("cast"), [given.spec], {"dtype": result.spec.dtype})
    return Apply(call, (given,), (result,), scope)


class _Share(NamedTuple):
    """One micro-batch's share of a value: a piece along `dim`, or else a partial value of this `kind`."""

    var: Var
    dim: int | None
    kind: str
    scope: Scope
    stage: int | None
    place: int
    """The entry of `_Loop.inside` that makes it."""


class _Loop:
    def __init__(self, program: Program) -> None:
        self.before: list[Operation] = []
        self.inside: list[list[Operation]] = []
        """Each looped step, with those that follow it at once so that its result need not be kept."""
        self.after: list[Operation] = []
        self._count, self._stages = program.settings.microbatches, program.stages
        self._looped, self._blocks = looped_steps(program), program.blocks
        sizes = {step.call.sizes[cut.factor] or 0 for step, cut in self._looped.items() if cut}
        self._rows = gcd(*sizes) // self._count
        self._reads = Counter([arg for step in (*program.operations, *program.outputs) for arg in step.args])
        self._shares: dict[Arg, _Share] = {}
        self._taken: dict[tuple[Var, int], Var] = {}
        self._late: set[Arg] = set()
        self._literal = cache(self._cut_literal)

    def add(self, step: Operation) -> None:
        if step in self._looped:
            cut = self._looped[step]
            self.inside.append([self._cut(step, cut) if cut else self._repeated(step)])
        elif self._passes_partial_sums(step):
            self._pass_on(step)
        elif not (self._late.isdisjoint(step.args) and self._shares.keys().isdisjoint(step.args)):
            for var in step.variables:
                self.collect(var)
            self.after.append(step)
            self._late.update(step.results)
        else:
            self.before.append(step)

    def collect(self, whole: Var) -> None:
        """Put a value together from its shares, if it has any."""
        if whole not in self._shares or whole in self._late:
            return
        var, dim, kind, scope, _, place = self._shares[whole]
        steps, total = self.inside[place], whole
        self._late.add(whole)
        if dim is not None:
            call = passage("stack", var.spec, whole.spec)
            steps.append(Stack(call, (var,), (whole,), scope, dim=dim, rows=self._rows))
            return
        if not var.spec.ndim and (wide := accumulator(var.spec.dtype)) != var.spec.dtype:
            # In 16 bits a loss would stop growing after a few hundred micro-batches.
            share, var, total = var, Var(replicated((), wide)), Var(replicated((), wide))
            steps.append(_cast(share, var, scope))
            self.after.append(_cast(total, whole, scope))
        call = passage("accumulate", var.spec, total.spec, linear=kind in ("sum", "avg"))
        steps.append(Accumulate(call, (var,), (total,), scope, kind=kind))

    def _cut(self, step: Operation, cut: Cut) -> Operation:
        args = list(map(self._piece, step.args, cut.args, repeat(step.scope)))
        call, signature = cut_call(step.call, cut.factor, self._count), step.call.signature
        results = tuple(map(Var, call.outputs))
        for index, (whole, var, dim) in enumerate(zip(step.results, results, cut.results, strict=True)):
            kind = _SAME if index in signature.constant else signature.reduction(index)
            self._share(step, whole, var, dim, kind)
        if isinstance(step, Apply):
            whole_call = Microbatched(step.call, cut.factor)
            return Apply(call, tuple(args), results, step.scope, None, step.origin, step.seed, whole_call)
        return rewired(step, {}, call=identity(results[0].spec), args=tuple(args), results=results)

    def _repeated(self, step: Operation) -> Operation:
        for whole in step.results:
            self._share(step, whole, Var(whole.spec), None, _SAME if self._count > 1 else "sum")
        shared = [var for var in (*step.variables, *step.results) if var in self._shares]
        return rewired(step, {var: self._shares[var].var for var in shared})

    def _share(self, step: Operation, whole: Var, var: Var, dim: int | None, kind: str) -> None:
        stage = self._stages.get(step.origin)
        self._shares[whole] = _Share(var, dim, kind, step.scope, stage, len(self.inside))

    def _piece(self, arg: Arg, dim: int | None, scope: Scope) -> Arg:
        if share := self._shares.get(arg):
            if share.dim is not None:
                return share.var
            arg = share.var
        if dim is None:
            return arg
        if share := self._shares.get(arg):
            return share.var
        if isinstance(arg, Literal):
            return self._literal(arg, dim)
        assert isinstance(arg, Var)
        if (arg, dim) not in self._taken:
            piece = self._taken[arg, dim] = Var(cut_spec(arg.spec, dim, self._count))
            call = passage("take_microbatch", arg.spec, piece.spec)
            self.inside.append([Take(call, (arg,), (piece,), scope, dim=dim, rows=self._rows)])
        return self._taken[arg, dim]

    def _cut_literal(self, literal: Literal, dim: int) -> Literal:
        return Literal(cut_spec(literal.spec, dim, self._count), literal.number)

    def _passes_partial_sums(self, step: Operation) -> bool:
        """Whether to accumulate after this step: a widening cast, a sum of two gradients, a transposition.

        In a program of blocks it is whatever linear step the backward pass of a block has.
        """
        shares = list(map(self._shares.get, step.variables))
        if (
            not shares
            or None in shares
            or any(own and (own.dim, own.kind) != (None, "sum") for own in shares)
        ):
            return False
        signature = step.call.signature
        read = {at for at, arg in enumerate(step.args) if arg is not None and at not in signature.shape_only}
        linear = any(read == set(signature.linear[group]) for group in passable(step.call))
        if len(read) != len(shares) or len(step.results) != 1:
            return False
        if any(self._reads[var] > 1 for var in step.variables):
            return False
        if self._blocks:
            in_block = step.scope.phase == "backward" and step.origin in self._blocks
            return in_block and (linear or isinstance(step, Pin))
        return (
            linear
            and len({share.stage for share in shares if share}) == 1
            and volume(step.results[0].spec.shape) <= max(volume(var.spec.shape) for var in step.variables)
        )

    def _pass_on(self, step: Operation) -> None:
        shares = {var: self._shares[var] for var in step.variables}
        last, (whole,) = max(shares.values(), key=lambda share: share.place), step.results
        share = self._shares[whole] = last._replace(var=Var(whole.spec), scope=step.scope)
        renamed = {var: own.var for var, own in shares.items()} | {whole: share.var}
        self.inside[share.place].append(rewired(step, renamed, origin=-1))
