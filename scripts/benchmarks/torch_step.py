"""A step of a Hugging Face Llama on 2 gloo processes, beside DTensor with the same weight layouts."""

import copy
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import spmd

from .measuring import duration, fresh, seconds, table

MESH, RATE, ROUNDS = spmd.ProcessMesh.of(x=2), 0.01, 15
SIZES = {"small": (128, 4, 4, 64), "large": (512, 4, 4, 128)}
"""The hidden size, the layers, the batch and the sequence."""
COLUMNS, ROWS = ("*.[qkv]_proj", "*.gate_proj", "*.up_proj"), ("*.o_proj", "*.down_proj")


def tables() -> Iterator[str]:
    from spmd.cli import run

    with tempfile.TemporaryDirectory() as folder:
        hardware = str(Path(folder, "machine.toml"))
        fresh(run, ["calibrate", "--export", hardware])
        results = fresh(measure, hardware, processes=2, torchrun=True)
    header = [
        "",
        "spmd",
        "DTensor",
        "DTensor ÷ spmd (≥ 1.25)",
        "PyTorch's recipe",
        "estimate",
        "estimate ÷ spmd",
    ]
    yield table(
        header,
        [
            [
                name,
                duration(ours),
                duration(theirs),
                f"{theirs / ours:.2f} {'✓' if theirs >= 1.25 * ours else '✗'}",
                duration(recipe),
                duration(estimate),
                f"{estimate / ours:.2f}",
            ]
            for name, (ours, theirs, recipe, estimate) in results.items()
        ],
    )


def llama(hidden: int, layers: int, batch: int, sequence: int) -> tuple[Any, Any]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
    config = LlamaConfig(
        vocab_size=1024, num_attention_heads=8, num_key_value_heads=4, use_cache=False, **sizes
    )
    return LlamaForCausalLM(config), torch.randint(1024, (batch, sequence))


def cut_dim(layout: str, name: str) -> int | None:
    """FSDP cuts every weight by rows. Tensor parallelism cuts the layers' matrices, as Megatron does."""
    if layout == "FSDP":
        return 0
    module = name.removesuffix(".weight")
    return next((dim for dim, globs in enumerate([COLUMNS, ROWS]) for g in globs if fnmatch(module, g)), None)


def planned(model: Any, tokens: Any, layout: str, hardware: str) -> tuple[Callable[[], float], float]:
    forward, weights = spmd.from_torch(model, (), {"input_ids": tokens, "labels": tokens})

    def step(weights: dict[str, Any], ids: Any) -> tuple[Any, dict[str, Any]]:
        loss, grads = spmd.value_and_grad(lambda w: forward(w, input_ids=ids, labels=ids).loss)(weights)
        return loss, {name: weights[name] - RATE * grads[name] for name in weights}

    def placed(array: Any, dim: int | None) -> spmd.DistTensor:
        return spmd.shard_tensor(array, MESH, [spmd.Replicate() if dim is None else spmd.Shard(dim)])

    state = {name: placed(weight, cut_dim(layout, name)) for name, weight in weights.items()}
    ids = placed(tokens, 0 if layout == "FSDP" else None)
    plan = spmd.search(step, state, ids, donate={0: 1}, hardware=hardware)

    def run() -> float:
        nonlocal state
        loss, state = plan.run(state, ids)
        return float(loss)

    return run, plan.time


def training(
    model: Any,
    tokens: Any,
    read: Callable[[Any], Any],
    scope: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Callable[[], float]:
    import torch

    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def run() -> float:
        with scope():
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return float(read(loss.detach()))

    return run


def local_attention(cut: int, module: Any, *tensors: Any, scaling: float, **_: object) -> tuple[Any, None]:
    """DTensor has no rule for the CPU's fused attention, so it is told to cut the batch or the heads."""
    from torch.distributed.tensor import DTensor, Shard
    from torch.nn.functional import scaled_dot_product_attention

    mesh = tensors[0].device_mesh
    by_position = (x.transpose(1, 2).contiguous().redistribute(mesh, [Shard(cut)]) for x in tensors[:3])
    blocks = [x.to_local().transpose(1, 2) for x in by_position]
    out = scaled_dot_product_attention(*blocks, is_causal=True, scale=scaling, enable_gqa=True)
    return DTensor.from_local(out.transpose(1, 2).contiguous(), mesh, [Shard(cut)]), None


def with_dtensor(model: Any, tokens: Any, layout: str, mesh: Any) -> Callable[[], float]:
    """Every weight and the batch are DTensors, and DTensor chooses the other layouts."""
    import torch
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.experimental import implicit_replication
    from transformers import AttentionInterface

    def placed(tensor: Any, dim: int | None) -> Any:
        return distribute_tensor(tensor, mesh, [Replicate() if dim is None else Shard(dim)])

    for name, weight in list(model.named_parameters()):
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, torch.nn.Parameter(placed(weight, cut_dim(layout, name))))
    ids = placed(tokens, 0 if layout == "FSDP" else None)
    AttentionInterface.register("local", partial(local_attention, 0 if layout == "FSDP" else 2))
    model.set_attn_implementation("local")
    return training(model, ids, lambda loss: loss.full_tensor(), implicit_replication)


def with_recipe(model: Any, tokens: Any, layout: str, mesh: Any) -> Callable[[], float]:
    """`fully_shard` or `parallelize_module`, which are told each collective and compute on plain tensors."""
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if layout != "FSDP":
        styles = [ColwiseParallel, RowwiseParallel]
        cuts = {name: cut_dim(layout, name) for name, _ in model.named_modules()}
        parallelize_module(
            model, mesh, {name: styles[dim]() for name, dim in cuts.items() if dim is not None}
        )
        return training(model, tokens, lambda loss: loss)

    def averaged(loss: Any) -> Any:
        dist.all_reduce(loss)
        return loss / 2

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return training(model, tokens.chunk(2)[dist.get_rank()], averaged)


def measure(hardware: str) -> dict[str, list[float]] | None:
    """Median times. The three take turns, and must follow one loss curve."""
    import torch.distributed as dist
    from torch.distributed.tensor import init_device_mesh

    mesh, results = init_device_mesh("cpu", (2,)), {}

    def timed(run: Callable[[], float]) -> float:
        dist.barrier()
        return seconds(run)

    for size, dims in SIZES.items():
        for layout in ("tensor parallel", "FSDP"):
            model, tokens = llama(*dims)
            with spmd.backend("torch"):
                ours, estimate = planned(model, tokens, layout, hardware)
                runs = [
                    ours,
                    *(way(copy.deepcopy(model), tokens, layout, mesh) for way in (with_dtensor, with_recipe)),
                ]
                for _ in range(3):
                    first, *others = [run() for run in runs]
                    assert all(abs(loss - first) < 1e-3 for loss in others), (first, others)
                times = zip(*([timed(run) for run in runs] for _ in range(ROUNDS)), strict=True)
                results[f"{size}, {layout}"] = [*map(statistics.median, times), estimate]
    return None if spmd.process_index() else results
