"""Megatron-LM's `pretrain_gpt.py`, with Transformer Engine. docs/tune.md names the commit."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from ..architecture import Architecture, Experts
from ..config_values import Config
from ..division import layers_per_stage
from ..job import Job
from .command import Command, Launcher, Option, torchrun

_ATTENTION = {"flash1": "flash", "flash2": "flash", "cudnn": "fused"}
_SHARDING = {2: "optim_grads", 3: "optim_grads_params"}


def _model_faults(model: Architecture) -> Iterator[str]:
    if model.post_norms or model.attention_cap or model.logit_cap:
        yield "has no arguments for Gemma's soft caps, or its norms after attention and the MLP"
    elif model.activation not in (("silu",) if model.gated else ("gelu", "gelu_tanh")):
        yield f"has no argument for {'a gated' if model.gated else 'an'} MLP with {model.activation}"
    if model.output_bias != model.mlp_bias or model.output_bias > model.qkv_bias:
        yield "has biases in all linear layers, in none, or only in the queries, keys and values"


def _setting_faults(job: Job) -> Iterator[str]:
    if 0 < job.architecture.learned_positions < job.sequence:
        yield f"needs a sequence within the model's {job.architecture.learned_positions:,} learned positions"


def _layout_faults(job: Job) -> Iterator[str]:
    if job.pp > 1 and job.schedule not in ("1f1b", "interleaved"):
        yield f"has no {job.schedule} schedule"
    if job.stages > job.pp and job.microbatches % job.pp:
        yield f"interleaves only a multiple of pp = {job.pp} micro-batches, not {job.microbatches}"
    if job.zero > 1 and job.pp > 1:
        yield "needs zero 0 or 1 in a pipeline"
    if job.tp > 1 and not job.sequence_parallel and (job.overlap_tp or job.architecture.experts):
        yield f"needs sequence_parallel for tp with {'overlap_tp' if job.overlap_tp else 'experts'}"
    if job.cp > 1 and job.sequence % (2 * job.cp):
        yield f"needs 2 × cp = {2 * job.cp} to divide the sequence"
    if job.cp > 1 and job.attention not in _ATTENTION:
        yield "needs flash or cuDNN attention for cp"
    if job.ep > 1 and (job.gpus // job.pp // job.ep) % _copies(job):
        yield "needs a whole set of experts in each shard_group"


def _copies(job: Job) -> int:
    return job.dp * job.cp // job.shards if job.zero else 1


def _command(job: Job) -> Command:
    one_stream = job.tp * job.cp > 1 and job.zero < 2
    environment = ("CUDA_DEVICE_MAX_CONNECTIONS=1",) * one_stream
    options = (*_layout(job), *_kernels(job), *_model(job.architecture, job.sequence))
    return Command((*environment, *torchrun(job), "pretrain_gpt.py"), options, tuple(_notes(job)))


def _notes(job: Job) -> Iterator[str]:
    yield "Add your data, tokenizer, learning rate and steps, and across nodes torchrun's rendezvous."
    config = Config(job.model).section("text_config").over(job.model)
    ropes = (config.section("rope_scaling").values, config.section("rope_parameters").values)
    if any(rope.get("rope_type", rope.get("type", "default")) != "default" for rope in ropes):
        yield "The config's rope scaling costs nothing and is not written here. Add it to match a checkpoint."
    if job.dtype == "fp16" and job.gradient_dtype == "bf16":
        yield "The gradients will be fp16, which takes as much room as bf16."
    if job.compile or not job.fused_norms:
        yield "Megatron-LM runs fused norms and no torch.compile, whatever the estimate assumed."


def _layout(job: Job) -> Iterator[Option]:
    yield "--seq-length", job.sequence
    yield "--global-batch-size", job.global_batch
    yield "--micro-batch-size", job.micro_batch
    yield "--tensor-model-parallel-size", job.tp
    yield "--pipeline-model-parallel-size", job.pp
    yield "--context-parallel-size", job.cp
    if len(set(layers := layers_per_stage(job))) > 1:
        yield "--pipeline-model-parallel-layout", _pipeline_layout(layers)
    elif job.stages > job.pp:
        yield "--num-layers-per-virtual-pipeline-stage", layers[0]
    if job.cp > 1:
        yield "--cp-comm-type", "p2p" if job.context == "ring" else "a2a"
    if job.ep > 1:
        yield "--expert-model-parallel-size", job.ep
        yield "--expert-tensor-parallel-size", 1
    if job.sequence_parallel and job.tp > 1:
        yield ("--sequence-parallel",)
    if job.zero:
        yield ("--use-distributed-optimizer",)
    if job.zero in _SHARDING:
        yield ("--use-megatron-fsdp",)
        yield "--data-parallel-sharding-strategy", _SHARDING[job.zero]
        yield "--ckpt-format", "fsdp_dtensor"
    if _copies(job) > 1:
        yield "--num-distributed-optimizer-instances", _copies(job)
    if job.recompute != "none":
        yield "--recompute-granularity", job.recompute
    if job.recompute == "full":
        yield "--recompute-method", "uniform"
        yield "--recompute-num-layers", 1


def _pipeline_layout(layers: list[int]) -> str:
    """The embedding, each stage's transformer layers, and the loss: `Et*3|(t*4|)*6t*3L`."""
    runs = [(count, len(list(run))) for count, run in groupby(layers[1:-1])]
    middle = "".join(f"(t*{count}|)*{stages}" for count, stages in runs)
    return f"Et*{layers[0]}|{middle}t*{layers[-1]}L"


