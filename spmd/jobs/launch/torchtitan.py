"""torchtitan: the model comes from a recipe, and the layout from flags. docs/tune.md names the commit."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from ..architecture import Architecture
from ..division import layers_per_stage
from ..job import Job
from .command import Command, Launcher, Option, torchrun


class Recipe(NamedTuple):
    config: str
    parameters: int
    """They tell a model from the others of its family."""
    longest_sequence: int
    dtype: str = "bf16"


MODULES = {"llama": "llama3", "qwen3": "qwen3", "qwen3_moe": "qwen3", "deepseek_v3": "deepseek_v3"}
RECIPES = (
    Recipe("llama3_8b", 8_030_261_248, 131_072),
    Recipe("llama3_70b", 70_553_706_496, 131_072),
    Recipe("llama3_405b", 405_853_388_800, 131_072, "fp8"),
    Recipe("qwen3_0_6b", 596_049_920, 40_960),
    Recipe("qwen3_1_7b", 1_720_574_976, 40_960),
    Recipe("qwen3_14b", 14_768_307_200, 40_960),
    Recipe("qwen3_32b", 32_762_123_264, 40_960),
    Recipe("qwen3_30b_a3b", 30_532_122_624, 40_960),
    Recipe("deepseek_v3_16b", 15_706_484_224, 16_384),
    Recipe("deepseek_v3_671b", 671_026_404_352, 16_384),
    Recipe("deepseek_v3_671b_float8", 671_026_404_352, 16_384, "fp8"),
)

_ONE_CHUNK = {"gpipe": "GPipe", "1f1b": "1F1B", "interleaved": "1F1B"}
_LOOPED = {
    "gpipe": "LoopedBFS",
    "1f1b": "Interleaved1F1B",
    "interleaved": "Interleaved1F1B",
    "zero_bubble": "InterleavedZeroBubble",
}


def _model_faults(model: Architecture) -> Iterator[str]:
    if model.model_type not in MODULES:
        yield f"has no {model.model_type} model, only {', '.join(MODULES)}"
    elif model.qkv_bias or model.mlp_bias or any(layer.window for layer in model.layers):
        yield f"builds {model.model_type} without biases or windows"


def _setting_faults(job: Job) -> Iterator[str]:
    if job.dtype == "fp16":
        yield "has no fp16"
    if job.gradient_dtype != "f32":
        yield "reduces gradients in f32 only"
    if job.overlap_tp and not job.compile:
        yield "needs compile for overlap_tp"


def _layout_faults(job: Job) -> Iterator[str]:
    if job.zero == 1 and job.shards > 1:
        yield "has no zero 1: FSDP2 shards the gradients too"
    if _shards(job) % job.cp:
        yield "always shards the weights over cp, so it needs zero 2 or 3 and a shard_group that cp divides"
    if (_shards(job) * job.tp) % job.ep:
        yield "needs a whole set of experts in each shard_group"
    if job.cp > 1 and job.context != "ring":
        yield "has no all_to_all context"
    pieces = (job.tp if job.sequence_parallel else 1) * (2 * job.cp if job.cp > 1 else 1)
    if job.sequence % pieces:
        yield f"cuts the sequence into {pieces} equal pieces"
    if job.tp > 1 and job.overlap_tp and not job.sequence_parallel:
        yield "needs sequence_parallel for overlap_tp"
    if job.pp > 1:
        yield from _pipeline_faults(job)


def _pipeline_faults(job: Job) -> Iterator[str]:
    if job.architecture.tied_embeddings:
        yield "cannot pipeline tied embeddings"
    schedule, rounds = _schedule(job), max(job.microbatches // job.pp, 1)
    if schedule is None:
        yield f"needs 2 or more chunks for {job.schedule}"
    elif schedule == "1F1B" and job.microbatches < job.pp:
        yield f"needs at least pp = {job.pp} micro-batches for 1f1b, not {job.microbatches}"
    elif schedule.startswith("Interleaved") and job.microbatches % rounds:
        yield f"cannot interleave {job.microbatches} micro-batches in {rounds} equal rounds"


def _schedule(job: Job) -> str | None:
    return (_LOOPED if job.chunks > 1 else _ONE_CHUNK).get(job.schedule)


def _shards(job: Job) -> int:
    return job.shards if job.zero else 1


def _recipe(job: Job) -> Recipe | None:
    """The one for the job's dtype, if there is a choice."""
    found = [recipe for recipe in RECIPES if recipe.parameters == job.architecture.parameters]
    return min(found, key=lambda recipe: recipe.dtype != job.dtype, default=None)


