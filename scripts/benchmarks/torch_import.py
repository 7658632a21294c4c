"""Time to import and plan a Hugging Face Llama on the meta device."""

import json
from collections.abc import Iterator
from time import process_time

from llama import Config, Model, training_step

import spmd
from spmd.tensor import trees

from .measuring import ROOT, against, fresh, peak_rss, table

MESH, BATCH, SEQUENCE = spmd.ProcessMesh.of(dp=8, tp=8), 8, 8192


def tables() -> Iterator[str]:
    rows = []
    for name in ("llama-3-8b", "llama-3-70b"):
        importing, planning, memory, *ratios = fresh(measure, name)
        seconds = [f"{importing:.1f}", f"{planning:.1f}", against(importing + planning, 30)]
        rows.append([name, *seconds, f"{memory / 1e6:.0f}", *(f"{ratio:.2f}" for ratio in ratios)])
    times = ["CPU seconds to export and import", "To plan", "Both (≤ 30)", "MB held"]
    ratios = [f"{what} ÷ examples/llama.py's" for what in ("FLOPs", "Bytes", "Time", "Memory")]
    yield table(["Loss and gradients, FSDP and TP on dp=8,tp=8, 8 × 8192 tokens", *times, *ratios], rows)


def measure(name: str) -> list[float]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    path = ROOT / f"examples/configs/{name}.json"
    with torch.device("meta"):
        module = LlamaForCausalLM(LlamaConfig(**json.loads(path.read_text()))).bfloat16()
    tokens = spmd.TensorSpec((BATCH, SEQUENCE), MESH, dims_mapping=["dp", None], dtype="int64")
    started = process_time()
    forward, specs = spmd.from_torch(module, (tokens,), {"labels": tokens})
    imported = process_time()
    weights = {key: _placed(spec, _dims(key, spec)) for key, spec in specs.items()}
    theirs = _plan(lambda weights, ids: forward(weights, ids, labels=ids).loss, weights, tokens)
    figures = [imported - started, process_time() - imported, peak_rss()]
    masters, _, *data, _ = training_step(Config.load(path), MESH, "fsdp_tp", BATCH, SEQUENCE).args
    weights = trees.map_leaves(lambda spec: _placed(spec, spec.dims_mapping), masters)
    ours = _plan(Model("bfloat16", lambda x: x, False).loss, weights, *data)
    return figures + [
        getattr(theirs, key) / getattr(ours, key) for key in ("flops", "bytes", "time", "peak_memory")
    ]


def _dims(name: str, spec: spmd.TensorSpec) -> list[str]:
    return (
        ["dp", "tp"][: spec.ndim]
        if spec.ndim == 1 or "o_proj" in name or "down_proj" in name
        else ["tp", "dp"]
    )


def _placed(spec: spmd.TensorSpec, dims: object) -> spmd.TensorSpec:
    return spmd.TensorSpec(spec.shape, MESH, dims_mapping=dims, dtype="bfloat16")


def _plan(loss, weights, *data):
    return spmd.plan(
        spmd.value_and_grad(loss), weights, *data, outputs=(None, weights), hardware="h100-cluster"
    )
