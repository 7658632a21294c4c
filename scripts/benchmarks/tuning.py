"""Searches for the best layout of a training job."""

import time
from collections.abc import Iterator
from typing import Any

from spmd.jobs.job import read_job
from spmd.jobs.tuning.tuner import BUDGET, tune_job

from .measuring import ROOT, against, fresh, peak_rss, table

LLAMA = {name: str(ROOT / f"examples/configs/llama-{name}.json") for name in ("3-70b", "3.1-405b")}
JOBS: list[tuple[str, object, int, int, int, str | None, float | None]] = [
    ("Llama 70B", LLAMA["3-70b"], 64, 8192, 128, None, 15),
    ("Llama 70B", LLAMA["3-70b"], 64, 8192, 128, "megatron", 15),
    ("Llama 70B", LLAMA["3-70b"], 64, 8192, 128, "torchtitan", 15),
    ("Llama 405B", LLAMA["3.1-405b"], 16_384, 8192, 2048, None, 60),
    ("Mixtral 8×7B", {"model_type": "mixtral"}, 32, 4096, 64, None, None),
]
"""A name, a model, its GPUs, sequence, batch and framework, and the seconds that the search may take."""
MORE = 3


def tables() -> Iterator[str]:
    rows = []
    for name, model, gpus, sequence, batch, framework, limit in JOBS:
        keys = {"model": model, "sequence": sequence, "global_batch": batch, "framework": framework}
        layouts, best, seconds, memory = fresh(measure, keys, gpus, None)
        better = fresh(measure, keys, gpus, MORE * BUDGET)[1]
        title = f"{name} on {gpus:,}, {batch:,} × {sequence:,}" + f", {framework}" * bool(framework)
        spent = against(seconds, limit) if limit else f"{seconds:.3g}"
        rows.append([title, layouts, spent, against(memory / 1e6, 1000), f"{1 - better / best:.1%}"])
    yield table(
        ["H100s", "Layouts", "CPU seconds", "MB (≤ 1000)", f"Gain from {MORE} times the budget"], rows
    )


def measure(keys: dict[str, Any], gpus: int, budget: int | None) -> tuple[int, float, float, int]:
    """The seconds are those of the whole process, with its imports."""
    tuning = tune_job(read_job(keys), (), gpus, budget)
    return tuning.layouts, tuning.best_time, time.process_time(), peak_rss()