def _command(job: Job) -> Command:
    recipe = _recipe(job)
    model = (
        [("--module", MODULES[job.architecture.model_type]), ("--config", recipe.config)] if recipe else []
    )
    options = (*model, *_training(job), *_parallelism(job), (f"activation-checkpoint:{job.recompute}",))
    return Command((*torchrun(job), "-m", "torchtitan.train"), options, tuple(_notes(job, recipe)))


def _notes(job: Job, recipe: Recipe | None) -> Iterator[str]:
    yield "The recipe has the data, optimizer and steps. Across nodes, add torchrun's rendezvous."
    if recipe is None:
        yield "torchtitan has no recipe for a model of these sizes. Write one, and add --module and --config."
    elif recipe.dtype != job.dtype:
        yield f"{recipe.config} trains in {recipe.dtype}, whatever the flags. Edit a copy for {job.dtype}."
    if recipe and job.sequence > recipe.longest_sequence:
        yield f"{recipe.config} stops at sequence {recipe.longest_sequence}. Raise its max_context_length."
    if job.cp > 1:
        yield "torchtitan gathers keys and values over cp, where the estimate passes them round a ring."


def _training(job: Job) -> Iterator[Option]:
    """Recipes set some of these flags and those of the layout, so each is written even at its default."""
    yield "--training.max_context_length", job.sequence
    yield "--training.num_tokens_per_train_step", job.global_batch * job.sequence
    yield "--training.num_tokens_per_microbatch_per_dp_rank", job.micro_batch * job.sequence
    if job.pp > 1 or job.ep > 1:
        yield ("--training.disable_cuda_graphs",)
    yield _switch("compile", "enable", job.compile)
    if job.compile:
        yield "--compile.components", "model,loss"
    yield _switch("compile", "enable_async_tensor_parallel", job.overlap_tp and job.tp > 1)


def _parallelism(job: Job) -> Iterator[Option]:
    yield "--parallelism.data_parallel_replicate_degree", job.dp * job.cp // _shards(job)
    yield "--parallelism.data_parallel_shard_degree", _shards(job) // job.cp
    yield "--parallelism.fsdp_reshard_after_forward", "default" if job.zero == 3 else "never"
    yield "--parallelism.tensor_parallel_degree", job.tp
    yield _switch("parallelism", "enable_sequence_parallel", job.sequence_parallel)
    yield "--parallelism.context_parallel_degree", job.cp
    yield "--parallelism.expert_parallel_degree", job.ep
    yield "--parallelism.pipeline_parallel_degree", job.pp
    if job.pp > 1:
        yield "--parallelism.pipeline_parallel_schedule", _schedule(job)
        yield "--parallelism.num_pp_microbatches", job.microbatches
        yield from _stages(layers_per_stage(job))


def _stages(layers: list[int]) -> Iterator[Option]:
    """By their sizes if only the first and the last are shorter, or else module by module."""
    most = max(layers)
    if all(count == most for count in layers[1:-1]):
        yield "--parallelism.pipeline_parallel_layers_per_stage", most
        yield "--parallelism.pipeline_parallel_first_stage_less_layers", most - layers[0]
        yield "--parallelism.pipeline_parallel_last_stage_less_layers", most - layers[-1]
        return
    cuts = pairwise(accumulate(layers, initial=0))
    stages = [[f"layers.{index}" for index in range(start, stop)] for start, stop in cuts]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "lm_head"]
    yield ("--parallelism.module_fqns_per_model_part",)
    yield from ((",".join(stage),) for stage in stages)


def _switch(section: str, name: str, on: bool) -> Option:
    return (f"--{section}.{'' if on else 'no_'}{name}",)


TORCHTITAN = Launcher("torchtitan", _model_faults, _setting_faults, _layout_faults, _command)
