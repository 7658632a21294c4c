"""A command that starts a training job, and the interface of a framework that has one."""

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from textwrap import wrap
from typing import TypeAlias

from ..architecture import Architecture
from ..job import Job

Option: TypeAlias = tuple[object, ...]
"""A flag and its values."""


@dataclass(frozen=True)
class Command:
    program: tuple[str, ...]
    options: tuple[Option, ...]
    notes: tuple[str, ...]
    """What the user must add, and where the run will differ from the estimate."""

    @property
    def arguments(self) -> list[str]:
        return [str(word) for option in self.options for word in option]

    def to_json(self) -> dict[str, object]:
        return {"arguments": self.arguments, "notes": list(self.notes), "script": str(self)}

    def __str__(self) -> str:
        """A shell script, with the notes as comments."""
        comments = [f"# {line}" for note in self.notes for line in wrap(note, 78, break_long_words=False)]
        lines = [shlex.join(map(str, words)) for words in (self.program, *self.options)]
        return "\n".join([*comments, " \\\n  ".join(lines)])


@dataclass(frozen=True)
class Launcher:
    name: str
    model_faults: Callable[[Architecture], Iterable[str]]
    """Each fault is a clause that follows the framework's name, as in "has no soft caps"."""
    setting_faults: Callable[[Job], Iterable[str]]
    """Those that no layout mends."""
    layout_faults: Callable[[Job], Iterable[str]]
    command: Callable[[Job], Command]


def torchrun(job: Job) -> tuple[str, ...]:
    per_node = min(job.hardware.node_size or job.gpus, job.gpus)
    return ("torchrun", "--nnodes", str(-(-job.gpus // per_node)), "--nproc-per-node", str(per_node))