def _kernels(job: Job) -> Iterator[Option]:
    yield ("--fp16",) if job.dtype == "fp16" else ("--bf16",)
    if job.dtype == "fp8":
        yield "--fp8-format", "hybrid"
    yield "--attention-backend", _ATTENTION.get(job.attention, "unfused")
    yield from _switches(
        accumulate_allreduce_grads_in_fp32=job.gradient_dtype == "f32",
        grad_reduce_in_bf16=job.gradient_dtype == "bf16" and job.dtype != "fp16",
        no_masked_softmax_fusion=job.attention == "plain",
        cross_entropy_loss_fusion=job.fused_norms,
        fp8_param_gather=job.dtype == "fp8" and job.zero > 0,
        overlap_grad_reduce=job.overlap_dp,
        overlap_param_gather=job.overlap_dp and job.zero > 0,
        tp_comm_overlap=job.overlap_tp and job.tp > 1,
    )


def _model(model: Architecture, sequence: int) -> Iterator[Option]:
    yield "--num-layers", len(model.layers)
    yield "--hidden-size", model.hidden
    yield "--ffn-hidden-size", model.mlp_width
    yield "--vocab-size", model.vocabulary
    yield "--max-position-embeddings", model.learned_positions or sequence
    yield "--normalization", "LayerNorm" if model.norm == "layer" else "RMSNorm"
    yield "--norm-epsilon", model.norm_epsilon
    yield "--hidden-dropout", model.dropout.residual
    yield "--attention-dropout", model.dropout.attention
    yield from _switches(
        swiglu=model.gated,
        untie_embeddings_and_output_weights=not model.tied_embeddings,
        disable_bias_linear=not model.mlp_bias,
        add_qkv_bias=model.qkv_bias and not model.mlp_bias,
    )
    yield from _attention(model)
    if model.experts:
        yield "--moe-layer-freq", _pattern(layer.routed for layer in model.layers)
        yield from _experts(model.experts)


def _attention(model: Architecture) -> Iterator[Option]:
    yield "--num-attention-heads", model.heads
    if model.latent:
        yield ("--multi-latent-attention",)
        if model.latent.query_rank:
            yield "--q-lora-rank", model.latent.query_rank
        yield "--kv-lora-rank", model.latent.kv_rank
        yield "--qk-head-dim", model.head_size - model.rotary_size
        yield "--qk-pos-emb-head-dim", model.rotary_size
        yield "--v-head-dim", model.value_size
    else:
        yield "--kv-channels", model.head_size
    if model.kv_heads < model.heads:
        yield ("--group-query-attention",)
        yield "--num-query-groups", model.kv_heads
    if model.qk_norm or model.latent:
        yield ("--qk-layernorm",)
    if theta := model.layers[0].rope_theta:
        yield "--position-embedding-type", "rope"
        yield "--rotary-base", round(theta)
        if model.rotary_size < model.head_size and not model.latent:
            yield "--rotary-percent", model.rotary_size / model.head_size
    if window := max(layer.window or 0 for layer in model.layers):
        yield "--window-size", f"{window - 1},0"
        if not all(layer.window for layer in model.layers):
            yield "--window-attn-skip-freq", _pattern(bool(layer.window) for layer in model.layers)


def _experts(experts: Experts) -> Iterator[Option]:
    yield "--num-experts", experts.count
    yield "--moe-router-topk", experts.per_token
    yield "--moe-ffn-hidden-size", experts.width
    yield "--moe-token-dispatcher-type", "alltoall"
    yield "--moe-router-score-function", experts.scoring
    yield from _switches(
        moe_grouped_gemm=True,
        moe_router_pre_softmax=experts.scoring == "softmax"
        and (experts.per_token == 1 or not experts.normalized),
        moe_router_enable_expert_bias=experts.scoring == "sigmoid",
    )
    if experts.shared:
        yield "--moe-shared-expert-intermediate-size", experts.shared * experts.width
    if experts.scale != 1:
        yield "--moe-router-topk-scaling-factor", experts.scale
    if experts.groups > 1:
        yield "--moe-router-num-groups", experts.groups
        yield "--moe-router-group-topk", experts.groups_per_token


def _switches(**switches: bool) -> list[Option]:
    return [("--" + name.replace("_", "-"),) for name, on in switches.items() if on]


def _pattern(flags: Iterable[bool]) -> str:
    """One flag a layer, as the expression that Megatron-LM evaluates: `[0]*3+[1]*58`."""
    return "+".join(f"[{flag:d}]*{len(list(run))}" for flag, run in groupby(flags))


MEGATRON = Launcher("Megatron-LM", _model_faults, _setting_faults, _layout_faults, _command)
