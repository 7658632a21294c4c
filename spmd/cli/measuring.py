"""`spmd calibrate` without runs, which measures this machine."""

import os
from dataclasses import asdict
from pathlib import Path

import click

from spmd.cost.hardware import Hardware
from spmd.cost.hardware_files import hardware_toml
from spmd.jobs.microbenchmarks import Machine, measure_machine
from spmd.mesh.errors import SpmdError
from spmd.mesh.files import write_atomically
from spmd.runtime.selection import backend
from spmd.transport.launching import relaunch_with_torchrun
from spmd.transport.transport import launched_size

from .output import on_first, show, show_json
from .terminal import inherited_look


def measure(start: str | None, device: str, processes: int | None, export: str | None, as_json: bool) -> int:
    """Without a launcher it starts itself under torchrun, once all that can be refused has been."""
    hardware, launched = on_first(lambda: Hardware.load(start)), launched_size()
    backend("torch", device)
    from spmd.runtime.torch.devices import chosen_device, processes_for

    if launched is None:
        if export is not None and not os.access(Path(export).expanduser().parent, os.W_OK):
            raise SpmdError(f"cannot write {export}: its folder is missing, or closed to you")
        one_gpu = ":" in device and processes is None
        if (wanted := processes_for(chosen_device(device), 1 if one_gpu else processes)) > 1:
            return relaunch_with_torchrun(wanted, click.get_current_context().obj, inherited_look())
    elif processes not in (None, launched):
        raise SpmdError(f"-n {processes} was given to a job that has {launched} processes; leave it out")
    machine = measure_machine(device, hardware)
    remarks = _remarks(machine, device)
    text = hardware_toml(machine.hardware, remarks)
    if export is not None:
        on_first(lambda: write_atomically(export, text))
    if as_json:
        readings = [reading._asdict() for reading in machine.readings]
        show_json(
            {"hardware": asdict(machine.hardware), "processes": machine.processes, "readings": readings}
        )
    elif export is None:
        print(text, end="")
    else:
        show(*remarks, "", f"Wrote {export}; pass it as --hardware.")
    return 0


def _remarks(machine: Machine, device: str) -> list[str]:
    who = f"{machine.processes} processes" if machine.processes > 1 else "1 process, so not its links,"
    return [
        f"Measured by spmd calibrate with {who} on the device {device}.",
        *(
            f"{r.what} took {r.seconds * 1e3:.3g} ms, which gives {r.key} = {r.value:.3g}."
            for r in machine.readings
        ),
    ]
