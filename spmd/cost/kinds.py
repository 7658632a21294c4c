"""What each buffer of a plan holds. It follows from the program's structure, and never from a name."""

from collections.abc import Hashable, Iterable, Sequence

from spmd.ir.graph import Graph, Invoke
from spmd.ir.instructions import Compute, Executable, Instruction, Start
from spmd.ir.values import Arg, Var
from spmd.mesh.blocks import volume
from spmd.mesh.spec import block_bytes

from .sources import Kind, made_of


def buffer_kinds(sources: Sequence[Kind], executable: Executable) -> dict[Var, Kind]:
    """Of every buffer, also those inside bodies. A body is read once for all uses on the same kinds."""
    flow = _Flow({param.var: sources[param.number] for param in executable.params})
    flow.spread(executable.graph)
    flow.find_activation_gradients(executable.graph)
    for number, _, var in executable.results:
        if (donor := executable.settings.donations.get(number)) is not None:
            flow.kinds[var] = sources[donor]
    return flow.kinds


class _Flow:
    """Carries the sources' kinds through the instructions."""

    def __init__(self, kinds: dict[Var, Kind]) -> None:
        self.kinds = kinds
        self._results: dict[Hashable, list[Kind]] = {}
        self._flowing: set[Arg] = set()
        """The gradients of activations."""
        self._visited: set[Hashable] = set()

    def spread(self, graph: Graph[Instruction]) -> None:
        """At first, all that the backward pass makes counts as gradients."""
        kinds = self.kinds
        for step in graph.steps:
            if isinstance(step, Invoke):
                pairs = zip(step.body.params, step.args, strict=True)
                given = {param: kinds[arg] for param, arg in pairs if isinstance(arg, Var)}
                if (key := (step.body, *given.values())) not in self._results:
                    kinds.update(given)
                    self.spread(step.body)
                    self._results[key] = [kinds[var] for var in step.body.results]
                kinds.update(zip(step.results, self._results[key], strict=True))
            elif isinstance(step, Start):
                grows = block_bytes(step.target.spec) > block_bytes(step.source.spec)
                kind = kinds[step.source]
                kinds[step.target] = "buffers" if grows and kind in ("weights", "optimizer") else kind
            elif isinstance(step, Compute):
                kinds.update(dict.fromkeys(step.results, self._made_by(step)))

    def _made_by(self, compute: Compute) -> Kind:
        if compute.overwrites is not None and isinstance(old := compute.args[compute.overwrites], Var):
            return self.kinds[old]
        read = {self.kinds[var] for var in self._tensors(compute)}
        of_weights = read and read <= {"weights", "buffers"}
        return "gradients" if compute.node.scope.phase == "backward" and not of_weights else made_of(read)

    def _tensors(self, compute: Compute) -> list[Var]:
        """Its operands, but for scalars, and for the literals that a body gets as parameters."""
        return [arg for arg in compute.args if isinstance(arg, Var) and arg in self.kinds and arg.spec.ndim]

    def find_activation_gradients(self, graph: Graph[Instruction]) -> None:
        """A gradient that the backward pass still works on is that of an activation, and counts as one."""
        for step in reversed(graph.steps):
            if isinstance(step, Invoke):
                pairs = zip(step.results, step.body.results, strict=True)
                flowing = [inner for var, inner in pairs if var in self._flowing]
                if (key := (step.body, *flowing)) not in self._visited:
                    self._visited.add(key)
                    self._mark(flowing)
                    self.find_activation_gradients(step.body)
                given = zip(step.args, step.body.params, strict=True)
                self._mark([arg for arg, param in given if param in self._flowing])
            elif not self._flowing.isdisjoint(step.results) or self._works_on_gradients(step):
                self._mark(step.args)

    def _works_on_gradients(self, step: Instruction) -> bool:
        """Whether it does more in the backward pass than cast, add up or rearrange them."""
        if not isinstance(step, Compute) or step.node.scope.phase != "backward":
            return False
        made = sum([volume(var.spec.shape) for var in step.results])
        return bool(step.node.call.signature.flops) or any(
            self.kinds[var] != "gradients" or volume(var.spec.shape) > made for var in self._tensors(step)
        )

    def _mark(self, args: Iterable[Arg]) -> None:
        for arg in args:
            if isinstance(arg, Var) and self.kinds.get(arg) == "gradients":
                self._flowing.add(arg)
                self.kinds[arg] = "activations"
