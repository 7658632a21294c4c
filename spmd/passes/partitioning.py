"""Shares a program out among the stages and the phases, and adds the sends between them.

Most steps have one place. The others *float*: each stage that needs such a value makes it for itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from spmd.ir.nodes import Accumulate, Apply, Operation, Output, Send, Stack, Take, passage, rewired
from spmd.ir.program import Program
from spmd.ir.tasks import LOOP, Part, TaskPhase
from spmd.ir.values import Var
from spmd.mesh.blocks import volume
from spmd.mesh.errors import SpmdError

from .dead_code import leading_to


def partition(program: Program) -> Program:
    if program.settings.stages == 1 and not program.loops:
        return program
    looped = _looped(program)
    builder = _Builder(program, set(looped))
    builder.add_loop(_place_loop(program, looped))
    builder.add_update()
    outputs = builder.add_outputs()
    return replace(program, outputs=outputs, homes=builder.homes()).with_parts(builder.parts())


def _looped(program: Program) -> Sequence[Operation]:
    """Without micro-batches, the loop is what leads to a gradient or to a stage's FLOPs."""
    if program.loops:
        return next(program.operations[span] for part, span in program.spans() if part.looped)

    def is_goal(step: Operation) -> bool:
        computes = bool(step.call.signature.flops) and step.origin in program.stages
        return computes or step.scope.phase != "forward"

    return leading_to(program.operations, is_goal)


def _place_loop(program: Program, steps: Sequence[Operation]) -> dict[Operation, Part]:
    """Values flow up the stages in the forward pass and down in the backward pass, whatever the marks say."""
    settings = program.settings
    placed: dict[Operation, Part] = {}
    made: dict[Var, Part] = {}
    default, deferring = 0 if settings.stages == 1 else None, settings.schedule == "zero_bubble"
    for step in steps:
        given = list(filter(None, map(made.get, step.variables)))
        stage = program.stages.get(step.origin, default)
        if isinstance(step, Take) or (
            stage is None and not given and not isinstance(step, Accumulate | Stack)
        ):
            continue
        if stage is None:
            stage = (
                made[_largest(var for var in step.variables if var in made)].stage
                if given
                else settings.stages - 1
            )
        place = _earliest(
            stage, step.scope.phase == "forward", deferring and _is_weight_gradient(step), *given
        )
        if place is None:
            raise SpmdError(f"{step.scope}: this joins weight gradients of two stages; use another schedule")
        placed[step] = place
        for var in step.results:
            made[var] = place
    return placed


@lru_cache(maxsize=4096)
def _earliest(stage: int, forward: bool, deferrable: bool, *given: Part) -> Part | None:
    """The part for a step of this stage whose arguments are made in the `given` ones, if there can be one."""
    late = [place for place in given if place.phase != "forward"]
    if forward and not late:
        return Part(max([stage, *(place.stage for place in given)]), "forward")
    stage = min([stage, *(place.stage for place in late)])
    deferred = {place.stage for place in late if place.phase == "weight"}
    return None if deferred - {stage} else Part(stage, "weight" if deferred or deferrable else "backward")


def _is_weight_gradient(step: Operation) -> bool:
    """Whether it has FLOPs, and gives only sums over the micro-batches, for which no other stage waits."""
    if not (isinstance(step, Apply) and step.microbatched and step.call.signature.flops):
        return False
    return step.call.outputs == step.microbatched.whole.outputs


@lru_cache(maxsize=4096)
def part_order(part: Part) -> tuple[int, int, int]:
    """Sorts the parts as they would run for a single micro-batch."""
    phase = ("prepare", *LOOP, "update").index(part.phase)
    return phase, part.round, -part.stage if part.phase in ("backward", "weight") else part.stage


def _largest(values: Iterable[Var]) -> Var:
    return max(values, key=lambda var: volume(var.spec.shape))


