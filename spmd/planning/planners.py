"""`plan` and `search`: from a function to a plan."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from numbers import Real
from time import monotonic
from typing import Any

from spmd.cost.hardware import Hardware, OneNodeWarning
from spmd.cost.pricing import Prices
from spmd.cost.software import USUAL_OVERLAP, Software
from spmd.ir.program import Program
from spmd.ir.settings import Pipeline
from spmd.ir.tracing import trace
from spmd.mesh.errors import SpmdError
from spmd.mesh.files import read_size
from spmd.mesh.process_mesh import ProcessMesh
from spmd.passes.order import to_instructions
from spmd.transport.transport import current

from .drafts import best_draft
from .plans import Plan, Reference
from .recomputing import Found, Levels, LevelSearch
from .settings import configured

TIME_LIMIT = 60.0


def plan(
    fn: Callable[..., Any],
    *args: Any,
    outputs: Any = None,
    mesh: ProcessMesh | None = None,
    hardware: Hardware | str | None = None,
    strict: bool = False,
    regather: bool = False,
    donate: Mapping[int, int] | None = None,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] | None = None,
    pipeline: Pipeline | None = None,
    fuse: bool = False,
    overlap: bool = True,
) -> Plan:
    """Trace `fn` and spread layouts forwards and backwards from whatever is pinned.

    An argument is a spec, a DistTensor or an array; an array or a spec without a mesh is open.
    `outputs` pins the results' layouts, nested alike, with None for open.
    With `strict`, a reshard that moves data and that no pin asks for is an error.
    With `fuse`, each chain of elementwise ops is priced as one kernel, as a compiler would make it.
    Without `overlap`, compute waits for every gather, reduction and send, and no buffer is held for that.

    For a training step:
    regather: a gathered input is freed after the forward pass, and gathered again for the backward pass.
    donate: `{0: 1}` says that argument 0 comes back as result 1, in the same layouts and buffers.
    microbatches: into how many pieces to cut dim 0 of the arguments in `batch_argnums`, by default the last.
    pipeline: a `Pipeline`. No spec names its mesh dim.
    """
    with without_collections():
        reference = Reference(fn, trace(fn, args, outputs))
        program = configured(reference.program, mesh, donate, microbatches, batch_argnums, pipeline)
        prices = _prices(program, hardware, fuse, overlap)
        draft = best_draft(program, prices, strict, bool(regather))
        found = Plan(reference, draft.graph.program, draft.executable, prices)
    if strict:
        _refuse_implicit_reshards(found)
    return found


def search(
    fn: Callable[..., Any],
    *args: Any,
    outputs: Any = None,
    mesh: ProcessMesh | None = None,
    hardware: Hardware | str | None = None,
    memory_limit: float | str | None = None,
    time_limit: float | None = TIME_LIMIT,
    progress: Callable[[str], None] | None = None,
    donate: Mapping[int, int] | None = None,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] | None = None,
    pipeline: Pipeline | None = None,
    fuse: bool = False,
    overlap: bool = True,
) -> Plan:
    """Choose every op's strategy, and every open layout, for the least estimated time.

    Arguments are as for `plan`. `memory_limit` is in bytes a rank, or text such as "80GB".
    To stay within it, the search regathers weights and recomputes layers where that is fastest.
    After `time_limit` seconds the best plan so far is returned; `plan.gap` says how far off it may be.
    `progress` is called with a line of text at each stage.
    """
    if time_limit is not None and not (isinstance(time_limit, Real) and float(time_limit) >= 0):
        raise SpmdError(f"time_limit must be a number of seconds, or None for no limit, not {time_limit!r}")
    if progress is not None and not callable(progress):
        raise SpmdError(
            f"progress must be a function that takes a line of text, such as print, not {progress!r}"
        )
    deadline = monotonic() + (inf if time_limit is None else float(time_limit))
    limit = None if memory_limit in (None, inf) else read_size(memory_limit, "memory_limit")
    reference = Reference(fn, trace(fn, args, outputs))
    program = configured(reference.program, mesh, donate, microbatches, batch_argnums, pipeline)
    prices = _prices(program, hardware, fuse, overlap)
    levels = Levels(best_draft(program, prices, limit=limit).program, limited=limit is not None)
    # A time limit makes the outcome depend on the clock, so one process searches and tells the others.
    transport = current()
    transport.note("search", program.name, len(program.steps), prices.mesh, limit)
    outcome: Found | SpmdError | None = None
    if transport.index == 0:
        try:
            outcome = LevelSearch(levels, prices, limit, deadline, progress or (lambda _: None)).run()
        except SpmdError as refusal:
            outcome = refusal
    outcome = transport.gather(outcome)[0]
    if isinstance(outcome, SpmdError):
        raise outcome
    assert outcome is not None
    graph, decision = levels.read(outcome)
    return Plan(reference, graph.program, to_instructions(graph, prices, decision), prices, outcome.gap)


@contextmanager
def without_collections() -> Iterator[None]:
    """A plan is many small objects that all stay alive, so looking for garbage among them only costs time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # the new objects join the old ones, unexamined
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()


def _prices(program: Program, hardware: Hardware | str | None, fuse: bool, overlap: bool) -> Prices:
    settings = program.settings
    assert settings.mesh
    machine = Hardware.load(hardware)
    if text := machine.warning(settings.mesh.size):
        warnings.warn(text, OneNodeWarning, stacklevel=3)
    software = Software(fuse=bool(fuse), overlap=USUAL_OVERLAP if overlap else frozenset())
    return Prices(settings.mesh, machine, settings.along, software)


def _refuse_implicit_reshards(found: Plan) -> None:
    for step in found.steps:
        if step.work.implicit and step.bytes != 0:
            raise SpmdError(
                f"{step.scope}: {step.inputs[0]} needs a reshard ({step.kind}) to {step.outputs[0]}; "
                f"{step.reason}. Ask for it with spmd.reshard or outputs=, or plan without strict"
            )
