"""Draws specs, results, reports and plans with rich.

Views build `Text` and never parse markup, so that a user's names stay as they were typed.
"""

from importlib import import_module

from rich import get_console
from rich.console import RenderableType
from rich.text import Text

from spmd.mesh.errors import SpmdError
from spmd.transport.transport import process_index

from .escaping import Escaped

_VIEWS = {
    "AuditReport": "audits.draw_audit",
    "Calibration": "calibrations.draw_calibration",
    "CheckReport": "checks.draw_report",
    "Counterexample": "verification.draw_counterexample",
    "DistTensor": "layouts.draw_tensor",
    "Estimate": "estimates.draw_estimate",
    "Judgement": "audits.draw_judgement",
    "Plan": "plans.draw_plan",
    "ProcessMesh": "layouts.draw_mesh",
    "ReshardPlan": "reshards.draw_reshard",
    "SpmdInfo": "inference.draw_info",
    "TensorSpec": "layouts.draw_spec",
    "VerifyReport": "verification.draw_report",
}
"""The function that draws each class, by the class's name. Its module is imported when it is needed."""


def show(value: object, *, steps: bool = False) -> None:
    """Draw a spec, a result, a report or a plan, as `rich.print` does. Under a launcher one process prints.

    With `steps`, a plan's summary is followed by its layouts, collectives and steps, however many they are.
    """
    if process_index() == 0:
        get_console().print(_in_detail(value) if steps else draw(value))


def _in_detail(plan: object) -> RenderableType:
    from spmd.planning.plans import Plan

    from .plans import draw_plan

    if not isinstance(plan, Plan):
        raise SpmdError(f"only a plan has steps to show, but got {plan!r:.60}")
    return Escaped(draw_plan(plan, "steps"))


def draw(value: object) -> RenderableType:
    """What `rich.print` shows for a `Drawable`."""
    for kind in type(value).__mro__:
        if view := _VIEWS.get(kind.__name__):
            module, function = view.split(".")
            return Escaped(getattr(import_module(f"{__name__}.{module}"), function)(value))
    return Escaped(Text(repr(value)))
