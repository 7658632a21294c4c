"""One run of a fragment, with a clock for compute and one for each group's collectives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from spmd.ir.graph import Invoke
from spmd.ir.instructions import Compute, Fragment, Instruction, Start
from spmd.ir.values import Arg

from .actions import Action, Actions, Await, Begin, Run
from .pricing import CONTENTION, Prices

COMPUTE = "compute"
COLLECTIVE_LAUNCHES = 2
"""A collective takes the host as long as so many kernels, with its events and its bookkeeping."""
HANDOVER_LAUNCHES = 160
"""The same for a blocking send and its receive, during which the device has nothing queued."""
JITTER = 2.5
"""Where the host and the device are about as fast, each holds the other up at times. So a fragment takes this
norm of their times, and not just the longer."""

MeshDims: TypeAlias = tuple[str, ...]


class Event(NamedTuple):
    """A kernel or a collective, in seconds from the start of its fragment."""

    instruction: Compute | Start
    stream: str
    """`compute`, or a collective's mesh dims with commas between."""
    start: float
    end: float


@dataclass(slots=True, eq=False)
class _Transfer:
    begin: Begin
    start: float
    end: float


class Streams:
    """Sends are only summed, since when they end matters to other fragments.

    The collectives of the kinds `early` have had `head_start` seconds in all before the fragment begins.
    """

    def __init__(
        self,
        fragment: Fragment,
        actions: Actions,
        prices: Prices,
        early: Sequence[str] = (),
        head_start: float = 0.0,
    ) -> None:
        self._actions, self._early, self._head_start = actions, early, head_start
        self.duration, self._launches = 0.0, 0
        self._last: dict[MeshDims, _Transfer] = {}
        self._under_way: dict[Arg | None, _Transfer] = {}
        self._runs: list[tuple[Run, float]] = []
        self._transfers: list[_Transfer] = []
        self.sends: list[Begin] = []
        self.computing = self.recomputing = 0.0
        self.talking: dict[MeshDims, float] = defaultdict(float)
        self.exposed: dict[MeshDims, float] = defaultdict(float)
        self._follow(actions.of(fragment.graph), {})
        for dims, seconds in self.talking.items():
            slowdown = CONTENTION * max(seconds - self.exposed[dims], 0.0)
            self.exposed[dims] += slowdown
            self.duration += slowdown
        self._busy, launch = self.duration, prices.hardware.launch_latency * prices.software.eager
        if launch:
            self.duration = (self._busy**JITTER + (self._launches * launch) ** JITTER) ** (1 / JITTER)
            if self.sends and "sends" not in prices.software.overlap:
                self.duration += HANDOVER_LAUNCHES * launch
        self.launching = self.duration - self._busy

    def seconds_of(self, kinds: Sequence[str]) -> list[float]:
        return [transfer.begin.seconds for transfer in self._transfers if transfer.begin.step.kind in kinds]

    def events(self) -> Iterator[Event]:
        """The time that the device waits for the host is spread evenly between them."""
        stretch = self.launching / self._busy if self._busy else 0.0
        for event in self._events():
            delay = event.start * stretch
            yield event._replace(start=event.start + delay, end=event.end + delay)

    def _events(self) -> Iterator[Event]:
        for run, clock in self._runs:
            for op in run.ops:
                yield Event(op, COMPUTE, clock, clock := clock + self._actions.kernel_seconds[op])
        for transfer in self._transfers:
            yield Event(
                transfer.begin.instruction, ",".join(transfer.begin.mesh_dims), transfer.start, transfer.end
            )
        clock = self._busy
        for send in self.sends:
            yield Event(send.instruction, ",".join(send.mesh_dims), clock, clock := clock + send.seconds)

    def _follow(self, actions: Sequence[Action | Invoke[Instruction]], outer: dict[Arg | None, Arg]) -> None:
        """`outer` has what the fragment calls the parameters and the results of a body."""
        for action in actions:
            if isinstance(action, Run):
                self._run(action)
            elif isinstance(action, Begin):
                self._begin(
                    action, outer.get(action.target, action.target), outer.get(action.after, action.after)
                )
            elif isinstance(action, Await):
                self._await(outer.get(action.target, action.target), action.cover)
            else:
                inner, body = self._actions.of(action.body), action.body
                pairs = zip(body.params + body.results, action.args + action.results, strict=True)
                self._follow(inner, dict(pairs))

    def _run(self, run: Run) -> None:
        self._launches += run.launches
        self._runs.append((run, self.duration))
        self.duration += run.seconds
        self.computing += run.seconds - run.recomputing
        self.recomputing += run.recomputing

    def _begin(self, begin: Begin, target: Arg | None, after: Arg | None) -> None:
        before = self._under_way.pop(after, None) if after else None
        if not begin.seconds:
            if before:
                self._under_way[target] = before
            return
        self._launches += COLLECTIVE_LAUNCHES
        if begin.step.kind == "send":
            if before:
                self._stall(before.end, before.begin.mesh_dims)
            self.sends.append(begin)
            return
        done = min(begin.seconds, self._head_start) if begin.step.kind in self._early else 0.0
        self._head_start -= done
        start = max(
            [self.duration, *[ahead.end for ahead in (before, self._last.get(begin.mesh_dims)) if ahead]]
        )
        transfer = _Transfer(begin, start, start + begin.seconds - done)
        self._share_links(transfer)
        self._last[begin.mesh_dims] = self._under_way[target] = transfer
        self._transfers.append(transfer)
        self.talking[begin.mesh_dims] += begin.seconds

    def _share_links(self, transfer: _Transfer) -> None:
        """While two streams use the same links, each gets half of them."""
        for other in self._last.values():
            if other.end > transfer.start and other.begin.between_nodes == transfer.begin.between_nodes:
                shared = min(other.end, transfer.end) - transfer.start
                other.end += shared
                transfer.end += shared

    def _await(self, target: Arg | None, cover: float) -> None:
        if transfer := self._under_way.pop(target, None):
            self._stall(transfer.end - cover, transfer.begin.mesh_dims)

    def _stall(self, until: float, mesh_dims: MeshDims) -> None:
        if until > self.duration:
            self.exposed[mesh_dims] += until - self.duration
            self.duration = until
