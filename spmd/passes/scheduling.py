"""The order of tasks: on each sub-mesh by the schedule, and then the one order that all processes walk."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, pairwise, product, zip_longest
from typing import Any

from spmd.ir.instructions import Executable
from spmd.ir.settings import Settings
from spmd.ir.tasks import LOOP, Task, TaskPhase


def schedule_tasks(executable: Executable) -> Executable:
    """A program without a backward pass has only the forward tasks."""
    settings = executable.settings
    phases = {fragment.part.phase for fragment in executable.fragments if fragment.part.looped}
    return replace(executable, order=_Order(settings, phases)) if phases else executable


class _Order(Sequence[Task]):
    """It is worked out when it is first read."""

    def __init__(self, settings: Settings, phases: Collection[TaskPhase]) -> None:
        self._settings, self._phases = settings, phases

    @cached_property
    def _tasks(self) -> tuple[Task, ...]:
        tasks = in_lockstep(_orders(self._settings), self._settings.stages)
        return tuple([task for task in tasks if task.phase in self._phases])

    def __iter__(self) -> Iterator[Task]:
        return iter(self._tasks)

    def __getitem__(self, index: Any) -> Any:
        return self._tasks[index]

    def __len__(self) -> int:
        return len(self._tasks)


def in_flight(settings: Settings) -> list[float]:
    """For each sub-mesh, the most micro-batches whose activations it holds, on average over its stages."""
    chunks = settings.stages // len(settings.submeshes)
    changes = {"forward": 1, "weight" if settings.schedule == "zero_bubble" else "backward": -1}
    return [max(accumulate(changes.get(task.phase, 0) for task in own)) / chunks for own in _orders(settings)]


def _orders(settings: Settings) -> list[list[Task]]:
    count = len(settings.submeshes)
    return [
        tasks_of(settings.schedule, submesh, count, settings.stages // count, settings.microbatches)
        for submesh in range(count)
    ]


def tasks_of(schedule: str, submesh: int, submeshes: int, chunks: int, microbatches: int) -> list[Task]:
    """Some forward tasks to fill the pipeline, and from then on a backward one after each.

    Micro-batches go in rounds, each through all of the sub-mesh's stages before the next.
    """
    stages = range(submesh, submeshes * chunks, submeshes)
    rounds = _rounds(microbatches, 1 if schedule == "gpipe" else max(microbatches // submeshes, 1))
    forward, backward = _tasks(stages, "forward", rounds), _tasks(stages[::-1], "backward", rounds)
    if schedule == "gpipe":
        return forward + backward
    deferring = schedule == "zero_bubble"
    # With several chunks, twice the lead lets a send overlap the next task, as in Megatron-LM.
    lead = (submeshes - 1 - submesh) * (2 if chunks > 1 and not deferring else 1)
    warmup = (chunks - 1) * len(rounds[0]) + lead
    # A later sub-mesh has more time to fill at the end, so it defers for longer.
    weight = [*[None] * submesh, *_tasks(stages[::-1], "weight", rounds)] if deferring else []
    turns = zip_longest(forward[warmup:], backward, weight)
    return [*forward[:warmup], *filter(None, chain.from_iterable(turns))]


def _tasks(stages: range, phase: TaskPhase, rounds: Sequence[range]) -> list[Task]:
    return list(map(Task._make, chain.from_iterable(product(stages, [phase], own) for own in rounds)))


def _rounds(microbatches: int, count: int) -> list[range]:
    """As equal as they can be, the longer ones first."""
    size, longer = divmod(microbatches, count)
    starts = accumulate([size + (index < longer) for index in range(count)], initial=0)
    return [range(start, stop) for start, stop in pairwise(starts)]


def in_lockstep(orders: Sequence[Sequence[Task]], stages: int) -> Iterator[Task]:
    """The tasks of all sub-meshes, as they would start if each took equally long."""
    queues = [deque(order) for order in orders]
    done: dict[tuple[int, TaskPhase], set[int]] = {part: set() for part in product(range(stages), LOOP)}
    """The micro-batches of each stage and phase."""
    awaited = {part: done[task[:2]] for part in done if (task := Task(*part, 0).previous(stages))}
    while queues := list(filter(None, queues)):
        ready = []
        for queue in queues:
            stage, phase, microbatch = queue[0]
            if (before := awaited.get((stage, phase))) is None or microbatch in before:
                ready.append(queue.popleft())
        assert ready, "the schedule deadlocks"
        for stage, phase, microbatch in ready:
            done[stage, phase].add(microbatch)
        yield from ready
