"""`from_torch` on small modules: what export leaves in a graph, what it drops, and what we refuse."""

import inspect
from collections import Counter

import numpy as np
import pytest
from tiny_transformers import MESH, SLOW_CHIPS, assert_same_step, expected, imported_step

import spmd

torch = pytest.importorskip("torch", reason="needs PyTorch: run `scripts/test --torch`")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.torch


class Net(nn.Module):
    """`body(net, h)` between two layers."""

    def __init__(self, body=lambda net, h: h, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.body = nn.Linear(4, 6), nn.Linear(6, 2), body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return {"loss": self.down(self.body(self, self.up(x)).float()).square().mean()}


X = torch.randn(4, 4, generator=torch.Generator().manual_seed(1))


def assert_like_pytorch(module, batch, tolerance=2e-4):
    wanted, step = expected(module, batch), imported_step(module, batch)
    assert_same_step(step.fn(step.weights, step.batch), wanted, tolerance)
    plan = step.plan()
    assert_same_step(plan.run(step.weights, step.batch), wanted, tolerance)
    return plan


def kinds(plan):
    return Counter(step.kind for step in plan.steps)


def into_slices(net, h):
    out = torch.zeros(4, 6)
    out[:, :3] = h[:, 3:]
    out[1] += h[0]
    out[::2, 1::2] = 2.0
    return out


def seen_by_other_views(net, h):
    h = h.clone()
    column, flat = h.t()[2], h.view(-1)
    flat[3:20].mul_(2)
    column.add_(1)
    return h + column[:, None] + flat.view(4, 6)


def into_chunks_and_diagonals(net, h):
    h = h.clone()
    torch.split(h, 2, dim=1)[1].detach().zero_()
    h.diagonal(1).fill_(3)
    return h


def not_into_copies(net, h):
    h = h.clone()
    h.t().reshape(-1).zero_()
    h.contiguous().add_(1)
    h.double().zero_()
    return h


def through_what_returns_its_argument(net, h):
    h = h.clone()
    F.dropout(h, 0.0).add_(1)
    F.dropout1d(h, training=False).mul_(2)
    F.alpha_dropout(h).sub_(3)
    torch.einsum("ab->ba", h)[1].mul_(3)
    torch.einsum("ii->i", h[:, :4]).add_(1)
    torch.atleast_2d(h, h + 1)[0].mul_(0.5)
    torch.broadcast_tensors(h + 1, h)[1].add_(1)
    return h


def by_masks_and_indices(net, h):
    h = h.clone()
    h[h > 0.5] = 0
    h[torch.tensor([2, 0]), 1:3] = h[:2, :2] * 2
    return h.masked_scatter(h < 0, torch.arange(24.0)).unsqueeze_(0).squeeze_(0).relu_()


def with_out(net, h):
    scale = torch.empty(4, 6)
    torch.sigmoid(h.detach(), out=scale)
    torch.where(h > 0, h.detach(), scale, out=scale)
    return h * scale


def without_grad(net, h):
    with torch.no_grad():
        scale = h.float().contiguous().abs().amax(1, keepdim=True)
        with torch.enable_grad():
            again = h * 2
    h = h.clone()
    with torch.no_grad():
        h.clamp_(-0.3, 0.3)
    return h / scale + again


def sizes_from_data(net, h):
    picked = h[h[:, 0] > 0]
    few, rest = h.split([count := (h[:, 1] > 0).sum().item(), 4 - count])
    h = torch.cat([rest * 2, few]) + h[:count].sum(0)
    return h + picked.sum(0) / (picked.shape[0] + 1) + h.argmax().item()


def branches(net, h):
    return torch.cond(h.sum() > 0, lambda h: h.sin(), lambda h: h * 2, [h]) + torch.cond(
        h.min() > 0, lambda h: h.sqrt(), lambda h: h * 3, [h]
    )


def checkpointed(net, h):
    for reentrant in (True, False):
        h = torch.utils.checkpoint.checkpoint(without_grad, net, h, use_reentrant=reentrant)
    return h


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        with torch.no_grad():
            ctx.save_for_backward(x)
        return (x / step).round() * step

    @staticmethod
    def backward(ctx, g):
        return (-g * ctx.saved_tensors[0].cos()).clamp(-0.01, 0.01), None


quantize = Quantize.apply

BODIES = [
    into_slices,
    seen_by_other_views,
    into_chunks_and_diagonals,
    not_into_copies,
    through_what_returns_its_argument,
    by_masks_and_indices,
    with_out,
    without_grad,
    sizes_from_data,
    branches,
    lambda net, h: sum(h[:0].unbind(), h),
    lambda net, h: quantize(h, 0.25) + h,
]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body.__name__)
def test_a_body_gives_pytorchs_loss_and_gradients(body):
    assert_like_pytorch(Net(body), {"x": X})


