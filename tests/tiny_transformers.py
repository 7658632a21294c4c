"""Any architecture of transformers at a tiny size, with a padded batch, and its step held against PyTorch's.

torch and transformers are imported when a model is built, so that tests can be collected without them.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np

import spmd
from spmd.tensor import trees

ARCHITECTURES = {
    "encoders": ["BertForMaskedLM", "RobertaForSequenceClassification", "DistilBertForMaskedLM",
                 "AlbertForMaskedLM", "ModernBertForMaskedLM", "DebertaV2ForMaskedLM"],
    "decoders": ["LlamaForCausalLM", "GPT2LMHeadModel", "MistralForCausalLM", "Gemma2ForCausalLM",
                 "GPTNeoXForCausalLM", "BloomForCausalLM"],
    "encoder-decoders": ["T5ForConditionalGeneration", "BartForConditionalGeneration"],
    "vision": ["ViTForImageClassification", "ConvNextForImageClassification", "ResNetForImageClassification",
               "SwinForImageClassification", "CLIPModel"],
    "speech": ["WhisperForConditionalGeneration", "Wav2Vec2ForSequenceClassification"],
    "experts": ["MixtralForCausalLM", "Qwen2MoeForCausalLM", "DeepseekV3ForCausalLM"],
}  # fmt: skip
NAMES = [name for names in ARCHITECTURES.values() for name in names]
BATCH, LENGTH, WORDS, WIDTH, IMAGE, MELS = 4, 8, 48, 16, 32, 8
MESH = spmd.ProcessMesh.of(dp=2, tp=2)
SLOW_CHIPS = spmd.Hardware(flops=1e6, latency=0)
"""On real hardware, the best plan of a tiny model moves nothing."""

_SIZES = {
    "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input "
    "entity_vocab_size": WORDS,
    "hidden_size d_model n_embd dim embed_dim emb_dim hidden_dim embedding_size word_embed_proj_dim "
    "pooler_hidden_size projection_dim projection_size classifier_proj_size output_hidden_size d_embed "
    "out_hidden_size text_hidden_size num_filters codebook_dim entity_emb_size d_latents "
    "attention_hidden_size true_hidden_size intra_bottleneck_size encoder_hidden_size lru_width": WIDTH,
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size d_inner dff "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size": 24,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads head_dim "
    "d_kv d_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim sliding_window "
    "num_local_experts num_experts n_routed_experts moe_num_experts local_attention attention_window "
    "num_conv_pos_embeddings state_size mamba_n_heads mamba_num_heads mamba_d_state chunk_size "
    "mamba_chunk_size": 4,
    "num_key_value_heads num_experts_per_tok moe_k moe_topk num_conv_pos_embedding_groups window_size": 2,
    "first_k_dense_replace n_group n_groups mamba_n_groups topk_group n_shared_experts": 1,
    "kv_lora_rank q_lora_rank hidden_size_per_layer_input patch_size mamba_d_head mamba_head_dim": 8,
    "num_mel_bins input_feat_per_channel": MELS,
    "max_position_embeddings n_positions max_target_positions": 64,
    "max_source_positions": LENGTH,
    "image_size": IMAGE,
}
_LAYERS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"
_UNSET = "head_dim num_key_value_heads n_routed_experts num_experts_per_tok n_shared_experts"
_STAGES = {"depths": 1, "hidden_sizes": WIDTH, "num_heads": 2, "num_attention_heads": 2, "conv_dim": 8}
"""For settings that are lists, with an item for each stage."""
_OWN = {
    "swin swinv2 donut-swin": {"patch_size": 4, "depths": [2, 1], "num_heads": [2, 2], "image_size": 16},
    "convnext convnextv2": {"patch_size": 4},
    "mamba2": {"head_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "audio-spectrogram-transformer": {"max_length": 16, "frequency_stride": 4, "time_stride": 4},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "cvt": {"embed_dim": [WIDTH] * 3, "depth": [1] * 3},
    "deberta-v2": {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]},
}


class Tiny(NamedTuple):
    module: Any
    batch: dict[str, Any]
    """Torch tensors, by the keywords of `forward`."""


def tiny_config(kind, layers=2, **own):
    default = kind()
    known = default.to_dict()
    sizes = {key: size for keys, size in {**_SIZES, _LAYERS: layers}.items() for key in keys.split()}
    settings = {key: size for key, size in sizes.items() if type(known.get(key)) is int}
    settings |= {key: sizes[key] for key in _UNSET.split() if known.get(key, 0) is None}
    if "kv_lora_rank" in known:  # latent attention shares no heads
        settings["num_key_value_heads"] = 4
    for key, value in known.items():
        if key in _STAGES and isinstance(value, list | tuple):
            settings[key] = [_STAGES[key]] * len(value)
        elif key.endswith(("_token_id", "_token_index")) and (value is not None or key.startswith("pad")):
            settings[key] = value if value in (0, 1, 2) else 1 if key.startswith("pad") else 2
        elif key in getattr(kind, "sub_configs", ()) and value is not None:
            settings[key] = tiny_config(type(getattr(default, key)), layers)
    if default.is_encoder_decoder:
        settings["decoder_start_token_id"] = 2
    settings |= next((found for types, found in _OWN.items() if kind.model_type in types.split()), {})
    return kind(**settings | own)


def tiny(name, layers=2, **settings):
    """The model of this class in eval mode, with no weight left at 0 or 1, and a batch for it."""
    import torch
    import transformers

    kind = getattr(transformers, name)
    config = tiny_config(kind.config_class, layers, **settings)
    with torch.device("meta"):
        count = sum(x.numel() for x in kind(config).parameters())
    if count > 15_000_000:
        raise ValueError(f"{name} still has {count:,} weights")
    torch.manual_seed(0)
    module = kind(config).eval()
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return Tiny(module, _batch(module))


def _batch(module):
    import torch

    config, name = module.config, type(module).__name__
    takes = inspect.signature(module.forward).parameters

    def padding(length):
        return (torch.arange(length) < torch.tensor([8, 5, 7, 6])[:, None] * length // 8).long()

    def words():
        return torch.randint(3, WORDS, (BATCH, LENGTH))

    batch, main = {}, module.main_input_name
    if "pixel_values" in takes and (main == "pixel_values" or "return_loss" in takes):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", IMAGE)
        size = size if isinstance(size, list | tuple) else (size, size)
        batch["pixel_values"] = torch.randn(BATCH, getattr(vision, "num_channels", 3), *size)
        if hasattr(config, "num_frames"):
            batch["pixel_values"] = torch.randn(BATCH, config.num_frames, 3, *size)
    if main == "input_values" and hasattr(config, "audio_channels"):
        batch[main] = torch.randn(BATCH, 1, 2000)
    elif main == "input_values" and not hasattr(config, "num_mel_bins"):
        batch |= {main: torch.randn(BATCH, 2000), "attention_mask": padding(2000)}
    elif main == "input_values":
        batch[main] = torch.randn(BATCH, 16, MELS)
    elif main == "input_features":
        features = torch.randn(BATCH, 2 * LENGTH, getattr(config, "feature_projection_input_dim", MELS))
        batch[main] = features.mT.contiguous() if hasattr(config, "max_source_positions") else features
        batch["attention_mask"] = padding(2 * LENGTH)
    elif "input_ids" in takes:
        pad = getattr(config.get_text_config(), "pad_token_id", None) or 0
        batch["input_ids"] = torch.where(padding(LENGTH) > 0, words(), pad)
        batch |= {"attention_mask": padding(LENGTH)} if "attention_mask" in takes else {}
    if name.endswith(("LM", "LMHeadModel", "Generation")):
        batch["labels"] = torch.where(padding(LENGTH) > 0, words(), -100)
    elif name.endswith(("SequenceClassification", "ImageClassification", "AudioClassification")):
        batch["labels"] = torch.arange(BATCH) % 2
    elif "decoder_input_ids" in takes:
        batch["decoder_input_ids"] = words()
    return batch


def loss_of(result):
    """The model's own loss, or else a number that its first result decides."""
    first = result["loss"] if "loss" in result else trees.leaves(result)[0]
    return first if not first.ndim else (first * (first + 1)).mean()


