"""Tiny configs of every model family, each with what sets it apart, and jobs on them."""

import numpy as np

from spmd.jobs.job import read_job
from spmd.jobs.precision import EXACT
from spmd.jobs.ranks import Ranks
from spmd.jobs.training import Training

_SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}
_GEMMA = {"head_dim": 6, "query_pre_attn_scalar": 5, "sliding_window": 3}
_OWN = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_theta": 50.0},
    "mistral": {"sliding_window": 3},
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 3,
        "max_window_layers": 1,
    },
    "qwen3": {"head_dim": 6},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 7.0},
    "phi3": {"hidden_size": 32, "partial_rotary_factor": 0.5},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "mlp_only_layers": [0],
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "q_lora_rank": 10,
        "kv_lora_rank": 6,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
    },
}
CONFIGS = {name: {"model_type": name} | _SIZES | own for name, own in _OWN.items()}
CONFIGS["gpt2"] = {
    "model_type": "gpt2",
    "vocab_size": 32,
    "n_embd": 16,
    "n_head": 4,
    "n_layer": 2,
    "n_positions": 8,
}


def keys(family, layers=None, **others):
    config = CONFIGS[family] | (
        {"n_layer" if family == "gpt2" else "num_hidden_layers": layers} if layers else {}
    )
    return {"model": config, "sequence": 8, "global_batch": 4} | others


def training(family, **others):
    job = read_job(keys(family, **others))
    return Training(job, job.architecture.layers, Ranks(job, job.pp), EXACT)


def batch_and_tables(step, rng):
    """Random tokens, and true rotary tables and masks."""
    job, model = step.job, step.model
    tokens, at = rng.integers(32, size=(job.global_batch, job.sequence + 1)), np.arange(job.sequence)
    batch = {
        "tokens": tokens[:, :-1],
        "positions": np.tile(at, (len(tokens), 1)),
        "labels": tokens[:, 1:, None],
    }
    tables = {}
    for name in step.arguments()[4]:
        kind, setting = name.split()
        if kind == "mask":
            behind = at[:, None] - at
            tables[name] = np.where(
                (behind >= 0) & (behind < float(setting.replace("None", "inf"))), 0, -1e30
            )
        else:
            turns = at[:, None] * float(setting) ** (-np.arange(0, model.rotary_size, 2) / model.rotary_size)
            tables[name] = getattr(np, kind)(np.tile(turns, 2))[None, :, None]
    return batch, tables
