"""What the importer makes of transformers' models: their attention, their experts and their layers."""

from collections import Counter

import numpy as np
import pytest
from support import ROOT
from tiny_transformers import MESH, SLOW_CHIPS, assert_same_step, expected, imported_step, tiny

import spmd
from spmd.ir.graph import Invoke
from spmd.tensor import trees

torch = pytest.importorskip("torch", reason="needs PyTorch: run `scripts/test --torch`")
pytestmark = pytest.mark.torch


def attentions(plan):
    return [step.call for step in plan.reference.program.operations if step.call.op.name == "flash_attention"]


@pytest.mark.parametrize(
    ("name", "causal", "window"),
    [("LlamaForCausalLM", True, None), ("MistralForCausalLM", True, 4), ("BertForMaskedLM", False, None)],
)
@pytest.mark.parametrize("padded", [False, True])
def test_only_the_padding_is_left_of_a_mask(name, causal, window, padded):
    module, batch = tiny(name, layers=1)
    mask = batch.pop("attention_mask")
    step = imported_step(module, batch | {"attention_mask": torch.ones_like(mask)} if padded else batch)
    plan = step.plan()
    (call,) = attentions(plan)
    assert (call.attrs["causal"], call.attrs["window"]) == (causal, window)
    assert call.inputs[1].shape[2] == getattr(module.config, "num_key_value_heads", 4)
    assert [spec.shape for spec in call.inputs[3:]] == [(4, 1, 1, 8)] * padded
    batch |= {"attention_mask": mask.flip(1)} if padded else {}  # not the example's, and on the left
    assert_same_step(
        plan.run(step.weights, {name: x.numpy() for name, x in batch.items()}), expected(module, batch)
    )


def test_packed_sequences_stay_apart():
    module, batch = tiny("LlamaForCausalLM", layers=1)
    del batch["attention_mask"]
    step = imported_step(module, batch | {"position_ids": torch.arange(8).repeat(4, 1)})
    batch["position_ids"] = torch.tensor([0, 1, 2, 0, 1, 2, 3, 4]).repeat(4, 1)
    found = step.plan().run(step.weights, {name: x.numpy() for name, x in batch.items()})
    assert_same_step(found, expected(module, batch))


def _hidden(seen, value):
    return torch.zeros(seen.shape).masked_fill(~seen, value)


_AHEAD = torch.arange(6) - torch.arange(6)[:, None]


@pytest.mark.parametrize(
    ("mask", "causal", "window", "masks"),
    [
        (_AHEAD <= 0, True, None, 0),
        (_hidden(_AHEAD <= 0, -torch.inf), True, None, 0),
        (_hidden(_AHEAD.abs() < 3, torch.finfo().min), False, 3, 0),
        ((_AHEAD <= 0)[2:], True, None, 0),
        ((_AHEAD <= 0)[:4], False, None, 1),
        (_hidden(_AHEAD <= 0, -5.0), False, None, 1),
        (_AHEAD <= 1, False, None, 1),
        (_AHEAD >= 0, False, None, 1),
        (_AHEAD < 0, False, None, 1),
        ((_AHEAD <= 0) & (_AHEAD != -2), False, None, 1),
        ((_AHEAD <= 0) | (torch.arange(6) == 3), False, None, 1),
    ],
)
def test_a_constant_mask_is_a_band_only_if_it_is_one(mask, causal, window, masks):
    class Attend(torch.nn.Module):
        def forward(self, q, k):
            k = k.repeat_interleave(2, dim=1)
            return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask)

    q, k = torch.randn(2, 4, len(mask), 3), torch.randn(2, 2, 6, 3)
    fn, weights = spmd.from_torch(Attend(), (q, k))
    plan = spmd.plan(fn, weights, q.numpy(), k.numpy(), mesh=MESH)
    (call,) = attentions(plan)
    assert (call.attrs["causal"], call.attrs["window"], len(call.inputs) - 3) == (causal, window, masks)
    assert call.inputs[1].shape[2] == 2
    np.testing.assert_allclose(plan.run(weights, q.numpy(), k.numpy()).numpy(), Attend()(q, k), atol=1e-5)


