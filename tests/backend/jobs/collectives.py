"""Runs reshards, distributed kernels and plans on the torch backend, under any launcher.

Every process holds each result against numpy in that process alone. The last prints what it has done.
"""

import json
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial

import numpy as np
import tiny_moe
import torch
import torch.distributed as dist
from support import DEVICE, random_spec
from tiny_llama import Llama, data

import spmd
from spmd.ir.settings import SCHEDULES
from spmd.runtime.backends import ThroughNumpy
from spmd.tensor import trees
from spmd.tensor.seeds import rewound
from spmd.transport.transport import current, solo

warnings.simplefilter("error", ThroughNumpy)
rng, size = np.random.default_rng(0), current().size
SLOW = spmd.Hardware(latency=0, flops=1e9, bandwidth=1e9)
LINE = spmd.ProcessMesh.of(x=size)
NATIVE = {
    "all_reduce": ["all_reduce"],
    "all_gather": ["all_gather_single", "all_gather_into_tensor"],
    "reduce_scatter": ["reduce_scatter_single", "reduce_scatter_tensor"],
    "all_to_all": ["all_to_all_single"],
    "send": ["batch_isend_irecv"],
}
KINDS = [
    *[("float32", kind) for kind in ("sum", "avg", "max", "min")],
    *[("bfloat16", "sum"), ("float16", "max"), ("float64", "prod"), ("int8", "max"), ("int16", "sum")],
    *[("uint32", "sum"), ("bool", "any"), ("bool", "all"), ("complex64", "sum"), ("float8_e5m2", "sum")],
]
calls = Counter()


def count(kind, function, *args, **keywords):
    calls[kind] += 1
    return function(*args, **keywords)


for kind, names in NATIVE.items():
    name = next(name for name in names if hasattr(dist, name))
    setattr(dist, name, partial(count, kind, getattr(dist, name)))


def both(function):
    """Its results and its bytes must be the same on torch in this job as on numpy in one process."""
    with rewound(), solo(), spmd.record_traffic() as due:
        expected = [tensor.numpy() for tensor in trees.leaves(function())]
    with spmd.backend("torch", DEVICE), spmd.record_traffic() as traffic:
        results = trees.leaves(function())
    assert traffic.bytes == due.bytes
    for tensor, want in zip(results, expected, strict=True):
        assert all(block.device.type == torch.device(DEVICE).type for block in tensor.blocks.values())
        np.testing.assert_allclose(tensor.numpy().astype(complex), want.astype(complex), rtol=1e-5, atol=1e-6)
    return traffic.bytes


def filled(spec, seed=0):
    """With small whole numbers, whose sums no order rounds, and with NaN where an extreme could lose it."""

    def block(rank):
        own = np.random.default_rng([seed, rank])
        values = own.integers(-1, 2, spec.block_shape(rank))
        if spec.layout.kind in ("max", "min") and spec.dtype.kind == "f":
            values = np.where(own.random(values.shape) < 0.1, np.nan, values - own.random(values.shape))
        return np.asarray(values).astype(spec.dtype)

    return spmd.DistTensor.from_blocks(spec, block)


def moved(source, target, seed=0):
    return spmd.reshard(
        filled(source, seed), target.mesh, dims_mapping=target.dims_mapping, partial=target.partial
    )


def named():
    """Which of the library's calls each kind of step makes."""
    found, (rows, columns) = {}, (2 * size, 3 * size)
    moves = {
        "all_gather": (f"{rows}@x,{columns}]", f"{rows},{columns}]"),
        "all_to_all": (f"{rows}@x,{columns}]", f"{rows},{columns}@x]"),
        "all_reduce": (f"{rows},{columns}]{{max:x}}", f"{rows},{columns}]"),
        "reduce_scatter": (f"{rows},{columns}]{{sum:x}}", f"{rows},{columns}@x]"),
        "uneven all_gather": (f"{rows + 1}@x]", f"{rows + 1}]"),
    }
    for kind, texts in moves.items():
        run = partial(moved, *(spmd.TensorSpec.parse(f"f32[{text}", LINE) for text in texts))
        both(run)
        calls.clear()
        both(run)
        found[kind] = dict(calls)
    return found


def reshards(count):
    grids = [(size,), (size,), (2, 2), (2, 3), (size, 2), (1,)]
    for number in range(count):
        meshes = [
            spmd.ProcessMesh(ids.reshape(grid))
            for grid in (grids[index] for index in rng.integers(len(grids), size=2))
            for ids in [rng.permutation(np.prod(grid)) + rng.integers(3)]
        ]
        shape, (dtype, kind) = rng.choice([0, 1, 5, 6, 6, 12], rng.integers(4)), KINDS[number % len(KINDS)]
        source = random_spec(rng, shape, meshes[0], dtype, kind)
        target = random_spec(rng, shape, meshes[number % 5 == 0], dtype, kind if number % 3 == 0 else None)
        assert both(partial(moved, source, target, number)) == spmd.plan_reshard(source, target).bytes
    return count


