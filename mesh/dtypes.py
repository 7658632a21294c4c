"""The supported element types and their names."""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .errors import SpmdError, suggest

Array: TypeAlias = np.ndarray[Any, np.dtype]
Block: TypeAlias = Any
"""What one rank holds of a tensor: an array, or on the torch backend a torch tensor."""
DType: TypeAlias = np.dtype
Rng: TypeAlias = "np.random.Generator"
"""In quotes, since the first mention imports numpy's random module, which planning does without."""

FLOAT32: DType = np.dtype("float32")

_SHORT_NAMES: dict[DType, str] = {
    np.dtype("bool"): "bool",
    np.dtype("int8"): "i8",
    np.dtype("int16"): "i16",
    np.dtype("int32"): "i32",
    np.dtype("int64"): "i64",
    np.dtype("uint8"): "u8",
    np.dtype("uint16"): "u16",
    np.dtype("uint32"): "u32",
    np.dtype("uint64"): "u64",
    np.dtype("float16"): "f16",
    FLOAT32: "f32",
    np.dtype("float64"): "f64",
    np.dtype("complex64"): "c64",
    np.dtype("complex128"): "c128",
}
_BY_NAME = {name: dtype for dtype, short in _SHORT_NAMES.items() for name in (short, dtype.name)}
_BY_NAME |= {f"fp{bits}": _BY_NAME[f"f{bits}"] for bits in (16, 32, 64)}


class _Narrow(NamedTuple):
    """One of the floats that ml_dtypes adds to numpy."""

    short: str
    epsilon: float
    tiny: float
    largest: float


_NARROW = {
    "bfloat16": _Narrow("bf16", 2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "float8_e4m3fn": _Narrow("f8e4m3fn", 2.0**-3, 2.0**-6, 448.0),
    "float8_e5m2": _Narrow("f8e5m2", 2.0**-2, 2.0**-14, 57344.0),
}
_NARROW_BY_NAME = {word: name for name, narrow in _NARROW.items() for word in (name, narrow.short)}
NARROW_NAMES = tuple(_NARROW)


@cache
def _narrow(name: str) -> DType:
    """Loaded on first use: importing ml_dtypes can take ten times as long as importing numpy."""
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def is_narrow(dtype: DType) -> bool:
    """Whether it is bfloat16 or a float8, which numpy itself lacks."""
    return dtype.type.__name__ in _NARROW


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float8(dtype: DType) -> bool:
    return dtype.itemsize == 1 and is_narrow(dtype)


def short_name(dtype: DType) -> str:
    return _NARROW[dtype.type.__name__].short if is_narrow(dtype) else _SHORT_NAMES[dtype]


def as_dtype(value: Any) -> DType:
    """The supported dtype that a name (`f32`, `float32`), a type or a numpy dtype stands for."""
    if isinstance(value, str):
        name = value.strip().lower()
        found = _narrow(_NARROW_BY_NAME[name]) if name in _NARROW_BY_NAME else _BY_NAME.get(name)
    else:
        try:
            found = None if value is None else np.dtype(value).newbyteorder("=")
        except (TypeError, ValueError):
            found = None
    if found is None or not (found in _SHORT_NAMES or is_narrow(found)):
        names = [*(dtype.name for dtype in _SHORT_NAMES), *_NARROW]
        raise SpmdError(f"dtype {str(value)!r} is not supported. {suggest(value, names)}")
    return found


def as_array(value: object) -> Array:
    """`value` as a native-order array of a supported dtype, copied only if it has to be."""
    if type(value) is not np.ndarray and isinstance(value, np.ndarray):
        require_plain(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpmdError(f"a {type(value).__name__} cannot be read as an array: {error}") from None
    if array.dtype in _SHORT_NAMES or (is_narrow(array.dtype) and array.dtype.isnative):
        return array
    if array.dtype.kind in "OUS":
        raise SpmdError(f"expected a tensor, an array or a number, but got {value!r:.60}")
    return array.astype(as_dtype(array.dtype))


def require_plain(array: Array | np.generic) -> None:
    """Refuse a kind of array that means more than its elements: one with a mask, a unit or a matrix's `*`."""
    own_ufuncs = (
        isinstance(array, np.ndarray) and type(array).__array_ufunc__ is not np.ndarray.__array_ufunc__
    )
    if own_ufuncs or isinstance(array, np.matrix):
        raise SpmdError(f"a {type(array).__name__} computes unlike a plain array; convert it with np.asarray")
    if np.any(getattr(array, "mask", False)):
        raise SpmdError("a masked array would lose its mask; pass its .filled(), and mask with np.where")


def is_float(dtype: DType) -> bool:
    """Whether it is a real float."""
    return dtype.kind == "f" or is_narrow(dtype)


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether it rounds, and has gradients: a float, real or complex."""
    return dtype.kind in "fc" or is_narrow(dtype)


def real_dtype(dtype: DType) -> DType:
    """That of a complex number's parts; any other dtype itself."""
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


def accumulator(dtype: DType) -> DType:
    """The dtype to compute in: float32 for narrower floats, otherwise the dtype itself."""
    return FLOAT32 if dtype.itemsize <= 2 and is_float(dtype) else dtype


def unpacked(dtype: DType) -> DType:
    """float32 for a float8, which is too coarse to hold a sum or a Python number; any other dtype itself."""
    return FLOAT32 if is_float8(dtype) else dtype


def epsilon(dtype: DType) -> float:
    return _NARROW[dtype.type.__name__].epsilon if is_narrow(dtype) else float(np.finfo(dtype).eps)


def float_range(dtype: DType) -> tuple[float, float]:
    """A float dtype's smallest normal value, and its largest finite one."""
    if narrow := _NARROW.get(dtype.type.__name__):
        return narrow.tiny, narrow.largest
    return float(np.finfo(dtype).tiny), float(np.finfo(dtype).max)


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a dtype, or of a complex one's parts."""
    if is_inexact(dtype):
        highest = float_range(dtype)[1] if dtype.type.__name__ == "float8_e4m3fn" else np.inf
        return -highest, highest
    if dtype.kind == "b":
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def can_hold(dtype: DType, number: float) -> bool:
    """Whether the number lies in the dtype's range. Beyond it an integer wraps, and float8_e4m3fn is NaN."""
    lowest, highest = extremes(dtype)
    return lowest <= number <= highest or (number != number and is_inexact(dtype))


def promote(*dtypes: DType) -> DType:
    """numpy's common dtype. A float8 beside another type counts as float32, as does bfloat16 if it must."""
    if any(map(is_float8, dtypes)) and len({dtype for dtype in dtypes if dtype.kind != "b"}) > 1:
        dtypes = tuple(map(unpacked, dtypes))
    try:
        return np.result_type(*dtypes)
    except TypeError:
        return np.result_type(*(FLOAT32 if is_bfloat16(dtype) else dtype for dtype in dtypes))