def expected(module, batch):
    """PyTorch's loss, and its gradients by name."""
    import torch

    uncached = {"use_cache": False} if "use_cache" in inspect.signature(module.forward).parameters else {}
    loss, weights = loss_of(module(**batch, **uncached)), dict(module.named_parameters())
    wanted = {name: x for name, x in weights.items() if x.requires_grad}
    gradients = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True, materialize_grads=True)
    return loss.item(), {name: g.float().numpy() for name, g in zip(wanted, gradients, strict=True)}


class Step(NamedTuple):
    """`fn(weights, batch)` gives the loss and the gradients."""

    fn: Any
    weights: dict[str, np.ndarray]
    batch: dict[str, np.ndarray]

    def plan(self, **keywords):
        """With the batch cut by dp, and every matrix cut by tp."""

        def spec(x, on):
            return spmd.TensorSpec(
                x.shape, MESH, dims_mapping=[on, *[None] * x.ndim][: x.ndim], dtype=x.dtype
            )

        weights = {name: spec(x, "tp" if x.ndim > 1 else None) for name, x in self.weights.items()}
        batch = {name: spec(x, "dp") for name, x in self.batch.items()}
        return spmd.plan(self.fn, weights, batch, outputs=(None, weights), hardware=SLOW_CHIPS, **keywords)


def imported_step(module, batch, **keywords):
    forward, weights = spmd.from_torch(module, (), batch, **keywords)
    fn = spmd.value_and_grad(lambda weights, batch: loss_of(forward(weights, **batch)))
    return Step(fn, weights, {name: x.numpy() for name, x in batch.items()})


def assert_same_step(found, wanted, tolerance=2e-4):
    """A gradient is held to its own size, unless it is next to nothing beside the others."""
    loss, gradients = trees.map_leaves(lambda x: x.numpy() if isinstance(x, spmd.DistTensor) else x, found)
    assert np.isfinite(wanted[0])
    np.testing.assert_allclose(float(loss), wanted[0], rtol=tolerance)
    largest = max(np.abs(g).max(initial=0) for g in wanted[1].values())
    for name, g in wanted[1].items():
        margin = tolerance * max(np.abs(g).max(initial=0), 0.01 * largest)
        np.testing.assert_allclose(gradients[name].astype("float32"), g, rtol=0, atol=margin, err_msg=name)
