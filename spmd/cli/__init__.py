"""The `spmd` command.

Each command is `command` in its own `NAME_command.py`, built from `options` and printing through `output`.
It returns 1 if a check failed, and raises `SpmdError` for bad input, which exits with 2.
"""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn, cast

import click

from spmd.mesh.errors import SpmdError, suggest
from spmd.transport.supervision import exit_with

from . import output
from .options import Command
from .user_code import blame

COMMANDS = {
    "infer": "Infer the layouts that an op needs and gives, and what that moves.",
    "show": "Draw which rank holds which block of a tensor.",
    "reshard": "Plan the change from one layout to another.",
    "check": "Run an op, or a file of cases, sharded and in a single process.",
    "rules": "List the ops, or explain the rule of one.",
    "verify": "Run every strategy that a rule allows, and look for a wrong one.",
    "audit": "Judge another framework's answers by running them.",
    "plan": "Shard a whole program by propagation, and price it.",
    "search": "Search for the fastest sharding of a whole program.",
    "estimate": "Say how fast a model trains in a layout, and whether it fits.",
    "tune": "Rank the layouts that train a model on so many GPUs.",
    "calibrate": "Fit the hardware's constants to your own runs, or measure this machine.",
}


class _Commands(Command, click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise click.UsageError(f"there is no command {cmd_name!r}. {suggest(cmd_name, COMMANDS)}", ctx)
        return cast(click.Command, import_module(f"{__name__}.{cmd_name}_command").command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    examples="""
        spmd infer cummax 'f32[16@dp,16@tp]' axis=1 --mesh dp=2,tp=2
        spmd show 'f32[10@dp,6@tp]' --mesh dp=2,tp=4
        spmd check cummax 'f32[16@dp,16@tp]' axis=1 --mesh dp=2,tp=2 -n 4
    """,
)
@click.version_option(package_name="spmd-sim", message="spmd %(version)s")
@click.pass_context
def _spmd(context: click.Context) -> None:
    """Infer, run, check and price SPMD shardings.

    A tensor is written f32[16@dp,32]{sum:tp}: 16 by 32 floats, with the rows cut over the mesh dim dp,
    and a sum still to be taken over tp. The exit status is 1 if a check fails and 2 for bad input.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(argv: Sequence[str] | None = None) -> NoReturn:
    gc.set_threshold(10_000)  # the default walks the caches of specs and plans again and again
    exit_with(run(sys.argv[1:] if argv is None else argv))


def run(argv: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    status, complaint, as_json = 0, None, "--json" in argv
    try:
        with output.streams(as_json), _spmd.make_context("spmd", list(argv), obj=list(argv)) as context:
            status = _spmd.invoke(context) or 0
    except click.exceptions.Exit as done:
        status = done.exit_code
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except KeyboardInterrupt:
        return 130
    except (Exception, SystemExit) as error:  # a user's function may exit
        status, complaint = 2, _complaint(error)
        if complaint is None:
            raise
    return output.conclude(status, complaint, as_json)


def _complaint(error: BaseException) -> str | None:
    """What to tell the user of an error that their input caused; None for a fault of ours."""
    if isinstance(error, click.UsageError):
        message = error.format_message()
        stop = "." * (not message.endswith((".", "?", "?)")))
        command = error.ctx.command_path if error.ctx else "spmd"
        return f"{message[:1].lower()}{message[1:]}{stop} See `{command} -h`."
    if isinstance(error, MemoryError):
        return "out of memory; run smaller sizes, or infer and plan, which need no data"
    return blame(error) or (str(error) if isinstance(error, SpmdError) else None)
