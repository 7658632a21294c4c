"""Draws what `verify` found."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import numpy as np
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.text import Text

from spmd.checking.counterexamples import Counterexample
from spmd.checking.verification import VerifyReport
from spmd.mesh.dtypes import Array, is_float
from spmd.mesh.spec import TensorSpec
from spmd.rules.registry import lookup

from .style import (
    FAINT,
    GOOD,
    NOTE,
    attrs_text,
    counted,
    facts,
    indented,
    mesh_text,
    spec_text,
    table,
    verdict_text,
)

MAX_VALUES = 24
MAX_COLUMNS = 4
"""With more ranks than this, each gets a row and not a column."""


def claim_text(inputs: Sequence[TensorSpec | None], outputs: Sequence[TensorSpec]) -> Text:
    sides = [Text(", ").join(map(spec_text, side)) for side in (inputs, outputs) if side]
    return Text(" → ").join(sides)


def draw_report(report: VerifyReport) -> RenderableType:
    if report.counterexample:
        return draw_counterexample(report.counterexample)
    agree = f"  {counted(report.trials, 'trial')} agree with the single-process kernel."
    heading = Text.assemble(verdict_text(True, report.op), agree)
    if not report.missed:
        return heading
    return Group(heading, Text(), *_missed([report]))


def draw_reports(reports: Sequence[VerifyReport]) -> RenderableType:
    """Many ops: those that passed in columns, and then each failure in full."""
    if len(reports) == 1:
        return draw_report(reports[0])
    failed = [report for report in reports if not report.ok]
    cells = [Text.assemble(("✓ ", GOOD), report.op) for report in reports if report.ok]
    parts: list[RenderableType] = [Columns(cells, padding=(0, 2), column_first=True)] if cells else []
    if any(report.missed for report in reports):
        parts.append(Group(*_missed(reports)))
    parts += map(draw_report, failed)
    trials = counted(sum(report.trials for report in reports), "trial")
    outcome = (
        f"{len(failed):,} of {len(reports):,} rules failed" if failed else f"{len(reports):,} rules hold"
    )
    return Group(
        *(Group(part, Text()) for part in parts),
        Text.assemble(verdict_text(not failed, outcome), (f"  {trials}", FAINT)),
    )


def draw_counterexample(example: Counterexample) -> RenderableType:
    rows: list[tuple[str, RenderableType]] = [("layouts", claim_text(example.inputs, example.outputs))]
    if example.mesh:
        rows.append(("mesh", mesh_text(example.mesh)))
    if example.attrs:
        rows.append(("attributes", attrs_text(example.attrs)))
    rows.append(("fault", example.reason))
    values: list[RenderableType] = [indented(_values(example)), Text()] if example.values else []
    return Group(
        Text.assemble(verdict_text(False, example.op), f"  {example.kind}"),
        Text(),
        indented(facts(rows)),
        Text(),
        *values,
        Text("  To see it again:", FAINT),
        Text(f"  {example.code}"),  # it wraps within brackets, and so can still be copied
    )


def _missed(reports: Sequence[VerifyReport]) -> Iterator[RenderableType]:
    yield Text("These work too, but the rule does not allow them:", NOTE)
    grid = table(*[""] * (2 + (len(reports) > 1)))
    for report in reports:
        for hint, inputs, outputs in report.missed:
            name = [Text(report.op, "bold")] * (len(reports) > 1)
            grid.add_row(*name, Text(hint), claim_text(inputs, outputs))
    yield indented(grid)


def _values(example: Counterexample) -> RenderableType:
    """Each tensor in a single process, and on each rank."""
    op, cut = lookup(example.op), any(x and (x.layout.sharded or x.partial) for x in example.inputs)
    ranks = example.mesh.process_ids if example.mesh and (cut or example.output_blocks) else []
    tensors: list[tuple[str, Array, Mapping[int, Array]]] = [
        (op.input_name(index), array, blocks or {})
        for index, (array, blocks) in enumerate(zip_longest(example.values, example.input_blocks))
        if array is not None
    ]
    found = example.output_blocks or [{}] * len(example.expected)
    tensors += [
        (f"output {index}", *pair) for index, pair in enumerate(zip(example.expected, found, strict=True))
    ]
    places = ["single process", *(f"rank {rank}" for rank in ranks)]
    cells = [[_array(whole), *(_array(blocks.get(rank)) for rank in ranks)] for _, whole, blocks in tensors]
    names = [name for name, _, _ in tensors]
    if len(ranks) > MAX_COLUMNS:
        names, places, cells = places, names, [list(column) for column in zip(*cells, strict=True)]
    grid = table("", *places)
    for name, row in zip(names, cells, strict=True):
        grid.add_row(Text(name, FAINT), *row)
    return grid


def _array(array: Array | None) -> Text:
    if array is None or not array.size:
        return Text("" if array is None else "empty", FAINT)
    return Text(
        np.array2string(
            array.astype(np.float64) if is_float(array.dtype) else array,
            threshold=MAX_VALUES,
            edgeitems=2,
            formatter={"float_kind": "{:.4g}".format, "complex_kind": "{:.4g}".format},
        )
    )
