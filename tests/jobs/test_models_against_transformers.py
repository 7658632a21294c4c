"""The models give transformers' own logits, however their kernels are spelled."""

import copy
from functools import cache

import numpy as np
import pytest
from tiny_jobs import CONFIGS, batch_and_tables, training

pytestmark = pytest.mark.torch

PLAIN = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "q_down": "self_attn.q_a_proj",
    "router": "mlp.gate",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
GEMMA = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
DEEPSEEK = {
    "q": "self_attn.q_b_proj",
    "q_norm": "self_attn.q_a_layernorm",
    "kv_norm": "self_attn.kv_a_layernorm",
}
GPT2 = {
    "attention_norm": "ln_1",
    "mlp_norm": "ln_2",
    "o": "attn.c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


@cache
def module_of(family):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy(CONFIGS[family]))
    settings = {"attn_implementation": "eager", "experts_implementation": "eager"}
    module = AutoModelForCausalLM.from_config(config, **settings).double().eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0, 0.4)
    return module


def halves(rows):
    """DeepSeek pairs neighbouring features, and we the halves of a head."""
    return np.concatenate([rows[..., ::2, :], rows[..., 1::2, :]], axis=-2)


def layer_weights(model, theirs):
    """By our names, in any shape that has the same order."""
    family = model.model_type
    names = (
        GPT2
        if family == "gpt2"
        else PLAIN | (GEMMA if model.post_norms else DEEPSEEK if model.latent else {})
    )
    if "mlp.shared_experts.up_proj.weight" in theirs:
        names = names | {name: f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")}
    ours = {name: theirs.get(f"{path}.weight") for name, path in names.items()}
    ours |= {f"{name}_bias": theirs.get(f"{path}.bias") for name, path in names.items()}
    if family == "gpt2":
        ours |= {name: ours[name].T for name in ("o", "up", "down")}
        ours |= zip("qkv", np.split(theirs["attn.c_attn.weight"].T, 3), strict=True)
        ours |= zip(("q_bias", "k_bias", "v_bias"), np.split(theirs["attn.c_attn.bias"], 3), strict=True)
    if family == "phi3":
        ends = np.cumsum([model.heads, model.kv_heads]) * model.head_size
        ours |= zip("qkv", np.split(theirs["self_attn.qkv_proj.weight"], ends), strict=True)
        ours["gate"], ours["up"] = np.split(theirs["mlp.gate_up_proj.weight"], 2)
    if "mlp.experts.down_proj" in theirs:
        ours["experts_gate"], ours["experts_up"] = np.split(theirs["mlp.experts.gate_up_proj"], 2, axis=1)
        ours["experts_down"] = theirs["mlp.experts.down_proj"]
    if model.latent:
        plain, rank = model.head_size - model.rotary_size, model.latent.kv_rank
        ours["kv_down"], rotary = np.split(theirs["self_attn.kv_a_proj_with_mqa.weight"], [rank])
        both = theirs["self_attn.kv_b_proj.weight"].reshape(model.heads, -1, rank)
        q = ours["q"].reshape(model.heads, model.head_size, -1)
        ours |= {"k": both[:, :plain], "v": both[:, plain:], "k_rotary": halves(rotary)}
        ours["q"] = np.concatenate([q[:, :plain], halves(q[:, plain:])], axis=1)
    return ours


def block_weights(step, module):
    theirs = {name: x.numpy() for name, x in module.state_dict().items()}
    gpt2 = step.model.model_type == "gpt2"
    ends = {
        "head": "lm_head.weight",
        "embedding": "model.embed_tokens.weight",
        "final_norm": "model.norm.weight",
    }
    if gpt2:
        ends = {"embedding": "wte.weight", "positions": "wpe.weight", "final_norm": "ln_f.weight"}
        ends = {
            name: f"transformer.{path}" for name, path in (ends | {"final_norm_bias": "ln_f.bias"}).items()
        }
    blocks = []
    for number, buckets in enumerate(step.blocks):
        prefix = f"{'transformer.h' if gpt2 else 'model.layers'}.{number - 1}."
        own = {name.removeprefix(prefix): x for name, x in theirs.items() if name.startswith(prefix)}
        ours = layer_weights(step.model, own) if own else {name: theirs[path] for name, path in ends.items()}
        blocks.append(
            {w.name: ours[w.name].reshape(w.shape) for bucket in buckets.values() for w in bucket.weights}
        )
    return blocks


@pytest.mark.parametrize(
    "software",
    [{"framework": "megatron"}, {"framework": "transformers", "attention": "plain"}],
    ids=["fused", "eager"],
)
@pytest.mark.parametrize("family", CONFIGS)
def test_the_logits_are_those_of_transformers(family, software):
    import torch

    config = CONFIGS[family] | {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    step, module = training(family, model=config, **software), module_of(family)
    batch, tables = batch_and_tables(step, np.random.default_rng(0))
    weights = block_weights(step, module)
    assert sum(x.size for own in weights for x in own.values()) == sum(p.numel() for p in module.parameters())
    with torch.no_grad():
        expected = module(torch.from_numpy(batch["tokens"].copy())).logits.numpy()
    np.testing.assert_allclose(step.logits(weights, weights, batch, tables), expected, atol=1e-4)
