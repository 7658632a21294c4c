import pytest

import spmd
from spmd.cost.hardware_files import hardware_toml
from spmd.cost.presets import PRESETS

ODD = 'a "b"\\\n\x7f.é😀'
OWN = spmd.Hardware(name=ODD, flops=1e15 / 3, tf32=True, bandwidth={ODD: 1e9 / 7, "default": 5}, latency=0)


@pytest.mark.parametrize("hardware", [*map(spmd.Hardware.load, PRESETS), OWN], ids=[*PRESETS, "own"])
def test_a_written_file_loads_back_equal(hardware, tmp_path):
    (tmp_path / "h.toml").write_text(hardware_toml(hardware, [ODD + "\nmemory = 1"]), encoding="utf-8")
    assert spmd.Hardware.load(tmp_path / "h.toml") == hardware
