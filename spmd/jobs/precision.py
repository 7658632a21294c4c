"""The dtypes of a training step."""

from typing import NamedTuple

from .job import Job


class Precision(NamedTuple):
    compute: str
    gradient: str
    """In which the weights' gradients are accumulated and reduced."""
    master: str = "float32"
    """Of the optimizer's state, and of what is too delicate for 16 bits."""
    float8: bool = False
    """Whether the layers' matmuls take float8. Their scales are not modelled, and count as 1."""

    @classmethod
    def of(cls, job: Job) -> "Precision":
        compute = "float16" if job.dtype == "fp16" else "bfloat16"
        return cls(compute, "float32" if job.gradient_dtype == "f32" else compute, float8=job.dtype == "fp8")


EXACT = Precision("float64", "float64", "float64")
"""For checks, in which rounding should hide nothing."""
FORWARD_FLOAT8, BACKWARD_FLOAT8 = "float8_e4m3fn", "float8_e5m2"
