"""Tiny models of transformers, planned on a 2x2 mesh, give PyTorch's loss and gradients on both backends."""

import pytest
from tiny_transformers import ARCHITECTURES, NAMES, assert_same_step, expected, imported_step, tiny

import spmd

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("error::spmd.runtime.backends.ThroughNumpy")]


@pytest.mark.parametrize("name", NAMES)
def test_a_sharded_step_gives_pytorchs_loss_and_gradients(name):
    module, batch = tiny(name, layers=2 if "Deepseek" in name else 1)  # its first layer has no experts
    wanted, step = expected(module, batch), imported_step(module, batch)
    assert list(step.weights) == [name for name, _ in module.named_parameters()]
    plan = step.plan()
    for backend in ("numpy", "torch"):
        with spmd.backend(backend), spmd.record_traffic() as traffic:
            assert_same_step(plan.run(step.weights, step.batch), wanted)
        assert traffic.bytes >= plan.bytes > 0
        assert traffic.bytes == plan.bytes or name in ARCHITECTURES["experts"]  # uneven routing adds some