def test_torchs_own_checkpoints_keep_their_gradients():
    step = imported_step(Net(checkpointed), {"x": X})
    twice = Net(lambda net, h: without_grad(net, without_grad(net, h)))
    assert_same_step(step.fn(step.weights, step.batch), expected(twice, {"x": X}))


def test_a_backward_that_cannot_be_exported_is_reported():
    class Branching(Quantize):
        @staticmethod
        def backward(ctx, g):
            return g if g.sum() > 0 else -g, None

    with pytest.warns(UserWarning, match="backward of Branching cannot be exported"):
        spmd.from_torch(Net(lambda net, h: Branching.apply(h, 0.5)), (X,))


def test_backward_hooks_are_reported():
    net = Net(lambda net, h: (h.register_hook(torch.neg), h)[1])
    net.down.register_full_backward_hook(lambda *_: None)
    net.up.weight.register_hook(torch.neg)
    with pytest.warns(UserWarning, match="hooks are not imported.* down, up.weight, a tensor in forward"):
        spmd.from_torch(net, (X,))


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_an_argument_that_changes_only_gradients_is_not_dropped(layer):
    with pytest.raises(spmd.SpmdError, match="with scale_grad_by_freq"):
        spmd.from_torch(layer(4, 2, scale_grad_by_freq=True), (torch.tensor([[1, 1]]),))


def test_running_statistics_cannot_be_read_after_their_update():
    assert_like_pytorch(Net(lambda net, h: net.norm(net.norm(h).sin()), norm=nn.BatchNorm1d(6)), {"x": X})
    with pytest.raises(spmd.SpmdError, match="reading running_mean after its update"):
        spmd.from_torch(Net(lambda net, h: net.norm(h) + net.norm.running_mean, norm=nn.BatchNorm1d(6)), (X,))


def test_a_write_to_a_buffer_that_shares_memory_is_refused():
    table = torch.ones(2, 6)
    net = Net(lambda net, h: (net.all.mul_(2), h * net.row)[1], all=nn.Buffer(table), row=nn.Buffer(table[0]))
    with pytest.raises(spmd.SpmdError, match="writes to all, which shares memory with row"):
        spmd.from_torch(net, (X,))


def test_torchs_transformer_with_a_causal_mask_and_no_hint():
    def body(net, h):
        return net.stack(h[None], mask=nn.Transformer.generate_square_subsequent_mask(4))

    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    assert_like_pytorch(Net(body, stack=nn.TransformerEncoder(layer, 1)), {"x": X})


def test_a_failed_export_names_the_users_place_and_prints_no_graph(capsys):
    with pytest.raises(spmd.SpmdError, match=r"^torch\.export cannot export Sequential"):
        spmd.from_torch(nn.Sequential(nn.BatchNorm1d(4, momentum=None)), (X,))
    assert "def forward" not in capsys.readouterr().err


def test_autocast_multiplies_in_bfloat16():
    def body(net, h):
        with torch.autocast("cpu", torch.bfloat16):
            return F.gelu(net.inner(h))

    plan = assert_like_pytorch(Net(body, inner=nn.Linear(6, 6)), {"x": X}, 0.03)
    assert {step.inputs[0].dtype.name for step in plan.steps if step.kind == "matmul"} == {
        "bfloat16",
        "float32",
    }


@pytest.mark.filterwarnings("error:The tensor attribute")
def test_a_recurrent_layer_is_decomposed():
    assert_like_pytorch(Net(lambda net, h: net.cell(h)[0], cell=nn.LSTM(6, 6)), {"x": X})


def test_torchs_transformer_layer_with_a_padding_mask():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    padding = torch.tensor([[False, False], [False, True]])
    net = Net(lambda net, h: net.layer(h.view(2, 2, 6), src_key_padding_mask=padding), layer=layer)
    assert kinds(assert_like_pytorch(net, {"x": X}))["flash_attention"] == 1


