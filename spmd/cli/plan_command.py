"""`spmd plan`."""

import io
from functools import partial
from typing import Any

import click

from spmd.mesh.errors import SpmdError
from spmd.planning.planners import plan
from spmd.planning.saved import read_saved, refusing_damage

from .options import Command
from .output import console, on_first
from .planner import Request, draw, present, program_options, run_planner


@click.command(
    cls=Command,
    examples="""
        spmd plan examples/mlp.py:mlp 'f32[64@dp,32]' 'f32[32,128@tp]' 'f32[128@tp,32]' --mesh dp=2,tp=2
        spmd plan model.py:step 'bf16[64@dp,512]' 'bf16[512,512]' --mesh dp=8,tp=1 --mesh dp=2,tp=4
        spmd plan model.py:net 'i64[8@dp,128]' --shard '*.up_proj.weight=tp,_' --mesh dp=2,tp=4
        spmd plan model.onnx --dim batch_size=8 --shard 'input_ids=dp,_' --mesh dp=4 --check -n 4
        spmd plan model.py:step 'f32[8,8]' 'f32[64,8]' --mesh pp=4 --pipeline pp --microbatches 8
        spmd plan model.py:step 'f32[8,8]' 'f32[64@dp,8]' --mesh dp=4 --steps --trace timeline.json
        spmd plan saved.json
    """,
)
@program_options
@click.option("--strict", is_flag=True, help="Refuse any reshard that no pin asks for.")
@click.option("--regather", is_flag=True, help="Gather each weight again for the backward pass.")
def command(strict: bool, regather: bool, **options: Any) -> int:
    """Spread layouts through a program from whatever is pinned, and explain every collective.

    There is a SPEC for each argument of the function or PyTorch module; one that names no mesh dim is open,
    so its layout is chosen. NAME=VALUE passes a keyword. A plan that was exported as JSON is shown again.
    """
    request = Request(**options)
    if not request.target.lower().endswith(".json"):
        return run_planner(request, partial(plan, strict=strict, regather=regather))
    planning = [
        request.words,
        request.meshes,
        request.dims,
        request.shards,
        request.outputs,
        request.hardware,
    ]
    if any([*planning, request.checked, request.layouts, strict, regather, request.step_keywords()]):
        raise SpmdError("a saved plan can only be shown or exported; to plan or to check, give the program")
    if request.trace is not None:
        raise SpmdError("a saved plan does not hold its timeline; for --trace, give the program")
    present(request, on_first(lambda: _read_saved(request.target)))
    return 0


def _read_saved(path: str) -> dict[str, Any]:
    data = read_saved(path)
    with refusing_damage(path):
        draw(data, "all")
        console(io.StringIO()).print(draw(data, "summary"))  # bars are worked out only as they are printed
    return data
