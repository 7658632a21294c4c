"""Collectives against NCCL's measured times, and against what the links allow."""

import warnings

import numpy as np
import pytest
from support import spec

import spmd

MIB = 2**20
LAYOUTS = {
    "all_gather": ("u8[{b}@x]", "u8[{b}]"),
    "all_reduce": ("u8[{b}]{{sum:x}}", "u8[{b}]"),
    "reduce_scatter": ("u8[{b}]{{sum:x}}", "u8[{b}@x]"),
    "all_to_all": ("u8[{n}@x,{b}]", "u8[{n},{b}@x]"),
}
# From ai-dynamo/aiconfigurator; on several nodes from stas00/ml-engineering and nebius-h100-16gpu-benchmark.
MEASURED = [
    ("a100", "all_gather", 4, 4096, 11.02e-6),
    ("a100", "all_reduce", 4, 256 * MIB, 1927e-6),
    ("a100", "all_to_all", 4, 64 * MIB, 312e-6),
    ("h100", "all_reduce", 8, 1024, 15.64e-6),
    ("h100", "all_reduce", 8, 512 * MIB, 2112e-6),
    ("h100", "reduce_scatter", 4, 16 * MIB, 59.26e-6),
    ("h100", "all_gather", 2, 128 * MIB, 292.7e-6),
    ("b200", "all_gather", 4, 512 * MIB, 711.5e-6),
    ("h100", "all_reduce", 16, 1000 * MIB, 4520e-6),
    ("b200", "all_reduce", 32, 8192 * MIB, 43750e-6),
]


def moving(src, dst, hardware="h100-cluster", **mesh):
    return spmd.plan(lambda x: x, spec(src, **mesh), outputs=spec(dst, **mesh), hardware=hardware)


def seconds(kind, size, hardware="h100-cluster", **mesh):
    plan = moving(*[text.format(b=size, n=mesh["x"]) for text in LAYOUTS[kind]], hardware, **mesh)
    assert [step.kind for step in plan.steps] == [kind]
    return plan.time


@pytest.mark.parametrize(("gpu", "kind", "ranks", "size", "measured"), MEASURED)
def test_a_collective_takes_its_measured_time(gpu, kind, ranks, size, measured):
    assert seconds(kind, size, f"{gpu}-cluster", x=ranks) == pytest.approx(measured, rel=0.12)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_latency_grows_with_the_group_and_bandwidth_with_the_message(kind):
    small = [seconds(kind, 1024, x=ranks) for ranks in (2, 8, 64, 512)]
    rates = [size / seconds(kind, size, x=8) for size in (1024, MIB, 32 * MIB, 1024 * MIB)]
    assert small == sorted(set(small)) and rates == sorted(set(rates))


def test_a_group_has_the_cards_that_the_groups_beside_it_leave():
    size = 4096 * MIB
    for beside in (1, 2, 8):
        through_cards = size * 15 / 16 / (50e9 * 8 / beside)
        assert through_cards < seconds("all_gather", size, x=16, y=beside) < 1.3 * through_cards


def test_a_group_that_straddles_two_nodes_is_slower_than_one_inside():
    assert seconds("all_to_all", 240 * MIB, y=2, x=6) > 2 * seconds("all_to_all", 240 * MIB, x=6)


def test_a_rank_alone_in_its_node_has_one_card():
    assert seconds("all_gather", 900 * MIB, x=9) > 800 * MIB / 50e9


def test_the_largest_block_decides():
    uneven, even = (moving(f"u8[{rows}@x,{64 * MIB}]", f"u8[{rows},{64 * MIB}]", x=8) for rows in (1, 8))
    assert uneven.time == pytest.approx(even.time)


def test_a_direct_exchange_pays_for_each_message():
    direct = moving("f32[64@(x,y),64]", "f32[64@y,64]", "h100", x=4, y=2)
    gather = moving("f32[64@(y,x),64]", "f32[64@y,64]", "h100", x=4, y=2)
    assert [step.kind for step in direct.steps + gather.steps] == ["exchange", "all_gather"]
    assert direct.time > 2 * gather.time


def test_many_ranks_on_one_node_are_warned_of():
    with pytest.warns(UserWarning, match="use a100-cluster"):
        spmd.plan(np.exp, spec("f32[16@x]", x=16), hardware="a100")
    with warnings.catch_warnings(action="error"):
        spmd.plan(np.exp, spec("f32[16@x]", x=8))
        spmd.plan(np.exp, spec("f32[16@x]", x=16), hardware="a100-cluster")
        spmd.plan(np.exp, spec("f32[16@x]", x=16), hardware=spmd.Hardware(bandwidth="900GB/s"))
