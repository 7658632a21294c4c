"""Which of a program's sources are weights, which are the optimizer's state, and which are data."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from spmd.ir.graph import Occurrence
from spmd.ir.nodes import Operation
from spmd.ir.program import Program
from spmd.ir.values import Arg, Var
from spmd.rules.signature import factors_of

Kind: TypeAlias = Literal["weights", "gradients", "optimizer", "activations", "buffers"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_PRECEDENCE: tuple[Kind, ...] = ("activations", "buffers", "weights", "optimizer", "gradients")


def made_of(kinds: Iterable[Kind]) -> Kind:
    """The kind of an op's results, given those of the tensors that it reads, unless it makes a gradient."""
    return min(kinds, key=_PRECEDENCE.index, default="activations")


def source_kinds(program: Program) -> list[Kind]:
    """The batch is data, what is differentiated is a weight, and other donated state is the optimizer's.

    Any source that this leaves open is settled by the first op that joins it with another.
    """
    settings, sources = program.settings, program.graph.params
    donated, trained = set(settings.donations.values()), {sources[n] for n in program.differentiated}
    settler = _Settler(trained)
    for number, var in enumerate(sources):
        if number in settings.batch:
            settler.kinds[var] = "activations"
        elif var in trained and (settings.batch or number in donated):
            settler.kinds[var] = "weights"
        elif trained and number in donated:
            settler.kinds[var] = "optimizer"
        elif var.spec.ndim:
            settler.open.add(var)
            settler.made_of[var] = var
    for occurrence in program.graph.unrolled():
        if not settler.open:
            break
        settler.visit(occurrence)
    return [settler.kinds.get(var, "weights" if var in trained else "activations") for var in sources]


class _Settler:
    def __init__(self, trained: set[Var]) -> None:
        self.kinds: dict[Arg, Kind] = {}
        self.open: set[Var] = set()
        self.made_of: dict[Arg, Var] = {}
        """For each value that is made of one open source alone, that source."""
        self._trained = trained

    def visit(self, at: Occurrence[Operation]) -> None:
        known: dict[int, Kind] = {}
        unknown: dict[int, Var] = {}
        for position, arg in enumerate(at.args):
            if (source := self.made_of.get(arg)) and source in self.open:
                unknown[position] = source
            elif arg and arg.spec.ndim and (kind := self.kinds.get(source or arg)):
                known[position] = kind
        if not known and len(sources := set(unknown.values())) == 1:
            self.made_of.update(dict.fromkeys(at.results, sources.pop()))
            return
        if unknown:
            known |= self._settle(at.step, known, unknown)
        if at.step.scope.phase == "backward":
            self.kinds.update(dict.fromkeys(at.results, "gradients"))
        elif known:
            self.kinds.update(dict.fromkeys(at.results, made_of(known.values())))

    def _settle(self, step: Operation, known: dict[int, Kind], unknown: dict[int, Var]) -> dict[int, Kind]:
        """Operands go by position. If none is known to be data, one of the open ones is.

        So is any other that shares the data's outermost dim, as the keys do that of the queries.
        """

        def likeness_to_data(position: int) -> tuple[bool, bool, int, int]:
            var = unknown[position]
            return var not in self._trained, var.spec.dtype.kind in "ib", var.spec.ndim, -position

        updating = step.scope.phase == "forward" and not {"gradients", "optimizer"}.isdisjoint(known.values())
        data = [position for position, kind in known.items() if kind == "activations"]
        lead, dims = data[0] if data else max(unknown, key=likeness_to_data), step.call.signature.inputs
        rows = set(factors_of((dims[lead] or ())[:1]))
        for position, var in unknown.items():
            if var in self._trained:
                self.kinds[var] = "activations" if position == lead and not known else "weights"
            elif updating:
                self.kinds[var] = "optimizer"
            else:
                shares_rows = position == lead or not rows.isdisjoint(factors_of(dims[position] or ()))
                self.kinds[var] = "activations" if shares_rows else "weights"
            self.open.discard(var)
        return {position: self.kinds[var] for position, var in unknown.items()}
