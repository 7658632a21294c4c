"""What transformers takes for a key that a config leaves out, and the other names that it accepts."""

Defaults = dict[str, object]


def _decoder(
    vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int | None
) -> Defaults:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
    }


_MISTRAL = _decoder(32_000, 4096, 14_336, 32, 32, 8)
_QWEN = _decoder(151_936, 4096, 22_016, 32, 32, 32) | {"sliding_window": 4096, "max_window_layers": 28}
_GEMMA = _decoder(256_000, 2304, 9216, 26, 8, 4) | {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}

DEFAULTS: dict[str, Defaults] = {
    "gpt2": {
        "vocab_size": 50_257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    "llama": _decoder(32_000, 4096, 11_008, 32, 32, None),
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    "gemma3_text": _GEMMA
    | {"vocab_size": 262_208, "rope_theta": 1e6, "rope_local_base_freq": 10_000, "sliding_window_pattern": 6},
    "phi3": _decoder(32_064, 3072, 8192, 32, 32, None) | {"rms_norm_eps": 1e-5},
    "mixtral": _MISTRAL
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": _decoder(151_936, 2048, 6144, 24, 32, 4)
    | {
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    "deepseek_v3": _decoder(129_280, 7168, 18_432, 61, 128, 128)
    | {
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
}

ALIASES: dict[str, dict[str, str]] = {
    "gpt2": {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    "mixtral": {"num_experts": "num_local_experts"},
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "deepseek_v3": {"num_local_experts": "n_routed_experts"},
}
"""For each family, another name of a key, and the key."""
