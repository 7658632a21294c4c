"""Prices a loop over very many micro-batches from two shorter ones, since a full pipeline repeats itself."""

from dataclasses import replace

from spmd.cost.pricing import Prices
from spmd.cost.timeline import Timeline
from spmd.ir.instructions import Executable
from spmd.passes.scheduling import schedule_tasks

MANY = 20_000
"""Up to so many stages × micro-batches, every task is followed."""
ROUNDS = 4
"""A pipeline is taken to be steady after so many micro-batches for each of its sub-meshes."""


def shortened(executable: Executable) -> Executable:
    """The same with as few micro-batches as give the same peak memory; itself if that saves little."""
    settings, period = executable.settings, len(executable.settings.submeshes)
    left_over = settings.microbatches % period
    # With chunks, each of the first rounds takes one of the micro-batches that are left over.
    count = period * (ROUNDS + left_over * (settings.stages > period)) + left_over
    is_long = settings.stages * settings.microbatches > MANY and settings.microbatches > 2 * count
    return _with_microbatches(executable, count) if is_long and settings.schedule != "gpipe" else executable


def extrapolated(short: Executable, microbatches: int, prices: Prices) -> float:
    """The seconds of so many micro-batches, if each further round takes as long as the one after `short`."""
    count, period = short.settings.microbatches, len(short.settings.submeshes)
    first, second = (
        Timeline(own, prices).duration for own in (short, _with_microbatches(short, count + period))
    )
    return first + (second - first) * (microbatches - count) / period


def _with_microbatches(executable: Executable, count: int) -> Executable:
    """It can be priced but not run, as its batch is still the whole one."""
    return schedule_tasks(replace(executable, settings=replace(executable.settings, microbatches=count)))