class _Builder:
    """Writes the steps of each place."""

    def __init__(self, program: Program, looped: set[Operation]) -> None:
        self._program, self._settings, self._looped = program, program.settings, looped
        self._positions = {step: index for index, step in enumerate(program.operations)}
        self._makers = {var: step for step in program.operations for var in step.results}
        self._steps: dict[Part, list[Operation]] = defaultdict(list)
        self._sends: dict[Part, list[Operation]] = defaultdict(list)
        self._places: dict[Var, Part] = {}
        """Where each value that does not float is made, and where each copy arrives."""
        self._rounds: dict[Var, int] = {}
        """In which round each floating value is made, and each copy of one."""
        self._copies: dict[tuple[int, bool], dict[Var, Var]] = defaultdict(dict)
        """For a stage and whether it is in the loop, the values that it has received or made for itself."""
        self._users: dict[Var, dict[int, None]] = defaultdict(dict)
        """The sub-meshes that have each source and each floating value, in the order in which they asked."""

    def add_loop(self, placed: dict[Operation, Part]) -> None:
        self._places.update((var, place) for step, place in placed.items() for var in step.results)
        for step, place in sorted(placed.items(), key=lambda entry: part_order(entry[1])):
            self._add(step, place)

    def add_update(self) -> None:
        for step in self._program.operations:
            if step.results[0] in self._places or not self._users.keys().isdisjoint(step.results):
                continue
            if (submesh := self._submesh_for(step)) is not None:
                place = self._add(step, Part(submesh, "update"))
                for var in step.results:
                    self._places[var] = place

    def add_outputs(self) -> tuple[Output, ...]:
        """A result that takes an input's place goes to every sub-mesh that has that input."""
        sources, donations = self._program.sources, self._settings.donations
        donors = {number: self._users[sources[donor].results[0]] for number, donor in donations.items()}
        made = []
        for output in self._program.outputs:
            submesh = self._home(output.value)
            submesh = next(iter(donors.get(output.number, ())), 0) if submesh is None else submesh
            self._gather([output.value], Part(submesh, "update"))
            made.append(submesh)
        outputs: list[Output] = []
        while True:  # a result may need an input somewhere new, and so that input's heir too
            count, outputs = len(outputs), []
            for output, own in zip(self._program.outputs, made, strict=True):
                users = donors.get(output.number, {})
                users |= {} if users else {own: None}
                for submesh in sorted(users):
                    _, renamed = self._gather([output.value], Part(submesh, "update"))
                    outputs.append(rewired(output, renamed, submesh=submesh))
            if len(outputs) == count:
                return tuple(outputs)

    def homes(self) -> dict[Var, tuple[int, ...]]:
        return {var: tuple(sorted(self._users[var])) or (0,) for var in self._program.graph.params}

    def parts(self) -> list[tuple[Part, list[Operation]]]:
        """Every stage has each phase that any has."""
        phases: set[TaskPhase] = {"prepare", "update", *(place.phase for place in self._steps)}
        counts = {
            phase: self._settings.stages if phase in LOOP else len(self._settings.submeshes)
            for phase in phases
        }
        places = {Part(stage, phase) for phase, count in counts.items() for stage in range(count)}
        return [
            (place, self._steps[place] + self._sends[place])
            for place in sorted(places | self._steps.keys(), key=part_order)
        ]

    def _submesh_for(self, step: Operation) -> int | None:
        """A step of the update goes to its largest argument. While that has no home, the step floats."""
        if step.scope.phase == "forward" and step.origin in self._program.stages:
            return self._settings.submesh(self._program.stages[step.origin])
        places = set(map(self._places.get, step.variables))
        if len(places) == 1 and (place := places.pop()):
            return self._settings.submesh(place.stage)
        size = max([volume(var.spec.shape) for var in step.variables], default=0)
        largest = [var for var in step.variables if volume(var.spec.shape) == size]
        homes = map(self._home, sorted(largest, key=lambda var: var not in self._places))
        return next((home for home in homes if home is not None), None)

    def _home(self, var: Var) -> int | None:
        if var in self._places:
            return self._settings.submesh(self._places[var].stage)
        return next(iter(self._users.get(var, ())), None)

    def _add(self, step: Operation, place: Part) -> Part:
        place, renamed = self._gather(step.variables, place)
        self._steps[place].append(rewired(step, renamed) if renamed else step)
        return place

    def _gather(self, values: Sequence[Var], place: Part) -> tuple[Part, dict[Var, Var]]:
        """Bring values to a place. Returns it with the round in which they are there, and their copies."""
        renamed: dict[Var, Var] = {}
        floating: dict[Operation, None] = {}
        pending = list(values)
        while pending:
            var = pending.pop()
            if made := self._places.get(var):
                copy = var if made == place else self._received(var, place)
                if place.phase == "update" and self._places[copy].round > place.round:
                    place = place._replace(round=self._places[copy].round)
                if copy is not var:
                    renamed[var] = copy
                continue
            self._users[var][self._settings.submesh(place.stage)] = None
            if maker := self._makers.get(var):
                if own := self._copies_of(maker, place).get(var):
                    renamed |= {} if own is var else {var: own}
                    if self._rounds[own] > place.round:
                        place = place._replace(round=self._rounds[own])
                elif maker not in floating:
                    floating[maker] = None
                    pending += maker.variables
        for step in sorted(floating, key=self._positions.__getitem__) if floating else ():
            self._add_floating(step, place, renamed)
        return place, renamed

    def _add_floating(self, step: Operation, reader: Part, renamed: dict[Var, Var]) -> None:
        """The first stage that needs it gets the step itself, and any other a copy."""
        ahead = reader.looped and step not in self._looped
        place = Part(self._settings.submesh(reader.stage), "prepare") if ahead else reader
        if step.results[0] in self._rounds:
            renamed |= {var: Var(var.spec) for var in step.results}
        own = rewired(step, renamed) if renamed else step
        self._copies_of(step, reader).update(zip(step.results, own.results, strict=True))
        self._rounds.update(dict.fromkeys(own.results, place.round))
        self._steps[place].append(own)

    def _copies_of(self, floating: Operation, place: Part) -> dict[Var, Var]:
        if place.looped and floating in self._looped:
            return self._copies[place.stage, True]
        return self._copies[self._settings.submesh(place.stage), False]

    def _received(self, var: Var, place: Part) -> Var:
        """The value as a place has it. It is sent at the end of the part that makes it."""
        origin, looped = self._places[var], place.looped
        if not looped and origin.looped:
            origin = Part(self._settings.submesh(origin.stage), "update")
        if origin.stage == place.stage:
            return var
        copies = self._copies[place.stage, looped]
        if var not in copies:
            copy = copies[var] = Var(var.spec)
            call, scope = passage("send", var.spec, var.spec), self._makers[var].scope
            self._sends[origin].append(Send(call, (var,), (copy,), scope, stage=place.stage))
            self._places[copy] = place if looped else place._replace(round=origin.round + 1)
            self._steps.setdefault(self._places[copy], [])
        return copies[var]
