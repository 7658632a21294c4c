"""Runs instructions on real blocks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from spmd.ir.graph import Occurrence
from spmd.ir.instructions import Compute, Executable, Fragment, Instruction, Start, Wait, released
from spmd.ir.nodes import Accumulate, Apply, BatchCut, Constant, Take
from spmd.ir.program import Program
from spmd.ir.values import Arg, Literal, ShapeOf, Var, blank
from spmd.mesh.dtypes import Array
from spmd.mesh.errors import SpmdError
from spmd.mesh.spec import TensorSpec
from spmd.rules.calls import Call, bind
from spmd.rules.declaration import wants_context
from spmd.runtime import fingerprints
from spmd.runtime.accumulation import accumulate, stack, take
from spmd.runtime.backends import active
from spmd.runtime.dist_tensor import DistTensor, fingerprint_of, laid_out, run_strategy
from spmd.runtime.microbatches import Microbatch, MicrobatchCall
from spmd.runtime.moving import start_step
from spmd.tensor.scopes import Scope
from spmd.tensor.seeds import draw_seeds
from spmd.transport.base import Blocks, Pending, done
from spmd.transport.traffic import agreed
from spmd.transport.transport import current

from .prepared import Move, ReadyOp, on_mesh, prepared
from .unknown_dims import has_unknown_dims, refuse_stretching, run_at_size

Operands: TypeAlias = Sequence[DistTensor | Array | None]


class Executed(NamedTuple):
    """An op that has run, or a step of a reshard whose data has arrived."""

    instruction: Compute | Start
    scope: Scope
    call: Call
    """As it is bound in this run, with its real sizes and its seed."""
    operands: Operands
    results: list[DistTensor]


Observer: TypeAlias = Callable[[Executed], None]


class Outcome(NamedTuple):
    outputs: list[DistTensor]
    peak: int
    """The most bytes that the blocks of one of this process's ranks had at once, if it was observed."""


def place_sources(
    program: Program, executable: Executable, inputs: Iterable[Array | DistTensor]
) -> list[DistTensor]:
    """The inputs and the constants, for each of the executable's parameters."""
    given, meshes = iter(inputs), executable.settings.submeshes
    values = [source.data if isinstance(source, Constant) else next(given) for source in program.sources]
    return [
        laid_out(values[number], on_mesh(meshes[submesh], var.spec.with_shape(values[number].shape)))
        for number, submesh, var in executable.params
    ]


def run_executable(
    program: Program, executable: Executable, sources: Sequence[DistTensor], observer: Observer | None = None
) -> Outcome:
    """Every process walks the same order of tasks, and works on the ranks that it holds."""
    first_seed, own = draw_seeds(program.draws), prepared(executable)
    name = f"{program.name} #{own.checksum:08x}" + f" with the seed {first_seed}" * bool(program.draws)
    given = fingerprints.combined(*map(fingerprint_of, sources)) if current().size > 1 else None
    run = current().note("run the plan of", name, tensor=given)
    machine = _Machine(executable, first_seed, observer, fingerprints.of_result(run, given))
    copies: dict[int, list[DistTensor]] = defaultdict(list)
    with agreed(active().name):
        machine.store(executable.graph.params, sources, machine.shared)
        for fragment, microbatch in executable.walk():
            machine.run(fragment, microbatch)
        for number, _, var in executable.results:
            copies[number].append(machine.buffer(var))
        machine.drain()
    outputs = [
        DistTensor(
            on_mesh(spec.process_mesh, own[0].spec), _joined(own), fingerprints.of_result(run, given, index)
        )
        for index, (own, spec) in enumerate(
            zip(copies.values(), executable.specs(executable.results), strict=True)
        )
    ]
    return Outcome(outputs, machine.peak)


def _joined(copies: Sequence[DistTensor]) -> Blocks:
    return {rank: block for copy in copies for rank, block in copy.blocks.items()}