def test_a_meta_llama_is_priced_like_ours_and_its_layers_are_outlined(monkeypatch):
    import transformers

    monkeypatch.syspath_prepend(ROOT / "examples")
    import llama

    config, length = llama.Config(32000, 4096, 14336, 4, 32, 8, 128), 131072
    mesh = spmd.ProcessMesh.of(dp=2, tp=4)
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config._asdict())).bfloat16()
    tokens = spmd.TensorSpec.parse(f"i64[2@dp,{length}]", mesh)
    forward, specs = spmd.from_torch(module, (tokens,), {"labels": tokens})

    def pinned(name, spec):
        dims = [None, "tp"] if "o_proj" in name or "down_proj" in name else ["tp", None]
        return spmd.TensorSpec(spec.shape, mesh, dims_mapping=dims if spec.ndim > 1 else [None], dtype="bf16")

    weights = {name: pinned(name, spec) for name, spec in specs.items()}
    step = spmd.value_and_grad(lambda weights, ids: forward(weights, ids, labels=ids).loss)
    theirs = spmd.plan(step, weights, tokens, outputs=(None, weights))
    masters, _, *data, _ = llama.training_step(config, mesh, "tp", 2, length).args
    halves = trees.map_leaves(
        lambda x: spmd.TensorSpec(x.shape, mesh, dims_mapping=x.dims_mapping, dtype="bf16"), masters
    )
    loss = llama.Model("bfloat16", lambda x: x, False).loss
    ours = spmd.plan(spmd.value_and_grad(loss), halves, *data, outputs=(None, halves))
    assert theirs.flops == ours.flops
    assert theirs.time == pytest.approx(ours.time, rel=0.05)
    assert theirs.bytes == pytest.approx(ours.bytes, rel=0.25)
    assert sum(isinstance(step, Invoke) for step in theirs.program.steps) >= 6


def test_a_meta_llama_runs_on_real_weights():
    module, batch = tiny("LlamaForCausalLM", layers=1)
    with torch.device("meta"):
        fn, _ = spmd.from_torch(type(module)(module.config).eval(), (), batch)
    found, wanted = fn(dict(module.named_parameters()), **batch), module(**batch, use_cache=False)
    assert type(found) is type(wanted) and list(found) == list(wanted) and module.config.use_cache
    np.testing.assert_allclose(found.logits, wanted.logits.detach(), atol=1e-5)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_experts_are_routed_within_each_sequence(name):
    module, batch = tiny(name, layers=1)
    step = imported_step(module, batch)
    plan = step.plan(microbatches=2)
    kinds = Counter(step.kind for step in plan.steps)
    assert kinds["dispatch_tokens"] == kinds["combine_tokens"] == 2 and not kinds["argsort"]
    assert_same_step(plan.run(step.weights, step.batch), expected(module, batch))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_bfloat16_stays_bfloat16(name):
    module, batch = tiny(name, layers=1)
    step = imported_step(module.bfloat16(), batch)
    found = step.plan().run(step.weights, step.batch)
    assert {gradient.dtype.name for gradient in found[1].values()} == {"bfloat16"}
    assert_same_step(found, expected(module, batch), 0.06)


def test_a_model_in_training_mode_drops_out_and_passes_its_check():
    module, batch = tiny("BartForConditionalGeneration", layers=1, attention_dropout=0.1)
    step = imported_step(module.train(), batch)
    plan = step.plan()
    assert attentions(plan)[0].attrs["dropout"] == 0.1 and "dropout" in {step.kind for step in plan.steps}
    assert spmd.check(plan, step.weights, step.batch).ok


@pytest.mark.parametrize(
    ("name", "recompute", "stages", "last"),
    [
        ("LlamaForCausalLM", "model.layers.*", "model.layers.1", "model.layers.1.mlp.up_proj"),
        (
            "T5ForConditionalGeneration",
            ["*.block.0"],
            ["encoder.block.1", "decoder", "decoder.block.1"],
            "lm_head",
        ),
    ],
)
def test_modules_are_recomputed_and_start_stages_by_name(name, recompute, stages, last):
    module, batch = tiny(name)
    step = imported_step(module, batch, recompute=recompute, stages=stages)
    count = 2 if isinstance(stages, str) else 4
    keywords = {"pipeline": spmd.Pipeline("pp"), "microbatches": 2, "hardware": SLOW_CHIPS}
    plan = spmd.plan(*step, mesh=spmd.ProcessMesh.of(pp=count), **keywords)
    assert {each.stage for each in plan.steps if each.module == last and each.flops} == {count - 1}
    recomputed = {each.module for each in plan.steps if each.recomputed and each.flops}
    assert recomputed and all(".layers." in each or ".block.0." in each for each in recomputed)
    assert_same_step(plan.run(step.weights, step.batch), expected(module, batch))
