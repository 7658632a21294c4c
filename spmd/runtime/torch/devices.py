"""Which device a process computes on."""

import os

import torch

from spmd.mesh.errors import SpmdError
from spmd.transport.blas import usable_cores
from spmd.transport.launch_env import launch_env

_LOCAL_RANKS = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"
"""A process's number on its host, as torchrun, Open MPI, MPICH and Slurm give it."""


def chosen_device(wanted: object) -> torch.device:
    """The CPU, or a GPU with its index."""
    try:
        device = torch.device(wanted.strip().lower() if isinstance(wanted, str) else wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise SpmdError(f"the device must be cpu, cuda or one such as cuda:1, not {wanted!r:.40}")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SpmdError(f"torch {torch.__version__} finds no GPU for the device {device}; use the device cpu")
    count = torch.cuda.device_count()
    index = _own_gpu(count) if device.index is None else device.index
    if index >= count:
        raise SpmdError(f"there is no device {device}; this process sees cuda:0 to cuda:{count - 1}")
    return torch.device("cuda", index)


def _own_gpu(count: int) -> int:
    """A launcher may also show each process just its own."""
    numbers = [os.environ.get(name, "") for name in _LOCAL_RANKS] if launch_env() else []
    local = next((int(number) for number in numbers if number.isdecimal()), None)
    return int(torch.cuda.current_device()) if local is None else local % count


def gpu_name(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_name(device)) if device.type == "cuda" else None


def gpu_memory(device: torch.device) -> int | None:
    return int(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else None


def wait_for(device: torch.device) -> None:
    """Until it has done all that it has been given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def processes_for(device: torch.device, wanted: int | None) -> int:
    """How many processes measure this machine: by default one for each GPU, or two on the CPU."""
    gpu = device.type == "cuda"
    most = int(torch.cuda.device_count()) if gpu else max(usable_cores(), 2)
    if wanted is not None and wanted > most:
        raise SpmdError(f"{wanted} processes would share {'GPUs' if gpu else 'cores'}; use at most {most}")
    return wanted or (most if gpu else 2)
