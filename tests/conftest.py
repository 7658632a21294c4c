from importlib.util import find_spec

import pytest

from spmd.ir.printer import to_text
from spmd.ir.validator import validate
from spmd.passes import order
from spmd.rules import registry


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not find_spec("torch"):
        pytest.skip("needs PyTorch: run `scripts/test --torch`")


@pytest.fixture
def own_ops(monkeypatch):
    """The ops that a test registers are gone after it."""
    registry.names()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))


def _validating(rewrite):
    def validated(*args):
        result = rewrite(*args)
        validate(result)
        assert to_text(result, scopes=True)
        return result

    return validated


@pytest.fixture(autouse=True)
def validated_passes(monkeypatch):
    """In every test, what a pass returns is validated and printed."""
    for name in ("lower", "defer_waits", "prefetch"):
        monkeypatch.setattr(order, name, _validating(getattr(order, name)))
    for passes in ("REWRITES", "PARTING_PASSES", "GRAPH_PASSES", "INSTRUCTION_PASSES"):
        monkeypatch.setattr(order, passes, list(map(_validating, getattr(order, passes))))
