"""When each fragment runs, with a clock for each sub-mesh, and where the time goes."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from spmd.ir.instructions import Executable, Fragment, Start
from spmd.ir.tasks import Part, Task, TaskPhase

from .actions import Actions
from .pricing import Prices
from .software import Overlap
from .streams import Event, MeshDims, Streams


class Slot(NamedTuple):
    """One run of a fragment, in seconds from the start of the step."""

    fragment: Fragment
    microbatch: int
    start: float
    end: float


class Breakdown(NamedTuple):
    """The seconds of the busiest sub-mesh. All but `hidden` add up to the step's."""

    compute: float
    recomputation: float
    launching: float
    """The device waits for the host."""
    exposed: dict[MeshDims, float]
    bubble: float
    hidden: dict[MeshDims, float]
    """Communication that compute covers."""


class _Neighbour(NamedTuple):
    """How the collectives of a phase outside the loop run beside the first or the last micro-batch."""

    overlap: Overlap
    kinds: tuple[str, ...]
    phases: tuple[TaskPhase, ...]


_NEIGHBOURS = {
    "prepare": _Neighbour("gathers", ("all_gather",), ("forward",)),
    "update": _Neighbour("reductions", ("all_reduce", "reduce_scatter"), ("backward", "weight")),
}


class _Timing(NamedTuple):
    """What the loop over tasks needs of a fragment."""

    submesh: int
    seconds: float
    sending: float
    arrivals: list[float]
    """For each micro-batch, when what it sends has arrived."""


class Timeline:
    """A fragment starts when its sub-mesh is free, and all that is sent to it has arrived."""

    def __init__(self, executable: Executable, prices: Prices) -> None:
        self._executable, self._prices = executable, prices
        self._actions = Actions(prices)
        self.kernel_seconds = self._actions.kernel_seconds
        self._streams = {f: Streams(f, self._actions, prices) for f in executable.fragments}
        self._hide_behind_loop()
        submeshes = len(executable.settings.submeshes)
        self._clocks, self._sent = [0.0] * submeshes, [0.0] * submeshes
        """When each sub-mesh is free, and when its link to the others is."""
        self._late = [0.0] * submeshes
        """How long each has waited for sends."""
        self._blocking = "sends" not in prices.software.overlap
        self._starts: list[float] = []
        self._arrivals: dict[Part, float] = defaultdict(float)
        once = [fragment for fragment in executable.fragments if not fragment.part.looped]
        self._run_once([fragment for fragment in once if fragment.part.phase == "prepare"])
        self._run_loop()
        self._run_once([fragment for fragment in once if fragment.part.phase != "prepare"])
        self.duration = max(self._clocks + self._sent)

    @cached_property
    def slots(self) -> list[Slot]:
        return [
            Slot(fragment, microbatch, start, start + self._streams[fragment].duration)
            for (fragment, microbatch), start in zip(self._executable.walk(), self._starts, strict=True)
        ]

    def events(self, fragment: Fragment) -> list[Event]:
        return sorted(self._streams[fragment].events(), key=lambda event: event.start)

    @cached_property
    def breakdown(self) -> Breakdown:
        executable = self._executable
        runs: list[list[tuple[Streams, int]]] = [[] for _ in self._clocks]
        for fragment, streams in self._streams.items():
            runs[executable.submesh(fragment)].append((streams, executable.runs(fragment)))
        busy = [sum(streams.duration * times for streams, times in own) for own in runs]
        busiest = busy.index(max(busy))
        exposed: dict[MeshDims, float] = defaultdict(float)
        talking: dict[MeshDims, float] = defaultdict(float)
        for streams, times in runs[busiest]:
            for dims, seconds in streams.talking.items():
                talking[dims] += times * seconds
                exposed[dims] += times * streams.exposed[dims]
            for send in streams.sends:
                talking[send.mesh_dims] += times * send.seconds
        if late := self._late[busiest]:
            exposed[next(send.mesh_dims for s in self._streams.values() for send in s.sends)] += late
        return Breakdown(
            sum(streams.computing * times for streams, times in runs[busiest]),
            sum(streams.recomputing * times for streams, times in runs[busiest]),
            sum(streams.launching * times for streams, times in runs[busiest]),
            dict(exposed),
            max(self.duration - busy[busiest] - late, 0.0),
            {dims: max(seconds - exposed.get(dims, 0.0), 0.0) for dims, seconds in talking.items()},
        )

    def _hide_behind_loop(self) -> None:
        """Weights arrive during the first forward pass, and gradients leave during the last backward pass.

        The largest collective stands for the first or the last, which nothing covers.
        """
        executable = self._executable
        looped: dict[tuple[int, str], float] = defaultdict(float)
        for fragment, streams in self._streams.items():
            looped[executable.submesh(fragment), fragment.part.phase] += streams.duration
        for fragment, streams in self._streams.items():
            beside = _NEIGHBOURS.get(fragment.part.phase)
            if beside and beside.overlap in self._prices.software.overlap and not fragment.part.round:
                window = sum(looped[executable.submesh(fragment), phase] for phase in beside.phases)
                times = streams.seconds_of(beside.kinds)
                if head_start := min(window, sum(times) - max(times, default=0.0)):
                    self._streams[fragment] = Streams(
                        fragment, self._actions, self._prices, beside.kinds, head_start
                    )

    def _timing(self, fragment: Fragment) -> _Timing:
        streams, executable = self._streams[fragment], self._executable
        sending = sum([send.seconds for send in streams.sends], 0.0)
        return _Timing(
            executable.submesh(fragment), streams.duration, sending, [0.0] * executable.runs(fragment)
        )

    def _run_once(self, fragments: list[Fragment]) -> None:
        for fragment in fragments:
            part = fragment.part
            arrival = self._run(self._timing(fragment), self._arrivals[part], 0.0)
            for step in fragment.instructions:
                if isinstance(step, Start) and step.receiver is not None:
                    reader = Part(step.receiver, part.phase, part.round + 1)
                    self._arrivals[reader] = max(self._arrivals[reader], arrival)

    def _run_loop(self) -> None:
        settings = self._executable.settings
        timings = {f.part: self._timing(f) for f in self._executable.fragments if f.part.looped}
        nothing = _Timing(0, 0.0, 0.0, [0.0] * settings.microbatches)
        pairs: dict[tuple[int, str], tuple[_Timing, _Timing]] = {}
        for part, timing in timings.items():
            before = Task(part.stage, part.phase, 0).previous(settings.stages)
            pairs[part.stage, part.phase] = timing, timings.get(before.part, nothing) if before else nothing
        for stage, phase, microbatch in self._executable.order:
            own, previous = pairs[stage, phase]
            if previous.submesh == own.submesh:
                previous = nothing
            own.arrivals[microbatch] = self._run(own, previous.arrivals[microbatch], previous.sending)

    def _run(self, timing: _Timing, ready: float, in_transit: float) -> float:
        """Its inputs are there at `ready`, after so long `in_transit`. Returns when its own sends arrive."""
        submesh, seconds, sending, _ = timing
        start = self._clocks[submesh]
        if ready > start:
            self._late[submesh] += min(ready - start, in_transit)
            start = ready
        self._starts.append(start)
        end = self._clocks[submesh] = start + seconds
        if not sending:
            return end
        arrival = self._sent[submesh] = max(end, self._sent[submesh]) + sending
        if self._blocking:
            self._late[submesh] += sending
            self._clocks[submesh] = arrival
        return arrival
