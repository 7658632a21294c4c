import numpy as np
import pytest

import spmd

TOML = """
preset = "a100"
memory = "40 GiB"

[bandwidth]
dp = "25GB/s"
default = 300e9
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_starts_from_a_preset(tmp_path, encoding):
    path = tmp_path / "ours.toml"
    path.write_text(TOML, encoding, newline="\r\n")
    hardware = spmd.Hardware.load(path)
    assert (hardware.name, hardware.memory) == ("ours.toml", 40 * 2**30)
    assert hardware.rate(np.dtype("float16")) == 312e12
    assert hardware.links(spmd.ProcessMesh.of(dp=2, tp=2)) == [(7.8e-6, 25e9), (7.8e-6, 300e9)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("bandwith = 1e9", "Did you mean 'bandwidth'"),
        ("\nmemory = ", "line 2"),
        ("latency = -1", "latency must be"),
        ("flops = {f33 = 1e9}", "f33"),
        ("bandwidth = nan", "positive number"),
        ("bandwidth = '400Gb/s'", "bits"),
        ("node_size = 1.5", "node_size"),
        ("preset = 3", "no hardware preset"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, complaint):
    path = tmp_path / "ours.toml"
    path.write_text(text + "\n")
    with pytest.raises(spmd.SpmdError, match=f"ours.toml: .*{complaint}"):
        spmd.Hardware.load(path)


def test_a_table_must_cover_the_mesh():
    with pytest.raises(spmd.SpmdError, match="not the mesh dim 'tp'"):
        spmd.Hardware(bandwidth={"dp": 1e9}).links(spmd.ProcessMesh.of(dp=2, tp=2))
