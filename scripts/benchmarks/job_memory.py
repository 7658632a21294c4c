"""The memory of estimates beside FSDP2's own tracker.

transformers' modules take two steps of AdamW on fake tensors and a fake process group, and the second counts.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import spmd

from .measuring import against, table

_LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
_LLAMA |= {"num_hidden_layers": 6, "num_attention_heads": 32, "num_key_value_heads": 8}
_SMALL = _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
JOBS: list[tuple[dict[str, Any], dict[str, Any]]] = [
    (_LLAMA, {"dp": 8, "sequence": 4096}),
    (_LLAMA, {"dp": 64, "sequence": 512}),
    (_LLAMA, {"dp": 64, "sequence": 1024, "recompute": "full", "gradient_dtype": "bf16"}),
    (_SMALL, {"dp": 2, "sequence": 512, "recompute": "full"}),
    (_SMALL, {"dp": 32, "sequence": 512, "recompute": "full"}),
    (_SMALL, {"dp": 8, "sequence": 4096, "attention": "plain"}),
    (_SMALL | {"vocab_size": 4000}, {"dp": 16, "sequence": 8192, "micro_batch": 2, "recompute": "full"}),
    (_SMALL | {"model_type": "qwen3", "tie_word_embeddings": True}, {"dp": 8, "sequence": 2048}),
    (_SMALL | {"model_type": "phi3", "pad_token_id": 0}, {"dp": 8, "sequence": 4096}),
    (
        _SMALL | {"model_type": "gemma2", "sliding_window": 8192},
        {"dp": 8, "sequence": 2048, "attention": "plain"},
    ),
    ({"model_type": "gpt2", "attn_pdrop": 0}, {"dp": 4, "sequence": 1024, "micro_batch": 8}),
]


def tables() -> Iterator[str]:
    rows = []
    for config, keys in JOBS:
        batch = keys["dp"] * keys.get("micro_batch", 1)
        found = spmd.estimate(config, global_batch=batch, zero=3, framework="transformers", **keys)
        tracked, name = tracked_peak(found.job), f"{config['model_type']} of {found.parameters / 1e9:.1f}B"
        error = round(100 * abs(found.peak_memory / tracked - 1), 1)
        sizes = (f"{size / 2**30:.2f}" for size in (tracked, found.peak_memory))
        rows.append([", ".join([name, *(f"{k}={v}" for k, v in keys.items())]), *sizes, against(error, 5)])
    yield table(["ZeRO-3, framework transformers", "Tracked GiB", "Estimated GiB", "% off (≤ 5)"], rows)


def tracked_peak(job: dict[str, Any]) -> int:
    import torch
    import torch.distributed as dist
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Under its own name it would get a mask, since fake tensors cannot show that none is needed.
    AttentionInterface.register("causal", sdpa_attention_forward)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=job["dp"])
    mesh = dist.device_mesh.init_device_mesh("cpu", (job["dp"],))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if job["gradient_dtype"] == "f32" else None)
    config = AutoConfig.for_model(**job["model"], use_cache=False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        attention = "eager" if job["attention"] == "plain" else "causal"
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        if job["recompute"] == "full":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for unit in (*(getattr(model.base_model, "layers", None) or model.base_model.h), model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tokens = torch.zeros((job["micro_batch"], job["sequence"]), dtype=torch.long)
        tracker = FSDPMemTracker(model, optimizer)
        for context in (nullcontext(), tracker):  # the first step makes DTensor infer on whole tensors
            with context:
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    dist.destroy_process_group()
    return max(device["Total"] for device in tracker.get_tracker_snapshot("peak").values())
