"""What commands are built from: `@click.command(cls=Command, examples=...)` and the shared options."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import ProcessMesh
from spmd.rules.inference import POLICIES, checked_policy
from spmd.runtime.backends import ThroughNumpy
from spmd.runtime.selection import BACKENDS, backend
from spmd.transport.exits import announce
from spmd.transport.transport import launched_size

from .arguments import mended
from .terminal import inherited_look
from .user_code import load_file

Callback = Callable[..., object]


class Command(click.Command):
    """A command whose help ends with examples, and which forgives a shell's splitting of its arguments."""

    def __init__(self, name: str, *, examples: str = "", **settings: Any) -> None:
        super().__init__(name, **settings)
        self.examples = inspect.cleandoc(examples).splitlines()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, mended(args))

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in self.examples))


class Integer(click.IntRange):
    """It may be written 4.0, as by a script that divides."""

    name = "integer"

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            number = int(str(value).strip().removesuffix(".0"))
        except ValueError:
            self.fail(f"{value!r} is not a valid integer.", param, ctx)
        return int(super().convert(number, param, ctx))


def parsed(read: Callable[[str], object]) -> Callback:
    """An option's callback that reads its text, if it was given, with `read`."""
    return lambda context, option, text: None if text is None else read(text)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")

mesh_option = click.option(
    "--mesh", metavar="MESH", callback=parsed(ProcessMesh.parse), help="The process mesh: dp=2,tp=4, or 2x4."
)

policy_option = click.option(
    "--policy",
    metavar=f"[{'|'.join(POLICIES)}]",
    default=POLICIES[0],
    callback=parsed(lambda text: checked_policy(text.strip().lower())),
    help="Follow the inputs' layouts (merge, the default), or move the fewest bytes.",
)

output_option = click.option(
    "--output",
    "outputs",
    metavar="SPEC",
    multiple=True,
    help="Infer in reverse, from this output. Repeat it for the next output.",
)


def _load_rules(context: click.Context, option: click.Parameter, paths: Sequence[str]) -> None:
    if isinstance(context.params.get("processes"), int) and launched_size() is None:
        return  # the job that -n starts loads them
    for path in paths:
        load_file(path)


rules_option = click.option(
    "--rules",
    metavar="FILE.py",
    multiple=True,
    expose_value=False,
    callback=_load_rules,
    help="Load your own ops, declared with spmd.register_op.",
)


def required_mesh(mesh: ProcessMesh | None) -> ProcessMesh:
    if mesh is None:
        raise SpmdError("the mesh is missing; add it, as in --mesh dp=2,tp=4")
    return mesh


def backend_options(callback: Callback) -> Callback:
    """`--backend` and `--device`. The command runs inside that backend, and never sees them."""

    @wraps(callback)
    def running(*, backend_name: str, device: str, **options: object) -> object:
        usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
            if category is ThroughNumpy:
                return announce(f"warning: {message}")
            return usual(message, category, *place, **more)

        with backend(backend_name.strip().lower(), device), warnings.catch_warnings():
            warnings.showwarning = show
            return callback(**options)

    named = click.option(
        "--backend",
        "backend_name",
        metavar=f"[{'|'.join(BACKENDS)}]",
        default=BACKENDS[0],
        help="What the sharded run computes with. It is compared with numpy.",
    )
    placed = click.option("--device", default="cpu", metavar="DEVICE", help="For torch: cpu, cuda or cuda:N.")
    return named(placed(running))


def processes_option(callback: Callback) -> Callback:
    """`-n P`, which runs the same command line again under mpiexec. The command itself never sees it."""

    @wraps(callback)
    def launching(*, processes: int | None, **options: object) -> object:
        launched = launched_size()
        if processes is None or processes == (launched or 1):
            return callback(**options)
        if launched is not None:
            raise SpmdError(f"-n {processes} was given to a job that has {launched} processes; leave it out")
        from spmd.transport.launching import relaunch

        return relaunch(processes, click.get_current_context().obj, inherited_look())

    return click.option(
        "-n",
        "processes",
        type=Integer(min=1),
        is_eager=True,
        metavar="P",
        help="Run on P MPI processes.",
    )(launching)
