"""The keys of a job as options, for every command that takes one."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import click

from spmd.cost.presets import PRESETS
from spmd.jobs.job import CHOICES, KEYS
from spmd.mesh.errors import SpmdError, suggest
from spmd.mesh.process_mesh import ProcessMesh

from .options import Callback, Integer, parsed

MESH_KEYS = ("dp", "tp", "pp", "cp")

_HELP = {
    "sequence": "Tokens in a sequence.",
    "global_batch": "Sequences in a step.",
    "micro_batch": "Sequences that a rank runs at once; by default 1.",
    "dtype": "Of the matmuls.",
    "gradient_dtype": "In which gradients are accumulated and reduced.",
    "framework": "What it keeps, fuses and overlaps; by default plain PyTorch.",
    "attention": "The kernel.",
    "ep": "Spread the experts over so many of a stage's ranks.",
    "schedule": "The pipeline's; by default 1f1b.",
    "chunks": "The stages on each rank of the pipeline.",
    "zero": "Shard the optimizer (1), the gradients too (2), or the weights too (3).",
    "shard_group": "The ranks that share one copy; by default dp × cp.",
    "context": "How attention spans the cp ranks.",
    "recompute": "What the backward pass computes again.",
}
_SWITCHES = {
    "sequence_parallel": "Cut the sequence over tp between the matmuls.",
    "fused_norms": "One kernel for a norm.",
    "compile": "Fuse elementwise ops, as torch.compile does.",
    "overlap_dp": "Gather weights and reduce gradients beside compute.",
    "overlap_tp": "Run tp's collectives beside their matmuls.",
}


def _option(key: str) -> Callable[[Callback], Callback]:
    flag = f"--{key.replace('_', '-')}"
    if key in _SWITCHES:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=_SWITCHES[key])
    if key in CHOICES:
        return click.option(flag, metavar=f"[{'|'.join(CHOICES[key])}]", help=_HELP[key])
    number = Integer(0, 3) if key == "zero" else Integer(1)
    return click.option(flag, type=number, metavar="N", help=_HELP.get(key), hidden=key in MESH_KEYS)


def job_options(callback: Callback) -> Callback:
    """An option for each key but `model`. One that is not given is None."""
    mesh = click.option(
        "--mesh",
        metavar="MESH",
        callback=parsed(ProcessMesh.parse),
        help="The sizes of dp, tp, pp and cp, as in dp=8,tp=8. Each is also an option of its own.",
    )
    hardware = click.option(
        "--hardware",
        metavar="NAME|FILE.toml",
        help=f"{', '.join(PRESETS)}, or your own; by default h100-cluster.",
    )
    first, *options = map(_option, [*_HELP, *_SWITCHES, *MESH_KEYS])
    options = [first, options[0], mesh, hardware, *options[1:]]
    return reduce(lambda decorated, option: option(decorated), reversed(options), callback)


def job_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that the values of `job_options` give."""
    keys = {key: options[key] for key in KEYS if options.get(key) is not None}
    mesh: ProcessMesh | None = options["mesh"]
    for name, size in zip(mesh.dim_names, mesh.shape, strict=True) if mesh else ():
        if name.lower() == "ep":
            raise SpmdError(f"experts are spread over ranks that the other dims count; give --ep {size}")
        if name.lower() not in MESH_KEYS:
            raise SpmdError(f"a job's mesh has no dim {name!r}. {suggest(name, MESH_KEYS)}")
        if keys.setdefault(name.lower(), size) != size:
            raise SpmdError(f"--mesh has {name}={size}, but --{name} is {keys[name.lower()]}; give one")
    return keys


def require_batch(keys: Mapping[str, Any]) -> None:
    if missing := [f"--{key.replace('_', '-')}" for key in ("sequence", "global_batch") if key not in keys]:
        raise SpmdError(f"give {' and '.join(missing)}, as in --sequence 8192 --global-batch 128")
