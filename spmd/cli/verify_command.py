"""`spmd verify`."""

from collections.abc import Sequence

import click

from spmd.checking.verification import VerifyReport, verify
from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.rules.declaration import Attrs, Op
from spmd.rules.registry import all_ops, lookup
from spmd.transport.transport import current
from spmd.view.verification import draw_reports

from .arguments import split_attributes
from .options import Command, backend_options, json_option, mesh_option, processes_option, rules_option
from .output import progress, show, show_json
from .user_code import load_file


@click.command(
    "verify",
    cls=Command,
    examples="""
        spmd verify cummax matmul
        spmd verify my_ops.py
        spmd verify topk 'f32[4,10]' k=3
        spmd verify topk --backend torch --device cuda
        spmd verify -n 2
    """,
)
@click.argument("words", nargs=-1, metavar="[OP... | FILE.py] [SPEC]... [NAME=VALUE]...")
@mesh_option
@rules_option
@json_option
@processes_option
@backend_options
def command(words: tuple[str, ...], mesh: ProcessMesh | None, as_json: bool) -> int:
    """Run every strategy that a rule allows against the single-process kernel.

    With no OP this takes every op, and with a FILE.py those that it registers. SPECs replace an op's
    samples; with --mesh, only their own layouts are run. The exit status is 1 if a rule is wrong.
    """
    names, attrs = split_attributes(words)
    specs = [word for word in names if ("[" in word and not word.endswith(".py")) or word.lower() == "none"]
    ops = _chosen([word for word in names if word not in specs])
    if mesh and not specs:
        raise SpmdError("verify chooses its own meshes; --mesh goes with the SPECs of one strategy")
    inputs = [None if word.lower() == "none" else TensorSpec.parse(word, mesh) for word in specs]
    reports = _verify_all(ops, inputs, attrs)
    passed = sum(report.ok for report in reports)
    if as_json:
        counts = {"ok": passed == len(reports), "passed": passed, "failed": len(reports) - passed}
        show_json(counts | {"ops": [report.to_json() for report in reports]})
    else:
        show(draw_reports(reports))
    return int(passed < len(reports))


def _verify_all(ops: Sequence[Op], inputs: Sequence[TensorSpec | None], attrs: Attrs) -> list[VerifyReport]:
    """Under a launcher each process takes its share of the ops."""
    job = current()
    mine: dict[str, VerifyReport | SpmdError] = {}
    for op in progress(ops[job.index :: job.size], "Verifying"):
        try:
            mine[op.name] = verify(op, *inputs, **attrs)
        except SpmdError as error:  # the others wait for this process, and must hear of it
            mine[op.name] = error
    found = {name: outcome for share in job.gather(mine) for name, outcome in share.items()}
    for outcome in found.values():
        if isinstance(outcome, SpmdError):
            raise outcome
    return [report for op in ops if isinstance(report := found[op.name], VerifyReport)]


def _chosen(words: Sequence[str]) -> list[Op]:
    """The ops that are named, or else those that the files register, or else all."""
    files = [word for word in words if word.endswith(".py") or "/" in word]
    before = set(all_ops())
    for path in files:
        load_file(path)
    if named := [lookup(word) for word in words if word not in files]:
        return list(dict.fromkeys(named))
    ops = [op for op in all_ops() if not files or op not in before]
    if not ops:
        raise SpmdError(
            f"{', '.join(files)} registers no op; declare one with @spmd.register_op(name, signature)"
        )
    return ops
