"""What `spmd plan` and `spmd search` share: their options, and all that happens around the planner."""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import click
from rich.console import Group, RenderableType
from rich.text import Text

from spmd.checking.checks import check
from spmd.checking.reports import CheckReport
from spmd.cost.hardware import Hardware, OneNodeWarning
from spmd.cost.presets import PRESETS
from spmd.interop.layouts import layouts_as_code
from spmd.ir.tracing import InOrder
from spmd.mesh.errors import SpmdError
from spmd.mesh.files import write_atomically
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.planning.meshes import compare_meshes
from spmd.planning.plans import Plan
from spmd.view.checks import draw_report
from spmd.view.escaping import printable
from spmd.view.export import to_html, to_svg
from spmd.view.plan_listing import Data
from spmd.view.plans import Detail, draw_comparison, draw_details, draw_plan_data

from .documents import check_json
from .options import Callback, backend_options, json_option, processes_option, required_mesh
from .output import on_first, show, show_json, strict_json
from .programs import Program, read_program
from .step_options import STEP_OPTIONS, StepRequest

_OPTIONS: list[Callable[[Callback], Callback]] = [
    click.argument("target", metavar="FILE.py:FUNCTION|MODEL.onnx"),
    click.argument("words", metavar="[SPEC]...", nargs=-1),
    click.option(
        "--mesh",
        "meshes",
        metavar="MESH",
        multiple=True,
        callback=lambda context, option, texts: [ProcessMesh.parse(text) for text in texts],
        help="The process mesh: dp=2,tp=4. Repeat it to compare several.",
    ),
    click.option(
        "--dim", "dims", metavar="NAME=SIZE", multiple=True, help="Size a named dim of an ONNX model."
    ),
    click.option(
        "--shard",
        "shards",
        metavar="NAME=dp,_",
        multiple=True,
        help="Pin inputs and weights, by name or glob.",
    ),
    click.option(
        "--output", "outputs", metavar="SPEC", multiple=True, help="Pin the next result; _ leaves it open."
    ),
    *STEP_OPTIONS,
    click.option("--hardware", metavar="NAME|FILE.toml", help=f"{', '.join(PRESETS)}, or your own."),
    click.option(
        "--check", "checked", is_flag=True, help="Run the plan, and compare it with a single process."
    ),
    processes_option,
    backend_options,
    click.option("--steps", is_flag=True, help="Below the summary, list layouts, collectives and steps."),
    click.option("--all", "everything", is_flag=True, help="The same, with every op and every tensor."),
    click.option("--trace", metavar="FILE", help="Write the timeline as JSON, for ui.perfetto.dev."),
    click.option(
        "--export", "exports", metavar="FILE", multiple=True, help="Write a .json, .svg or .html file."
    ),
    click.option(
        "--layouts",
        type=click.Choice(["jax", "dtensor", "paddle"], case_sensitive=False),
        help="Print the layouts as Python code for this framework instead.",
    ),
    json_option,
]


def program_options(callback: Callback) -> Callback:
    return reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), callback)


@dataclass
class Request(StepRequest):
    """The values of `program_options`."""

    target: str
    words: Sequence[str]
    meshes: Sequence[ProcessMesh]
    dims: Sequence[str]
    shards: Sequence[str]
    outputs: Sequence[str]
    hardware: str | None
    checked: bool
    steps: bool
    everything: bool
    trace: str | None
    exports: Sequence[str]
    layouts: str | None
    as_json: bool

    def __post_init__(self) -> None:
        for path in self.exports:
            if Path(path).suffix.lower() not in (".json", ".svg", ".html"):
                raise SpmdError(f"cannot export to {path}; its name must end in .json, .svg or .html")
        if self.layouts and self.as_json:
            raise SpmdError("--layouts prints Python and --json prints JSON; give one, and --export the JSON")
        if self.trace is not None and any(Path(self.trace) == Path(path) for path in self.exports):
            raise SpmdError(f"--trace and --export would both write {self.trace}; give each its own file")

    @property
    def detail(self) -> Detail:
        return "all" if self.everything else "steps" if self.steps else "summary"


def run_planner(request: Request, planner: Callable[..., Plan]) -> int:
    """Plan on each mesh, and show the plan, or the comparison and the fastest plan."""
    required_mesh(request.meshes[0] if request.meshes else None)
    hardware = on_first(lambda: Hardware.load(request.hardware))
    keywords = request.step_keywords()
    program = read_program(request.target, request.words, request.dims)

    def plan_on(mesh: ProcessMesh) -> Plan:
        specs, _ = program.arguments(mesh, request.shards)
        outputs = _outputs(request, mesh)
        return planner(program.fn, *specs, outputs=outputs, mesh=mesh, hardware=hardware, **keywords)

    with warnings.catch_warnings(action="ignore", category=OneNodeWarning):  # the plan shows it
        comparison = compare_meshes(request.meshes, plan_on)
    fastest = comparison.fastest
    report = _check(program, request, fastest) if request.checked else None
    data = (comparison if len(request.meshes) > 1 else fastest).to_json()
    if (path := request.trace) is not None:
        on_first(lambda: write_atomically(path, json.dumps(fastest.to_trace(), separators=(",", ":")) + "\n"))
    if request.layouts:
        code = layouts_as_code(fastest, request.layouts)
        _export(request, data, None)
        print(code)
        for fault in report.faults if report else ():
            print(f"# The check failed: {printable(' '.join(fault.split()))}")
    else:
        present(request, data, report)
    return 0 if report is None or report.ok else 1


def draw(data: dict[str, Any], detail: Detail, report: CheckReport | None = None) -> RenderableType:
    parts = [draw_comparison(data["plans"], data["best"]), Text()] if "plans" in data else []
    parts.append(draw_plan_data(_fastest(data), detail))
    return Group(*parts) if report is None else Group(*parts, Text(), draw_report(report))


def present(request: Request, data: dict[str, Any], report: CheckReport | None = None) -> None:
    if report is not None:
        data = data | {"check": check_json(report)}
    _export(request, data, report)
    if request.as_json:
        show_json(data)
    else:
        show(draw(data, request.detail, report))


def _fastest(data: dict[str, Any]) -> Data:
    plan: Data = data["plans"][data["best"]] if "plans" in data else data
    return plan


def _export(request: Request, data: dict[str, Any], report: CheckReport | None) -> None:
    def page() -> str:
        """The details that the view leaves out are on it too, folded."""
        folds = {"Layouts, collectives and steps": draw_details(_fastest(data), everything=False)}
        return to_html(draw(data, request.detail, report), folds if request.detail == "summary" else {})

    writers: dict[str, Callable[[], str]] = {
        ".json": lambda: json.dumps(strict_json(data), indent=1) + "\n",
        ".svg": lambda: to_svg(draw(data, request.detail, report), Path(request.target).name),
        ".html": page,
    }

    def write() -> None:
        for path in request.exports:
            write_atomically(path, writers[Path(path).suffix.lower()]())

    on_first(write)


def _outputs(request: Request, mesh: ProcessMesh) -> Any:
    pins = [None if text.strip() == "_" else TensorSpec.parse(text, mesh) for text in request.outputs]
    return InOrder(pins) if pins else None


def _check(program: Program, request: Request, plan: Plan) -> CheckReport:
    return check(plan, *program.arguments(plan.mesh, request.shards)[1])