def test_tied_weights_appear_once_and_buffers_are_constants():
    net = Net(lambda net, h: net.norm(net.first(h) @ net.second.weight), norm=nn.BatchNorm1d(6))
    net.first, net.second = nn.Linear(6, 6), nn.Linear(6, 6)
    net.second.weight = net.first.weight
    net.norm.running_mean += 1
    _, weights = spmd.from_torch(net, (X,))
    assert list(weights) == list(dict(net.named_parameters())) and "second.weight" not in weights
    assert net.norm.num_batches_tracked == 0
    assert_like_pytorch(net.eval(), {"x": X})
    assert_like_pytorch(net.train(), {"x": X})


def test_neither_side_sees_the_others_writes():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.table = nn.Parameter(torch.ones(2)), nn.Buffer(torch.ones(2))

        def forward(self, x):
            return self.table, x.mul_(self.weight * 2)

    module, x = Table(), np.ones(2, "float32")
    fn, weights = spmd.from_torch(module, (x,))
    fn(weights, x)[0][:] = 5
    weights["weight"] += 1
    module.table += 1
    assert [each.tolist() for each in (*fn(weights, x), x, module.weight)] == [[1, 1], [4, 4], [1, 1], [1, 1]]


def test_dropout_and_noise_are_drawn_anew_in_each_run():
    class Noisy(nn.Module):
        def forward(self, x):
            return (
                F.dropout(x, 0.25),
                F.dropout(x, 0.25, training=False),
                torch.randn(x.shape),
                torch.rand(4000),
            )

    ones = np.ones((40, 100), "float32")
    fn, weights = spmd.from_torch(Noisy(), (ones,))
    plan = spmd.plan(fn, weights, spmd.TensorSpec.parse("f32[40@dp,100@tp]", MESH))
    (dropped, kept, normal, uniform), again = ([x.numpy() for x in plan.run(weights, ones)] for _ in range(2))
    assert np.unique(dropped) == pytest.approx([0, 4 / 3]) and np.all(kept == 1)
    figures = [dropped.mean(), normal.mean(), normal.std(), uniform.mean()]
    assert figures == pytest.approx([1, 0, 1, 0.5], abs=0.06)
    assert [np.array_equal(*pair) for pair in zip(again, [dropped, kept, normal, uniform], strict=True)] == [
        0,
        1,
        0,
        0,
    ]
    assert spmd.check(plan).ok


class Nested(nn.Module):
    def forward(self, x, pair, *, scale=1, extra=None):
        return {"sum": [x * scale + pair["a"], None], "both": (pair["b"], 3)}


