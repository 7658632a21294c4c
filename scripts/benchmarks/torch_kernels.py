"""Kernels of the torch backend beside PyTorch's own. `scripts/test-cuda` runs it as a module, on a device."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import spmd
from spmd import ops

from .measuring import duration, race, seconds, table

CALLS = 10


def tables(name: str = "cpu") -> Iterator[str]:
    import torch

    from spmd.runtime.torch.devices import chosen_device, gpu_name, wait_for

    device = chosen_device(name)
    shape = (4096 if device.type == "cuda" else 64, 32768)
    x = torch.randn(shape, device=device)
    mask, row, column = x > 0, x[0].clone(), x[:, :1].clone()
    picked = x[mask]
    cases = {
        f"reduce_as [{shape[1]}]": (ops.reduce_as, [x, row], lambda: x.sum_to_size(row.shape)),
        f"reduce_as [{shape[0]},1]": (ops.reduce_as, [x, column], lambda: x.sum_to_size(column.shape)),
        "reduce_as_grad, a view in both": (ops.reduce_as_grad, [x, row, row], lambda: row.expand(shape)),
        "masked_select": (ops.masked_select, [x, mask], lambda: x.masked_select(mask)),
        "masked_select_grad": (
            ops.masked_select_grad,
            [x, mask, picked],
            lambda: torch.zeros_like(x).masked_scatter_(mask, picked),
        ),
    }

    def clock(run: Callable[[], Any]) -> float:
        wait_for(device)
        return seconds(lambda: ([run() is None for _ in range(CALLS)], wait_for(device))) / CALLS

    rows = []
    with spmd.backend("torch", device):
        for title, (op, operands, theirs) in cases.items():
            ours = partial(op, *(spmd.shard_tensor(each, spmd.ProcessMesh.of(x=1)) for each in operands))
            torch.testing.assert_close(ours().blocks[0], theirs(), rtol=1e-4, atol=1e-2)
            times = race([ours, theirs], 5, clock)
            rows.append([title, *map(duration, times), f"{times[0] / times[1]:.2f}"])
    where = f"float32 {list(shape)} on {gpu_name(device) or 'the CPU'}, torch {torch.__version__}"
    yield table([where, "spmd.ops, dispatch included", "PyTorch", "Ratio"], rows)


if __name__ == "__main__":
    print(*tables(*sys.argv[1:]))
