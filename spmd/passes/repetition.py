"""Makes the executable of a deep model from that of a short one, which has each distinct block once.

In the short executable every block is a pipeline stage of its own, so its fragments say what the block does
in each phase, and its sends say what blocks hand to each other. Each fragment becomes a body. A stage of the
deep model invokes those of its blocks, and a send stays only where it leaves the stage.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from typing import NamedTuple

from spmd.ir.graph import NO_OVERRIDES, Graph, Invoke, Overrides
from spmd.ir.instructions import Binding, Compute, Executable, Fragment, Instruction, Start, Wait
from spmd.ir.nodes import Apply, Seed
from spmd.ir.program import Program, numbered_specs
from spmd.ir.settings import Settings
from spmd.ir.tasks import Part
from spmd.ir.values import Var

from .partitioning import part_order


@dataclass(eq=False, slots=True)
class _Use:
    """One of the deep model's blocks."""

    place: int
    block: int
    """The short model's block that it is like."""
    stage: int
    buffers: dict[Var, Var] = field(default_factory=dict)
    """What it has for the short executable's buffers."""
    overrides: Overrides = NO_OVERRIDES


class _Piece(NamedTuple):
    """A fragment of the short executable."""

    body: Graph[Instruction]
    sends: list[Start]


def repeat_blocks(
    program: Program, short: Executable, stages: Sequence[Sequence[int]], settings: Settings
) -> Executable:
    """`stages` lists the blocks of each stage by their numbers in `program`, whose lowering `short` is.

    The first and the last block stand once. Any other takes one tensor from the block before it and gives a
    like one to the next, and so with their gradients. A donated argument is a list with an entry for each
    block, as is any result that has more than one tensor. The other arguments are shared.
    """
    places = count()
    uses = [_Use(next(places), block, stage) for stage, blocks in enumerate(stages) for block in blocks]
    _deal_seeds(short, uses)
    donated = {program.argnums[donor] for donor in short.settings.donations.values()}
    inputs = _numbered(short.params, program.argnums, donated, uses)
    params = _bind_params(short, uses, inputs, settings)
    fragments = _Joiner(short, uses, settings).fragments()
    positions = numbered_specs(program.results if isinstance(program.results, tuple) else ())
    outputs = _numbered(short.results, positions, set(positions), uses)
    results = [
        Binding(outputs[use, number], settings.submesh(use.stage), use.buffers[var])
        for use, (number, _, var) in _for_each_use(short.results, uses)
    ]
    donors = short.settings.donations
    settings = replace(
        settings,
        batch=frozenset([new for (_, old), new in inputs.items() if old in short.settings.batch]),
        donations={new: inputs[use, donors[old]] for (use, old), new in outputs.items() if old in donors},
    )
    return Executable(settings, params, fragments, tuple(sorted(results, key=lambda end: end.number)))


def _for_each_use(bindings: Sequence[Binding], uses: Sequence[_Use]) -> Iterator[tuple[_Use, Binding]]:
    own = defaultdict(list)
    for binding in bindings:
        own[binding.submesh].append(binding)
    return ((use, binding) for use in uses for binding in own[use.block])


def _numbered(
    bindings: Sequence[Binding], positions: Sequence[int], listed: set[int], uses: Sequence[_Use]
) -> dict[tuple[_Use, int], int]:
    """For a use and an input or an output of its block, the number that this has in the deep model.

    `positions` has the argument or the result that each is part of. The `listed` ones grow with the model.
    """
    keys = {
        (use, number): (positions[number], use.place if positions[number] in listed else 0, number)
        for use, (number, _, _) in _for_each_use(bindings, uses)
    }
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values())))}
    return {end: numbers[key] for end, key in keys.items()}


def _bind_params(
    short: Executable, uses: Sequence[_Use], inputs: dict[tuple[_Use, int], int], settings: Settings
) -> tuple[Binding, ...]:
    buffers: dict[tuple[int, int], Var] = {}
    for use, (number, _, var) in _for_each_use(short.params, uses):
        use.buffers[var] = buffers.setdefault(
            (inputs[use, number], settings.submesh(use.stage)), Var(var.spec)
        )
    return tuple([Binding(*place, buffers[place]) for place in sorted(buffers)])


