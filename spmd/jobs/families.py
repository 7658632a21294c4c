"""How each model family's config describes its architecture. A family reads only the keys that it obeys."""

import math
from collections.abc import Callable
from dataclasses import replace

from spmd.mesh.errors import SpmdError

from .architecture import Activation, Architecture, Dropout, Experts, LatentAttention, Layer
from .config_values import Config

MAX_LAYERS = 10_000

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def _gpt2(config: Config) -> Architecture:
    hidden, heads = config.size("n_embd"), config.size("n_head")
    config.require_multiple("n_embd", hidden, "n_head", heads)
    head_size = hidden // heads
    return Architecture(
        model_type="gpt2",
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        layers=(Layer(rope_theta=None),) * config.size("n_layer", most=MAX_LAYERS),
        tied_embeddings=config.switch("tie_word_embeddings"),
        learned_positions=config.size("n_positions"),
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        value_size=head_size,
        rotary_size=0,
        attention_scale=head_size**-0.5 if config.switch("scale_attn_weights") else 1.0,
        mlp_width=config.size("n_inner", 4 * hidden),
        gated=False,
        activation=config.choice("activation_function", _ACTIVATIONS),
        norm="layer",
        norm_epsilon=config.number("layer_norm_epsilon"),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        dropout=Dropout(*map(config.fraction, ("embd_pdrop", "attn_pdrop", "resid_pdrop"))),
    )


