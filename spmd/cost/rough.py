"""Prices under which a toy is sharded as the real thing would be: bytes and FLOPs decide, at any size."""

from spmd.mesh.steps import Step
from spmd.rules.calls import Call
from spmd.rules.strategies import Strategy

from .kernels import Kernels
from .network import Network, traffic


class RoughNetwork(Network):
    def seconds(self, step: Step, scale: int = 1) -> float:
        """A latency for each message, and the bytes at the full rate."""
        if not step.cost:
            return 0.0
        pattern, axes, received, messages = traffic(step)
        group = self.group(axes)
        network = group.cards if pattern in ("ring", "all_reduce") else group.card
        return step.rounds * messages * group.network_latency + received * scale / min(group.link, network)


class RoughKernels(Kernels):
    """Only ops with FLOPs take time, as if all others fused into them."""

    def seconds(self, call: Call, strategy: Strategy, moved: int) -> float:
        if not call.signature.flops:
            return 0.0
        arithmetic, moving = self._busy(call, strategy, moved)
        return max(arithmetic, moving - self.floor)

    def moving(self, call: Call, moved: int) -> float:
        return super().moving(call, moved) if call.signature.flops else 0.0