def _deal_seeds(short: Executable, uses: Sequence[_Use]) -> None:
    """Each use draws what its block would in a trace of the deep model."""
    drawing: list[dict[Apply, int]] = [{} for _ in short.settings.submeshes]
    for fragment in short.fragments:
        for step in fragment.instructions:
            node = step.node if isinstance(step, Compute) else None
            if isinstance(node, Apply) and node.seed and not node.seed.fixed:
                drawing[fragment.part.stage][node] = node.seed.number
    draws = [len(set(numbers.values())) for numbers in drawing]
    firsts = list(accumulate(draws, initial=0))
    for use, first in zip(uses, accumulate([draws[use.block] for use in uses], initial=0), strict=False):
        if shift := first - firsts[use.block]:
            use.overrides = Overrides(
                {}, {n: Seed(at + shift, False) for n, at in drawing[use.block].items()}
            )


class _Joiner:
    def __init__(self, short: Executable, uses: Sequence[_Use], settings: Settings) -> None:
        self._uses, self._settings = uses, settings
        self._pieces = _pieces(short)
        self._handed: dict[Part, Var] = {
            part._replace(stage=send.receiver): send.target
            for part, piece in self._pieces.items()
            for send in piece.sends
            if part.looped and send.receiver is not None and abs(send.receiver - part.stage) == 1
        }
        """What a block gets from its neighbour."""

    def fragments(self) -> tuple[Fragment, ...]:
        members: dict[Part, list[_Use]] = defaultdict(list)
        for phase in {part._replace(stage=0) for part in self._pieces}:
            for use in reversed(self._uses) if phase.phase in ("backward", "weight") else self._uses:
                stage = use.stage if phase.looped else self._settings.submesh(use.stage)
                members[phase._replace(stage=stage)].append(use)
        return tuple([self._fragment(part, members[part]) for part in sorted(members, key=part_order)])

    def _fragment(self, part: Part, uses: Sequence[_Use]) -> Fragment:
        steps: list[Instruction | Invoke[Instruction]] = []
        sends: list[Instruction] = []
        for use in uses:
            if not (piece := self._pieces.get(own := Part(use.block, part.phase, part.round))):
                continue
            body, buffers = piece.body, use.buffers
            if body.steps:
                results = tuple([Var(var.spec) for var in body.results])
                steps.append(
                    Invoke(body, tuple([buffers[var] for var in body.params]), results, use.overrides)
                )
                buffers.update(zip(body.results, results, strict=True))
            for send in piece.sends:
                sends += self._send(send, own, use)
        return Fragment(part, (*steps, *sends))

    def _send(self, send: Start, part: Part, use: _Use) -> list[Instruction]:
        assert send.receiver is not None
        if part.looped and abs(send.receiver - part.stage) == 1:
            receiver = self._uses[use.place + send.receiver - part.stage]
            arrival = self._handed[part._replace(stage=receiver.block)]
        else:
            receiver, arrival = self._uses[0 if send.receiver == 0 else -1], send.target
        source, submesh = use.buffers[send.source], self._settings.submesh(receiver.stage)
        assert source.spec == arrival.spec, f"blocks hand on both {source.spec} and {arrival.spec}"
        if submesh == self._settings.submesh(use.stage):
            receiver.buffers[arrival] = source
            return []
        target = receiver.buffers[arrival] = Var(source.spec)
        reshard = replace(send.reshard, reason=f"stage {receiver.stage} reads it")
        return [Start(send.node, reshard, send.step, source, target, submesh), Wait(source, target)]


def _pieces(short: Executable) -> dict[Part, _Piece]:
    """A body takes what its steps read of others, and gives what others read of it."""
    steps: dict[Part, list[Instruction]] = {}
    sends: dict[Part, list[Start]] = {}
    taken: dict[Part, list[Var]] = {}
    for fragment in short.fragments:
        part, instructions = fragment.part, list(fragment.graph.counts())
        sends[part] = [step for step in instructions if isinstance(step, Start) and step.receiver is not None]
        sent = {send.target for send in sends[part]}
        steps[part] = [s for s in instructions if not (isinstance(s, Start | Wait) and s.target in sent)]
        made = {var for step in steps[part] for var in step.results}
        read = [arg for step in steps[part] for arg in step.args if isinstance(arg, Var)]
        taken[part] = [var for var in dict.fromkeys(read) if var not in made]
    needed = {send.source for own in sends.values() for send in own}.union(
        short.graph.results, *taken.values()
    )
    pieces = {}
    for part, own in steps.items():
        given = [var for step in own for var in step.results if var in needed]
        pieces[part] = _Piece(Graph(tuple(taken[part]), tuple(own), tuple(given)), sends[part])
    return pieces
