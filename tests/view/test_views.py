import io
import re

import numpy as np
import pytest
from rich.console import Console
from support import random_spec, spec

import spmd
from spmd.view.style import human_bytes


def drawn(value, width=80, **settings):
    console = Console(file=io.StringIO(), width=width, **{"force_terminal": False} | settings)
    console.print(value)
    return "\n".join(line.rstrip() for line in console.file.getvalue().splitlines())


def test_uneven_and_empty_blocks():
    assert """
     ↓ dim 0 over dp   → dim 1 over tp
        0:2      2:4      4:5      5:5
     ┌────────┬────────┬────────┬────────┐
 0:5 │ rank 0 │ rank 1 │ rank 2 │ rank 3 │
     │  5×2   │  5×2   │  5×1   │ empty  │
     ├────────┼────────┼────────┼────────┤
5:10 │ rank 4 │ rank 5 │ rank 6 │ rank 7 │
     │  5×2   │  5×2   │  5×1   │ empty  │
     └────────┴────────┴────────┴────────┘

blocks   8, of which 2 empty
""" in drawn(spec("f32[10@dp,5@tp]", dp=2, tp=4))


def test_every_rank_is_drawn_under_the_slice_that_it_holds():
    rng = np.random.default_rng(0)
    for _ in range(20):
        mesh = spmd.ProcessMesh(rng.permutation(4).reshape(2, 2))
        tensor = random_spec(rng, [int(rng.integers(1, 9))], mesh, kind="sum")
        lines = drawn(tensor).splitlines()
        top = next(number for number, line in enumerate(lines) if "┌" in line)
        rows = [line.split("│")[1:-1] for line in lines if "│" in line][:-1]
        found = {
            int(rank): label
            for label, *cells in zip(lines[top - 1].split(), *rows, strict=True)
            for rank in re.findall(r"\d+", " ".join(cells))
        }
        assert found == {rank: "{0.start}:{0.stop}".format(*tensor.block(rank)) for rank in range(4)}


def test_replicas_and_partial_values_are_told_apart():
    assert "ranks 0,1,2,3" in drawn(spec("f32[]", a=2, b=2))
    assert re.search(r"ranks 0\+2 .*\n.* 1\+3 ", drawn(spec("f32[]{sum:a}", a=2, b=2)))
    assert "the max of the ranks joined by |" in drawn(spec("f32[4]{max:a}", a=2))


@pytest.mark.parametrize(
    "text",
    [
        "f32[]",
        "f32[7@(a,b,c,d)]",
        "f32[100000@(a,b),100000@(c,d)]",
        "f32[?@a,9@b,9@c,9@d,3]",
        "f32[8,4096@d]{sum:a,b}",
        f"f32[{'11,' * 15}4@d]",
    ],
)
@pytest.mark.parametrize("width", [40, 80])
def test_1024_ranks_fit_on_a_screen(text, width):
    lines = drawn(spec(text, a=8, b=4, c=4, d=8), width).splitlines()
    assert len(lines) <= 50
    assert all(line.endswith(("│", "┐", "┤", "┘")) for line in lines if re.search("[│┌├└]", line))
    assert width < 80 or any(re.search(r"\b1023\b", line) for line in lines)


def test_neighbouring_blocks_differ_in_colour():
    text = drawn(spec("f32[8@a,8@b]", a=2, b=8), 120, force_terminal=True, color_system="256", no_color=False)
    fills = np.array([re.findall(r"48;5;(\d+)", line) for line in text.splitlines() if "rank " in line][:2])
    assert fills.shape == (2, 8)
    assert (fills[0] != fills[1]).all()
    assert (fills[:, 1:] != fills[:, :-1]).all()


def test_long_specs_are_stacked_and_not_broken():
    given = spec("bf16[8@(data,expert),4096@context,32@tensor,128]", data=2, expert=2, context=2, tensor=2)
    info = spmd.infer_spmd("softmax", given, axis=1)
    text = drawn(info)
    assert (text.count(str(given)), text.count(str(info.outputs[0]))) == (1, 3)


def test_names_stay_text_in_every_view():
    name = "[/b]<i>:smile:"
    mesh = spmd.ProcessMesh([0, 1], [name])
    x = spmd.TensorSpec((4, 4), mesh, dims_mapping=[-1, 0])
    tensor = spmd.shard_tensor(np.ones((4, 4), "float32"), mesh, dims_mapping=[-1, 0])
    plan = spmd.plan_reshard(x, spmd.TensorSpec((4, 4), mesh))
    for value in (mesh, x, tensor, plan, spmd.infer_spmd("softmax", x), spmd.check("softmax", x)):
        assert name in drawn(value, 160)
        assert len(repr(value)) < 120


def test_an_open_spec_and_a_function_report_draw():
    assert drawn(spmd.TensorSpec((4, None))).startswith("f32[4,?], open")
    assert "✓ ok" in drawn(spmd.check(lambda x: x + x, spec("f32[4@a]", a=2)))


@pytest.mark.parametrize(
    ("count", "text"),
    [
        (0, "0 B"),
        (1023, "1,023 B"),
        (1536, "1.5 KiB"),
        (2**26, "64 MiB"),
        (2**80, "1,048,576 EiB"),
        (None, "? B"),
    ],
)
def test_human_bytes(count, text):
    assert human_bytes(count) == text


def test_a_wrong_gradient_is_drawn_with_its_values(own_ops):
    spmd.register_op("doubled", "a -> a", grad=lambda ops, g, out, x: [g], samples=[("f32[4]",)])(
        lambda x: 2 * x
    )
    console = Console(width=100, record=True)
    console.print(spmd.verify("doubled"))
    assert "single process" in console.export_text()
