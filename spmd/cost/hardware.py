"""The machine that time estimates assume."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass, fields
from enum import Enum
from math import inf
from typing import Any, NamedTuple

from spmd.mesh.dtypes import NARROW_NAMES, DType, as_dtype, is_complex, is_float8, real_dtype
from spmd.mesh.errors import SpmdError, suggest
from spmd.mesh.files import read_size, read_text
from spmd.mesh.process_mesh import ProcessMesh, is_integer
from spmd.mesh.words import int_if_whole

from .presets import NODE_SIZE, PRESETS
from .software import ATTENTION_KERNELS, AttentionKernel

Rates = float | Mapping[str, float]


class OneNodeWarning(UserWarning):
    """A mesh has more ranks than the hardware's one node."""


class Link(NamedTuple):
    latency: float
    bandwidth: float


class _FromPreset(Enum):
    VALUE = "the preset's"


_PRESET: Any = _FromPreset.VALUE


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One rank's speed, memory and links. What is not given comes from the `preset`: H100s in one node.

    `flops` is a number or a table by dtype. `latency` and `bandwidth` are numbers or tables by mesh dim.
    A table may have a "default" entry. Sizes and bandwidths may be text, such as "80GB" and "450GB/s".
    With a `node_size`, a mesh dim that crosses nodes, and that no table names, uses the network too.
    Rates are peak figures, and each efficiency is the share of one that the largest sizes reach.
    """

    preset: InitVar[str | None] = None
    name: str = _PRESET
    flops: Rates = _PRESET
    """Matmul FLOPs a second."""
    tf32: bool = _PRESET
    """Whether float32 matmuls run on the tensor cores, at half the rate of bfloat16."""
    memory: int = _PRESET
    memory_bandwidth: float = _PRESET
    latency: Rates = _PRESET
    """Seconds that a collective takes before its first hop."""
    bandwidth: Rates = _PRESET
    """Bytes that a rank receives a second."""
    switch_reduces: bool = _PRESET
    """Whether the switch in a node can sum, as with NVLink SHARP."""
    node_size: int | None = _PRESET
    network_latency: float = _PRESET
    network_bandwidth: float = _PRESET
    """A rank's share of its node's network cards."""
    kernel_latency: float = _PRESET
    """Seconds that the device takes for a kernel with nothing to do."""
    launch_latency: float = _PRESET
    """Seconds that an eager framework takes on the host for each op."""
    matmul_efficiency: float = _PRESET
    sustained_clock: float = _PRESET
    """The share of that which is left when the power limit sets in, as it does in training."""
    attention_efficiency: Rates = _PRESET
    """A share of what matmuls reach; a number, or a table by kernel."""
    memory_efficiency: float = _PRESET
    link_efficiency: float = _PRESET
    network_efficiency: float = _PRESET

    def __post_init__(self, preset: str | None) -> None:
        given = {key: value for key, value in vars(self).items() if value is not _PRESET}
        if given.get("flops", 0) is None:
            del given["flops"]
        base = _preset_name("h100" if preset is None else preset)
        name = "custom" if preset is None else f"custom {base}" if given else base
        for key, value in {"name": name, **PRESETS[base], **given}.items():
            object.__setattr__(self, key, _READERS.get(key, _number)(key, value))

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Mapping[str, Any] | Hardware | None") -> "Hardware":
        """A preset by name, or the constructor's keywords as a TOML file or a dict."""
        if isinstance(source, Hardware):
            return source
        if isinstance(source, Mapping):
            table = {str(key).lower(): value for key, value in source.items()}
            known = ["preset", *(field.name for field in fields(cls))]
            for key in table.keys() - known:
                raise SpmdError(f"there is no setting {key!r}. {suggest(key, known)}")
            return cls(**table)
        if not isinstance(source, str | os.PathLike | None):
            raise SpmdError(
                f"hardware is a Hardware, a preset's name, a TOML file or a dict, not {source!r:.60}"
            )
        path = "h100" if source is None else os.fspath(source)
        if path.lower() in PRESETS or not (os.path.exists(path) or "." in path):
            return cls(preset=path)
        import tomllib

        text = read_text(path)
        try:
            return cls.load({"name": os.path.basename(path), **tomllib.loads(text)})
        except (tomllib.TOMLDecodeError, RecursionError, SpmdError) as error:
            raise SpmdError(f"{path}: {error}") from None

    def rate(self, dtype: DType) -> float:
        """Peak FLOPs a second. A dtype that the table lacks runs at its default, or else at its lowest rate.

        But first a float8 tries the other float8 and the 16-bit floats, and a complex dtype takes a quarter
        of the rate of its parts.
        """
        table = self.flops if isinstance(self.flops, Mapping) else {"default": self.flops}
        if is_complex(dtype) and dtype.name not in table:
            return self.rate(real_dtype(dtype)) / 4
        kin = ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16") if is_float8(dtype) else ()
        found = (table[name] for name in (dtype.name, *kin, "default") if name in table)
        rate = next(found, None) or min(table.values())
        if self.tf32 and dtype.name == "float32":
            return max(rate, *[table.get(name, 0) / 2 for name in ("bfloat16", "float16", "default")])
        return rate

    def attention_share(self, kernel: AttentionKernel) -> float:
        return _pick("attention_efficiency", self.attention_efficiency, kernel, None)

    def warning(self, ranks: int) -> str | None:
        """What is wrong with so many ranks, if its memory and links are those of a one-node preset."""
        own = {key: getattr(self, key) for key in ("memory_bandwidth", "bandwidth", "node_size")}
        for name, keys in PRESETS.items() if self.node_size is None and ranks > NODE_SIZE else ():
            if all(keys[key] == value for key, value in own.items()):
                return (
                    f"the hardware {name} is one node of {NODE_SIZE} GPUs, so these {ranks:,} ranks are "
                    f"priced as if NVLink joined them all; use {name}-cluster for nodes on a network"
                )
        return None

    def links(self, mesh: ProcessMesh) -> list[Link]:
        """The slowest link of each mesh dim."""
        nodes = mesh.mesh // (self.node_size or 2**62)
        links = []
        for axis, name in enumerate(mesh.dim_names):
            crosses = bool((nodes != nodes.take([0], axis)).any())
            latency = _pick("latency", self.latency, name, self.network_latency if crosses else None)
            bandwidth = _pick("bandwidth", self.bandwidth, name, self.network_bandwidth if crosses else None)
            links.append(Link(latency, bandwidth))
        return links

    def link_in_node(self, dim: str, slowest: Link) -> Link:
        """Between ranks of a mesh dim that share a node. Tables need not cover a dim that crosses nodes."""
        return Link(_entry(self.latency, dim, slowest.latency), _entry(self.bandwidth, dim, inf))


