"""Gives emitted commands to the frameworks' own parsers and checks. scripts/test-emit runs it."""

import contextlib
import io
import logging
import os
import random
import sys
import typing
import warnings
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
import typing_extensions

from spmd import SpmdError
from spmd.jobs.division import layers_per_stage
from spmd.jobs.job import read_job
from spmd.jobs.launch.frameworks import emit
from spmd.jobs.launch.torchtitan import MODULES, RECIPES

LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
QWEN = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}
IN_BOTH = [
    LLAMA | {"intermediate_size": 14336},
    LLAMA
    | {
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_attention_heads": 128,
        "num_hidden_layers": 126,
    },
    {"model_type": "qwen3_moe", **QWEN},
    {"model_type": "deepseek_v3"},
]
IN_MEGATRON = [
    *({"model_type": family} for family in ("mistral", "mixtral", "qwen3")),
    {"model_type": "gpt2", "n_positions": 2048, "n_head": 16},
    {"model_type": "qwen2", "use_sliding_window": True},
    {"model_type": "phi3", "partial_rotary_factor": 0.75},
]
KEYS = {
    **dict.fromkeys(("dp", "tp", "pp"), (1, 2, 4, 8)),
    **dict.fromkeys(("cp", "ep", "micro_batch", "chunks"), (1, 1, 2, 4)),
    **dict.fromkeys(("sequence_parallel", "compile", "overlap_dp", "overlap_tp"), (False, True)),
    "schedule": ("1f1b", "interleaved", "gpipe", "zero_bubble"),
    "zero": (0, 1, 2, 3),
    "shard_group": (None, 2, 4),
    "context": ("ring", "all_to_all"),
    "recompute": ("none", "selective", "full"),
    "dtype": ("bf16", "fp16", "fp8"),
    "gradient_dtype": ("f32", "bf16"),
    "attention": ("flash2", "cudnn", "fused_softmax"),
}


def commands(framework, models, count, **fixed):
    """Random jobs that `emit` takes, as many of each model."""
    rng = random.Random(0)
    for model in models * (count // len(models)):
        while True:
            keys = {key: rng.choice(values) for key, values in KEYS.items()} | fixed
            job = read_job({"model": model, "sequence": 2048, "global_batch": 192, **keys})
            with contextlib.suppress(SpmdError):
                command = emit(job, framework)
                break
        yield job, command


def check_megatron(job, command):
    from megatron.core import parallel_state
    from megatron.core.transformer import transformer_block, transformer_config
    from megatron.training import arguments
    from megatron.training.argument_utils import core_transformer_config_from_args

    variables = dict(word.split("=") for word in command.program if "=" in word)
    with (
        mock.patch.dict(os.environ, variables | {"WORLD_SIZE": str(job.gpus)}),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *command.arguments]),
        mock.patch.object(arguments, "get_device_arch_version", return_value=9),
        mock.patch.object(transformer_config, "is_te_min_version", return_value=True),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
    ):
        args = arguments.validate_args(arguments.parse_args())
        args.apply_rope_fusion = False  # its check looks for Transformer Engine
        config = core_transformer_config_from_args(args)
    chunks = range(job.chunks) if job.stages > job.pp else [None]
    parallel_state.set_virtual_pipeline_model_parallel_world_size(args.virtual_pipeline_model_parallel_size)
    built = []
    for chunk, rank in product(chunks, range(job.pp)):
        parallel_state.set_pipeline_model_parallel_rank(rank)
        built.append(transformer_block.get_num_layers_to_build(config, chunk, rank))
    assert built == layers_per_stage(job)
    assert (args.data_parallel_size, config.num_query_groups) == (job.dp, job.architecture.kv_heads)
    assert args.accumulate_allreduce_grads_in_fp32 == (job.gradient_dtype == "f32")


def check_torchtitan(job, command):
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.distributed import pipeline_parallel as pipelines

    config = ConfigManager().parse_args(command.arguments)
    flags, model = config.parallelism, config.model_spec.model
    dims = ParallelDims.from_config(flags, job.gpus)
    model.update_from_config(config=config)
    assert (dims.dp_replicate * dims.dp_shard, dims.tp, dims.cp, dims.ep) == (job.dp, job.tp, job.cp, job.ep)
    assert (config.compile.enable, flags.enable_sequence_parallel) == (job.compile, job.sequence_parallel)
    assert (config.activation_checkpoint is None) == (job.recompute == "none")
    if job.pp > 1:
        sizes = pipelines._get_pipeline_metadata(SimpleNamespace(pp=job.pp), flags, model)
        stages = flags.module_fqns_per_model_part or pipelines._generate_llm_fqn_per_model_part(*sizes)
        assert [sum(name.startswith("layers.") for name in stage) for stage in stages] == layers_per_stage(
            job
        )


def without_fp8():
    """torchtitan's fp8 recipes ask for a GPU as they are read."""
    return mock.patch("torchtitan.components.quantization.Float8LinearConverter.Config.build")


def check_recipes():
    from torchtitan.config import ConfigManager

    for recipe in RECIPES:
        if not recipe.config.endswith("float8"):
            module = next(name for name in MODULES.values() if recipe.config.startswith(name))
            model = (
                ConfigManager().parse_args(["--module", module, "--config", recipe.config]).model_spec.model
            )
            with torch.device("meta"):
                parameters = sum(weight.numel() for weight in model.build().parameters())
            assert (parameters, model.max_context_length) == recipe[1:3], (recipe, parameters)


def run(check, jobs):
    count = 0
    for job, command in jobs:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                check(job, command)
        except BaseException:
            print(command)
            raise
        count += 1
    print(f"{check.__name__}: {count} commands pass")


if __name__ == "__main__":
    typing.override = typing_extensions.override  # Megatron-LM is written for Python 3.12
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    run(check_megatron, commands("megatron", IN_BOTH + IN_MEGATRON, 300))
    with without_fp8() as converter:
        converter.return_value.convert = lambda config: config
        check_recipes()
        run(check_torchtitan, commands("torchtitan", IN_BOTH, 100, dtype="bf16"))