class _Machine:
    """A buffer is held from its Wait or its op until it is freed, by its micro-batch or in `shared`.

    Of a send, the data is waited for only when it is first read, or else the stages could not overlap.
    """

    def __init__(
        self, executable: Executable, first_seed: int, observer: Observer | None, fingerprint: int | None
    ) -> None:
        self._executable, self._first_seed, self._observer = executable, first_seed, observer
        self._prepared, self._fingerprint = prepared(executable), fingerprint
        self.shared: dict[Arg, DistTensor] = {}
        self.peak = 0
        self._microbatches: dict[int, dict[Arg, DistTensor]] = defaultdict(dict)
        self._own, self._mesh = self.shared, executable.settings.submeshes[0]
        self._microbatch = Microbatch(0, executable.settings.microbatches, self._prepared.segments)
        self._shapes: dict[Arg, TensorSpec] = {}
        """Of the buffers, freed or not."""
        self._held = Counter[int]()
        """The bytes of each rank."""
        self._started: dict[Arg, tuple[Start, Scope, DistTensor]] = {}
        self._in_flight: dict[int, tuple[DistTensor, Pending[Blocks]]] = {}
        """The tensors that still lack their blocks, by their ids."""

    def run(self, fragment: Fragment, microbatch: int) -> None:
        executable = self._executable
        self._mesh = executable.settings.submeshes[executable.submesh(fragment)]
        self._own = self._microbatches[microbatch] if executable.runs(fragment) > 1 else self.shared
        self._microbatch = self._microbatch._replace(number=microbatch)
        for occurrence in self._prepared.unrolled(fragment):
            self._execute(occurrence)

    def store(
        self, buffers: Sequence[Arg], tensors: Sequence[DistTensor], holder: dict[Arg, DistTensor]
    ) -> None:
        for var, tensor in zip(buffers, tensors, strict=True):
            holder[var], self._shapes[var] = tensor, tensor.spec
            if self._observer:
                self._hold(_sizes(tensor))

    def _hold(self, sizes: dict[int, int]) -> None:
        self._held.update(sizes)
        self.peak = max([self.peak, *self._held.values()])

    def buffer(self, var: Arg) -> DistTensor:
        tensor = self._own[var] if var in self._own else self.shared[var]
        return self._arrived(tensor) if self._in_flight else tensor

    def drain(self) -> None:
        for tensor, _ in list(self._in_flight.values()):
            self._arrived(tensor)

    def _arrived(self, tensor: DistTensor) -> DistTensor:
        if entry := self._in_flight.pop(id(tensor), None):
            tensor.blocks = entry[1]()
        return tensor

    def _execute(self, occurrence: Occurrence[Instruction]) -> None:
        instruction, args = occurrence.step, occurrence.args
        if isinstance(instruction, Start):
            scope, target = occurrence.overrides.scope(instruction.node), self._start(instruction, args[0])
            self._started[occurrence.results[0]] = instruction, scope, target
        elif isinstance(instruction, Wait):
            self._wait(*args)
        elif not isinstance(instruction, Compute):
            self._release(instruction, args)
        elif isinstance(instruction.node, Apply):
            self._apply(instruction, instruction.node, occurrence)
        else:
            if instruction.overwrites is not None and occurrence.results[0] not in self.shared:
                self._take_over(args[instruction.overwrites], occurrence.results[0])
            self._cut_or_collect(instruction, self.buffer(args[0]), occurrence.results[0])

    def _release(self, instruction: Instruction, args: Sequence[Arg]) -> None:
        for var in released(instruction, args):
            tensor = self._own.pop(var)
            if self._observer:
                self._held.subtract(_sizes(tensor))

    def _start(self, start: Start, var: Arg) -> DistTensor:
        source = self.buffer(var)
        key, moves = (start, source.spec), self._prepared.moves
        if key not in moves:
            mesh = (
                self._mesh if start.receiver is None else self._executable.settings.submeshes[start.receiver]
            )
            moves[key] = Move.of(start, source.spec, mesh)
        (steps, spec), pending = moves[key], done(source.blocks)
        for step in steps:
            pending = start_step(step, pending())
        target = DistTensor(spec, {}, self._fingerprint)
        self._in_flight[id(target)] = target, pending
        if self._observer and start.receiver is None:
            self._hold(_room(spec, source))
        return target

    def _wait(self, source_var: Arg, target_var: Arg) -> None:
        source, (start, scope, target) = self.buffer(source_var), self._started.pop(target_var)
        if start.receiver is None or self._observer:
            self._arrived(target)
        if self._observer and start.receiver is None:
            self._held.subtract(_room(target.spec, source))
        self.store([target_var], [target], self._own)
        if self._observer:
            self._observer(Executed(start, scope, start.node.call, [source], [target]))

    def _take_over(self, donated: Arg, result: Var) -> None:
        """Later micro-batches read the blocks that the earlier write to, which must not be the caller's."""
        given = self._arrived(self.shared[donated])
        own = DistTensor(given.spec, {rank: active().copy(block) for rank, block in given.blocks.items()})
        self._held.subtract(_sizes(given))
        self.store([result], [own], self.shared)
        self.shared[donated] = own

    def _cut_or_collect(self, instruction: Compute, tensor: DistTensor, result: Var) -> None:
        node, earlier = instruction.node, self.shared.get(result)
        if isinstance(node, Take):
            return self.store([result], [take(tensor, node.dim, self._microbatch)], self._own)
        if isinstance(node, Accumulate):
            total = accumulate(earlier, tensor, node.kind, self._microbatch.of)
        else:
            assert isinstance(node, BatchCut)
            total = stack(earlier, tensor, node.dim, self._microbatch)
        if earlier is None:
            self.store([result], [total], self.shared)

    def _apply(self, instruction: Compute, node: Apply, occurrence: Occurrence[Instruction]) -> None:
        try:
            if ready := self._ready(instruction, node, occurrence):
                inputs, call = list(ready.known), ready.sharded.call
                for index in ready.read:
                    inputs[index] = self.buffer(occurrence.args[index]).blocks
                results = [
                    DistTensor(spec, own, self._fingerprint) for spec, own in ready.sharded.run(inputs)
                ]
            else:
                call = self._bound(node, occurrence)
                results = self._compute(instruction, call, self._operands(occurrence))
        except SpmdError as error:
            raise type(error)(f"{occurrence.overrides.scope(node)}: {error}") from None
        operands = self._operands(occurrence) if self._observer else []
        self._release(instruction, occurrence.args)
        self.store(occurrence.results, results, self._own)
        if self._observer:
            self._observer(Executed(instruction, occurrence.overrides.scope(node), call, operands, results))

    def _ready(
        self, instruction: Compute, node: Apply, occurrence: Occurrence[Instruction]
    ) -> ReadyOp | None:
        """None for an op that draws random numbers or has unknown dims, which is bound anew in each run."""
        placed = node.microbatched and (instruction.strategy.spread or wants_context(node.call.op.kernel))
        literals = [
            arg for arg in occurrence.args if type(arg) is Literal
        ]  # a body's differ between its uses
        key, ops = (
            (instruction, self._mesh, placed and self._microbatch.number, *literals),
            self._prepared.ops,
        )
        if key not in ops:
            fixed = node.seed is None and not has_unknown_dims(node.call)
            ops[key] = (
                ReadyOp.of(instruction, occurrence.args, self._bound(node, occurrence), self._mesh)
                if fixed
                else None
            )
        return ops[key]

    def _operands(self, occurrence: Occurrence[Instruction]) -> Operands:
        return [self._operand(arg) for arg in occurrence.args]

    def _operand(self, arg: Arg) -> DistTensor | Array | None:
        if isinstance(arg, Literal):
            return arg.array
        if isinstance(arg, ShapeOf):
            return blank(self._shapes[arg.var])
        return None if arg is None else self.buffer(arg)

    def _bound(self, node: Apply, occurrence: Occurrence[Instruction]) -> Call:
        attrs = node.attrs_in_run(occurrence.overrides.seed(node), self._first_seed)
        if not node.microbatched:
            return bind(node.call.op, self._operands(occurrence), attrs)
        whole, factor = node.microbatched
        return MicrobatchCall.of(bind(whole.op, whole.inputs, attrs), factor, self._microbatch)

    def _compute(self, instruction: Compute, call: Call, operands: Operands) -> list[DistTensor]:
        if not has_unknown_dims(instruction.node.call):
            return run_strategy(call, self._mesh, instruction.strategy, operands)
        if self._prepared.differentiated:
            refuse_stretching(instruction.node.call, call)
        return run_at_size(instruction, call, self._mesh, operands)


def _room(target: TensorSpec, source: DistTensor) -> dict[int, int]:
    """What this process's ranks keep free while a collective is under way."""
    return {rank: prod(target.block_shape(rank)) * target.dtype.itemsize for rank in source.blocks}


def _sizes(tensor: DistTensor) -> dict[int, int]:
    return {rank: block.nbytes for rank, block in tensor.blocks.items()}