def test_arguments_go_by_position_or_keyword_and_results_are_nested_alike():
    fn, weights = spmd.from_torch(Nested(), (X, {"a": X, "b": X}), {"scale": 2, "extra": None})
    x, pair = X.numpy(), {"b": X.numpy() + 1, "a": X.numpy() + 2}
    sharded = spmd.shard_tensor(x, MESH, dims_mapping=["dp", "tp"])
    for found in (fn(weights, x, pair, scale=2), fn(weights, pair=pair, x=X)):
        np.testing.assert_equal(found, {"sum": [2 * x + pair["a"], None], "both": (pair["b"], 3)})
    np.testing.assert_equal(fn(weights, sharded, pair)["sum"][0].numpy(), 2 * x + pair["a"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fn, w: fn(w, X[:2]), r"input 'x' is f32\[2,4\], but was f32\[4,4\]"),
        (lambda fn, w: fn(w, X.double()), r"input 'x' is f64\[4,4\].*cast it"),
        (lambda fn, w: fn(w), "inputs are missing: x"),
        (lambda fn, w: fn(w, X, X), "cannot take these arguments"),
        (lambda fn, w: fn(X), "first argument is the dict of weights"),
        (lambda fn, w: fn({}, X), "weights are missing: up.weight, up.bias"),
        (lambda fn, w: fn(w | {"up.wieght": 0}, X), "without the weight 'up.wieght'.*up.weight"),
        (lambda fn, w: fn(w, spmd.TensorSpec((4, 4))), "has no data"),
        (lambda fn, w: spmd.from_torch(torch.relu, (X,)), "takes a torch.nn.Module"),
        (lambda fn, w: spmd.from_torch(Net(), X), "as a tuple"),
        (lambda fn, w: spmd.from_torch(Net(lambda _, h: torch.vmap(torch.sin)(h)), (X,)), "torch.vmap at"),
        (lambda fn, w: spmd.from_torch(Net(), (X[:, :3],)), r"test_torch_import.py:\d+: .*cannot export Net"),
        (
            lambda fn, w: spmd.from_torch(Net(lambda _, h: h if h.sum() else -h), (X,)),
            "branches on the values",
        ),
        (lambda fn, w: spmd.from_torch(Net(), (X,), recompute="upp"), "no module that runs is called 'upp'"),
        (
            lambda fn, w: spmd.from_torch(
                Net(lambda _, h: F.ctc_loss(h[:, None], torch.ones(1, 2).long(), [4], [2])), (X,)
            ),
            "result of aten._ctc_loss.default depends on the data",
        ),
        (lambda fn, w: spmd.from_torch(Net(), (X,), stages=2), "stages takes a module's name"),
        (lambda fn, w: spmd.plan(Net(), X.numpy(), mesh=MESH), "spmd.from_torch"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(spmd.SpmdError, match=message):
        call(*spmd.from_torch(Net(), (X,)))


def test_a_dtensor_is_refused_with_the_way_to_convert_it():
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    fn, weights = spmd.from_torch(Net(), (X,))
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = DTensor.from_local(X, init_device_mesh("cpu", (1,)))
        for run in (fn, spmd.plan(fn, weights, X.numpy(), mesh=MESH).run):
            with pytest.raises(spmd.SpmdError, match="from_dtensor"):
                run(weights, x)
    finally:
        torch.distributed.destroy_process_group()


def test_a_setting_is_part_of_the_graph():
    fn, weights = spmd.from_torch(Nested(), (X, {"a": X, "b": X}), {"scale": 2})
    with pytest.raises(spmd.SpmdError, match="imported with scale=2, not 3"):
        fn(weights, X, {"a": X, "b": X}, scale=3)


def test_all_unsupported_ops_are_listed_with_their_lines():
    class Odd(nn.Module):
        def forward(self, h):
            torch.special.zeta(h, h)  # leads to no result
            h = torch.special.airy_ai(h)
            return torch.igamma(h, h) + torch.special.airy_ai(h)

    line = inspect.getsourcelines(Odd.forward)[1]
    with pytest.raises(spmd.SpmdError) as raised:
        spmd.from_torch(Net(lambda net, h: net.odd(h), odd=Odd()), (X,))
    assert str(raised.value).splitlines()[1:-1] == [
        f"  aten.special_airy_ai.default at {__file__}:{line + 2} (odd), {__file__}:{line + 3} (odd)",
        f"  aten.igamma.default at {__file__}:{line + 3} (odd)",
    ]


def test_a_collective_names_its_module_and_the_users_line():
    fn, weights = spmd.from_torch(Net(), (X,))
    weights["down.weight"] = spmd.TensorSpec.parse("f32[2,6@tp]", MESH)
    plan = spmd.plan(fn, weights, X.numpy(), hardware=SLOW_CHIPS)
    step = next(step for step in plan.steps if step.bytes and step.module == "down")
    assert (step.file, step.line) == (__file__, inspect.getsourcelines(Net.forward)[1] + 1)
    assert "(down)" in repr(step) and step.to_json()["module"] == "down"


def test_a_meta_module_is_planned_and_runs_only_once_its_buffers_are_given():
    def build():
        return Net(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(6)).eval()

    with torch.device("meta"):
        fn, specs = spmd.from_torch(build(), (X,))
    assert all(isinstance(spec, spmd.TensorSpec) and spec.mesh is None for spec in specs.values())
    assert list(fn.absent_buffers()) == ["norm.running_mean", "norm.running_var"]
    real = build()
    state = {name: x.numpy() for name, x in real.state_dict().items()}
    with pytest.raises(spmd.SpmdError, match=r"norm\.running_mean was on the meta device"):
        spmd.plan(fn, specs, X.numpy(), mesh=MESH).run({name: state[name] for name in specs}, X.numpy())
    assert fn(state, X)["loss"] == pytest.approx(real(X)["loss"].item())
