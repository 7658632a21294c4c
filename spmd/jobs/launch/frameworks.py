"""The frameworks by name: whether one can run a job, and the command that does."""

from spmd.mesh.errors import SpmdError

from ..division import require_workable
from ..job import Job
from .command import Command, Launcher
from .megatron import MEGATRON
from .torchtitan import TORCHTITAN

LAUNCHERS: dict[str, Launcher] = {"torchtitan": TORCHTITAN, "megatron": MEGATRON}


def emit(job: Job, framework: str) -> Command:
    """The command that starts the job, or a refusal with every reason why the framework cannot run it."""
    require_workable(job)
    require_model(job, framework)
    launcher = LAUNCHERS[framework]
    _refuse(launcher, "layout", list(launcher.layout_faults(job)))
    return launcher.command(job)


def require_model(job: Job, framework: str) -> None:
    """Refuse a job that the framework cannot run in any layout."""
    launcher = LAUNCHERS[framework]
    _refuse(launcher, "model", list(launcher.model_faults(job.architecture)))
    _refuse(launcher, "job", list(launcher.setting_faults(job)))


def framework_faults(job: Job) -> list[str]:
    """Why the job's own framework cannot run its layout."""
    if job.framework in LAUNCHERS:
        launcher = LAUNCHERS[job.framework]
        return [f"{launcher.name} {fault}" for fault in launcher.layout_faults(job)]
    only_sharded = job.gpus == job.dp and job.ep == 1 and (job.zero >= 2 or job.shards == 1)
    if job.framework == "transformers" and not only_sharded:
        return ["transformers under FSDP2 has only dp, with zero 2 or 3"]
    return []


def _refuse(launcher: Launcher, what: str, faults: list[str]) -> None:
    if faults:
        raise SpmdError(f"{launcher.name} cannot run this {what}: it {'; it '.join(faults)}")
