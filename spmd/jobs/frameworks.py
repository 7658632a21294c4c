"""What each framework keeps, fuses and overlaps. docs/jobs.md has it as a table."""

from typing import Literal, NamedTuple

from spmd.cost.software import ATTENTION_KERNELS, Overlap, Software

from .job import Job


class Framework(NamedTuple):
    joint_products: bool = False
    """Whether queries, keys and values come from one matmul, as do the gate and its input."""
    fused_kernels: bool = False
    """Whether activations, rotations and dropout with its residual are one kernel each."""
    fused_loss: bool = False
    """Whether the cross-entropy is one kernel on 16-bit logits, if the norms are fused too."""
    wide_softmax: bool = False
    """Whether plain attention takes its softmax in float32."""
    spelled_gelu: bool = False
    """Whether GPT-2's activation is its formula, op by op."""
    gathers_logits: bool = False
    """Whether each tensor-parallel rank takes the loss of the whole logits, which its caller still holds."""
    gradient_buffer: bool = False
    """Whether the gradients have their memory all through the step, and matmuls add to it directly."""
    regathers_sequence: bool = False
    """Whether sequence parallelism keeps a matmul's input cut, and gathers it again for the backward pass."""
    selective: Literal["attention", "alternate_matmuls"] = "attention"
    """What selective recomputation repeats: the attention alone, or all but it and every other matmul."""
    replays_whole_layers: bool = True
    """Whether full recomputation goes on after the last value that the backward pass needs."""
    root_unit: bool = False
    """Whether the embedding and the head are one FSDP unit, which stays gathered through both passes."""
    pipelines_stay_gathered: bool = False
    """Whether ZeRO-3 in a pipeline gathers weights and reduces gradients only once a step."""
    matmul_launches: int = 3
    """The host's time for a linear layer, in ops. It is long where its gradient is written in Python."""
    sends_overlap: bool = False
    """Whether a stage goes on while its results travel. With chunks it always does."""
    hides_input_gradients: bool = False
    """Whether tensor parallelism reduces the gradient of a matmul's input beside that of its weight."""
    transposed_float8: bool = False
    """Whether each float8 weight has a transposed copy for the backward pass."""
    fused_optimizer: bool = True
    """If not, Adam makes its denominators for all weights at once, while all gradients are still there."""


FRAMEWORKS: dict[str | None, Framework] = {
    None: Framework(
        gathers_logits=True,
        gradient_buffer=True,
        regathers_sequence=True,
        matmul_launches=6,
    ),
    "megatron": Framework(
        joint_products=True,
        fused_kernels=True,
        fused_loss=True,
        gradient_buffer=True,
        regathers_sequence=True,
        hides_input_gradients=True,
        matmul_launches=7,
        transposed_float8=True,
    ),
    "torchtitan": Framework(selective="alternate_matmuls", pipelines_stay_gathered=True, sends_overlap=True),
    "transformers": Framework(
        replays_whole_layers=False,
        root_unit=True,
        fused_optimizer=False,
        wide_softmax=True,
        spelled_gelu=True,
    ),
}


def framework_of(job: Job) -> Framework:
    """With the job's switches. A compiler fuses what it can, and drops what nothing reads."""
    framework = FRAMEWORKS[job.framework]
    if job.compile:
        return framework._replace(fused_kernels=True, fused_loss=True, replays_whole_layers=False)
    return framework._replace(fused_loss=framework.fused_loss and job.fused_norms)


def software_of(job: Job) -> Software:
    """The names are those of the functions in this package that stand for one kernel."""
    framework = framework_of(job)
    fused = {"adam": framework.fused_optimizer, "masked_softmax": job.attention == "fused_softmax"}
    fused |= {"activate": framework.fused_kernels}
    overlap: list[Overlap] = ["sends"] if framework.sends_overlap or job.chunks > 1 else []
    overlap += ["activations"] if framework.hides_input_gradients else []
    overlap += ["gathers", "reductions"] if job.overlap_dp else []
    overlap += ["matmuls"] if job.overlap_tp else []
    return Software(
        fuse=job.compile,
        fused=frozenset(name for name, is_fused in fused.items() if is_fused),
        accumulates_in_matmul=framework.gradient_buffer,
        attention=next((kernel for kernel in ATTENTION_KERNELS if kernel == job.attention), "flash2"),
        overlap=frozenset(overlap),
        zigzag=True,
        sustained=True,
        eager=True,
        matmul_launches=framework.matmul_launches,
    )
