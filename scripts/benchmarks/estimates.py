"""Estimates of training jobs."""

import time
from collections.abc import Iterator
from typing import Any

import spmd

from .measuring import ROOT, against, fresh, table

_MEGATRON = {"framework": "megatron", "zero": 1, "sequence_parallel": True}
_TITAN = {"framework": "torchtitan", "zero": 3, "sequence_parallel": True, "recompute": "selective"}
_GPT = {"model_type": "gpt2", "n_layer": 128, "n_embd": 25600, "n_head": 160}
JOBS: list[tuple[str, int, dict[str, Any]]] = [
    ("llama-3-8b", 8, {"dp": 8, "framework": "transformers", "zero": 3}),
    ("llama-3-70b", 128, {"dp": 4, "tp": 4, "pp": 4, "chunks": 5, **_MEGATRON}),
    ("llama-3.1-405b", 2048, {"dp": 128, "tp": 8, "pp": 16, "chunks": 7, **_MEGATRON}),
    ("llama-3.1-405b", 2048, {"dp": 1024, "tp": 8, "cp": 2, **_TITAN}),
    ("deepseek_v3", 15360, {"dp": 128, "ep": 64, "pp": 16, "dtype": "fp8", **_MEGATRON}),
    ("gpt-1t", 512, {"tp": 8, "pp": 64, **_MEGATRON}),
    ("llama-3-70b", 16384, {"tp": 8, "pp": 8, "chunks": 2, **_MEGATRON}),
]
"""A model, its global batch, and its other keys."""


def tables() -> Iterator[str]:
    rows = []
    for name, batch, keys in JOBS:
        model = {"gpt-1t": _GPT, "deepseek_v3": {"model_type": name}}.get(name)
        job = {"model": model or str(ROOT / f"examples/configs/{name}.json"), "global_batch": batch, **keys}
        first, later, gpus, tasks = min(fresh(measure, job) for _ in range(3))
        layout = ",".join(
            f"{key}={keys[key]}" for key in ("dp", "tp", "pp", "cp", "ep", "chunks") if key in keys
        )
        rows.append(
            [f"{name}, {keys['framework']}, {layout}", gpus, tasks, against(first, 0.5), against(later, 0.5)]
        )
    yield table(
        ["Job", "GPUs", "Tasks", "CPU seconds, first call (≤ 0.5)", "At another length (≤ 0.5)"], rows
    )


def measure(job: dict[str, Any]) -> tuple[float, float, int, int]:
    """For the step's time, its memory by kind, and whether it fits. The first call includes imports."""
    times = []
    for sequence in (8192, 4096):
        started = time.process_time()
        found = spmd.estimate(sequence=sequence, **job)
        assert found.step_time and found.memory and found.fits is not None
        times.append(time.process_time() - started)
    return times[0], times[1], found.plan.mesh.size, len(found.plan.executable.order)
