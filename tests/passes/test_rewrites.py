"""The rewrites before sharding: that each costs what the plain form costs, and changes no value."""

import numpy as np
import pytest

import spmd
from spmd import ops
from spmd.passes import order
from spmd.planning.drafts import Draft

DP, TP, DP_SP = (spmd.ProcessMesh.parse(text) for text in ("dp=4", "tp=4", "dp=2,sp=2"))


def specs(mesh, *texts):
    return [spmd.TensorSpec.parse(text, mesh) for text in texts]


def summed(fn):
    return lambda *args: (fn(*args) ** 2).mean()


def collectives(plan):
    return sum(step.bytes > 0 for step in plan.steps)


def layers(weights, x):
    for index in range(len(weights)):
        x = spmd.next_stage(x) if index == 2 else x
        x = spmd.checkpoint(lambda w, x: x + np.tanh(x @ w))(weights[index], x)
    return x


@pytest.mark.parametrize("keywords", [{}, {"microbatches": 2, "pipeline": spmd.Pipeline("pp")}])
def test_a_loss_beside_its_gradient_costs_one_forward_pass(keywords):
    w, x = specs(spmd.ProcessMesh.of(pp=2, dp=2), "f32[16,16]", "f32[32@dp,16]")
    loss, options = summed(layers), {"hardware": spmd.Hardware(latency=0, flops=1e9), **keywords}
    twice = spmd.plan(lambda w, x: (loss(w, x), spmd.grad(loss)(w, x)), [w] * 4, x, **options)
    once = spmd.plan(spmd.value_and_grad(loss), [w] * 4, x, **options)
    assert (twice.flops, twice.bytes) == (once.flops, once.bytes)
    assert twice.peak_memory <= 1.05 * once.peak_memory and spmd.check(twice).ok


def test_two_draws_are_not_merged():
    def fn(w, x):
        return ops.dropout(x @ w, p=0.5)[0] @ w - ops.dropout(x @ w, p=0.5)[0] @ w

    plan = spmd.plan(fn, *specs(DP, "f32[16,16]", "f32[32@dp,16]"))
    assert sum(step.kind == "matmul" for step in plan.steps) == 3 and spmd.check(plan).ok


def rows(w, bias, x, flatten):
    h = x.reshape(-1, x.shape[-1]) if flatten else x
    h = ops.softmax(np.tanh(h @ w + bias), axis=h.ndim - 1)
    return (h / h.mean(-1, keepdims=True) @ w.T).reshape(x.shape)


def test_flattened_rows_cost_what_the_batch_and_the_sequence_do():
    args = specs(DP_SP, "f32[512,512]", "f32[512]", "f32[8@dp,4096@sp,512]")
    flat, plain = (
        spmd.plan(spmd.grad(summed(rows), (0, 1, 2)), *args, flatten, outputs=args)
        for flatten in (True, False)
    )
    assert (flat.bytes, flat.flops) == (plain.bytes, plain.flops)


@pytest.mark.usefixtures("own_ops")
@pytest.mark.parametrize("claimed", [False, True])
def test_an_op_that_reads_positions_keeps_its_rows_unless_it_claims_otherwise(claimed, monkeypatch):
    monkeypatch.setattr(Draft, "beats", lambda *_: True)

    @spmd.register_op("numbered", "... n -> ... n", position_free=claimed)
    def numbered(x, context: spmd.BlockContext):
        return x + context.inputs[0].indices(-2)[:, None]

    w, x = specs(DP_SP, "f64[4,4]", "f64[2@dp,6@sp,4]")
    plan = spmd.plan(lambda w, x: numbered(x.reshape(-1, 4) @ w).reshape(x.shape), w, x)
    assert spmd.check(plan).ok != claimed


def test_a_sequence_first_model_runs_in_microbatches():
    gradient = spmd.grad(lambda w, bias, x: summed(rows)(w, bias, x.transpose(1, 0, 2), True))
    assert spmd.check(
        spmd.plan(gradient, *specs(DP, "f32[4,4]", "f32[4]", "f32[8@dp,3,4]"), microbatches=2)
    ).ok


def gated(pieces):
    def mlp(fused, bias, down, x):
        gate, up = pieces(x @ fused + bias)
        return (np.tanh(gate) * up) @ down

    return mlp


