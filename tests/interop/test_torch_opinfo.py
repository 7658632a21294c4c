"""OpInfo's samples, whole and sharded, of a few ops of each family. scripts/sweep_opinfo.py runs them all."""

import pytest

pytestmark = pytest.mark.torch

OPS = """div.trunc_rounding clamp pow ge nan_to_num var_mean max.reduction_with_dim linalg.vector_norm
    logcumsumexp unfold repeat slice_scatter diagonal_scatter __getitem__ index_put index_add gather
    scatter_reduce.amax histc masked_scatter baddbmm linalg.solve_triangular fft.irfft2
    nn.functional.pad.reflect nn.functional.conv1d nn.functional.conv_transpose1d nn.functional.max_pool2d
    nn.functional.avg_pool3d native_layer_norm nn.functional.interpolate.bicubic nn.functional.cross_entropy
    nn.functional.binary_cross_entropy_with_logits nn.functional.scaled_dot_product_attention"""


@pytest.mark.parametrize("name", OPS.split())
def test_an_op_gives_pytorchs_values_and_gradients(name):
    from opinfo_trials import judge, samples

    assert {judge(name, sample) for sample in samples(name, 3)} == {("passed", "")}


def test_a_wrong_converter_is_caught(monkeypatch):
    from opinfo_trials import judge, samples

    from spmd.interop.torch.aten.table import converters

    monkeypatch.setitem(converters(), "sin", converters()["tanh"])
    assert judge("sin", samples("sin", 1)[-1]).outcome == "wrong whole"


def test_the_backward_ops_of_core_aten():
    import numpy as np
    import torch

    import spmd

    class Backward(torch.nn.Module):
        def forward(self, g, x, w):
            aten, twice = torch.ops.aten, [2, 2]
            return (
                *aten.convolution_backward(g, x, w, [2], twice, [0, 0], [1, 1], False, [0, 0], 1, [True] * 3),
                aten.avg_pool2d_backward(g, x, twice, twice, [0, 0], False, True, None),
                aten._adaptive_avg_pool2d_backward(g, x),
            )

    args = torch.randn(3, 2, 2, 2), torch.randn(3, 2, 5, 5), torch.randn(2, 2, 2, 2)
    fn, weights = spmd.from_torch(Backward(), args)
    for found, wanted in zip(fn(weights, *args), Backward()(*args), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
