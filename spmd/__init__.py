"""Infer, run, check and price SPMD shardings. See the README for a tour."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from spmd import ops
from spmd.mesh.drawable import Drawable as _Drawable
from spmd.mesh.errors import SpmdError
from spmd.mesh.layout import Partial, Replicate, Shard
from spmd.mesh.process_mesh import ProcessMesh
from spmd.mesh.resharding import plan_reshard
from spmd.mesh.spec import TensorSpec
from spmd.rules.block_context import AllGather, AllReduce, BlockContext, Exchange
from spmd.rules.inference import infer_spmd, infer_spmd_reverse
from spmd.rules.signature import Collective, Halo
from spmd.runtime.dist_tensor import DistTensor, reshard, shard_tensor
from spmd.transport.supervision import supervise as _supervise
from spmd.transport.traffic import record_traffic
from spmd.transport.transport import process_index

if _TYPE_CHECKING:
    from spmd.checking.checks import check
    from spmd.checking.judging import judge
    from spmd.checking.verification import verify
    from spmd.cost.hardware import Hardware
    from spmd.interop.layouts import export_layouts
    from spmd.interop.onnx.importing import from_onnx
    from spmd.interop.torch.dtensors import from_dtensor, to_dtensor
    from spmd.interop.torch.importing import from_torch
    from spmd.ir.annotations import checkpoint, next_stage
    from spmd.ir.gradients import grad, value_and_grad, vjp
    from spmd.ir.settings import Pipeline
    from spmd.jobs.calibration import calibrate
    from spmd.jobs.estimates import estimate
    from spmd.jobs.tuning.tuner import tune
    from spmd.planning.planners import plan, search
    from spmd.rules.ops.draws import uniform
    from spmd.runtime.selection import backend
    from spmd.tensor.registration import register_op
    from spmd.view import show

_LAZY = {
    "Hardware": "cost.hardware",
    "Pipeline": "ir.settings",
    "backend": "runtime.selection",
    "calibrate": "jobs.calibration",
    "check": "checking.checks",
    "checkpoint": "ir.annotations",
    "estimate": "jobs.estimates",
    "export_layouts": "interop.layouts",
    "from_dtensor": "interop.torch.dtensors",
    "from_onnx": "interop.onnx.importing",
    "from_torch": "interop.torch.importing",
    "grad": "ir.gradients",
    "judge": "checking.judging",
    "next_stage": "ir.annotations",
    "plan": "planning.planners",
    "register_op": "tensor.registration",
    "search": "planning.planners",
    "show": "view",
    "to_dtensor": "interop.torch.dtensors",
    "tune": "jobs.tuning.tuner",
    "uniform": "rules.ops.draws",
    "value_and_grad": "ir.gradients",
    "verify": "checking.verification",
    "vjp": "ir.gradients",
}

__all__ = [
    "AllGather",
    "AllReduce",
    "BlockContext",
    "Collective",
    "DistTensor",
    "Exchange",
    "Halo",
    "Hardware",
    "Partial",
    "Pipeline",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "SpmdError",
    "TensorSpec",
    "backend",
    "calibrate",
    "check",
    "checkpoint",
    "estimate",
    "export_layouts",
    "from_dtensor",
    "from_onnx",
    "from_torch",
    "grad",
    "infer_spmd",
    "infer_spmd_reverse",
    "judge",
    "next_stage",
    "ops",
    "plan",
    "plan_reshard",
    "process_index",
    "record_traffic",
    "register_op",
    "reshard",
    "search",
    "shard_tensor",
    "show",
    "to_dtensor",
    "tune",
    "uniform",
    "value_and_grad",
    "verify",
    "vjp",
]


def __getattr__(name: str) -> _Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'spmd' has no attribute {name!r}")
    return getattr(_import_module(f"spmd.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


# rich is imported only when something is drawn.
_Drawable.painter = lambda value: _import_module("spmd.view").draw(value)

_supervise()
