"""Runs the topics named on the command line, or all."""

import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version

TOPICS = (
    "reshard_bytes",
    "kernel_bytes",
    "halos",
    "program_bytes",
    "experts",
    "attention_bytes",
    "reshard_time",
    "reshard_growth",
    "reshard_planning",
    "inference",
    "imports",
    "kernels",
    "planning",
    "meshes",
    "training",
    "searching",
    "estimates",
    "job_memory",
    "torch_kernels",
    "torch_step",
    "tuning",
    "torch_import",
)


def main(topics: list[str]) -> None:
    if unknown := set(topics) - set(TOPICS):
        sys.exit(f"there is no topic {min(unknown)!r}; choose from {', '.join(TOPICS)}")
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "mpi4py", "torch", "jax", "paddlepaddle")
    )
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, {versions}.\n")
    for topic in topics or TOPICS:
        module = import_module(f"benchmarks.{topic}")
        print(f"### {(module.__doc__ or '').splitlines()[0].rstrip('.')} (`{topic}`)\n", flush=True)
        for table in module.tables():
            print(table, end="\n\n", flush=True)


main(sys.argv[1:])
