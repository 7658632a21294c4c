"""The parts of complex numbers, and their conjugates.

The gradient of z = x + iy is ∂/∂x - i ∂/∂y, as in JAX. So a holomorphic op has the rule of its real version.
"""

import numpy as np

from spmd.mesh.dtypes import Array, DType, is_complex, promote, real_dtype
from spmd.mesh.spec import TensorSpec

from ..declaration import sample
from ..patterns import require_kind
from ..protocols import Ops, TensorLike
from ..registry import op
from ..signature import Signature
from .elementwise import broadcasting

_SAMPLES = [sample("c64[4,3]"), sample("f32[5]")]


def real_part(ops: Ops, x: TensorLike) -> TensorLike:
    """No op runs on real values."""
    return ops.real(x) if is_complex(x.dtype) else x


def conjugate(ops: Ops, x: TensorLike) -> TensorLike:
    """No op runs on real values."""
    return ops.conj(x) if is_complex(x.dtype) else x


def _part_rule(x: TensorSpec) -> Signature:
    return broadcasting([x], real_dtype(x.dtype), [[0]])


@op(_part_rule, samples=_SAMPLES, grad=lambda ops, g, out, x: [g], takes_complex=True, priced_as="view")
def real(x: Array, /) -> Array:
    """The real part."""
    return x.real.copy() if is_complex(x.dtype) else x


@op(_part_rule, samples=_SAMPLES, grad=lambda ops, g, out, x: [g * -1j], takes_complex=True, priced_as="view")
def imag(x: Array, /) -> Array:
    """The imaginary part."""
    return x.imag.copy() if is_complex(x.dtype) else np.zeros_like(x)


@op(
    lambda x: broadcasting([x], x.dtype, [[0]]),
    samples=[*_SAMPLES, sample("i32[5]")],
    grad=lambda ops, g, out, x: [conjugate(ops, g)],
)
def conj(x: Array, /) -> Array:
    """The complex conjugate."""
    return np.asarray(np.conj(x)) if is_complex(x.dtype) else x


def _joined_dtype(x: DType, y: DType) -> DType:
    return promote(x, y, np.dtype("complex64"))


def _complex_rule(x: TensorSpec, y: TensorSpec) -> Signature:
    require_kind(x, "x", "float")
    require_kind(y, "y", "float")
    return broadcasting([x, y], _joined_dtype(x.dtype, y.dtype), [[0, 1]])


@op(
    _complex_rule,
    samples=[sample("f32[4,3]", "f32[3]")],
    grad=lambda ops, g, out, x, y: [g, lambda: -ops.imag(g)],
    promotes=True,
)
def complex_(x: Array, y: Array, /) -> Array:
    """x + iy. An infinite y leaves the real part as it is."""
    out = np.empty(np.broadcast_shapes(x.shape, y.shape), _joined_dtype(x.dtype, y.dtype))
    out.real, out.imag = x, y
    return out