def _entry(rates: Rates, dim: str, otherwise: float) -> float:
    return rates.get(dim, rates.get("default", otherwise)) if isinstance(rates, Mapping) else rates


def _pick(what: str, rates: Rates, dim: str, network: float | None) -> float:
    table = rates if isinstance(rates, Mapping) else {"default": rates}
    found = table.get(dim, table.get("default") if network is None else network)
    if found is None:
        kind = "kernel" if what.startswith("attention") else "mesh dim"
        raise SpmdError(
            f"the hardware's {what} lists {', '.join(table)} but not the {kind} {dim!r}; add it, or a default"
        )
    return found


def _rates(what: str, value: Any) -> Rates:
    if not isinstance(value, Mapping) or not value:
        return _number(what, value)
    if what == "flops" and "tf32" in value:
        raise SpmdError(
            "flops has no rate for tf32; set tf32 = true, and float32 runs at half the 16-bit rate"
        )
    if what == "flops" and "fp8" in value:
        value = {"float8_e4m3fn" if key == "fp8" else key: rate for key, rate in value.items()}
    named = {
        key if what != "flops" or key in ("default", *NARROW_NAMES) else as_dtype(key).name: v
        for key, v in value.items()
    }
    return {str(key): _number(what, rate) for key, rate in named.items()}


def _number(what: str, value: Any) -> float:
    if isinstance(value, str) and what.endswith(("memory", "bandwidth")):
        if re.search(r"[A-Z]b\s*(/s|ps)", value):  # networks are sold by the bit
            raise SpmdError(f"{what} {value!r} looks like bits a second; divide by 8 and write GB/s")
        value = read_size(re.sub(r"(/[sS]|ps)\s*$", "", value), what)
    is_number = isinstance(value, float) or is_integer(value)
    if not is_number or not 0 <= value < inf or (value == 0 and not what.endswith("latency")):
        unit = " of seconds" * what.endswith("latency")
        raise SpmdError(f"{what} must be a positive number{unit}, not {value!r:.60}")
    return float(value)


def _efficiency(what: str, value: Any) -> float:
    if (share := _number(what, value)) > 1:
        raise SpmdError(f"{what} is a share of the peak, such as 0.8, so it cannot be {value!r}")
    return share


def _by_kernel(what: str, value: Any) -> Rates:
    if not isinstance(value, Mapping):
        return _efficiency(what, value)
    known = (*ATTENTION_KERNELS, "default")
    for key in value.keys() - known:
        raise SpmdError(f"{what} has no kernel {key!r}. {suggest(key, known)}")
    return {key: _efficiency(what, share) for key, share in value.items()}


def _switch(what: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SpmdError(f"{what} is true or false, not {value!r:.60}")
    return value


def _ranks(what: str, value: Any) -> int | None:
    count: int | None = int_if_whole(value)
    if count is not None and (not is_integer(count) or count < 1):
        raise SpmdError(f"{what} must be a whole number of ranks, not {count!r}")
    return count


def _preset_name(name: object) -> str:
    if not isinstance(name, str) or name.lower() not in PRESETS:
        raise SpmdError(f"there is no hardware preset or file {name!r}. {suggest(name, PRESETS)}")
    return name.lower()


_READERS: Mapping[str, Callable[[str, Any], object]] = {
    "name": lambda _, name: str(name),
    "memory": lambda what, size: int(_number(what, size)),
    "node_size": _ranks,
    "sustained_clock": _efficiency,
    "attention_efficiency": _by_kernel,
    **dict.fromkeys(["flops", "latency", "bandwidth"], _rates),
    **dict.fromkeys(["tf32", "switch_reduces"], _switch),
    **{f"{part}_efficiency": _efficiency for part in ("matmul", "memory", "link", "network")},
}
"""How each key is checked, unless it is a plain number."""
