"""Kernel times against published rates, and against counts made here."""

from math import prod

import numpy as np
import pytest
from support import spec

import spmd
from spmd.rules import registry

# TFLOP/s in bfloat16 at 10^9, 10^10, 10^11 and 10^12 FLOPs: medians of ai-dynamo/aiconfigurator's tables.
MATMULS = {"a100": [99, 175, 233, 243], "h100": [241, 542, 745, 721], "b200": [347, 1033, 1412, 1513]}
# Causal, forward and backward, at sequence 512, 2048 and 16384: the charts of Dao-AILab/flash-attention.
ATTENTION = {"a100": [99, 155, 189], "h100": [163, 265, 328]}


def seconds(fn, *texts, **keywords):
    return spmd.plan(fn, *[spec(text, x=1) for text in texts], **keywords).time


@pytest.mark.parametrize("hardware", MATMULS)
def test_matmuls_run_at_their_measured_rates(hardware):
    for power, rate in enumerate(MATMULS[hardware], 9):
        n = round((10**power / 2) ** (1 / 3))
        took = seconds(np.matmul, *[f"bf16[{n},{n}]"] * 2, hardware=hardware)
        assert took == pytest.approx(2 * n**3 / rate / 1e12, rel=0.15)


@pytest.mark.parametrize("hardware", ATTENTION)
def test_attention_runs_at_its_measured_rates(hardware):
    def both_ways(q, k, v, g):
        out, pullback = spmd.vjp(lambda *qkv: spmd.ops.flash_attention(*qkv, causal=True)[0], q, k, v)
        return out, pullback(g)

    for length, rate in zip([512, 2048, 16384], ATTENTION[hardware], strict=True):
        took = seconds(both_ways, *[f"bf16[{16384 // length},{length},16,128]"] * 4, hardware=hardware)
        assert took == pytest.approx(3.5 * 2 * 16384 * length * 2048 / rate / 1e12, rel=0.15)


def test_masked_attention_takes_the_time_of_its_work_and_keeps_its_flops():
    x = spec("bf16[1,32768,16,128]", x=1)
    full, causal, windowed = (
        spmd.plan(lambda x, mask=mask: spmd.ops.flash_attention(x, x, x, **mask)[0], x)
        for mask in ({}, {"causal": True}, {"causal": True, "window": 4096})
    )
    assert full.flops == causal.flops == windowed.flops
    assert causal.time / full.time == pytest.approx(1 / 2, rel=0.05)
    assert windowed.time / full.time == pytest.approx(1 / 8, rel=0.05)


def test_decoding_takes_as_long_as_reading_the_weights():
    reading = 2 * 8192 * 28672 / 3350e9
    assert reading < seconds(np.matmul, "bf16[1,8192]", "bf16[8192,28672]") < 1.25 * reading


def test_no_kernel_beats_its_memory_floor():
    """On a machine so slow that the ops' own small samples are bound by it."""
    machine, priced = spmd.Hardware(memory_bandwidth=1e3), 0
    for op in registry.all_ops():
        for operands, attrs in op.samples[:1] if op.priced_as == "kernel" else ():
            given = [text and spec(text, x=1) for text in operands]
            plan = spmd.plan(
                lambda *args, op=op, attrs=attrs: getattr(spmd.ops, op.name)(*args, **attrs),
                *given,
                hardware=machine,
            )
            results = spmd.tensor.trees.leaves(plan.outputs)
            if plan.time is not None and plan.steps:
                assert plan.time >= sum(prod(x.shape) * x.dtype.itemsize for x in results) / 1e3, op.name
                priced += 1
    assert priced > 150


def test_a_chain_reads_and_writes_each_link_unless_it_fuses():
    def chain(x, y):
        return np.tanh(np.exp(x + y) * 2)

    one_pass = 4 * 2**26 / (3350e9 * 0.85)
    assert seconds(chain, *["f32[8192,8192]"] * 2) == pytest.approx(9 * one_pass, rel=0.02)
    assert seconds(chain, *["f32[8192,8192]"] * 2, fuse=True) == pytest.approx(3 * one_pass, rel=0.02)


def test_fusion_ends_at_a_sum_across_rows():
    def passes(fn):
        big = "f32[16384,16384]"
        return seconds(fn, big, fuse=True) / seconds(np.negative, big) * 2

    assert passes(lambda x: x - x.sum(1, keepdims=True)) < 3 < passes(lambda x: x - x.sum(0, keepdims=True))
    assert passes(lambda x: np.cumsum(np.cumsum(x, 0), 1)) > 4


def test_decoding_behind_a_window_reads_only_that():
    def decode(keys):
        def attend(q, kv):
            return spmd.ops.flash_attention(q, kv, kv, causal=True, window=1024)[0]

        return seconds(attend, "bf16[16,1,32,128]", f"bf16[16,{keys},8,128]")

    assert decode(131072) == pytest.approx(decode(1024), rel=0.05)


def test_a_transpose_is_a_copy_only_where_no_kernel_takes_its_strides():
    square = "bf16[4096,4096]"
    assert seconds(lambda x, w: x @ w.T, square, square) == seconds(np.matmul, square, square)
    assert seconds(lambda x: x.T.reshape(-1), square) > 4 * 4096**2 / 3350e9
    assert seconds(lambda x: x[:, :2048].reshape(-1), square) > 2 * 4096**2 / 3350e9
    assert seconds(lambda x: x.reshape(-1), square) == 0


def test_a_lookup_does_not_read_its_whole_table():
    assert seconds(spmd.ops.embedding, "i64[8]", "bf16[128256,8192]") < 1e-5


def test_tiny_ops_cost_a_launch_each():
    def many(x):
        for _ in range(100):
            x = np.sin(x)
        return x

    assert seconds(many, "f32[2]") == pytest.approx(100 * spmd.Hardware().kernel_latency, rel=0.01)


def test_tf32_and_float8_are_faster():
    def square(dtype, **hardware):
        return seconds(np.matmul, *[f"{dtype}[8192,8192]"] * 2, hardware=hardware)

    assert square("f32") / square("f32", tf32=True) == pytest.approx(494.5 / 67, rel=0.05)
    assert square("bf16", tf32=True) == square("bf16")
    assert 1.5 < square("bf16") / square("float8_e4m3fn") < 2
    assert square("float8_e4m3fn", preset="a100") == pytest.approx(square("bf16", preset="a100"), rel=0.2)