def kernels():
    cases = [
        ("softmax", ["f32[3,101@x]"], {}),
        ("topk", ["f32[3,101@x]"], {"k": 3}),
        ("cummax", ["bf16[3,101@x]"], {}),
        ("argmin", ["f32[3,101@x]"], {"axis": 1}),
        ("masked_select", ["f32[70@x,3]", "bool[70@x,3]"], {}),
        ("conv", ["f32[1,2,170@x]", "f32[2,2,3]"], {}),
        ("flash_attention", ["f32[1,96@x,1,4]"] * 3, {"causal": True, "context_parallel": "ring"}),
    ]
    with spmd.backend("torch", DEVICE):
        for op, texts, attrs in cases:
            specs = [spmd.TensorSpec.parse(text, LINE) for text in texts]
            report = spmd.check(op, *specs, policy="merge" if "attention" in op else "cheapest", **attrs)
            assert report.ok and report.bytes and report.info.collectives, report
    return len(cases)


def twice(plan, state, batch):
    return plan.run(plan.run(state, batch)[1], batch)


def plans():
    model = Llama(layers=2, recompute=True, dropout=0.25, clip=True)
    specs = model.specs(spmd.ProcessMesh.of(pp=2, dp=2, tp=2), "fsdp_tp", rows=4)
    for schedule in SCHEDULES:
        pipeline = spmd.Pipeline("pp", schedule, chunks=1 + (schedule == "interleaved"))
        plan = spmd.plan(model.step, *specs, donate={0: 1}, microbatches=2, pipeline=pipeline, hardware=SLOW)
        assert both(partial(twice, plan, *data(*specs))) == 2 * plan.bytes > 0
    with spmd.backend("torch", DEVICE):
        specs = Llama(layers=1).specs(spmd.ProcessMesh.of(dp=1, tp=size))
        assert spmd.check(spmd.plan(Llama().step, *specs, hardware=SLOW), *data(*specs)).ok
    step, specs, arrays = tiny_moe.problem("ep=4,tp=1", "2,8@ep")
    assert both(partial(spmd.plan(step, *specs, microbatches=2, hardware=SLOW).run, *arrays))
    return len(SCHEDULES) + 2


def checkpoints():
    """Saves in some layouts, and loads into others. DTensor itself must see the right values too."""
    import torch.distributed.checkpoint as checkpoint

    array, last = np.arange(35, dtype="float32").reshape(7, 5), spmd.ProcessMesh([size - 1], ["x"])

    def state(values, *mappings):
        meshes = {"rows": LINE, "whole": LINE, "stage": last}
        pairs = zip(meshes.items(), mappings, strict=True)
        return {name: spmd.shard_tensor(values, mesh, dims_mapping=on) for (name, mesh), on in pairs}

    with spmd.backend("torch", DEVICE), tempfile.TemporaryDirectory() as own:
        folder = current().gather(own)[0]
        saved = spmd.to_dtensor(state(array, ["x", None], [None, None], [None, "x"]))
        assert (saved["rows"].full_tensor().cpu().numpy() == array).all()
        checkpoint.save(saved, checkpoint_id=folder)
        loaded = spmd.to_dtensor(state(0 * array, [None, "x"], ["x", None], [None, None]))
        checkpoint.load(loaded, checkpoint_id=folder)
        back = spmd.from_dtensor(loaded)
        assert all((tensor.numpy() == array).all() for tensor in back.values())
        summed = filled(spmd.TensorSpec.parse("bf16[4]{sum:x}", LINE))
        assert (spmd.to_dtensor(summed).full_tensor().float().cpu().numpy() == summed.numpy()).all()
        assert spmd.from_dtensor(spmd.to_dtensor(summed)).spec == summed.spec
    return {name: str(tensor.spec) for name, tensor in back.items()}


def on_numpy():
    """The default backend gives the same bits under any launcher."""
    spec = spmd.TensorSpec.parse("f32[50,3]{sum:x}", LINE)

    def total():
        tensor = spmd.DistTensor.from_blocks(
            spec, lambda rank: np.random.default_rng(rank).random((50, 3), "f4")
        )
        return spmd.reshard(tensor, LINE).numpy().tobytes()

    with solo():
        expected = total()
    return total() == expected


def disagreement():
    tensor, factor = spmd.shard_tensor(np.ones(6), LINE, [spmd.Shard(0)]), 2 + current().index % 2
    try:
        with spmd.backend("torch", DEVICE):
            spmd.plan(lambda x: spmd.reshard(x * factor, LINE), tensor).run(tensor)
    except spmd.SpmdError as error:
        return str(error)


PARTS = {"named": named, "reshards": partial(reshards, 140), "kernels": kernels, "plans": plans}
PARTS |= {"checkpoints": checkpoints, "on_numpy": on_numpy, "disagreement": disagreement}
done = {name: PARTS[name]() for name in sys.argv[1:]}
if current().index == size - 1:
    print(json.dumps(done))