def _decoder(config: Config, window: int | None = None, activation_key: str = "hidden_act") -> Architecture:
    """What all families but GPT-2 start from."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    config.require_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    if not config.has("head_dim") and hidden < heads:
        raise SpmdError(
            f"the config's hidden_size of {hidden} is less than its num_attention_heads of {heads}"
        )
    head_size = config.size("head_dim", hidden // heads)
    layer = Layer(window, _rope(config).number("rope_theta"))
    return Architecture(
        model_type=str(config.values["model_type"]),
        vocabulary=config.size("vocab_size"),
        hidden=hidden,
        layers=(layer,) * config.size("num_hidden_layers", most=MAX_LAYERS),
        tied_embeddings=config.switch("tie_word_embeddings"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=head_size,
        rotary_size=head_size,
        attention_scale=head_size**-0.5,
        mlp_width=config.size("intermediate_size"),
        activation=config.choice(activation_key, _ACTIVATIONS),
        norm_epsilon=config.number("rms_norm_eps"),
        dropout=Dropout(attention=config.fraction("attention_dropout")),
    )


def _llama(config: Config) -> Architecture:
    return replace(_with_attention_bias(_decoder(config), config), mlp_bias=config.switch("mlp_bias"))


def _mistral(config: Config) -> Architecture:
    return _with_windows(_decoder(config), config, config.optional_size("sliding_window"), lambda _: True)


def _phi3(config: Config) -> Architecture:
    model = _decoder(config, config.optional_size("sliding_window"))
    return replace(
        model,
        rotary_size=int(model.head_size * _rope(config).fraction("partial_rotary_factor", 1.0)),
        dropout=replace(model.dropout, residual=config.fraction("resid_pdrop")),
    )


def _qwen(config: Config) -> Architecture:
    first = config.size("max_window_layers", 0, least=0)
    return _with_windows(_decoder(config), config, _qwen_window(config), lambda index: index >= first)


def _qwen2(config: Config) -> Architecture:
    return replace(_qwen(config), qkv_bias=True)


def _qwen3(config: Config) -> Architecture:
    return replace(_with_attention_bias(_qwen(config), config), qk_norm=True)


def _gemma(config: Config, period: int) -> Architecture:
    """The last of every `period` layers sees the whole sequence."""
    model = _with_attention_bias(_decoder(config, activation_key="hidden_activation"), config)
    window = config.optional_size("sliding_window")
    return replace(
        _with_windows(model, config, window, lambda index: (index + 1) % period > 0),
        embedding_scale=math.sqrt(model.hidden),
        attention_scale=config.size("query_pre_attn_scalar") ** -0.5,
        norm="rms_plus_one",
        post_norms=True,
        logit_cap=config.number("final_logit_softcapping", 0) or None,
    )


def _gemma2(config: Config) -> Architecture:
    return replace(_gemma(config, 2), attention_cap=config.number("attn_logit_softcapping", 0) or None)


def _gemma3(config: Config) -> Architecture:
    model = _gemma(config, config.size("sliding_window_pattern", 6))
    ropes = config.section("rope_parameters")
    far = ropes.section("full_attention").number("rope_theta", config.number("rope_theta"))
    near = ropes.section("sliding_attention").number("rope_theta", config.number("rope_local_base_freq"))
    layers = tuple(replace(layer, rope_theta=near if layer.window else far) for layer in model.layers)
    return replace(model, layers=layers, qk_norm=True)


def _mixtral(config: Config) -> Architecture:
    model = _decoder(config, config.optional_size("sliding_window"))
    return _with_experts(model, _experts(config, "num_local_experts", "intermediate_size"), lambda _: True)


def _qwen3_moe(config: Config) -> Architecture:
    model = replace(_with_attention_bias(_decoder(config, _qwen_window(config)), config), qk_norm=True)
    if not config.size("num_experts", least=0):
        return model
    experts = _experts(config, "num_experts", "moe_intermediate_size")
    experts = replace(experts, normalized=config.switch("norm_topk_prob"))
    dense = {entry.size("mlp_only_layers", least=0) for entry in config.entries("mlp_only_layers")}
    period = config.size("decoder_sparse_step")
    return _with_experts(model, experts, lambda index: index not in dense and (index + 1) % period == 0)


def _deepseek_v3(config: Config) -> Architecture:
    rotary_size = config.size("qk_rope_head_dim")
    head_size = config.size("qk_nope_head_dim") + rotary_size
    heads = Config({"head_dim": head_size, "num_key_value_heads": None})  # each head expands its own key
    model = replace(
        _with_attention_bias(_decoder(heads.over(config.values)), config),
        value_size=config.size("v_head_dim"),
        rotary_size=rotary_size,
        attention_scale=head_size**-0.5 * _yarn_gain(_rope(config)) ** 2,
        latent=LatentAttention(config.optional_size("q_lora_rank"), config.size("kv_lora_rank")),
    )
    experts = _experts(config, "n_routed_experts", "moe_intermediate_size")
    groups = config.size("n_group", 1)
    config.require_multiple("n_routed_experts", experts.count, "n_group", groups)
    experts = replace(
        experts,
        shared=config.size("n_shared_experts", 0, least=0),
        scoring="sigmoid",
        normalized=config.switch("norm_topk_prob"),
        scale=config.number("routed_scaling_factor"),
        groups=groups,
        groups_per_token=min(groups, config.size("topk_group", groups)),
    )
    dense = config.size("first_k_dense_replace", 0, least=0)
    return _with_experts(model, experts, lambda index: index >= dense)


def _rope(config: Config) -> Config:
    """Version 5 of transformers keeps in one section what version 4 spread over the config."""
    return config.section("rope_scaling").over(config.section("rope_parameters").values).over(config.values)


def _yarn_gain(rope: Config) -> float:
    return 1 + 0.1 * rope.number("mscale_all_dim", 0) * math.log(max(1, rope.number("factor", 1)))


def _qwen_window(config: Config) -> int | None:
    return config.optional_size("sliding_window") if config.switch("use_sliding_window") else None


def _experts(config: Config, count_key: str, width_key: str) -> Experts:
    count = config.size(count_key)
    return Experts(count, config.size("num_experts_per_tok", most=count), config.size(width_key))


def _with_attention_bias(model: Architecture, config: Config) -> Architecture:
    bias = config.switch("attention_bias")
    return replace(model, qkv_bias=bias, output_bias=bias)


def _with_windows(
    model: Architecture, config: Config, window: int | None, slides: Callable[[int], bool]
) -> Architecture:
    """The config's `layer_types` say which layers have the window, or without them `slides` does."""
    windows = [window if slides(index) else None for index in range(len(model.layers))]
    if config.has("layer_types"):
        kinds = {"full_attention": None, "sliding_attention": window}
        windows = [entry.choice("layer_types", kinds) for entry in config.entries("layer_types")]
    if len(windows) != len(model.layers):
        raise SpmdError(
            f"the config has {len(windows)} layer_types for {len(model.layers)} num_hidden_layers; "
            "make them agree, or leave layer_types out"
        )
    layers = (replace(layer, window=size) for layer, size in zip(model.layers, windows, strict=True))
    return replace(model, layers=tuple(layers))


def _with_experts(model: Architecture, experts: Experts, routed: Callable[[int], bool]) -> Architecture:
    layers = tuple(replace(layer, routed=routed(index)) for index, layer in enumerate(model.layers))
    return replace(model, layers=layers, experts=experts) if any(one.routed for one in layers) else model


FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "phi3": _phi3,
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3_moe,
    "deepseek_v3": _deepseek_v3,
}