HALVES = [lambda h: np.split(h, 2, -1), lambda h: (h[..., : h.shape[-1] // 2], h[..., h.shape[-1] // 2 :])]


@pytest.mark.parametrize("pieces", HALVES)
def test_a_fused_weight_costs_what_two_do(pieces):
    fused, bias, down, x = specs(
        TP, "bf16[1024,16384]", "bf16[16384]", "bf16[8192@tp,1024]", "bf16[2048,1024]"
    )
    half, offset = specs(TP, "bf16[1024,8192]", "bf16[8192]")

    def apart(gate, up, offset, down, x):
        return (np.tanh(x @ gate + offset) * (x @ up + offset)) @ down

    plan = spmd.plan(spmd.grad(summed(gated(pieces)), 3), fused, bias, down, x, outputs=x)
    two = spmd.plan(spmd.grad(summed(apart), 4), half, half, offset, down, x, outputs=x)
    assert (plan.bytes, plan.flops) == (two.bytes, two.flops)
    assert [step.kind for step in plan.steps].count("matmul") == 6


def test_stacked_layers_are_gathered_one_by_one():
    stack, one, x = specs(DP, "bf16[8,4096@dp,4096]", "bf16[4096@dp,4096]", "bf16[32768@dp,4096]")
    stacked, listed = (
        spmd.plan(spmd.grad(summed(layers)), w, x, outputs=w, regather=True) for w in (stack, [one] * 8)
    )
    assert stacked.bytes == listed.bytes and stacked.peak_memory <= 1.2 * listed.peak_memory


def clip(gradients):
    total = np.sqrt(sum(np.linalg.norm(g) ** 2 for g in gradients))
    return [g / np.maximum(total, 1) for g in gradients]


def test_small_reductions_travel_together():
    gradients = specs(DP_SP, "f32[512@dp,512@sp]", "f32[512@dp]", "f32[512]") * 30
    assert collectives(spmd.plan(clip, gradients, outputs=gradients)) == 1


def orthogonalised(gradients):
    results = []
    for x in gradients:
        for _ in range(2):
            x = 1.5 * x - 0.5 * (x @ x.T) @ x
        results.append(x - x.mean(0))
    return results


def test_equal_chains_are_dealt_out_whole():
    gradients = specs(DP, "bf16[2048@dp,2048]") * 8
    plan = spmd.plan(orthogonalised, gradients, outputs=gradients)
    assert plan.bytes == pytest.approx(2 * 8 * (2048 * 2048 * 2) * 3 / 4, 0.01)  # to its owner, and back
    assert plan.flops == 2 * 4 * 2 * 2048**3


def test_an_update_is_dealt_out_whatever_gradient_follows_it():
    gradients, other = specs(DP, "bf16[2048@dp,2048]") * 8, spmd.grad(lambda x: np.sum(x * x))

    def step(weights):
        return orthogonalised([other(w) for w in weights[1:]]), other(weights[0])

    alone = spmd.plan(lambda weights: step(weights)[0], gradients, outputs=gradients[1:])
    assert spmd.plan(step, gradients, outputs=(gradients[1:], gradients[0])).bytes == alone.bytes


SHIFTS = [
    lambda x: np.concatenate([x[:, -1:], x[:, :-1]], 1),
    lambda x: np.concatenate([np.zeros_like(x[:, :1]), x[:, :-1]], 1),
    lambda x: np.concatenate([x[:, :1], x[:, 2:], x[:, -1:]], -2),
]


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_shift_by_concat_moves_borders(shift):
    (x,) = specs(DP, "f32[1,65536@dp,1024]")
    assert spmd.plan(shift, x, outputs=x).bytes <= 24 * 4096  # rows of 4,096 bytes
    assert spmd.plan(spmd.grad(summed(shift)), x, outputs=x).bytes <= 48 * 4096


@pytest.mark.parametrize("dtype", ["float32", "bool", "uint8"])
@pytest.mark.parametrize("shift", SHIFTS)
def test_a_shift_by_concat_keeps_every_bit(shift, dtype, monkeypatch):
    monkeypatch.setattr(Draft, "beats", lambda *_: True)
    x = np.random.default_rng(0).choice([-0.0, 0.0, 1, 200], (2, 30, 3)).astype(dtype)
    cut = spmd.shard_tensor(x, DP, [spmd.Shard(1)])
    plan = spmd.plan(shift, cut)
    assert "concat" not in [step.kind for step in plan.steps]
    assert plan.run(cut).numpy().tobytes() == shift(x).tobytes()


def test_fused_experts_cost_what_two_sets_do():
    def experts(weights, down, x, chosen):
        rows, counts = ops.dispatch_tokens(x, chosen, num_experts=4)
        made = [ops.grouped_matmul(rows, w, counts) for w in weights]
        gate, up = made if len(made) == 2 else np.split(made[0], 2, -1)
        return ops.grouped_matmul(np.tanh(gate) * up, down, counts)

    def planned(hidden, wide, tokens, count):
        weights = [spmd.TensorSpec((4, hidden, 2 * wide // count), dtype="float64")] * count
        texts = f"f64[4@ep,{wide}@tp,{hidden}]", f"f64[2@ep,{tokens},{hidden}]", f"i64[2@ep,{tokens},2]"
        rest = specs(spmd.ProcessMesh.of(ep=2, tp=2), *texts)
        hardware = spmd.Hardware(latency=0, flops=1e9, bandwidth=1e9)
        return spmd.plan(spmd.grad(summed(experts), (0, 1, 2)), weights, *rest, hardware=hardware)

    fused, apart = (planned(16, 128, 64, count) for count in (1, 2))
    assert fused.flops == apart.flops and fused.bytes <= apart.bytes and spmd.check(fused).ok


def test_the_gradient_of_a_mean_is_made_sharded():
    w, x = specs(DP, "bf16[512,32768]", "bf16[65536@dp,512]")
    plan = spmd.plan(spmd.grad(lambda w, x: np.mean(x @ w)), w, x)
    assert plan.peak_memory < 65536 * 32768 * 2 / 3


def test_a_rewrite_that_gains_nothing_is_left():
    plan = spmd.plan(rows, *specs(DP, "f32[4,4]", "f32[4]", "f32[8@dp,3,4]"), True)
    assert [step.kind for step in plan.steps].count("reshape") == 2
    assert all(spec.ndim <= 2 for step in plan.steps if step.kind == "matmul" for spec in step.inputs)


ON_ROWS = [
    lambda h, w: h @ w,
    lambda h, w: np.einsum("rd,ed->re", h, w),
    lambda h, w: np.tanh(h) + w[0],
    lambda h, w: h * w[:1],
    lambda h, w: h - h.mean(0),
    lambda h, w: h - h.sum(1, keepdims=True),
    lambda h, w: h / (1 + h.var()),
    lambda h, w: h + h.max(0),
    lambda h, w: np.triu(h),
    lambda h, w: np.cumsum(h, 0),
    lambda h, w: np.cumsum(h, 1),
    lambda h, w: np.roll(h, 1, 1)[::-1],
    lambda h, w: ops.softmax(h, axis=0),
    lambda h, w: ops.softmax(h, axis=1),
    lambda h, w: ops.layer_norm(h, w[0], w[1])[0],
    lambda h, w: ops.dropout(h, p=0.3)[0],
    lambda h, w: h @ (h.T @ h) / 50,
    lambda h, w: (h @ h.T) @ h / 50,
    lambda h, w: h.reshape(-1, 2, 2).swapaxes(1, 2).reshape(h.shape),
    lambda h, w: h.reshape(3, -1, 4).swapaxes(0, 1).reshape(h.shape),
    lambda h, w: np.concatenate(np.split(h @ w, [1], 1)[::-1], 1),
    lambda h, w: np.concatenate([(p := h @ w + w[2])[:, 2:] * p[:, :2], p[:, :2]], 1),
    lambda h, w: np.concatenate(np.split(h @ w, 2)[::-1]),
    lambda h, w: h + sum(h[:, i : i + 1] * w[i] for i in range(4)),
    lambda h, w: h @ w * (h @ w),
    lambda h, w: np.concatenate([h.ravel()[-1:], h.ravel()[:-1]]).reshape(h.shape),
    lambda h, w: h / (1 + np.linalg.norm(h) + abs(w).max() + w.sum() ** 2 + h.mean() ** 2),
]


def test_no_rewrite_changes_a_value(monkeypatch):
    """Random programs, of which every rewrite that applies is kept."""
    monkeypatch.setattr(Draft, "beats", lambda *_: True)
    applied = set()

    def noting(index, rewrite):
        def noted(program):
            rewritten = rewrite(program)
            applied.update([index] * (rewritten is not program))
            return rewritten

        return noted

    monkeypatch.setattr(order, "REWRITES", [noting(*pair) for pair in enumerate(order.REWRITES)])
    w, x = specs(DP_SP, "f64[4@dp,4]", "f64[2@dp,3@sp,4]")
    for seed in range(30):
        chosen = np.random.default_rng(seed).choice(ON_ROWS, 4)

        def model(w, x, chosen=chosen):
            h = x.reshape(-1, 4)
            for op in chosen:
                h = op(h, w)
            return h.reshape(x.shape) * np.split(x, 2)[1]

        if seed % 2:
            plan = spmd.plan(spmd.grad(summed(model), (0, 1)), w, x)
        else:
            plan = spmd.plan(lambda ws, xs: list(map(model, ws, xs)), [w] * 3, [x] * 3)
        assert spmd.check(plan).ok, seed
    assert len(applied) == len(order.REWRITES)
