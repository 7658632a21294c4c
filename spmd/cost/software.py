"""How a framework runs a plan, as far as that changes its time."""

from typing import Literal, NamedTuple, TypeAlias, get_args

AttentionKernel: TypeAlias = Literal["flash2", "cudnn", "flash1"]
Overlap: TypeAlias = Literal["gathers", "reductions", "sends", "activations", "matmuls"]
"""What runs beside compute: gathers of weights, reductions of gradients, a pipeline's sends, collectives
of activations beside matmuls that do not need them, and the same beside their own matmul, which is cut into
pieces for it. Ring attention always does."""

ATTENTION_KERNELS: tuple[AttentionKernel, ...] = get_args(AttentionKernel)
USUAL_OVERLAP: frozenset[Overlap] = frozenset(["gathers", "reductions", "sends"])


class Software(NamedTuple):
    fuse: bool = False
    """Whether a compiler makes one kernel of each chain of elementwise ops and reductions."""
    fused: frozenset[str] = frozenset()
    """The names of functions that are one kernel in any case, and whose gradient is another."""
    accumulates_in_matmul: bool = False
    """Whether a matmul adds its result to the sum over the micro-batches by itself."""
    attention: AttentionKernel = "flash2"
    overlap: frozenset[Overlap] = USUAL_OVERLAP
    zigzag: bool = False
    """Whether a cut sequence comes in the order that balances causal attention, so that none is swapped."""
    sustained: bool = False
    """Whether it runs for so long that the power limit holds the clock down."""
    eager: bool = False
    """Whether Python launches each kernel, so that the device may have to wait for the host."""
    matmul_launches: int = 1
    """A matmul or an attention takes the host as long as so many ops, with the code of its module."""
