"""Random programs and their gradients: eager, planned and searched, against numpy."""

import numpy as np
import pytest
from support import random_spec

import spmd
from spmd import ops

N = 6
MOVES = [
    lambda a, b: a + b,
    lambda a, b: a * b - 1,
    lambda a, b: a @ b / 3,
    lambda a, b: np.tanh(a).T,
    lambda a, b: np.where(a > b, a, 0.5 * b),
    lambda a, b: a - b.mean(axis=0),
    lambda a, b: a.sum(axis=1, keepdims=True) * np.sin(b),
    lambda a, b: a.max(axis=0) + b,
    lambda a, b: ops.softmax(a, axis=0),
    lambda a, b: ops.cummax(a, axis=1)[0],
    lambda a, b: np.cumsum(a, axis=0),
    lambda a, b: ops.masked_fill(a, b > 0, 0.25),
    lambda a, b: np.concatenate([a[:2], b[2:]]),
    lambda a, b: a.reshape(2, 3, N).swapaxes(0, 1).reshape(N, N),
    lambda a, b: a[np.array([0, 5, 2, 2, 1, 4])],
    lambda a, b: np.einsum("ij,kj->ki", a, b) / 3,
    lambda a, b: np.tile(ops.topk(a, k=3)[0], (1, 2)),
    lambda a, b: ops.dropout(a, p=0.25, seed=1)[0],
]


def random_loss(rng):
    script = [(MOVES[rng.integers(len(MOVES))], rng.integers(i + 2)) for i in range(7)]

    def loss(x, y):
        values = [x, y]
        for move, other in script:
            values.append(move(values[-1], values[other]))
        return np.sum(np.sin(values[-1]))

    return loss


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_and_its_gradient(seed):
    rng = np.random.default_rng(seed)
    loss, arrays = random_loss(rng), list(rng.standard_normal((2, N, N)))
    gradient = spmd.grad(loss, argnums=(0, 1))
    expected = gradient(*arrays)
    step = 1e-6 * rng.standard_normal((2, N, N))
    slope = (loss(*(arrays + step)) - loss(*(arrays - step))) / 2
    assert np.sum(expected * step) == pytest.approx(slope, rel=1e-4, abs=1e-12)

    mesh = spmd.ProcessMesh.of(**[{"a": 4}, {"a": 2, "b": 3}][seed % 2])
    specs = [random_spec(rng, (N, N), mesh, "float64", "sum") for _ in arrays]
    tensors = [
        spmd.shard_tensor(array, mesh, dims_mapping=spec.dims_mapping, partial=spec.partial)
        for array, spec in zip(arrays, specs, strict=True)
    ]
    hardware = spmd.Hardware(latency=0, flops=1e3, bandwidth=1e3)
    plan = (spmd.plan if seed % 4 else spmd.search)(gradient, *specs, hardware=hardware)
    with spmd.record_traffic() as traffic:
        planned = plan.run(*tensors)
    assert traffic.bytes == plan.bytes
    assert sum(plan.summary_json()["memory"].values()) == plan.peak_memory
    for results in (planned, gradient(*tensors)):
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got.numpy(), want, atol=1e-10)
    assert spmd.check(plan)
