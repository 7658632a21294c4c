"""A training job: a model, a machine, a batch, the software, and a layout."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from spmd.cost.hardware import Hardware
from spmd.cost.presets import PRESETS
from spmd.ir.settings import SCHEDULES
from spmd.mesh.errors import SpmdError, suggest
from spmd.mesh.process_mesh import is_integer
from spmd.mesh.words import int_if_whole

from .architecture import Architecture
from .config_values import MAX_SIZE
from .configs import read_architecture, read_config

CHOICES: dict[str, tuple[str, ...]] = {
    "dtype": ("bf16", "fp16", "fp8"),
    "gradient_dtype": ("f32", "bf16"),
    "framework": ("megatron", "torchtitan", "transformers"),
    "attention": ("flash2", "cudnn", "flash1", "fused_softmax", "plain"),
    "schedule": SCHEDULES,
    "context": ("ring", "all_to_all"),
    "recompute": ("none", "selective", "full"),
}
MATERIALIZED = ("fused_softmax", "plain")
"""The kinds of attention that write their scores to memory."""
_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "f16": "fp16", "float8": "fp8"}
_SPELLINGS |= {"float32": "f32", "fp32": "f32", "megatron_lm": "megatron"}

SWITCHES = ("fused_norms", "compile", "overlap_dp", "overlap_tp", "sequence_parallel")
_ON_BY_DEFAULT: dict[str | None, tuple[str, ...]] = {
    None: ("fused_norms", "overlap_dp"),
    "megatron": ("fused_norms",),
    "torchtitan": ("fused_norms", "overlap_dp"),
    "transformers": ("overlap_dp",),
}

LAYOUT_KEYS = (
    *("dp", "tp", "pp", "cp", "ep", "micro_batch", "schedule", "chunks"),
    *("zero", "shard_group", "sequence_parallel", "context", "recompute"),
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """docs/jobs.md explains the keys. `read_job` makes one, and `require_workable` checks its layout."""

    model: Mapping[str, object]
    """The config, of which `architecture` is the reading."""
    architecture: Architecture
    hardware: Hardware
    sequence: int
    global_batch: int
    dtype: str = "bf16"
    gradient_dtype: str = "f32"
    framework: str | None = None
    attention: str = "flash2"
    fused_norms: bool
    compile: bool
    overlap_dp: bool
    overlap_tp: bool

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    micro_batch: int = 1
    schedule: str = "1f1b"
    chunks: int = 1
    zero: int = 0
    shard_group: int | None = None
    """None is all of `dp` × `cp`."""
    sequence_parallel: bool = False
    context: str = "ring"
    recompute: str = "none"

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def microbatches(self) -> int:
        """How many each data-parallel rank runs in a step."""
        return self.global_batch // (self.dp * self.micro_batch)

    @property
    def stages(self) -> int:
        return self.pp * self.chunks if self.pp > 1 else 1

    @property
    def shards(self) -> int:
        """How many ranks share one copy of what `zero` shards."""
        return self.shard_group or self.dp * self.cp

    def to_keys(self) -> dict[str, Any]:
        """Every key, as plain data from which `read_job` makes the same job."""
        name = self.hardware.name
        hardware = (
            name if name in PRESETS and Hardware(preset=name) == self.hardware else asdict(self.hardware)
        )
        filled = {"model": dict(self.model), "hardware": hardware}
        return {key: getattr(self, key) for key in KEYS} | filled


KEYS = tuple(field.name for field in fields(Job) if field.name != "architecture")


def read_job(keys: Mapping[str, Any]) -> Job:
    """The job with these keys, each checked on its own. One that is None has its default."""
    for key in keys:
        if key not in KEYS:
            raise SpmdError(f"a job has no key {key!r:.60}. {suggest(key, KEYS)}")
    given = {key: value for key, value in keys.items() if value is not None}
    if missing := [key for key in ("model", "sequence", "global_batch") if key not in given]:
        raise SpmdError(f"a job needs {' and '.join(missing)}")
    config, hardware = read_config(given.pop("model")), Hardware.load(given.pop("hardware", "h100-cluster"))
    values: dict[str, Any] = {key: _checked(key, value) for key, value in given.items()}
    values = {key: key in _ON_BY_DEFAULT[values.get("framework")] for key in SWITCHES} | values
    return Job(model=config, architecture=read_architecture(config), hardware=hardware, **values)


def _checked(key: str, value: object) -> object:
    if key in CHOICES:
        word = str(value).strip().lower().replace("-", "_")
        word = _SPELLINGS.get(word, word)
        if word not in CHOICES[key]:
            raise SpmdError(f"{key} cannot be {value!r:.60}; choose from {', '.join(CHOICES[key])}")
        return word
    if key in SWITCHES:
        if not (isinstance(value, int | np.bool_) and value in (0, 1)):
            raise SpmdError(f"{key} must be true or false, not {value!r:.60}")
        return bool(value)
    number = int_if_whole(value)
    if not is_integer(number) or not (0 <= number <= 3 if key == "zero" else number >= 1):
        allowed = "0, 1, 2 or 3" if key == "zero" else "a whole number of 1 or more"
        raise SpmdError(f"{key} must be {allowed}, not {value!r:.60}")
    if number > MAX_SIZE:
        raise SpmdError(f"{key} is above the limit of {MAX_SIZE:,}")
    return int(number)
