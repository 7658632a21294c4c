"""Configs are read as transformers reads them, judged by the modules that it builds."""

import copy
import random

import pytest

from spmd.jobs.configs import read_architecture
from spmd.jobs.families import FAMILIES

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Initializing zero-element")]

SWITCH = [True, False]
COMMON = {
    "vocab_size": [101, 256],
    "hidden_size": [64, 192],
    "num_attention_heads": [32],
    "num_hidden_layers": [1, 4, 7],
}
OPTIONAL = {
    "tie_word_embeddings": SWITCH,
    "intermediate_size": [40, 72],
    "attention_bias": SWITCH,
    "mlp_bias": SWITCH,
}
GROUPED = {"num_key_value_heads": [4, 8, 32], "head_dim": [8, 20], "sliding_window": [5, None]}
QWEN = GROUPED | {"use_sliding_window": SWITCH, "max_window_layers": [0, 2]}
GEMMA = GROUPED | {"sliding_window": [5], "query_pre_attn_scalar": [9], "attn_logit_softcapping": [None]}
EXPERTS = {"num_local_experts": [8, 16], "moe_intermediate_size": [12, 28], "num_experts_per_tok": [1, 3]}
SETTINGS = {
    "gpt2": {"n_inner": [None, 50], "n_positions": [17], "max_position_embeddings": [33]},
    "llama": GROUPED | {"num_key_value_heads": [None, 4], "head_dim": [None, 8], "sliding_window": [None]},
    "mistral": GROUPED,
    "qwen2": QWEN,
    "qwen3": QWEN,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"sliding_window_pattern": [2, 3], "rope_local_base_freq": [77.0]},
    "phi3": GROUPED,
    "mixtral": GROUPED | EXPERTS,
    "qwen3_moe": QWEN | EXPERTS | {"decoder_sparse_step": [2, 3], "mlp_only_layers": [None, [0, 3]]},
    "deepseek_v3": EXPERTS
    | {
        "n_shared_experts": [0, 2],
        "first_k_dense_replace": [0, 1, 9],
        "q_lora_rank": [None, 24],
        "kv_lora_rank": [10],
        "qk_nope_head_dim": [6],
        "qk_rope_head_dim": [4],
        "v_head_dim": [14],
        "rope_scaling": [{"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}],
    },
}


def built(values):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**copy.deepcopy(values))
    with torch.device("meta"):
        return config, AutoModelForCausalLM.from_config(config)


def assert_read_alike(values):
    config, module = built(values)
    model = read_architecture(values)
    assert model.parameters == sum(weight.numel() for weight in module.parameters()), values
    assert model == read_architecture(config) == read_architecture(config.to_diff_dict()), values
    if model.model_type == "gpt2":
        return
    for layer, block in zip(model.layers, module.model.layers, strict=True):
        assert layer.window == getattr(
            block.self_attn, "sliding_window", getattr(config, "sliding_window", None)
        )
        assert layer.routed == hasattr(block.mlp, "experts")
        assert model.attention_scale == pytest.approx(block.self_attn.scaling)


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_keys_take_transformers_defaults(family):
    assert_read_alike({"model_type": family})


@pytest.mark.parametrize("family", FAMILIES)
def test_random_settings_build_the_same_model(family):
    rng = random.Random(family)
    for _ in range(16):
        values = {"model_type": family, "pad_token_id": 0, "rope_theta": 500.0}
        values |= {key: rng.choice(choices) for key, choices in COMMON.items()}
        settings = OPTIONAL | SETTINGS[family]
        values |= {key: rng.choice(choices) for key, choices in settings.items() if rng.random() < 0.7}
        assert_read_alike(values)
