"""What `--emit` writes and refuses. scripts/test-emit gives such commands to the frameworks themselves."""

import subprocess

import pytest

from spmd import SpmdError
from spmd.jobs.job import read_job
from spmd.jobs.launch.frameworks import emit, framework_faults

LLAMA_8B = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
DEEPSEEK = {"model_type": "deepseek_v3"}


def job(**keys):
    return read_job({"model": LLAMA_8B, "sequence": 4096, "global_batch": 64} | keys)


def line(framework, **keys):
    return " ".join(emit(job(**keys), framework).arguments) + " "


def test_megatron_gets_the_layout_and_the_model():
    written = line("megatron", dp=4, tp=2, pp=4, chunks=2, zero=1, shard_group=2, recompute="full")
    for option in (
        "--tensor-model-parallel-size 2 ",
        "--num-layers-per-virtual-pipeline-stage 4 ",
        "--use-distributed-optimizer --num-distributed-optimizer-instances 2 ",
        "--recompute-granularity full ",
        "--num-query-groups 8 ",
    ):
        assert option in written


def test_torchtitan_counts_tokens_and_leaves_cp_out_of_its_shards():
    written = line("torchtitan", dp=8, cp=2, zero=3, shard_group=8, micro_batch=2)
    assert written.startswith("--module llama3 --config llama3_8b ")
    assert "replicate_degree 2 --parallelism.data_parallel_shard_degree 4 " in written
    assert "per_train_step 262144 --training.num_tokens_per_microbatch_per_dp_rank 8192 " in written


def test_uneven_stages_are_written_as_they_were_priced():
    assert "-layout Et*7|(t*7|)*1(t*8|)*5t*7L " in line("megatron", model=DEEPSEEK, pp=8)
    stages = line("torchtitan", model=DEEPSEEK, pp=8).split("per_model_part ")[1].split()[:8]
    assert [stage.count("layers.") for stage in stages] == [7, 7, 8, 8, 8, 8, 8, 7]


@pytest.mark.parametrize(("framework", "zero"), [("megatron", 1), ("torchtitan", 3)])
def test_a_shell_reads_the_arguments_back(framework, zero):
    command = emit(job(model=DEEPSEEK, dp=8, pp=8, ep=8, zero=zero), framework)
    script = f'torchrun() {{ printf "%s\\n" "$@"; }}\n{command}'
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert words[-len(command.arguments) :] == command.arguments


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"model": LLAMA_8B | {"num_hidden_layers": 4}}, "no recipe"),
        ({"dtype": "fp8"}, "llama3_8b trains in bf16"),
        ({"sequence": 2**18}, "stops at sequence 131072"),
    ],
)
def test_what_torchtitans_flags_cannot_say_is_noted(keys, note):
    assert note in " ".join(emit(job(**keys), "torchtitan").notes)


@pytest.mark.parametrize(
    ("framework", "keys", "reason"),
    [
        ("megatron", {"model": {"model_type": "gemma2"}}, "this model: .* soft caps"),
        ("megatron", {"model": LLAMA_8B | {"attention_bias": True}}, "this model: .* biases"),
        ("megatron", {"model": {"model_type": "gpt2"}}, "1,024 learned positions"),
        ("megatron", {"pp": 2, "schedule": "zero_bubble"}, "no zero_bubble schedule"),
        ("megatron", {"pp": 3, "chunks": 2}, "multiple of pp = 3"),
        ("megatron", {"model": DEEPSEEK, "tp": 2}, "sequence_parallel"),
        ("torchtitan", {"model": {"model_type": "mixtral"}}, "no mixtral model"),
        ("torchtitan", {"dp": 2, "zero": 1}, "this layout: it has no zero 1"),
        ("torchtitan", {"dtype": "fp16"}, "no fp16"),
        ("torchtitan", {"cp": 2, "context": "all_to_all"}, "over cp.*; it has no all_to_all"),
        ("torchtitan", {"model": LLAMA_8B | {"tie_word_embeddings": True}, "pp": 2}, "tied"),
        ("torchtitan", {"dp": 32, "pp": 4}, "at least pp = 4 micro-batches"),
        ("torchtitan", {"tp": 3}, "tp = 3 does not divide"),
    ],
)
def test_what_a_framework_cannot_run_is_refused(framework, keys, reason):
    with pytest.raises(SpmdError, match=reason):
        emit(job(**keys), framework)


def test_a_job_answers_to_its_own_framework():
    assert not framework_faults(job(tp=2, dp=2, zero=1))
    assert not framework_faults(job(dp=4, zero=3, framework="transformers"))
    assert framework_faults(job(tp=2, dp=2, zero=3, framework="transformers"))
