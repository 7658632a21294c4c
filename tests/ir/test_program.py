"""What a trace holds, how it prints, and what the validator refuses."""

import inspect
from dataclasses import replace
from textwrap import dedent

import numpy as np
import pytest
from support import spec

import spmd
from spmd import ops
from spmd.ir.graph import Graph, Invoke
from spmd.ir.printer import to_text
from spmd.ir.tracing import trace
from spmd.ir.validator import InvalidProgram, validate
from spmd.ir.values import Var

X = spec("f32[8@a,4]", a=2)


def inner(x):
    return np.sin(x)


def outer(x):
    return sum(inner(x) for _ in range(1)).sum()


def test_a_scope_has_the_line_the_path_and_the_phase():
    steps = trace(spmd.grad(outer), [X]).steps
    scopes = [step.scope[:4] for step in steps if step.label in ("sin", "cos")]
    line = inspect.getsourcelines(inner)[1] + 1
    assert scopes == [(__file__, line, "outer/inner", phase) for phase in ("forward", "backward")]


def test_every_kind_of_argument_prints():
    def fn(x, y):
        noisy, _ = ops.dropout(x * np.arange(4, dtype="float32"), p=0.25)
        return spmd.reshard(noisy + 2, X.mesh, dims_mapping=[-1, 0]), np.ones_like(x), np.ones_like(y)

    assert to_text(trace(fn, [X, spmd.TensorSpec((None,))])) == dedent("""\
        program fn:
          %0: f32[8,4] = input x as f32[8@a,4]
          %1: f32[?] = input y
          %2: f32[4] = constant
          %3: f32[8,4] = multiply(%0, %2)
          %4: f32[8,4], %5: u8[8,4] = dropout(%3, p=0.25, draw=0)
          %6: f32[8,4] = add(%4, 2.0)
          %7: f32[8,4] = pin(%6) as f32[8,4@a]
          %8: f32[8,4] = full_like(shape of f32[8,4], value=1, dtype='float32')
          %9: f32[?] = full_like(shape of %1, value=1, dtype='float32')
          output result[0](%7)
          output result[1](%8)
          output result[2](%9)""")


def test_a_body_prints_once():
    def fn(x):
        for _ in range(321):
            x = np.sin(x)
        return x

    text = to_text(spmd.plan(fn, X).program)
    assert text.count(" = sin(") == 1 + 32 and text.startswith("body @0 (%0: f32[8,4]):")
    assert text.count("invoke @0(") == 10


def nested(step):
    x, y, z = (Var(step.args[0].spec) for _ in range(3))
    innermost = Graph((x,), (replace(step, args=(x,), results=(y,)),), (y,))
    return Invoke(Graph((x,), (Invoke(innermost, (x,), (z,)),), (z,)), step.args, step.results)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda a, b: (b, a), "used before it is defined"),
        (lambda a, b: (a, a, b), "defined twice"),
        (lambda a, b: (a,), "used before it is defined"),
        (lambda a, b: (a, replace(b, args=a.args)), "dropout takes"),
        (lambda a, b: (a, replace(b, seed=None)), "seed"),
        (lambda a, b: (nested(a), b), "a body"),
    ],
)
def test_the_validator_refuses(change, complaint):
    program = trace(lambda x: ops.dropout(x.T)[0], [X])
    validate(program)
    with pytest.raises(InvalidProgram, match=complaint):
        validate(replace(program, steps=change(*program.steps)))


def test_the_validator_refuses_a_buffer_in_another_layout():
    executable = spmd.plan(lambda x, y: x + y, X, spec("f32[8,4]", a=2), outputs=X).executable
    (x, y), steps = executable.graph.params, executable.graph.steps
    steps = [replace(step, args=(x, y)) if len(step.args) == 2 and step.results else step for step in steps]
    with pytest.raises(InvalidProgram, match=r"add needs f32\[8@a,4\] and not f32\[8,4\]"):
        validate(
            replace(executable, fragments=(replace(executable.fragments[0], instructions=tuple(steps)),))
        )
