"""`--emit`, for every command that ends with one job."""

from typing import Any

import click

from spmd.jobs.launch.frameworks import LAUNCHERS
from spmd.mesh.errors import SpmdError

emit_option = click.option(
    "--emit",
    "target",
    type=click.Choice(list(LAUNCHERS), case_sensitive=False),
    help="Write the job as this framework's arguments. It is also the default of --framework.",
)


def keys_for(target: str | None, keys: dict[str, Any]) -> dict[str, Any]:
    """A job is priced as the framework runs it that it is written for."""
    if target and not keys.get("framework", target).lower().startswith(target):
        raise SpmdError(
            f"--emit {target} needs --framework {target}, not {keys['framework']!r:.60}; give one"
        )
    return keys | {"framework": target} if target else keys


def show_script(script: str) -> None:
    """Unwrapped and unstyled, to be pasted into a shell."""
    print(f"\n{script}")
