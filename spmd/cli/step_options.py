"""The options that say how a training step runs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import click

from spmd.ir.settings import SCHEDULES, Pipeline
from spmd.mesh.errors import SpmdError

from .options import Callback, Integer

STEP_OPTIONS: list[Callable[[Callback], Callback]] = [
    click.option(
        "--donate",
        "donations",
        metavar="ARG=RESULT",
        multiple=True,
        help="That argument comes back as that result, in place. Both count from 0.",
    ),
    click.option("--microbatches", type=Integer(1), metavar="N", help="Cut the batch into N."),
    click.option(
        "--batch-argnums",
        metavar="ARG,...",
        multiple=True,
        help="The arguments that hold the batch, counted from 0; by default the last.",
    ),
    click.option("--pipeline", metavar="DIM", help="Put stages along this mesh dim."),
    click.option("--schedule", metavar=f"[{'|'.join(SCHEDULES)}]", help="The pipeline's; by default 1f1b."),
    click.option("--chunks", type=Integer(1), metavar="N", help="The stages on each rank of the pipeline."),
    click.option("--fuse", is_flag=True, help="Price each chain of elementwise ops as one kernel."),
    click.option(
        "--no-overlap", is_flag=True, help="Have compute wait for every gather, reduction and send."
    ),
]


@dataclass
class StepRequest:
    """The values of `STEP_OPTIONS`."""

    donations: Sequence[str]
    microbatches: int | None
    batch_argnums: Sequence[str]
    pipeline: str | None
    schedule: str | None
    chunks: int | None
    fuse: bool
    no_overlap: bool

    def step_keywords(self) -> dict[str, object]:
        """For the planners; only those that were given."""
        if not self.pipeline and (self.schedule or self.chunks):
            raise SpmdError("--schedule and --chunks need a pipeline; name its mesh dim: --pipeline pp")
        pairs = [_numbers("--donate", text, "[=:]", "0=1") for text in _items(self.donations)]
        if any(len(pair) != 2 for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
            raise SpmdError("--donate pairs each argument with one result, as in --donate 0=1")
        keywords = {
            "donate": {pair[0]: pair[1] for pair in pairs},
            "microbatches": self.microbatches,
            "fuse": self.fuse,
            "batch_argnums": [
                n for text in self.batch_argnums for n in _numbers("--batch-argnums", text, ",", "1,2")
            ],
            "pipeline": self.pipeline
            and Pipeline(self.pipeline.strip(), (self.schedule or "1f1b").strip(), self.chunks or 1),
        }
        given: dict[str, object] = {name: value for name, value in keywords.items() if value}
        return given | ({"overlap": False} if self.no_overlap else {})


def _items(texts: Sequence[str]) -> list[str]:
    return [item for text in texts for item in text.split(",") if item.strip()]


def _numbers(option: str, text: str, separator: str, example: str) -> list[int]:
    try:
        return [int(word) for word in re.split(separator, text)]
    except ValueError:
        raise SpmdError(
            f"cannot read {option} {text!r}; it takes positions, as in {option} {example}"
        ) from None
