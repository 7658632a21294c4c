"""`spmd check`."""

import os

import click

from spmd.checking.case_runs import RESHARD, check_reshard, check_reverse, run_cases
from spmd.checking.cases import read_cases
from spmd.checking.checks import check
from spmd.checking.reports import CheckReport
from spmd.mesh.errors import SpmdError
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.spec import TensorSpec
from spmd.rules.registry import lookup, names
from spmd.transport.transport import current
from spmd.view.checks import draw_cases

from .arguments import read_call
from .documents import check_json, info_json
from .options import (
    Command,
    Integer,
    backend_options,
    json_option,
    mesh_option,
    output_option,
    policy_option,
    processes_option,
    required_mesh,
    rules_option,
)
from .output import on_first, progress, show, show_file_report, show_json


@click.command(
    "check",
    cls=Command,
    examples="""
        spmd check cummax 'f32[16@dp,16@tp]' axis=1 --mesh dp=2,tp=2
        spmd check topk 'f32[8,100@tp]' k=5 --mesh tp=4 --policy cheapest -n 4
        spmd check reshard 'f32[6@dp,6]' 'f32[6,6@dp]' --mesh dp=4
        spmd check softmax 'f32[8,100@tp]' --mesh tp=4 --backend torch
        mpirun -n 4 spmd check cases.jsonl
    """,
)
@click.argument("subject", metavar="OP|FILE")
@click.argument("words", nargs=-1, metavar="[SPEC]... [NAME=VALUE]...")
@mesh_option
@policy_option
@output_option
@click.option("--data-seed", type=Integer(min=0), default=0, metavar="N", help="Seed of the random inputs.")
@rules_option
@json_option
@processes_option
@backend_options
def command(
    subject: str,
    words: tuple[str, ...],
    mesh: ProcessMesh | None,
    policy: str,
    outputs: tuple[str, ...],
    data_seed: int,
    as_json: bool,
) -> int:
    """Run OP on random data, sharded and in a single process, and compare the results on every replica.

    A FILE holds one case on each line, in JSON. The exit status is 1 if a result differs.
    """
    if _is_file(subject):
        if words or mesh or outputs:
            raise SpmdError(f"each case in {subject} has its own mesh and tensors; give one file and no more")
        return _check_file(subject, policy, data_seed, as_json)
    report = _check_op(subject, words, outputs, mesh, policy, data_seed)
    if as_json:
        show_json(_report_json(report))
    else:
        show(report)
    return int(not report.ok)


def _is_file(subject: str) -> bool:
    if subject in (*names(), RESHARD):
        return False
    return not subject.isidentifier() or on_first(lambda: os.path.exists(subject))


def _check_file(path: str, policy: str, data_seed: int, as_json: bool) -> int:
    found = on_first(lambda: read_cases(path))
    report = run_cases(path, progress(found.cases, "Checking"), found.bad_lines, policy, data_seed)
    shown = report.to_json() | {"processes": current().size} if as_json else draw_cases(report)
    return show_file_report(shown, path, report.bad_lines, not report.having("failed"))


def _check_op(
    op: str,
    words: tuple[str, ...],
    outputs: tuple[str, ...],
    mesh: ProcessMesh | None,
    policy: str,
    data_seed: int,
) -> CheckReport:
    if op == RESHARD:
        if len(words) != 2 or outputs:
            raise SpmdError("a reshard takes two specs: spmd check reshard SRC DST --mesh MESH")
        src, dst = (TensorSpec.parse(word, required_mesh(mesh)) for word in words)
        return check_reshard(src, dst, data_seed)
    inputs, wanted, attrs = read_call(lookup(op), words, outputs, required_mesh(mesh))
    if wanted:
        return check_reverse(op, inputs, wanted, attrs, data_seed, policy)
    return check(op, *inputs, policy=policy, data_seed=data_seed, **attrs)


def _report_json(report: CheckReport) -> dict[str, object]:
    counts = {"passed": int(report.ok), "failed": int(not report.ok), "skipped": 0}
    return check_json(report) | counts | {"info": report.info and info_json(report.info)}
