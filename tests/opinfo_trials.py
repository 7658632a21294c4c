"""Holds `from_torch` against PyTorch on OpInfo's samples: values and gradients, whole and sharded."""

import warnings
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import spmd
from spmd.interop.torch.audit.choosing import diverse
from spmd.interop.torch.audit.samples import Sample, sample_features
from spmd.rules.torch_arrays import to_numpy
from spmd.tensor import trees

# Importing OpInfo forbids setting torch's global flags, which other tests in this process do.
vars(torch.backends.m)["__allow_nonbracketed_mutation_flag"] = True

INFOS = {f"{info.name}.{info.variant_test_name}".rstrip("."): info for info in op_db}
MESH = spmd.ProcessMesh.of(x=2, y=3)
_DTYPES = (torch.float64, torch.float32, torch.int64, torch.bool, torch.complex128)
_ARBITRARY = ("empty", "dropout", "rand", "normal", "uniform", "bernoulli", "exponential", "rrelu", "cauchy",
              "geometric", "multinomial", "multi_head_attention_forward")  # fmt: skip
"""Of ops with these in their names, only the shapes and dtypes of the results are compared."""
_TIES = ("topk", "kthvalue", "mode", "median", "nanmedian", "sort", "argsort")
"""Integers tie, and PyTorch does not say which of equal elements these pick."""


class Verdict(NamedTuple):
    """`outcome` is "passed", "wrong whole", "wrong sharded", "refused", or "not exported"."""

    outcome: str
    detail: str = ""


def samples(name, count):
    """So many that differ, in the first dtype that the op takes, and one with integers."""
    info = INFOS[name]
    dtypes = [dtype for dtype in _DTYPES if dtype in info.supported_dtypes("cpu")]
    chosen = []
    for dtype, many in {torch.int64: 1, **dict.fromkeys(dtypes[:1], count)}.items():
        if dtype in dtypes and (dtype is dtypes[0] or name not in _TIES):
            torch.manual_seed(0)
            drawn = islice(info.sample_inputs_func(info, "cpu", dtype, False), 200)
            found = [Sample((each.input, *each.args), each.kwargs) for each in drawn]
            found = [
                s for s in found if all(x.layout == torch.strided and x.numel() < 10**5 for x in s.tensors)
            ]
            chosen += diverse(found, sample_features, many)
    return chosen


class _Call(torch.nn.Module):
    def __init__(self, info, sample):
        super().__init__()
        self.call = lambda given: info(*(s := sample.with_tensors(lambda _: next(given))).args, **s.kwargs)

    def forward(self, *tensors):
        return [x for x in tree_leaves(self.call(iter([x.clone() for x in tensors]))) if torch.is_tensor(x)]


def judge(name, sample):
    info = INFOS[name]
    module, tensors = _Call(info, sample), [x.detach().clone() for x in sample.tensors]
    with warnings.catch_warnings(action="ignore"):
        try:
            wanted, cotangents, watched = _pytorchs(info, module, tensors)
        except Exception as error:
            return Verdict("not exported", str(error))
        try:
            forward, _ = spmd.from_torch(module, tensors)
        except spmd.SpmdError as error:
            return Verdict("not exported" if "cannot export" in str(error) else "refused", str(error))
        if not wanted:
            return Verdict("not exported", "it returns no tensor")
        arbitrary = any(word in name for word in _ARBITRARY) or sample.kwargs.get("dropout_p")
        return _compared(_with_gradients(forward, cotangents, watched), tensors, wanted, arbitrary)


def _pytorchs(info, module, tensors):
    """The results followed by the gradients; the cotangents; and which inputs have gradients."""
    watched = [n for n, x in enumerate(tensors) if x.is_floating_point() and info.supports_autograd]
    for attempt in (watched, watched[:1]):  # such as a running mean may not be differentiated
        inputs = [x.clone().requires_grad_(n in attempt) for n, x in enumerate(tensors)]
        try:
            results = module(*inputs)
            cotangents = [
                torch.randn_like(x) if x.requires_grad and not x.is_complex() else None for x in results
            ]
            total = sum((x * c).sum() for x, c in zip(results, cotangents, strict=True) if c is not None)
            if not torch.is_tensor(total):
                break
            gradients = torch.autograd.grad(total, [inputs[n] for n in attempt], materialize_grads=True)
        except (RuntimeError, NotImplementedError):
            continue
        return _arrays([*results, *gradients]), _arrays(cotangents), attempt
    return _arrays(module(*tensors)), [], []


def _arrays(tensors):
    return [None if x is None else to_numpy(x) for x in tensors]


def _with_gradients(forward, cotangents, watched):
    def fn(*inputs):
        def of_watched(*primals):
            replaced = dict(zip(watched, primals, strict=True))
            return forward({}, *(replaced.get(n, x) for n, x in enumerate(inputs)))

        results, pullback = spmd.vjp(of_watched, *(inputs[n] for n in watched))
        return [*results, *(pullback(cotangents) if watched else ())]

    return fn


def _compared(fn, tensors, wanted, arbitrary):
    arrays = _arrays(tensors)

    def planned(cut):
        specs = [spmd.TensorSpec(x.shape, MESH, dims_mapping=cut(x.ndim), dtype=x.dtype) for x in arrays]
        plan = spmd.plan(fn, *specs, mesh=MESH, hardware=spmd.Hardware(flops=1e6, latency=0))
        return trees.map_leaves(lambda x: x.numpy(), plan.run(*arrays))

    runs = [
        ("wrong whole", lambda: fn(*arrays)),
        ("wrong sharded", lambda: planned(lambda ndim: ["x", "y", *[None] * ndim][:ndim])),
        ("wrong sharded", lambda: planned(lambda ndim: [*[None] * ndim, "y", "x"][-ndim:] if ndim else [])),
    ]
    for outcome, run in runs:
        try:
            for found, right in zip(run(), wanted, strict=True):
                assert (found.shape, found.dtype) == (right.shape, right.dtype), "another shape or dtype"
                if not arbitrary:
                    tolerance = 1e-6 if right.dtype in (np.float64, np.complex128) else 2e-4
                    np.testing.assert_allclose(found + 0.0, right + 0.0, rtol=tolerance, atol=tolerance)
        except spmd.SpmdError as error:
            return Verdict("refused", str(error))
        except AssertionError as error:
            return Verdict(outcome, str(error))
    return Verdict("passed")
